"""Our grouped kernels: how operands become their buffers, and which products Hopper's takes.

`cuda/kernels/grouped.cu` explains their attributes. With E groups, their buffers are:

                    Ragged rows               Ragged K      Ragged K in 8 bits
    a               [M, K]                    [K, M]        [K / 128, M, 128]
    b, b_gate       [E, K, N] or [E, N, K]    [K, N]        [K / 128, N, 128]
    out             [M, N]                    [E, M, N]     [E, M, N]
    preactivation   [M, N]
    residual        [M, N], which is optional. Only the portable kernel takes it.
    bounds          [E + 1], in int32         [E + 1]       [E + 1], multiples of 128

The rest are optional, and in float32:

    row_scale       [M]                                     [E, M]
    column_scale    [E, N]                                  [E, N]
    bias            [E, N]
    out_scale       [M]
    a_blocks        [blocks of K, M]
    b_blocks        [E, blocks of N, blocks of K]
    b_columns       [E, blocks of K, N], in place of `b_blocks`. Only the portable kernel takes it.

The rows of every operand and result must be a multiple of 16 bytes long.
"""

import jax
import jax.numpy as jnp

from jax_ltgemm._backends import ffi, widening
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.kernel import Emitted, Kernel
from jax_ltgemm._backends.record import Record, quantizer_steps
from jax_ltgemm._backends.schedules import TILE_COLUMNS, TILE_ROWS, schedule
from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import BLOCK, Labelled, ceil_div, round_up
from jax_ltgemm._core.dtypes import EIGHT_BIT, F32, FP8, I8, I32, SIXTEEN_BIT
from jax_ltgemm._core.problem import (
    Operands,
    Problem,
    block_size,
    contracted,
    group_count,
    has_ragged_k,
    sizes_of,
    subset,
)
from jax_ltgemm._core.weight import weight_of

MAX_LENGTH = 2**30
_ROW_BYTES = 16  # TMA needs every row to be a multiple of this long.
# With this many, cuBLASLt's launches cost more than any idle multiprocessors.
MANY_MATRICES = 8


def applies(problem: Problem, operands: Operands) -> bool:
    """cuBLASLt has no groups, gate or int8 epilogue, and takes a launch for each scaled matrix."""
    if "bounds" in operands or "b_gate" in operands:
        return not widening.may_round(problem, operands)  # It then gets the widened weight.
    if problem.dtypes[0] == I8:
        return bool(_scales(operands))
    batch = operands["a"].varies & operands["b"].varies & set(problem.out_axes)
    return problem.dtypes[0] in FP8 and bool(batch & scale_axes(operands))


def obstacle(problem: Problem, operands: Operands, device: Device) -> str | None:
    """Why the device's grouped kernel cannot run this product, if it cannot."""
    arithmetic = problem.arithmetic
    if arithmetic.dtypes[0] not in (*SIXTEEN_BIT, *EIGHT_BIT) or arithmetic.compute == "16F":
        return "the grouped kernel multiplies only 16-bit and 8-bit operands, with 32-bit sums"
    if arithmetic.dtypes[0] == I8 and reference.scaled_along_k(problem, operands):
        return "the grouped kernel takes no scales along k for int8"
    if problem.out_dtype not in (*SIXTEEN_BIT, F32):
        return f"the grouped kernel does not write {problem.out_dtype}"
    lengths = [*sizes_of(operands).values(), group_count(operands)]
    if any(isinstance(length, int) and not 0 < length <= MAX_LENGTH for length in lengths):
        return "the grouped kernel needs axes of lengths from 1 to 2**30"
    if problem.weight_only and reference.scaled_along_k(problem, operands):
        return "the grouped kernel takes no weight that is packed or has scales along k"
    summed = contracted(operands, problem.out_axes)
    unsupported = {"k", "n"} if device.is_hopper else {*summed}
    is_odd = scale_axes(operands) & unsupported or block_size(operands) != BLOCK
    if is_odd and _has_block_scales(problem, operands):
        return "along k, the grouped kernel takes only scales of 1 x 128 and 128 x 128"
    return device.why_no_kernels() or None


