"""Translates `lax.dot_general`'s `precision` argument into cuBLAS's compute types.

The argument cannot simply be forwarded to XLA: the CPU refuses several presets, and the GPU
accumulates FP8 fast by default.
"""

import contextlib
import dataclasses
from typing import Literal

import jax
import numpy as np
from jax import lax

from jax_ltgemm._core.dtypes import (
    BF16,
    C64,
    C128,
    COMPLEX,
    E4M3,
    EIGHT_BIT,
    F16,
    F32,
    F64,
    FP8,
    I8,
    I32,
    SIXTEEN_BIT,
    at_least_f32,
    can_represent,
)

Preset = lax.DotAlgorithmPreset
Precision = lax.Precision | Preset
Compute = Literal["16F", "32F", "32F_FAST_16F", "32F_FAST_16BF", "32F_FAST_TF32", "64F", "32I"]

_FAST_FP8_PRESETS = (Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM, Preset.ANY_F8_ANY_F8_ANY_FAST_ACCUM)
FP8_PRESETS = (Preset.ANY_F8_ANY_F8_F32, Preset.ANY_F8_ANY_F8_ANY, *_FAST_FP8_PRESETS)

# A preset that cuBLAS lacks gets the next more precise compute type.
_PRESET_COMPUTE: dict[Preset, Compute] = {
    Preset.F16_F16_F16: "16F",
    Preset.F16_F16_F32: "32F_FAST_16F",
    Preset.BF16_BF16_BF16: "32F_FAST_16BF",
    Preset.BF16_BF16_F32: "32F_FAST_16BF",
    Preset.BF16_BF16_F32_X3: "32F",
    Preset.BF16_BF16_F32_X6: "32F",
    Preset.BF16_BF16_F32_X9: "32F",
    Preset.TF32_TF32_F32: "32F_FAST_TF32",
    Preset.TF32_TF32_F32_X3: "32F",
    Preset.F32_F32_F32: "32F",
    Preset.F64_F64_F64: "64F",
}

PRESETS = tuple(_PRESET_COMPUTE)  # The presets that fix the type of the operands.

# What the operands of these compute types are rounded to.
SIXTEEN_BIT_ROUNDING: dict[Compute, np.dtype] = {"32F_FAST_16F": F16, "32F_FAST_16BF": BF16}

# (operand type, accumulation type, operations) of a `lax.DotAlgorithm`.
_ALGORITHM_PRESETS = {
    (F16, F16, 1): Preset.F16_F16_F16,
    (F16, F32, 1): Preset.F16_F16_F32,
    (BF16, BF16, 1): Preset.BF16_BF16_BF16,
    (BF16, F32, 1): Preset.BF16_BF16_F32,
    (BF16, F32, 3): Preset.BF16_BF16_F32_X3,
    (BF16, F32, 6): Preset.BF16_BF16_F32_X6,
    (BF16, F32, 9): Preset.BF16_BF16_F32_X9,
    (F32, F32, 1): Preset.F32_F32_F32,
    (F64, F64, 1): Preset.F64_F64_F64,
    (E4M3, F32, 1): Preset.ANY_F8_ANY_F8_F32,
}


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    """How one product is computed: `a` and `b` are converted to `dtypes` and then multiplied."""

    compute: Compute
    dtypes: tuple[np.dtype, np.dtype]
    fast_accumulation: bool = False

    @property
    def accumulator(self) -> np.dtype:
        """The type of the sums, which cuBLASLt also wants for alpha and beta."""
        if self.compute == "16F":
            return F16
        return I32 if self.compute == "32I" else at_least_f32(*self.dtypes)


