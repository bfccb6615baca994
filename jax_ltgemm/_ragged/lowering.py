"""Lowers a grouped product as a dense one is lowered, with the `bounds` of each device's shard."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import mlir

from jax_ltgemm._backends import select
from jax_ltgemm._core import grouped, reference
from jax_ltgemm._core.axes import Sizes
from jax_ltgemm._core.dtypes import I32
from jax_ltgemm._core.problem import Operands, Problem, Purpose, has_ragged_k
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._gemm.lowering import ShardedProduct, route_for
from jax_ltgemm._ragged import weight_gradient
from jax_ltgemm._sharding.partition import Partition


def lower(cuda: bool, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Sequence[Any]:
    return ShardedGroups(route_for(cuda, ctx), **params).lower(ctx, args)


@dataclasses.dataclass(frozen=True)
class ShardedGroups(ShardedProduct):
    """Any of the rows, the groups, K and N may be sharded. Every device has all of `bounds`."""

    recipe: Recipe | None

    def multiply(self, problem: Problem, operands: Operands) -> list[jax.Array]:
        """Under a recipe, the weights' gradient is first quantised if that pays on this shard."""
        route, recipe = self.route, self.recipe
        if recipe and not route.only_xla and weight_gradient.has_a_kernel(problem, operands):
            reason = weight_gradient.why_not_in_fp8(recipe, problem, operands)
            if not reason:
                return route.finish(*weight_gradient.run(recipe, problem, operands))
            route = route.noting(f"not in FP8: {reason}")
        return select.run(route, problem, operands)

    def why_only_xla(self, types: Sequence[Any]) -> str | None:
        """Even in XLA, each device should loop over its own tiles, which takes the callback."""
        return self.route.only_xla

    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        return grouped.as_a_loop(reference.gemm, self.problem, self.structure.unflatten(arrays))

    def choose_partition(
        self,
        operands: Sequence[Partition],
        result: Partition,
        sizes: Sizes,
        mesh_shape: Mapping[str, int],
    ) -> Partition:
        sizes = {**sizes, "e": sizes["g"] - 1}
        return super().choose_partition(operands, result, sizes, mesh_shape)

    def on_shards(self, partition: Partition, *arrays: jax.Array) -> Sequence[jax.Array]:
        operands = self.structure.unflatten(arrays)
        bounds, rows = operands["bounds"], operands["a"].length("m")
        operands["bounds"] = bounds.with_array(_local_bounds(bounds.array, partition, rows))
        results = super().on_shards(partition, *jax.tree.leaves(operands))
        if "e" in partition and not has_ragged_k(self.problem):
            # Each device has computed the rows of its own groups, and zeros for the others.
            results = lax.psum(results, partition["e"])
        return results

    def sum_over_devices(
        self, mesh_axes: tuple[str, ...], problem: Problem, operands: Operands
    ) -> list[jax.Array]:
        def summed(problem: Problem, factors: Operands) -> list[jax.Array]:
            part = problem  # As for a dense product, only gradients are summed in their own type.
            if problem.purpose is not Purpose.GRADIENT:
                dtype = problem.epilogue_dtype
                part = dataclasses.replace(problem, out_dtype=dtype, purpose=Purpose.PARTIAL_SUM)
            return [lax.psum(self.multiply(part, factors)[0], mesh_axes).astype(problem.out_dtype)]

        return grouped.unfused(summed, problem, operands)


def _local_bounds(bounds: jax.Array, partition: Partition, local_rows: int) -> jax.Array:
    """The bounds of this device's groups, within this device's rows."""
    if mesh_axes := partition.get("e"):
        count = (bounds.size - 1) // lax.axis_size(mesh_axes)
        bounds = lax.dynamic_slice_in_dim(bounds, lax.axis_index(mesh_axes) * count, count + 1)
    if mesh_axes := partition.get("m"):
        first_row = lax.axis_index(mesh_axes).astype(I32) * local_rows
        bounds = jnp.clip(bounds - first_row, 0, local_rows)
    return bounds