def why_slower(problem: Problem, operands: Operands, device: Device) -> str | None:
    """cuBLASLt has tiles of many sizes, and the kernel only one."""
    if not problem.from_dense:
        return None
    sizes, count = sizes_of(operands), group_count(operands)
    columns = sizes["n"] * (2 if "b_gate" in operands else 1)
    tiles = count * ceil_div(sizes["m"] // count, TILE_ROWS) * ceil_div(columns, TILE_COLUMNS)
    if not isinstance(tiles * sizes["k"], int):
        return "the grouped kernel takes dense products only of known sizes"
    if sizes["k"] % 16 or sizes["n"] % 16:
        return "the grouped kernel would have to pad these operands"
    if count >= MANY_MATRICES:
        return None
    waves = ceil_div(tiles, device.multiprocessors)
    used = sizes["m"] * columns / (waves * device.multiprocessors * TILE_ROWS * TILE_COLUMNS)
    # A fused gate saves a pass over 16-bit results, and a fused int8 epilogue one over 32-bit sums.
    if used < (0.9 if "b_gate" in operands else 0.6):
        return "the grouped kernel's tiles would leave too much of the GPU idle"
    return None


def run(problem: Problem, operands: Operands, device: Device) -> Emitted:
    operands, notes = _dequantize_if_needed(problem, operands)
    rows, columns = problem.out_axes[-2], problem.out_axes[-1]
    summed = contracted(operands, problem.out_axes)
    sizes = {**sizes_of(operands), "e": group_count(operands)}
    element_bytes = problem.arithmetic.dtypes[0].itemsize
    padded = sizes | {x: round_up(sizes[x], _ROW_BYTES // element_bytes) for x in "kn"}
    padded[columns] = round_up(sizes[columns], _ROW_BYTES // 2)

    def buffer(operand: Labelled, axes: str, dtype: jnp.dtype) -> jax.Array:
        array = jnp.broadcast_to(operand.arrange(axes, sizes), [sizes[x] for x in axes])
        widths = [(0, padded[x] - sizes[x]) for x in axes]
        array = array.astype(dtype)
        return array if all(end == 0 for _, end in widths) else jnp.pad(array, widths)

    names, dtypes = "ab", problem.arithmetic.dtypes
    if has_ragged_k(problem) and rows not in operands["a"].axes:
        names, dtypes = "ba", dtypes[::-1]
    a, b = (operands[name] for name in names)
    b_axes = (
        "e" + columns + summed if dtypes[1] in EIGHT_BIT and not has_ragged_k(problem) else b.axes
    )
    buffers = {"a": buffer(a, a.axes, dtypes[0]), "b": buffer(b, b_axes, dtypes[1])}
    bounds = operands.get("bounds")
    buffers["bounds"] = bounds.array if bounds else jnp.array([0, sizes["m"]], I32)
    if "b_gate" in operands:
        buffers["b_gate"] = buffer(operands["b_gate"], b_axes, dtypes[1])
    if c := operands.get("c"):
        buffers["residual"] = buffer(c, "mn", c.dtype if c.dtype in SIXTEEN_BIT else F32)
    for name, (operand, axes) in _float32_buffers(problem, operands).items():
        buffers[name] = buffer(operand, axes, F32)

    out = jax.ShapeDtypeStruct([padded[x] for x in problem.out_axes], problem.out_dtype)
    activation = problem.hidden_activation if "b_gate" in operands else problem.activation
    fast = problem.arithmetic.fast_accumulation and "a_blocks" not in buffers
    promotes = dtypes[0] in FP8 and not fast
    attributes, of_schedule = schedule(
        device,
        sizes[rows] if has_ragged_k(problem) else ceil_div(sizes[rows], sizes["e"]),
        sizes[columns] * (2 if "b_gate" in operands else 1),
        promotes=promotes,
        has_ragged_k=has_ragged_k(problem),
    )
    found = ffi.launch(
        ffi.GROUPED,
        buffers,
        dict.fromkeys(problem.results, out),
        activation=activation.name if activation else "none",
        b_has_k_first=b_axes[-1] == columns,
        promote=promotes,
        **attributes,
    )
    results = [x[..., : sizes[rows], : sizes[columns]] for x in found.values()]

    fused = list(quantizer_steps(problem, operands) if problem.from_dense else ())
    fused += [name for name in ("a_scale", "b_scale", "c", "bias", "b_gate") if name in operands]
    fused += [activation.name] if activation else []
    named = {"m": rows, "n": columns, "k": summed}
    pads = tuple(name for name, label in named.items() if padded[label] != sizes[label])
    transposed = ("b",) if b_axes != b.axes else ()
    notes += of_schedule
    notes += ["pads rows to a multiple of 16 bytes"] if pads else []
    notes += ["transposes b: 8-bit types need k last"] if transposed else []
    types = tuple(map(str, (*dtypes, problem.out_dtype)))
    m, n, k = (sizes[label] for label in named.values())
    return results, lambda: Record(
        m, n, k, 1, types, "kernel", tuple(fused), pads, transposed, "; ".join(notes)
    )


def _scales(operands: Operands) -> Operands:
    return subset(operands, "a_scale", "b_scale")


def scale_axes(operands: Operands) -> set[str]:
    return {label for scale in _scales(operands).values() for label in scale.non_unit_axes}


def _has_block_scales(problem: Problem, operands: Operands) -> bool:
    is_fp8 = problem.arithmetic.dtypes[0] in FP8
    return is_fp8 and bool(reference.scaled_along_k(problem, operands))


def _dequantize_if_needed(problem: Problem, operands: Operands) -> tuple[Operands, list[str]]:
    """The 16-bit kernel has no scales along K, so XLA multiplies those into their operands."""
    dtype, operands, notes = problem.arithmetic.dtypes[0], dict(operands), []
    if dtype in EIGHT_BIT:
        return operands, []
    for name in reference.scaled_along_k(problem, operands):
        if name == "b":
            operands = reference.widen(weight_of(operands), dtype).put_in(operands)
        else:
            sizes = sizes_of(operands)
            a = reference.apply_scale(operands["a"], operands.pop("a_scale"), F32, sizes)
            operands["a"] = a.with_array(a.array.astype(dtype))
        notes.append(f"XLA applies {name}_scale first: only FP8 products take scales along k")
    notes += [f"XLA converts {x} to {dtype}" for x in "ab" if operands[x].array.dtype != dtype]
    return operands, notes


def _float32_buffers(problem: Problem, operands: Operands) -> dict[str, tuple[Labelled, str]]:
    """The operand that fills each optional buffer, and the buffer's axes."""
    columns, summed = problem.out_axes[-1], contracted(operands, problem.out_axes)
    axes = {"bias": "e" + columns, "out_scale": "m"}
    buffers = {name: (operands[name], axes[name]) for name in axes if name in operands}
    one = Labelled(jnp.ones((), F32), "")
    if "b_gate" in operands:
        buffers.setdefault("out_scale", (one, "m"))
    if not _scales(operands):
        return buffers
    a_scale, b_scale = operands.get("a_scale", one), operands.get("b_scale", one)
    if _has_block_scales(problem, operands):
        buffers["a_blocks"] = a_scale, summed.upper() + "m"
        if columns in b_scale.non_unit_axes:
            return buffers | {"b_columns": (b_scale, "e" + summed.upper() + columns)}
        return buffers | {"b_blocks": (b_scale, "e" + (columns + summed).upper())}
    return buffers | {"row_scale": (a_scale, "m"), "column_scale": (b_scale, "e" + columns)}


GROUPED = Kernel(
    is_for=lambda device: device.is_hopper,
    applies=applies,
    obstacle=obstacle,
    why_slower=why_slower,
    run=run,
    repays_widening=True,
)
