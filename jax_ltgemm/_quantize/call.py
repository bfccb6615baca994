"""The FFI call of the quantiser, whose kernels are in `cuda/kernels/quantize.cu`.

A *straight* copy is one that is not transposed. A *spanning* tile is a whole row, column or matrix.
The buffers are these, where i numbers the outputs of `apply_gate`:

    input, gate, up                         [count, m, n]
    straight_i, transposed_i                [count, m, n or more] and [count, n, m or more]
    straight_scale_i, transposed_scale_i    [count, _, _], in float32
    slabs                                   [count, 2], in int32; optional

With `slabs`, the input is one matrix. Each *slab* is a first row and a number of rows, at most 128.
It stands for a matrix with m = 128, which has those rows of the input and then zeros. `cast`
does not write a slab that has no rows.

The kernel `cast` writes either copy or both. It computes the scales of tiles that fit in one thread
block, and writes those of 1 x 128 tiles as cuBLASLt wants them: with one row for each block. The
scales of spanning tiles are its operands, in the input's orientation. The kernel
`measure` is the first pass for those, and writes each thread block's maxima to the scale buffers.
"""

from collections.abc import Collection, Mapping, Sequence

import jax
import numpy as np

from jax_ltgemm._backends import ffi
from jax_ltgemm._core.activations import Activation, count_gate_outputs
from jax_ltgemm._core.axes import BLOCK, Size, ceil_div
from jax_ltgemm._core.dtypes import F32
from jax_ltgemm._quantize.reference import TILES, Block, Copy

_INPUTS = ("input", "gate", "up")
# The part of a spanning tile that one thread block reads.
_PARTS = {(-1, -1): (BLOCK, BLOCK), (1, -1): (1, BLOCK), (-1, 1): (BLOCK, 1)}


def cast(
    activation: Activation | None,
    inputs: Sequence[jax.Array],
    copies: Sequence[Copy],
    scales: Sequence[Mapping[Copy, jax.Array]],
) -> list[tuple[jax.Array, jax.Array]]:
    """Gives the data and the scale of each copy of each output. `scales` has the spanning ones."""
    count, m, n = shape = inputs[0].shape
    named = {"transposed" if copy.transposed else "straight": copy for copy in copies}
    operands, results = dict(zip(_INPUTS, inputs, strict=False)), {}
    copy_buffers = []
    for i, given in enumerate(scales):
        for name, copy in named.items():
            data, scale = f"{name}_{i}", f"{name}_scale_{i}"
            rows = n if copy.transposed else m
            results[data] = jax.ShapeDtypeStruct((count, rows, copy.length(shape)), copy.dtype)
            if copy in given:
                operands[scale] = given[copy]
            else:
                results[scale] = _scale_buffer(shape, copy.block, copy.transposed)
            copy_buffers.append(
                (data, scale, _is_swapped(copy.block, copy.transposed) != copy.transposed)
            )
    tiles = {name: TILES[copy.block] for name, copy in named.items()}
    found = operands | _launch("cast", activation, tiles, operands, results)
    return [
        (found[data], found[scale].mT if flip else found[scale])
        for data, scale, flip in copy_buffers
    ]


def measure(
    activation: Activation | None, inputs: Sequence[jax.Array], blocks: Collection[Block]
) -> list[dict[Block, jax.Array]]:
    """Gives `reference.maxima` of each output in one pass, for up to two spanning blocks."""
    named = dict(zip(("straight", "transposed"), sorted(blocks), strict=False))
    parts = {name: _PARTS[block] for name, block in named.items()}
    outputs = range(count_gate_outputs(len(inputs)))
    results = {
        f"{name}_scale_{i}": _scale_buffer(inputs[0].shape, part, False)
        for i in outputs
        for name, part in parts.items()
    }
    tiles = {name: TILES[part] for name, part in parts.items()}
    found = _launch("measure", activation, tiles, dict(zip(_INPUTS, inputs, strict=False)), results)

    def finish(name: str, i: int) -> jax.Array:
        stored = found[f"{name}_scale_{i}"]
        spanned = [axis for axis, size in zip((1, 2), named[name], strict=True) if size == -1]
        return (stored.mT if _is_swapped(parts[name], False) else stored).max(
            spanned, keepdims=True
        )

    return [{block: finish(name, i) for name, block in named.items()} for i in outputs]


def measure_slabs(x: jax.Array, slabs: jax.Array) -> jax.Array:
    """The maximum of each column of each slab of `x[m, n]`, as `[count, 1, n]`."""
    results = {"straight_scale_0": jax.ShapeDtypeStruct((len(slabs), 1, x.shape[1]), F32)}
    operands = {"input": x[None], "slabs": slabs}
    (maxima,) = _launch("measure", None, {"straight": "column_blocks"}, operands, results).values()
    return maxima


def cast_slabs(x: jax.Array, slabs: jax.Array, scales: jax.Array, dtype: np.dtype) -> jax.Array:
    """The transposed slabs `[count, n, 128]`, given scales like the result of `measure_slabs`."""
    results = {"transposed_0": jax.ShapeDtypeStruct((len(slabs), x.shape[1], BLOCK), dtype)}
    operands = {"input": x[None], "slabs": slabs, "transposed_scale_0": scales}
    (data,) = _launch("cast", None, {"transposed": "columns"}, operands, results).values()
    return data


def _launch(
    kernel: str,
    activation: Activation | None,
    tiles: Mapping[str, str],
    operands: Mapping[str, jax.Array],
    results: Mapping[str, jax.ShapeDtypeStruct],
) -> dict[str, jax.Array]:
    return ffi.launch(
        ffi.QUANTIZE,
        operands,
        results,
        detail=kernel,
        kernel=kernel,
        activation=activation.name if activation else "none",
        straight_tile=tiles.get("straight", "absent"),
        transposed_tile=tiles.get("transposed", "absent"),
    )


def _is_swapped(block: Block, transposed: bool) -> bool:
    """Whether the kernel keeps these scales in the orientation that the input does not have."""
    return block == (1, BLOCK) or (block == (BLOCK, BLOCK) and transposed)


def _scale_buffer(shape: tuple[Size, ...], block: Block, transposed: bool) -> jax.ShapeDtypeStruct:
    matrix = list(map(ceil_div, shape[1:], block))
    step = -1 if _is_swapped(block, transposed) else 1
    return jax.ShapeDtypeStruct((shape[0], *matrix[::step]), F32)
