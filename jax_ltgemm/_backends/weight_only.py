"""Our kernels for 16-bit activations times a frozen weight in 4 or 8 bits.

`cuda/kernels/weight_only.cuh` has their formula and attributes. With E groups, their buffers are:

    x        [M, K]
    codes    Words [E, K / codes in a word, N], or bytes [E, N, K] or [E, K, N].
    scale    [E or 1, ., .], with the last two axes in the order of the codes'.
    out      [splits of K, M, N]

The rest are optional:

    zero     Like the scale.
    factor   [E], in float32.
    bias     [E, N]
    bounds   [E + 1], in int32. Without it, there is one group that has all the rows.

Tiles of 8 or 16 rows select `few_rows.cu`. Tiles of 64 or 128 select `many_rows.cu`, which alone
can split K, and needs the rows of `x` and of `codes` to be a multiple of 16 bytes long.
"""

from typing import Literal

import jax
import jax.numpy as jnp

from jax_ltgemm._backends import ffi, widening
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.kernel import Emitted, Kernel
from jax_ltgemm._backends.record import Record
from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import Labelled, ceil_div
from jax_ltgemm._core.dtypes import E4M3, E8M0, F32, I8, I32, SIXTEEN_BIT, U8
from jax_ltgemm._core.problem import Operands, Problem, contracted, group_count, sizes_of, subset
from jax_ltgemm._core.weight import CodedWeight, weight_of

_MAX_LENGTH = 2**30
_CHUNK, _WIDE_COLUMNS = 128, 256  # As in `cuda/kernels/weight_only.h`.
# The most rows for which reading the weight once for every 16 of them is still the fastest way:
# beside the kernel for many rows, and where that cannot run.
_FEW_ROWS, _FEW_ROWS_WITH_NO_RIVAL = 32, 64
# Beyond this, the pass that widens a weight costs less than decoding it for every tile of rows.
_MANY_ROWS = 1024
# Each type that the kernels read in an optional buffer. Others are converted to the first.
_TYPES = {
    "scale": (F32, *SIXTEEN_BIT, E4M3, E8M0),
    "zero": (I32, I8, U8),
    "bias": (F32, *SIXTEEN_BIT),
}


def applies(problem: Problem, operands: Operands) -> bool:
    return widening.has_16_bit_activations(problem) or "a_source" in operands


def obstacle(problem: Problem, operands: Operands, device: Device) -> str | None:
    """Why neither kernel can run this product, if neither can."""
    weight, (k, n) = weight_of(operands), _labels(problem, operands)
    if any(model.capability < (8, 0) for model in device.models):
        return f"the weight-only kernels need compute capability 8.0, and this is {device}"
    if problem.out_dtype not in (*SIXTEEN_BIT, F32):
        return f"the weight-only kernels do not write {problem.out_dtype}"
    if weight.codes.packing and weight.codes.packing.label != k:
        return "the weight is packed along the result's columns, and not along k"
    lengths = [*sizes_of(operands).values(), group_count(operands)]
    if not all(isinstance(length, int) and 0 < length <= _MAX_LENGTH for length in lengths):
        return "the weight-only kernels need axes of known lengths from 1 to 2**30"
    tile_rows = _tile_rows(problem, operands, device)
    if _span(weight.scale, k) == _span(weight.scale, n) == 1:
        return "the weight-only kernels do not take a scale for every element"
    if not problem.weight_only and not (device.has_fp8 and _x_scales(operands)):
        return "the kernel for few rows cannot make these scales for its input"
    if tile_rows is None:
        return "there are too many rows for the only kernel that takes this weight here"
    if _rounds(weight, k, tile_rows) and not widening.may_round(problem, operands):
        return "the kernel would round the weight to 16 bits, and more precision was asked for"
    return device.why_no_kernels() or None


def why_slower(problem: Problem, operands: Operands, device: Device) -> str | None:
    groups = problem.all_groups if isinstance(problem.all_groups, int) else group_count(operands)
    if operands["a"].length("m") > _MANY_ROWS * groups and widening.may_round(problem, operands):
        return f"there are over {_MANY_ROWS} rows" + (" for each matrix" if groups > 1 else "")
    return None


def run(problem: Problem, operands: Operands, device: Device) -> Emitted:
    tile_rows = _tile_rows(problem, operands, device)
    assert tile_rows
    weight, (k, n), sizes = weight_of(operands), _labels(problem, operands), sizes_of(operands)
    if _rounds(weight, k, tile_rows):
        weight = widening.within_range(weight, problem.arithmetic.dtypes[0])
    codes, buffers = weight.codes, _buffers(problem, operands, weight)
    splits = _splits(operands, tile_rows, sizes[k], sizes[n], device)
    is_whole = splits == 1 and not problem.returns_preactivation
    left_over = subset(operands, "bias") if splits > 1 else {}
    activation = problem.activation if is_whole else None
    buffer = jax.ShapeDtypeStruct(
        (splits, sizes["m"], sizes[n]), problem.out_dtype if is_whole else F32
    )
    out = ffi.launch(
        ffi.WEIGHT_ONLY,
        {name: x for name, x in buffers.items() if name not in left_over},
        {"out": buffer},
        activation=activation.name if activation else "none",
        code_type=codes.dtype.name,
        layout="words" if codes.packing else "k_last" if codes.axes[-1] == k else "n_last",
        x_scales=_x_scales(operands) or "unscaled",
        scale_k=_span(weight.scale, k),
        scale_n=_span(weight.scale, n),
        tile_rows=tile_rows,
    )["out"]
    if is_whole:
        results = [out[0]]
    else:
        sums = Labelled(out.sum(0), problem.out_axes)
        results = reference.apply_epilogue(problem, sums, {"a": sums, **left_over})

    fused = [*subset(operands, "a_scale"), "b_scale"] + (["b_zero"] if weight.zero else [])
    fused += subset(operands, "bias").keys() - left_over.keys()
    fused += [activation.name] if activation else []
    notes = ["the kernel quantises its input"] if "a_source" in operands else []
    notes += [f"XLA adds {splits} splits of k, which fill the GPU"] if splits > 1 else []
    types = tuple(map(str, (operands["a"].dtype, codes.dtype, problem.out_dtype)))
    shape = sizes["m"], sizes[n], sizes[k], 1
    return results, lambda: Record(*shape, types, "kernel", tuple(fused), reason="; ".join(notes))


