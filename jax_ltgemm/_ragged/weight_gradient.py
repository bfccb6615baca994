"""The weights' gradient of a grouped product in FP8, on one GPU.

It sums over each group's rows, and the tensor cores need the summed axis of FP8 operands last. So
the quantiser cuts both operands into slabs of up to 128 rows of one group, and transposes each.

Unlike any other product under a recipe, it is quantised while it is lowered. Whether FP8 pays
depends on the GPU and on the sizes of a shard, and neither is known while tracing.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._backends import devices, ffi, grouped
from jax_ltgemm._backends.kernel import Emitted
from jax_ltgemm._backends.record import Record
from jax_ltgemm._backends.schedules import schedule
from jax_ltgemm._core.axes import BLOCK, Labelled, ceil_div, pad_axis, round_up
from jax_ltgemm._core.dtypes import E4M3, F32, I32, SIXTEEN_BIT
from jax_ltgemm._core.grouped import list_tiles
from jax_ltgemm._core.problem import Operands, Problem, group_count, has_ragged_k, sizes_of
from jax_ltgemm._fp8.recipe import Recipe, dtype_of
from jax_ltgemm._quantize import call as quantizer
from jax_ltgemm._quantize.reference import scale_for

# On an H100, quantising one operand takes all the time that FP8 saves if the other is this wide.
_BREAK_EVEN_WIDTH = 1250
# So do the padding and the epilogue of each group, if the mean group has this many rows.
_BREAK_EVEN_ROWS = 320


def has_a_kernel(problem: Problem, operands: Operands) -> bool:
    """Whether this is the weights' gradient, and the grouped kernel could run it in FP8."""
    if not has_ragged_k(problem) or problem.implementation not in (None, "cuda"):
        return False
    in_fp8 = dataclasses.replace(problem, dtypes=(E4M3, E4M3), precision=lax.Precision.DEFAULT)
    device = devices.current_device()
    return device.has_fp8 and not grouped.obstacle(in_fp8, operands, device)


def why_not_in_fp8(recipe: Recipe, problem: Problem, operands: Operands) -> str:
    """Why a gradient that has a kernel stays in its operands' type. It is empty if it does not."""
    if recipe.scaling == "block":
        return "the grouped kernel takes no scales for blocks of a group's rows"
    if problem.dtypes[0] not in (*SIXTEEN_BIT, F32):
        return f"the quantiser does not read {problem.dtypes[0]}"
    m, k, n = (sizes_of(operands)[label] for label in "mkn")
    count = group_count(operands) if problem.all_groups is None else problem.all_groups
    if not all(isinstance(size, int) for size in (m, k, n, count)):
        return "its sizes are symbolic"
    device = devices.current_device()
    is_no_faster = device.widens_fp8_in_mma_sync and not device.is_hopper
    cost_over_saving = _BREAK_EVEN_WIDTH * (1 / k + 1 / n) + _BREAK_EVEN_ROWS * count / m
    # The kernel does not multiply float32, which would run in a much slower loop.
    if (is_no_faster or cost_over_saving >= 1) and problem.dtypes[0] in SIXTEEN_BIT:
        return "quantising would take longer than it saves"
    return ""


def run(recipe: Recipe, problem: Problem, operands: Operands) -> Emitted:
    bounds, sizes = operands["bounds"].array, sizes_of(operands)
    rows, columns = problem.out_axes[-2], problem.out_axes[-1]
    by_width = {operands[name].axes[1]: operands[name] for name in "ab"}
    width = round_up(sizes[columns], 8)  # The result's rows must be a multiple of 16 bytes.
    padded = by_width[columns].with_array(pad_axis(by_width[columns].array, 1, width))
    a, row_scale = _quantize(recipe, by_width[rows], bounds)
    b, column_scale = _quantize(recipe, padded, bounds)
    slab_bounds = jnp.pad(jnp.cumsum(ceil_div(jnp.diff(bounds), BLOCK), dtype=I32), (1, 0))

    shape = group_count(operands), sizes[rows], width
    scales = {"row_scale": row_scale, "column_scale": column_scale}
    attributes, notes = schedule(
        devices.current_device(), sizes[rows], sizes[columns], promotes=True, has_ragged_k=True
    )
    out = ffi.launch(
        ffi.GROUPED,
        {"a": a, "b": b, "bounds": slab_bounds * BLOCK, **scales},
        {"out": jax.ShapeDtypeStruct(shape, problem.out_dtype)},
        activation="none",
        b_has_k_first=False,
        promote=True,
        **attributes,
    )["out"]
    dtypes = tuple(map(str, (a.dtype, b.dtype, problem.out_dtype)))
    pads = ("n",) if width != sizes[columns] else ()
    notes += ["pads rows to a multiple of 16 bytes"] if pads else []
    lengths, fused = (sizes[rows], sizes[columns], sizes["m"], 1), ("a_scale", "b_scale")
    record = Record(*lengths, dtypes, "kernel", fused, pads, reason="; ".join(notes))
    return [out[..., : sizes[columns]]], lambda: record


def _quantize(recipe: Recipe, x: Labelled, bounds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives the transposed slabs of the input or the cotangent, and scales `[groups, columns]`."""
    dtype = dtype_of(recipe, "activation" if x.axes == "mk" else "gradient")
    group, first_row, row_count = list_tiles(bounds, x.length("m"), BLOCK)
    slabs = jnp.stack([first_row, row_count], axis=1)
    of_slabs = quantizer.measure_slabs(x.array, slabs)[:, 0]
    if recipe.scaling == "tensor":
        maxima = jnp.broadcast_to(of_slabs.max(), (bounds.size - 1, x.shape[1]))
    else:
        maxima = jax.ops.segment_max(of_slabs, group, bounds.size - 1, indices_are_sorted=True)
    scales = scale_for(maxima, dtype)
    return quantizer.cast_slabs(x.array, slabs, scales[group][:, None], dtype), scales
