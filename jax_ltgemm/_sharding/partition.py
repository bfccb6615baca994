"""Cuts of labelled axes over a mesh, and the operations that can be cut."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_ltgemm._core.axes import Sizes

# The mesh axes that split each label.
Cuts = Mapping[str, tuple[str, ...]]


class Operation(Protocol):
    """A function of labelled arrays that can run on shards. Its `repr` tells it from any other."""

    @property
    def operand_axes(self) -> Sequence[str]: ...

    @property
    def result_axes(self) -> Sequence[str]: ...

    def whole(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        """The results, in plain JAX."""

    def choose_cuts(
        self, given: Sequence[Cuts], wanted: Cuts, sizes: Sizes, mesh_shape: Mapping[str, int]
    ) -> Cuts:
        """Those to run with, from those of the operands and of the first result."""

    def on_shards(self, cuts: Cuts, *arrays: jax.Array) -> Sequence[jax.Array]:
        """One device's results, from its shards of the operands."""


def spec_of(axes: Iterable[str], cuts: Cuts) -> PartitionSpec:
    return PartitionSpec(*(cuts.get(label) for label in axes))


def across(labels: Iterable[str], cuts: Cuts) -> tuple[str, ...]:
    """The mesh axes that split any of these labels."""
    return sum((cuts.get(label, ()) for label in labels), ())


def largest(magnitudes: jax.Array, names: tuple[str, ...]) -> jax.Array:
    """The float32 maxima over these mesh axes. Compared as bits, NaN wins on every platform."""
    return lax.pmax(magnitudes.view(jnp.uint32), names).view(jnp.float32) if names else magnitudes
