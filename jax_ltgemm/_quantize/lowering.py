"""Lowers the quantiser: to our kernel or to plain JAX, on one device or on each of many."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_ltgemm._backends import devices
from jax_ltgemm._core.activations import Activation, apply_gate, count_gate_outputs
from jax_ltgemm._core.axes import BLOCK, Sizes, batch_labels, label_sizes, pad_axis
from jax_ltgemm._core.dtypes import F32, F64
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._quantize import call, reference
from jax_ltgemm._quantize.reference import Block, Copy
from jax_ltgemm._sharding import lowering
from jax_ltgemm._sharding.partition import Partition, max_over_devices, mesh_axes_of

# With no more rows than this, the kernel's tiles would be almost empty, and XLA is faster.
_FEW_ROWS = 16
# XLA takes up to four times as long as the kernel to find the maxima of these tiles.
_COLUMNS = (-1, 1)


def input_labels(rank: int) -> str:
    return batch_labels(rank - 2) + "mn"


@dataclasses.dataclass(frozen=True)
class ShardedQuantizer:
    """The `Operation` that gives the data and the scale of each copy of each output."""

    axes: str
    activation: Activation | None
    input_count: int
    copies: tuple[Copy, ...]
    cuda: bool
    use_kernel: bool
    block = BLOCK

    @property
    def operand_axes(self) -> list[str]:
        return [self.axes] * self.input_count

    @property
    def result_axes(self) -> list[str]:
        each = [axes for copy in self.copies for axes in copy.labels(self.axes)]
        return each * count_gate_outputs(self.input_count)

    def sizes(self, arrays: Sequence[Any]) -> Sizes:
        return label_sizes([(self.axes, arrays[0].shape)])

    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        return self.in_xla("").on_shards({}, *arrays)

    def why_only_xla(self, types: Sequence[Any]) -> str | None:
        return None if self.use_kernel else "the quantiser's kernel cannot run here"

    def in_xla(self, reason: str) -> "ShardedQuantizer":
        return dataclasses.replace(self, use_kernel=False)

    def choose_partition(
        self,
        operands: Sequence[Partition],
        result: Partition,
        sizes: Sizes,
        mesh_shape: Mapping[str, int],
    ) -> Partition:
        """Keeps the input's partition, except where it leaves a remainder or splits a block."""
        chosen = {}
        for label, names in operands[0].items():
            blocked = label.upper() in "".join(self.result_axes)
            multiple = math.prod(mesh_shape[name] for name in names) * (BLOCK if blocked else 1)
            if names and sizes[label] % multiple == 0:
                chosen[label] = chosen[label.upper()] = names
        return chosen

    def on_shards(self, partition: Partition, *arrays: jax.Array) -> Sequence[jax.Array]:
        if not self.cuda:
            # XLA's CPU back end would take minutes to fold the maximum of a constant cotangent.
            arrays = jax.lax.optimization_barrier(arrays)
        *batch, m, n = arrays[0].shape
        dtype = F32 if arrays[0].dtype == F64 else arrays[0].dtype
        inputs = [x.reshape(math.prod(batch), m, n).astype(dtype) for x in arrays]
        few_rows = isinstance(m, int) and m <= _FEW_ROWS
        if self.use_kernel and inputs[0].size != 0 and not few_rows:
            scales = [self._scales(each, partition) for each in self._spanning_maxima(inputs)]
            pairs = call.cast(self.activation, inputs, self.copies, scales)
        else:
            pairs = []
            for x in apply_gate(self.activation, inputs):
                maxima = {copy.block: reference.maxima(x, copy.block) for copy in self.copies}
                for copy, scale in self._scales(maxima, partition).items():
                    pairs.append((reference.cast(x, scale, copy), copy.orient(scale)))
        return [array.reshape(*batch, *array.shape[1:]) for pair in pairs for array in pair]

    def _spanning_maxima(self, inputs: Sequence[jax.Array]) -> list[dict[Block, jax.Array]]:
        """For each output, the maxima of tiles that span a whole axis, which need a first pass."""
        blocks = {copy.block for copy in self.copies if -1 in copy.block}
        if not blocks:
            return [{}] * count_gate_outputs(len(inputs))
        if self.activation or len(blocks) > 1 or _COLUMNS in blocks:
            return call.measure(self.activation, inputs, blocks)
        # XLA can take a single kind of maximum in the kernel that produces the input.
        return [{block: reference.maxima(inputs[0], block) for block in blocks}]

    def _scales(
        self, maxima: Mapping[Block, jax.Array], partition: Partition
    ) -> dict[Copy, jax.Array]:
        """The scales for these maxima. A tile that spans a sharded axis is reduced over devices."""

        def scale(copy: Copy) -> jax.Array:
            spanned = (label for label, size in zip("mn", copy.block, strict=True) if size == -1)
            largest = max_over_devices(maxima[copy.block], mesh_axes_of(spanned, partition))
            return reference.scale_for(largest, copy.dtype)

        return {copy: scale(copy) for copy in self.copies if copy.block in maxima}


def lower(
    cuda: bool,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    activation: Activation | None = None,
    copies: tuple[Copy, ...],
    implementation: Implementation | None,
) -> Sequence[Any]:
    device = devices.current_device() if cuda and implementation != "xla" else None
    use_kernel = device is not None and device.has_fp8 and not device.why_no_kernels()
    types: Any = ctx.avals_in
    shape, on_each_shard = types[0].shape, copies
    if lowering.is_sharded(ctx):
        # Padding belongs at the end of a whole axis, not of each shard.
        on_each_shard = tuple(dataclasses.replace(copy, padded=False) for copy in copies)

    def pad(results: Sequence[jax.Array]) -> list[jax.Array]:
        padded = list(results)
        for index, copy in zip(range(0, len(results), 2), itertools.cycle(copies)):
            padded[index] = pad_axis(results[index], -1, copy.length(shape))
        return padded

    axes = input_labels(len(shape))
    operation = ShardedQuantizer(axes, activation, len(operands), on_each_shard, cuda, use_kernel)
    return lowering.lower(operation, ctx, operands, finish=pad)
