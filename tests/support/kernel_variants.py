"""Draws the variants of our kernels that programs can reach: a file, an architecture and macros.

The weight-only kernels are compiled for each size of weight, so no list could hold them all. A
portable variant comes with the oldest architecture that has it.
"""

from jax_ltgemm._backends.schedules import TILINGS
from jax_ltgemm._core.activations import ACTIVATIONS

_SIXTEEN_BIT = ["bf16", "f16"]
_SIZES = [(4096, 14336), (14336, 4096), (2880, 5760), (768, 50304), (576, 208), (128, 64)]
_ODD_SIZES = [(768, 50257), (4099, 4097), (1000, 1000), (200, 72)]


def _activation(draw):
    return draw.choice([row.name for row in ACTIVATIONS]) if draw.chance(0.5) else "none"


def _packed(draw):
    code = draw.choice(["u4", "s4", "e2m1", "u8", "s8"])
    return {
        "LAYOUT": "words",
        "CODE_TYPE": code,
        "SCALE_TYPE": draw.choice(["f32", *_SIXTEEN_BIT, "e4m3", "e8m0"]),
        "ZERO_TYPE": "absent" if code == "e2m1" else draw.choice(["absent", "s8", "u8", "s32"]),
        "SCALE_K": draw.choice([0, 16, 32, 64, 128, 256]),
        "SCALE_N": 1,
    }


def _quantized(draw, spans):
    scale_k, scale_n = draw.choice([(0, 0), (0, 1), (128, 1), (128, 128), *spans])
    return {
        "LAYOUT": draw.choice(["k_last", "n_last"]),
        "CODE_TYPE": draw.choice(["e4m3", "e4m3", "e5m2", "s8"]),
        "SCALE_TYPE": "f32",
        "ZERO_TYPE": "absent",
        "SCALE_K": scale_k,
        "SCALE_N": scale_n,
    }


def _weight_only(draw, sizes, weight):
    (k, n), x_type = draw.choice(sizes), draw.choice(_SIXTEEN_BIT)
    further = [draw.choice(sizes)[1] for _ in range(draw.weighted({0: 3, 1: 1, 2: 2}))]
    return {
        **weight,
        "K_LENGTH": k,
        **dict(zip(["N_LENGTH", "N_LENGTH_1", "N_LENGTH_2"], [n, *further, 0, 0], strict=False)),
        "X_TYPE": x_type,
        "OUT_TYPE": draw.choice([x_type, "f32"]),
        "BIAS_TYPE": draw.choice(["absent", x_type, "f32"]),
        "ACTIVATION": _activation(draw),
    }


def _frozen(draw, spans=()):
    return _packed(draw) if draw.chance(0.6) else _quantized(draw, spans)


def many_rows(draw):
    macros = _weight_only(draw, _SIZES, _frozen(draw))
    rows = draw.choice([64, 128])
    alone = {"N_LENGTH_1": 0, "N_LENGTH_2": 0} if rows > 64 else {}  # Only 64 rows are joined.
    return "many_rows.cu", "sm_90a", macros | {"ROWS": rows} | alone