def _labels(problem: Problem, operands: Operands) -> tuple[str, str]:
    """The contracted label and that of the columns. In a gradient they are swapped."""
    return contracted(operands, problem.out_axes), problem.out_axes[-1]


def _span(scale: Labelled | None, label: str) -> int:
    """How many elements along an axis share a scale, or 0 if all do."""
    assert scale
    axes = scale.non_unit_axes
    return 1 if label in axes else scale.block if label.upper() in axes else 0


def _x_scales(operands: Operands) -> Literal["whole", "by_row", "by_block"] | None:
    """The scales with which the kernel can make `a` from `a_source`, if there are any."""
    if "a_source" not in operands or operands["a_source"].dtype not in SIXTEEN_BIT:
        return None
    scale, rows = operands["a_scale"], operands["a"].length("m")
    by_row, along_k = _span(scale, "m") == 1 or rows == 1, _span(scale, "k")
    if along_k != _span(weight_of(operands).scale, "k") or along_k not in (0, _CHUNK):
        return None
    if by_row:
        return "by_block" if along_k else "by_row"
    # Each block of threads then reads all the rows.
    return "whole" if scale.array.size == 1 and rows <= _FEW_ROWS_WITH_NO_RIVAL else None


def _tile_rows(problem: Problem, operands: Operands, device: Device) -> int | None:
    """The height of the tiles, which selects the kernel."""
    (k, _), weight = _labels(problem, operands), weight_of(operands)
    rows, groups = operands["a"].length("m"), group_count(operands)
    codes = weight.codes.array
    row_bytes = operands["a"].length(k) * 2, codes.shape[-1] * codes.dtype.itemsize
    takes_many = (
        device.is_hopper
        and all(length % 16 == 0 for length in row_bytes)
        and _span(weight.scale, k) != 1
        and "a_source" not in operands
    )
    # Under a recipe, the rival is an FP8 product. With groups, one of them may have all the rows.
    has_rival = (takes_many or "a_source" in operands) and groups == 1
    if rows <= (_FEW_ROWS if has_rival else _FEW_ROWS_WITH_NO_RIVAL):
        return 8 if rows <= 8 else 16
    if rows <= 16 * groups:
        return 8 if rows <= 4 * groups else 16
    if not takes_many:
        return None
    return 64 if rows <= 64 * groups else 128


def _rounds(weight: CodedWeight, k: str, tile_rows: int) -> bool:
    """Whether the scales multiply the codes in 16 bits, and not the sums in 32."""
    span = _span(weight.scale, k)
    return span != 0 and (tile_rows > 16 or span < 32)


def _splits(operands: Operands, tile_rows: int, k: int, n: int, device: Device) -> int:
    """As many as give each multiprocessor a block, if each split still has a few chunks."""
    if tile_rows <= 16 or "bounds" in operands:
        return 1
    tiles = ceil_div(operands["a"].length("m"), tile_rows) * ceil_div(n, _WIDE_COLUMNS)
    return max(1, min(device.multiprocessors // tiles, k // (2 * _CHUNK)))


def _buffers(problem: Problem, operands: Operands, weight: CodedWeight) -> dict[str, jax.Array]:
    assert weight.scale
    k, n = _labels(problem, operands)
    sizes = {**sizes_of(operands), "e": group_count(operands)}

    def spread(operand: Labelled, axes: str) -> jax.Array:
        return jnp.broadcast_to(operand.arrange(axes, sizes), [sizes[label] for label in axes])

    def like_codes(operand: Labelled) -> jax.Array:
        axes = "".join(x.upper() if x.upper() in operand.axes else x for x in weight.codes.axes)
        return operand.arrange(axes, sizes)

    x = operands.get("a_source", operands["a"]).arrange("m" + k, sizes)
    x = x if "a_source" in operands else x.astype(problem.arithmetic.dtypes[0])
    buffers = {"x": x, "codes": weight.codes.array, "scale": like_codes(weight.scale)}
    if weight.zero:
        buffers["zero"] = like_codes(weight.zero)
        buffers["scale"], buffers["zero"] = jnp.broadcast_arrays(buffers["scale"], buffers["zero"])
    if weight.factor:
        buffers["factor"] = spread(weight.factor, "e").astype(F32)
    if "bias" in operands:
        buffers["bias"] = spread(operands["bias"], "e" + n)
    if "bounds" in operands:
        buffers["bounds"] = operands["bounds"].array
    for name, types in _TYPES.items():
        if name in buffers and buffers[name].dtype not in types:
            buffers[name] = buffers[name].astype(types[0])
    return buffers


WEIGHT_ONLY = Kernel(applies=applies, obstacle=obstacle, why_slower=why_slower, run=run)
