"""The grouped product as an `Operation`: what each device computes for any partition."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._core import reference as dense_reference
from jax_ltgemm._core.axes import Sizes
from jax_ltgemm._core.dtypes import I32
from jax_ltgemm._core.problem import Operands, Problem, Purpose, contracted, has_ragged_k
from jax_ltgemm._ragged import reference
from jax_ltgemm._sharding.partition import Partition, mesh_axes_of
from jax_ltgemm._sharding.product import ShardedProduct, local_operands


class ShardedRaggedProduct(ShardedProduct):
    """Any of the rows, the groups, K and N may be sharded. Every device has all of `bounds`."""

    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        def multiply(problem: Problem, operands: Operands) -> Sequence[jax.Array]:
            return reference.by_tiles(dense_reference.gemm, problem, operands)

        return reference.unfused(multiply, self.problem, self.structure.unflatten(arrays))

    def choose_partition(
        self,
        operands: Sequence[Partition],
        result: Partition,
        sizes: Sizes,
        mesh_shape: Mapping[str, int],
    ) -> Partition:
        return super().choose_partition(
            operands, result, {**sizes, "e": sizes["g"] - 1}, mesh_shape
        )

    def on_shards(self, partition: Partition, *arrays: jax.Array) -> Sequence[jax.Array]:
        problem, operands = self.problem, self.structure.unflatten(arrays)
        operands, rows = local_operands(operands, partition), operands["a"].length("m")
        bounds = operands["bounds"]
        operands["bounds"] = bounds.with_array(_local_bounds(bounds.array, partition, rows))
        summed = mesh_axes_of(contracted(operands, problem.out_axes), partition)

        def sum_over_devices(problem: Problem, factors: Operands) -> list[jax.Array]:
            # As for `gemm`, only gradients are summed in the result's own type.
            is_gradient = problem.purpose is Purpose.GRADIENT
            dtype = problem.out_dtype if is_gradient else problem.epilogue_dtype
            (part,) = self.multiply(dataclasses.replace(problem, out_dtype=dtype), factors)
            return [lax.psum(part, summed).astype(problem.out_dtype)]

        if summed:
            results = reference.unfused(sum_over_devices, problem, operands)
        else:
            results = list(self.multiply(problem, operands))
        if "e" in partition and not has_ragged_k(problem):
            # Each device has computed the rows of its own groups, and zeros for the others.
            results = lax.psum(results, partition["e"])
        return results


def _local_bounds(bounds: jax.Array, partition: Partition, local_rows: int) -> jax.Array:
    """The bounds of this device's groups, within this device's rows."""
    if mesh_axes := partition.get("e"):
        count = (bounds.size - 1) // lax.axis_size(mesh_axes)
        bounds = lax.dynamic_slice_in_dim(bounds, lax.axis_index(mesh_axes) * count, count + 1)
    if mesh_axes := partition.get("m"):
        first_row = lax.axis_index(mesh_axes).astype(I32) * local_rows
        bounds = jnp.clip(bounds - first_row, 0, local_rows)
    return bounds