def few_rows(draw):
    # In a gradient, a scale for each column lies along K.
    macros = _weight_only(draw, _SIZES + _ODD_SIZES, _frozen(draw, spans=[(1, 0), (1, 128)]))
    x_type, is_alone = macros["X_TYPE"], not macros["N_LENGTH_1"]
    if is_plain := draw.chance(0.2):
        macros |= {"CODE_TYPE": x_type, "LAYOUT": draw.choice(["k_last", "n_last"])}
        macros |= {"SCALE_TYPE": "absent", "ZERO_TYPE": "absent", "SCALE_K": 0, "SCALE_N": 0}
    gated, grouped = (is_alone and draw.chance(chance) for chance in (0.4, 0.3))
    norm = not grouped and draw.chance(0.5)
    rows = draw.choice([8, 16])
    resident = 8 if is_plain else 12 if gated and rows == 16 else 16
    warps = [x for x in (2, 3, 4, 8, 16) if x <= min(resident, macros["K_LENGTH"] // 128)]
    has_residual = is_alone and not (gated or grouped) and draw.chance(0.5)
    has_cluster = macros["K_LENGTH"] >= 4096 and not (grouped or is_plain) and draw.chance(0.4)
    macros |= {
        "N_LENGTH_1": macros["N_LENGTH" if gated else "N_LENGTH_1"],
        "ROWS": rows,
        "WARPS": 4 if has_cluster else draw.choice(warps or [2]),
        "BLOCKS": draw.choice([2, 3, 4]) if has_cluster else 1,
        "RESIDENT_WARPS": resident,
        "NORM": int(norm),
        "GATED": int(gated),
        "GROUPED": int(grouped),
        "GAIN_TYPE": draw.choice(["absent", x_type, x_type, "f32"]) if norm else "absent",
        "RESIDUAL_TYPE": x_type if has_residual else "absent",
    }
    return "few_rows.cu", "sm_90", macros


def grouped(draw):
    a_type = draw.weighted({"bf16": 3, "f16": 1, "e4m3": 4, "e5m2": 1, "s8": 1})
    eight_bit, fp8 = a_type not in _SIXTEEN_BIT, a_type in ("e4m3", "e5m2")
    ragged_k = a_type != "s8" and draw.chance(0.25)
    gated = not (ragged_k or eight_bit) and draw.chance(0.3)
    plain = not (ragged_k or gated)
    blocks = fp8 and plain and draw.chance(0.4)
    activation = "none" if ragged_k else _activation(draw)
    flags = {
        "EIGHT_BIT": eight_bit,
        "INTEGERS": a_type == "s8",
        "RAGGED_K": ragged_k,
        "B_HAS_K_FIRST": not eight_bit and (ragged_k or draw.chance(0.5)),
        "PROMOTE": fp8 and (blocks or ragged_k or draw.chance(0.8)),
        "BLOCK_SCALES": blocks,
        "SCALES": not blocks and (draw.chance(0.9) if eight_bit else plain and draw.chance(0.3)),
        "BIAS": plain and draw.chance(0.5),
        "PREACTIVATION": plain and activation != "none" and draw.chance(0.5),
        "GATED": gated,
        "EXPONENTIALS": False,
        "SOFT_CAP": False,
    }
    macros = {
        "A_TYPE": a_type,
        "B_TYPE": "e4m3" if fp8 else a_type,
        "OUT_TYPE": draw.choice([*_SIXTEEN_BIT, "f32"]),
        "CLUSTER_SIZE": draw.choice([1, 2, 2]),
        "ACTIVATION": activation,
    }
    return "grouped.cu", "sm_90a", macros | {name: int(flag) for name, flag in flags.items()}


def grouped_portable(draw):
    macros = grouped(draw)[2]
    height = 128 if macros["RAGGED_K"] else draw.choice([32, 128])
    tiling = draw.choice(TILINGS[height, bool(macros["PROMOTE"])])
    macros |= dict(zip(["TILE_ROWS", "TILE_COLUMNS", "DEPTH", "STAGES"], tiling, strict=True))
    macros["COLUMN_BLOCKS"] = int(macros["BLOCK_SCALES"] and draw.chance(0.5))
    has_residual = macros["PROMOTE"] and not macros["RAGGED_K"] and draw.chance(0.4)
    macros["RESIDUAL_TYPE"] = draw.choice([*_SIXTEEN_BIT, "f32"]) if has_residual else "absent"
    oldest = "sm_89" if macros["B_TYPE"] == "e4m3" else "sm_80"
    return "grouped_portable.cu", oldest, macros | {"CLUSTER_SIZE": 1}


def portable_block_scales(draw):
    """Their tall tiles have the fewest registers to spare."""
    variant = grouped_portable(draw)
    is_one = variant[2]["BLOCK_SCALES"] and variant[2]["TILE_ROWS"] == 128
    return variant if is_one else portable_block_scales(draw)


def portable_fast_fp8(draw):
    """Their warps have the most fragments, which some GPUs must also widen."""
    variant = grouped_portable(draw)
    is_one = variant[2]["B_TYPE"] == "e4m3" and variant[2]["TILE_COLUMNS"] == 256
    return variant if is_one else portable_fast_fp8(draw)


def many_rows_portable(draw):
    return "many_rows_portable.cu", "sm_80", many_rows(draw)[2]


def few_rows_without_clusters(draw):
    return "few_rows.cu", "sm_80", few_rows(draw)[2] | {"BLOCKS": 1}


def spread(draw):
    return "spread.cu", "sm_80", {}


def quantize_elsewhere(draw):
    return "quantize.cu", "sm_89", quantize(draw)[2]


def exponentials(draw):
    file, architecture, macros = grouped(draw)
    types = dict.fromkeys(["A_TYPE", "B_TYPE", "OUT_TYPE"], "bf16")
    flags = {name: int(draw.chance(0.5)) for name in ("B_HAS_K_FIRST", "BIAS", "SOFT_CAP")}
    fixed = {"CLUSTER_SIZE": macros["CLUSTER_SIZE"], "ACTIVATION": "none", "EXPONENTIALS": 1}
    return file, architecture, dict.fromkeys(macros, 0) | types | flags | fixed


def quantize(draw):
    straight, transposed = draw.choice(
        [("whole", "whole"), ("rows", "columns"), ("row_blocks", "column_blocks"), ("squares",) * 2]
    )
    straight, transposed = draw.choice(
        [(straight, transposed), (straight, "absent"), ("absent", transposed)]
    )
    # Only weights have square blocks, and they are never gated.
    activation = "none" if "squares" in (straight, transposed) else _activation(draw)
    dtype = draw.weighted({"float8_e4m3fn": 4, "float8_e5m2": 1, "int8": activation == "none"})
    macros = {
        "INPUT": draw.choice(["bfloat16", "float16", "float32"]),
        "ACTIVATION": activation,
        "OUTPUTS": 1 if activation == "none" else draw.choice([1, 2]),
        "SLABS": int(activation == "none" and transposed == "columns" and draw.chance(0.5)),
        "STRAIGHT_TILE": straight,
        "TRANSPOSED_TILE": transposed,
        "STRAIGHT_TYPE": dtype,
        "TRANSPOSED_TYPE": dtype,
    }
    return "quantize.cu", "sm_90", macros