def parse_precision(precision: object) -> Precision:
    """Normalises the many spellings of `precision`. `None` reads JAX's default precision."""
    if precision is None:
        precision = jax.default_matmul_precision.value or "default"
    if isinstance(precision, str) and precision in Preset.__members__:
        precision = Preset.__members__[precision]
    if isinstance(precision, Preset):
        return lax.Precision.DEFAULT if precision is Preset.DEFAULT else precision
    if isinstance(precision, lax.DotAlgorithm):
        return _preset_of(precision)
    pair = precision if isinstance(precision, tuple | list) else (precision, precision)
    try:
        for_a, for_b = map(lax.Precision, pair)
    except (TypeError, ValueError):
        raise ValueError(
            f"precision is {precision!r}, which lax.dot_general does not take. Pass None, "
            '"default", "high", "highest", a lax.Precision, a pair of those, or a '
            "lax.DotAlgorithmPreset or its name."
        ) from None
    return lax.Precision(max(for_a.value, for_b.value))


def _preset_of(algorithm: lax.DotAlgorithm) -> Preset:
    lhs, rhs = (E4M3 if np.dtype(t) in FP8 else np.dtype(t) for t in algorithm[:2])
    key = (lhs, np.dtype(algorithm.accumulation_type), algorithm.num_primitive_operations)
    if lhs != rhs or key not in _ALGORITHM_PRESETS:
        raise ValueError(
            f"precision is {algorithm}, which no platform implements. Pass a lax.DotAlgorithm "
            "that matches a lax.DotAlgorithmPreset."
        )
    if lhs == E4M3 and algorithm.allow_imprecise_accumulation:
        return Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM
    return _ALGORITHM_PRESETS[key]


def under_recipe(precision: Precision) -> lax.Precision:
    """A recipe decides how its products run. A preset can only turn fast accumulation off."""
    if isinstance(precision, lax.Precision):
        return precision
    if precision in _FAST_FP8_PRESETS:
        return lax.Precision.DEFAULT
    full = _PRESET_COMPUTE.get(precision) in ("32F", "64F")
    return lax.Precision.HIGHEST if full else lax.Precision.HIGH


def for_scaled_operands(precision: Precision, dtypes: tuple[np.dtype, np.dtype]) -> Precision:
    """Replaces a float16 preset by one with at least its digits, and with float32's range.

    Scales are applied after the sum, and the unscaled sum could overflow float16.
    """
    if precision not in (Preset.F16_F16_F16, Preset.F16_F16_F32):
        return precision
    return Preset.F16_F16_F32 if can_represent(F16, dtypes[0]) else Preset.TF32_TF32_F32


def choose_arithmetic(precision: Precision, dtypes: tuple[np.dtype, np.dtype]) -> Arithmetic:
    """The arithmetic for operands that have one type, or are both FP8."""
    dtype = dtypes[0]
    if dtype == I8:
        return Arithmetic("32I", dtypes)  # It is exact, so it satisfies any precision.
    if precision in _PRESET_COMPUTE:
        compute, stored = _apply_preset(_PRESET_COMPUTE[precision], dtype)
        return Arithmetic(compute, (stored, stored))
    if dtype in (F64, C128):
        return Arithmetic("64F", dtypes)
    if dtype in (F32, C64) and precision is not lax.Precision.HIGHEST:
        return Arithmetic("32F_FAST_TF32", dtypes)
    return Arithmetic("32F", dtypes, fast_accumulation=precision in _FAST_FP8_PRESETS)


def _apply_preset(compute: Compute, dtype: np.dtype) -> tuple[Compute, np.dtype]:
    if compute == "64F":
        return compute, C128 if dtype in COMPLEX else F64
    if dtype in COMPLEX:
        return "32F_FAST_16F" if compute == "16F" else compute, C64
    if compute == "16F":
        return compute, F16
    if dtype in (*SIXTEEN_BIT, *EIGHT_BIT):
        # The FAST types are for float32 operands only. FP8 is converted to 16 bits, which is
        # exact, because the FP8 kernels accumulate in less than float32.
        return "32F", SIXTEEN_BIT_ROUNDING.get(compute, dtype if dtype in SIXTEEN_BIT else BF16)
    return compute, F32


def x64_context(precision: Precision) -> contextlib.AbstractContextManager[object]:
    """Enables 64-bit types for F64_F64_F64, which `lax.dot_general` accepts even without them."""
    return jax.enable_x64(True) if precision is Preset.F64_F64_F64 else contextlib.nullcontext()
