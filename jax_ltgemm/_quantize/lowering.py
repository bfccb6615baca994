"""Lowers the quantiser: to our kernels or to plain JAX, on one device or on each of many."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_ltgemm._backends import devices
from jax_ltgemm._core.axes import BLOCK, Sizes, fresh_labels, pad_axis
from jax_ltgemm._core.dtypes import F32, F64
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._quantize import call as kernels
from jax_ltgemm._quantize import gating
from jax_ltgemm._quantize import reference as tiles
from jax_ltgemm._quantize.reference import Block, Copy
from jax_ltgemm._sharding import automatic, explicit, meshes
from jax_ltgemm._sharding import partition as _shards
from jax_ltgemm._sharding.partition import Cuts

# With no more rows than this, the kernels' tiles would be almost empty.
_FEW_ROWS = 16


def input_labels(rank: int) -> str:
    return "".join(itertools.islice(fresh_labels(), rank - 2)) + "mn"


@dataclasses.dataclass(frozen=True)
class Quantizing:
    """The `Operation` that gives the data and the scale of each copy of each output."""

    axes: str
    activation: str | None
    inputs: int
    copies: tuple[Copy, ...]
    use_kernels: bool

    @property
    def operand_axes(self) -> list[str]:
        return [self.axes] * self.inputs

    @property
    def result_axes(self) -> list[str]:
        each = [axes for copy in self.copies for axes in copy.labels(self.axes)]
        return each * gating.count_outputs(self.operand_axes)

    def whole(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        return dataclasses.replace(self, use_kernels=False).on_shards({}, *arrays)

    def choose_cuts(
        self, given: Sequence[Cuts], wanted: Cuts, sizes: Sizes, mesh_shape: Mapping[str, int]
    ) -> Cuts:
        """The input's own, but for those that leave a remainder or split a block."""
        cuts = {}
        for label, names in given[0].items():
            blocked = label.upper() in "".join(self.result_axes)
            multiple = math.prod(mesh_shape[name] for name in names) * (BLOCK if blocked else 1)
            if names and sizes[label] % multiple == 0:
                cuts[label] = cuts[label.upper()] = names
        return cuts

    def on_shards(self, cuts: Cuts, *arrays: jax.Array) -> Sequence[jax.Array]:
        *batch, m, n = arrays[0].shape
        dtype = F32 if arrays[0].dtype == F64 else arrays[0].dtype
        inputs = [x.reshape(math.prod(batch), m, n).astype(dtype) for x in arrays]
        few = isinstance(m, int) and m <= _FEW_ROWS
        if self.use_kernels and inputs[0].size != 0 and not few:
            scales = [self._scales(each, cuts) for each in self._spanning_maxima(inputs)]
            pairs = kernels.cast(self.activation, inputs, self.copies, scales)
        else:
            pairs = []
            for x in gating.outputs(self.activation, inputs):
                maxima = {copy.block: tiles.maxima(x, copy.block) for copy in self.copies}
                for copy, scale in self._scales(maxima, cuts).items():
                    pairs.append((tiles.cast(x, scale, copy), copy.orient(scale)))
        return [array.reshape(*batch, *array.shape[1:]) for pair in pairs for array in pair]

    def _spanning_maxima(self, inputs: Sequence[jax.Array]) -> list[dict[Block, jax.Array]]:
        """For each output, those that must be known before the cast begins."""
        blocks = {copy.block for copy in self.copies if -1 in copy.block}
        if not blocks:
            return [{}] * gating.count_outputs(inputs)
        if self.activation or len(blocks) > 1:
            return kernels.measure(self.activation, inputs, blocks)
        # XLA can take a single kind of maximum in the kernel that produces the input.
        return [{block: tiles.maxima(inputs[0], block) for block in blocks}]

    def _scales(self, maxima: Mapping[Block, jax.Array], cuts: Cuts) -> dict[Copy, jax.Array]:
        def scale(copy: Copy) -> jax.Array:
            spanned = (label for label, size in zip("mn", copy.block, strict=True) if size == -1)
            largest = _shards.largest(maxima[copy.block], _shards.across(spanned, cuts))
            return tiles.scale_for(largest, copy.dtype)

        return {copy: scale(copy) for copy in self.copies if copy.block in maxima}


def lower(
    cuda: bool,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    activation: str | None = None,
    copies: tuple[Copy, ...],
    implementation: Implementation | None,
) -> Sequence[Any]:
    device = devices.current_device() if cuda and implementation != "xla" else None
    use_kernels = device is not None and device.has_fp8 and not device.why_no_kernels()
    partitioned = use_kernels and automatic.is_needed(ctx)
    if partitioned and automatic.obstacle(ctx):
        use_kernels = partitioned = False
    mesh = meshes.explicit_mesh(ctx.avals_in)

    def function(*inputs: jax.Array) -> Sequence[jax.Array]:
        if not cuda:
            # XLA's CPU back end would take minutes to fold the maximum of a constant cotangent.
            inputs = jax.lax.optimization_barrier(inputs)
        shape = inputs[0].shape
        operation = Quantizing(
            input_labels(len(shape)), activation, len(inputs), copies, use_kernels
        )
        if not partitioned and mesh is None:
            return operation.on_shards({}, *inputs)

        # Padding belongs at the end of a whole axis, not of each shard.
        unpadded = tuple(dataclasses.replace(copy, padded=False) for copy in copies)
        operation = dataclasses.replace(operation, copies=unpadded)
        in_parts = functools.partial(automatic.partitioned, operation)
        whole = in_parts if partitioned else operation.whole
        if mesh is None:
            results = list(whole(*inputs))
        else:
            results = list(explicit.evaluate(operation, whole, inputs, ctx.avals_out))
        for index, copy in zip(range(0, len(results), 2), itertools.cycle(copies)):
            results[index] = pad_axis(results[index], -1, copy.length(shape))
        return results

    context = automatic.with_mesh(ctx) if partitioned else ctx
    return mlir.lower_fun(function, multiple_results=True)(context, *operands)
