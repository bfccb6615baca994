"""`Partition` says how labelled axes are sharded, and `Operation` is what can run on shards."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_ltgemm._core.axes import Sizes

# The mesh axes that shard each label. It is a `PartitionSpec` by label instead of by position.
Partition = Mapping[str, tuple[str, ...]]


class Operation(Protocol):
    """A function of labelled arrays that can run on shards.

    Its `repr` goes into the compilation cache's key, so it must show all that affects the results.
    """

    @property
    def operand_axes(self) -> Sequence[str]: ...

    @property
    def result_axes(self) -> Sequence[str]: ...

    @property
    def block(self) -> int:
        """The block size of the upper-case labels."""

    def sizes(self, arrays: Sequence[Any]) -> Sizes:
        """The length of each label's axis, given the operands or their types."""

    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        """Computes the results from unsharded operands, in plain JAX."""

    def why_only_xla(self, types: Sequence[Any]) -> str | None:
        """Why no shard would make a custom call, if that is known from the operands' types."""

    def in_xla(self, reason: str) -> "Operation":
        """The same operation, kept from making any custom call for this reason."""

    def choose_partition(
        self,
        operands: Sequence[Partition],
        result: Partition,
        sizes: Sizes,
        mesh_shape: Mapping[str, int],
    ) -> Partition:
        """Chooses the partition to run with, given those of the operands and the first result."""

    def on_shards(self, partition: Partition, *arrays: jax.Array) -> Sequence[jax.Array]:
        """Computes one device's results from its shards of the operands."""


def spec_of(axes: Iterable[str], partition: Partition) -> PartitionSpec:
    return PartitionSpec(*(partition.get(label) for label in axes))


def mesh_axes_of(labels: Iterable[str], partition: Partition) -> tuple[str, ...]:
    """The mesh axes that shard any of these labels."""
    return sum((partition.get(label, ()) for label in labels), ())


def max_over_devices(magnitudes: jax.Array, mesh_axes: tuple[str, ...]) -> jax.Array:
    """`lax.pmax` for float32 magnitudes. It compares bit patterns, so that a NaN always wins."""
    if not mesh_axes:
        return magnitudes
    return lax.pmax(magnitudes.view(jnp.uint32), mesh_axes).view(jnp.float32)
