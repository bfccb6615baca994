"""Lowers a product: says how a mesh may partition it, and hands each shard to `select`."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim
from jax.interpreters import mlir

from jax_ltgemm._backends import record, select, widening
from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import Labelled, Size, Sizes, flat_size
from jax_ltgemm._core.dtypes import I32
from jax_ltgemm._core.precision import x64_context
from jax_ltgemm._core.problem import (
    Operands,
    Problem,
    Purpose,
    Structure,
    block_size,
    contracted,
    sizes_of,
)
from jax_ltgemm._core.weight import weight_and, weight_of
from jax_ltgemm._sharding import lowering
from jax_ltgemm._sharding.partition import Partition, max_over_devices, mesh_axes_of

# To the partitioners, the words of a packed weight are an axis of their own, as it is shorter.
_WORDS = "#"


def lower(cuda: bool, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Sequence[Any]:
    return ShardedProduct(route_for(cuda, ctx), **params).lower(ctx, args)


def route_for(cuda: bool, ctx: mlir.LoweringRuleContext) -> select.Route:
    # The reporter is fetched now, as the partitioner calls back later, perhaps on another thread.
    report = record.reporter.get()
    if cuda:
        return select.Route(report, on_gpu=True)
    platforms = " and ".join(ctx.platforms or ctx.module_context.platforms)
    reason = f"cuBLASLt needs an NVIDIA GPU, and the platform is {platforms}"
    return select.Route(report, only_xla=reason)


@dataclasses.dataclass(frozen=True)
class ShardedProduct:
    """The product as an `Operation`: multiplies each device's shards, and combines the results."""

    route: select.Route = dataclasses.field(repr=False)
    problem: Problem
    structure: Structure

    def lower(self, ctx: mlir.LoweringRuleContext, args: Sequence[Any]) -> Sequence[Any]:
        with x64_context(self.problem.precision):
            return lowering.lower(self, ctx, args)

    def multiply(self, problem: Problem, operands: Operands) -> list[jax.Array]:
        return select.run(self.route, problem, operands)

    def why_only_xla(self, types: Sequence[Any]) -> str | None:
        operands = self.structure.unflatten(types)
        return self.route.only_xla or select.why_only_xla(self.problem, operands)

    def in_xla(self, reason: str) -> "ShardedProduct":
        return dataclasses.replace(self, route=dataclasses.replace(self.route, only_xla=reason))

    @property
    def operand_axes(self) -> list[str]:
        return [
            x.axes.replace(x.packing.label, _WORDS) if x.packing else x.axes
            for x in self._labels.values()
        ]

    @property
    def result_axes(self) -> list[str]:
        return [axes for axes, _ in self.problem.results.values()]

    @property
    def block(self) -> int:
        return block_size(self._labels)

    @property
    def _labels(self) -> Operands:
        return self.structure.unflatten([None] * self.structure.num_leaves)

    def sizes(self, arrays: Sequence[Any]) -> Sizes:
        return sizes_of(self.structure.unflatten(arrays))

    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        return reference.gemm(self.problem, self.structure.unflatten(arrays))

    def choose_partition(
        self,
        operands: Sequence[Partition],
        result: Partition,
        sizes: Sizes,
        mesh_shape: Mapping[str, int],
    ) -> Partition:
        """Chooses a partition that moves little data.

        As in XLA's own dot, a contracted axis stays sharded where both operands shard it, and
        otherwise the result decides. An axis that the mesh does not divide is left whole, or its
        padding would be summed. A packed weight is cut only between whole groups and words.
        """
        named = dict(zip(self._labels, operands, strict=True))
        a, b, packing = named["a"], named["b"], self._labels["b"].packing
        if packing:
            b = {packing.label if label == _WORDS else label: b[label] for label in b}
        k_axes = [label for label in a if label.islower() and label not in result]
        shared = {label: tuple(name for name in a[label] if name in b[label]) for label in k_axes}

        def elements(array: Partition) -> Size:
            return flat_size(array.keys() & sizes.keys(), sizes)

        # If an operand is sharded where the result is not, we gather the smaller of the two.
        larger = (x for x in (a, b) if max_dim(elements(x), elements(result)) == elements(x))
        kept = ({label: x[label] for label in x if label not in k_axes} for x in larger)
        chosen: dict[str, tuple[str, ...]] = {}
        for preference in (shared, result, *kept):
            for label, names in preference.items():
                free = tuple(
                    itertools.takewhile(lambda x: x not in sum(chosen.values(), ()), names)
                )
                count = math.prod(mesh_shape[name] for name in free)
                if free and label not in chosen and self._can_cut(label, count, sizes):
                    chosen[label] = free
                    if sizes[label] // count % self.block == 0:
                        chosen[label.upper()] = free
        if packing and packing.label in chosen:
            chosen[_WORDS] = chosen[packing.label]
        return chosen

    def _can_cut(self, label: str, count: int, sizes: Sizes) -> bool:
        weight, unit = weight_of(self._labels), 1
        if (packing := weight.codes.packing) and label == packing.label:
            has_groups = weight.scale and label.upper() in weight.scale.axes
            unit = self.block if has_groups else packing.per_word
        return label.islower() and sizes[label] % (count * unit) == 0

    def on_shards(self, partition: Partition, *arrays: jax.Array) -> Sequence[jax.Array]:
        problem, operands = self.problem, self.structure.unflatten(arrays)
        operands = _local_operands(operands, partition) if partition else operands
        if summed := mesh_axes_of(contracted(operands, problem.out_axes), partition):
            results = self.sum_over_devices(
                summed, widening.pin_precision(problem, operands), operands
            )
        else:
            results = self.multiply(problem, operands)
        if problem.amax_axes is not None:
            reduced = (label for label in problem.out_axes if label not in problem.amax_axes)
            local = lax.stop_gradient(results[1])
            results[1] = max_over_devices(local, mesh_axes_of(reduced, partition))
        return results

    def sum_over_devices(
        self, mesh_axes: tuple[str, ...], problem: Problem, operands: Operands
    ) -> list[jax.Array]:
        """With a sharded contraction, the epilogue must wait for the sum over devices."""
        if "b_gate" in operands:
            summed = functools.partial(self.sum_over_devices, mesh_axes)
            return reference.with_gate_unfused(summed, problem, operands)
        factors = weight_and(operands, "a", "a_preactivation", "a_scale", "a_source")
        is_gradient = problem.purpose is Purpose.GRADIENT
        is_plain_int8 = problem.arithmetic.compute == "32I" and len(factors) == 2
        shards = lax.axis_size(mesh_axes)
        if is_gradient:
            dtype = problem.out_dtype  # As with `jnp.dot`. float32 would double the traffic.
        elif is_plain_int8 and not reference.int32_may_overflow(problem, factors, shards):
            dtype = I32
        else:
            dtype = problem.epilogue_dtype
        bare = dataclasses.replace(
            problem.bare(factors, dtype), alpha=1.0, purpose=Purpose.PARTIAL_SUM
        )
        product = Labelled(lax.psum(self.multiply(bare, factors)[0], mesh_axes), bare.out_axes)
        if is_gradient and "c" in operands:
            # `c` is another gradient that was summed over devices. XLA merges the two all-reduces
            # only if no cast comes between them and the addition.
            problem = dataclasses.replace(problem, epilogue_dtype=dtype)
        rest = {name: operand for name, operand in operands.items() if name not in factors}
        return reference.apply_epilogue(problem, product, rest)


def _local_operands(operands: Operands, partition: Partition) -> dict[str, Labelled]:
    """Makes a device's shards into the operands of a product of its own."""
    sizes = sizes_of(operands)
    return {name: _local_scales(x, partition, sizes) for name, x in operands.items()}


def _local_scales(scale: Labelled, partition: Partition, sizes: Sizes) -> Labelled:
    """Handles a shard boundary inside a block, where a device is given the scales of all blocks.

    It looks up the scale of each element in its own shard.
    """
    array, axes = scale.array, scale.axes
    for axis, blocks in enumerate(scale.axes):
        label = blocks.lower()
        if label in partition and blocks not in partition:
            start = lax.axis_index(partition[label]) * sizes[label]
            indices = (start + jnp.arange(sizes[label])) // scale.block
            array, axes = jnp.take(array, indices, axis, mode="clip"), axes.replace(blocks, label)
    return dataclasses.replace(scale, array=array, axes=axes)
