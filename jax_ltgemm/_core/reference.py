"""The definition of `gemm` in plain JAX. It also finishes whatever cuBLASLt leaves unfused."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._core.axes import Labelled, Sizes
from jax_ltgemm._core.dtypes import (
    BF16,
    COMPLEX,
    F16,
    F32,
    F64,
    FP8,
    I8,
    I32,
    saturating_cast,
    widen,
)
from jax_ltgemm._core.precision import FP8_PRESETS, SIXTEEN_BIT_ROUNDING, Compute, Preset
from jax_ltgemm._core.problem import FACTORS, Operands, Problem, sizes_of

ACTIVATIONS = {"relu": jax.nn.relu, "gelu": jax.nn.gelu}
# Beyond this magnitude, GELU's derivative is exactly 0 or 1 even in float64.
_GELU_IS_FLAT = 30.0
_FLOAT16_MAX = 65504.0

# With `gelu_slope` as its derivative, since JAX's own is NaN for huge arguments.
gelu = jax.custom_jvp(lambda z: jax.nn.gelu(z))
gelu.defjvps(lambda tangent, _, z: tangent * gelu_slope(z))


def evaluate(problem: Problem, operands: Operands, out_sharding: Any = None) -> list[jax.Array]:
    """The problem's results."""
    problem, operands = dequantize(problem, apply_a_gelu(operands))
    return finish(problem, _multiply(problem, operands, out_sharding), operands)


def gelu_slope(z: jax.Array) -> jax.Array:
    """The tanh form is `z * sigmoid(u)`. Spelled so, its slope loses no digits in the tails."""
    if z.dtype not in COMPLEX:
        z = jnp.clip(z, -_GELU_IS_FLAT, _GELU_IS_FLAT)
    c = math.sqrt(8 / math.pi)
    u, du = c * z * (1 + 0.044715 * z**2), c * (1 + 3 * 0.044715 * z**2)
    return lax.logistic(u) + lax.logistic(u) * lax.logistic(-u) * z * du


def apply_a_gelu(operands: Operands) -> Operands:
    """The same operands, with GELU's slope at `a_gelu` multiplied into `a`."""
    if "a_gelu" not in operands:
        return operands
    sizes, operands = sizes_of(operands), dict(operands)
    a, z = operands["a"], operands.pop("a_gelu")
    slope = Labelled(gelu_slope(z.array.astype(widen(z.array.dtype))), z.axes)
    product = times(a, slope, widen(a.array.dtype, z.array.dtype), sizes)
    return operands | {"a": Labelled(product.array.astype(a.array.dtype), product.axes)}


def times(data: Labelled, factor: Labelled, dtype: np.dtype, sizes: Sizes) -> Labelled:
    axes = "".join(label for label in factor.labels.lower() if label not in data.axes) + data.labels
    x, y = (each.spread(axes, sizes).astype(dtype) for each in (data, factor))
    return Labelled(x * y, axes)


def scaled_along_k(operands: Operands) -> list[str]:
    """Which of `a` and `b` have a scale that cannot be applied after the product."""
    scales = {name: operands.get(f"{name}_scale") for name in "ab"}
    return [name for name, scale in scales.items() if scale and "k" in scale.varies]


def dequantize(problem: Problem, operands: Operands) -> tuple[Problem, Operands]:
    """The same problem, with the scales that vary along K multiplied into their operands."""
    names = scaled_along_k(operands)
    if not names:
        return problem, operands
    sizes, wide, operands = sizes_of(operands), widen(*problem.dtypes), dict(operands)
    for name in names:
        operands[name] = times(operands[name], operands.pop(f"{name}_scale"), wide, sizes)

    precision = problem.precision
    if problem.dtypes[0] != wide and precision in (lax.Precision.DEFAULT, *FP8_PRESETS):
        # Narrow operands multiply exactly, so TF32 is used only where the result cannot show it.
        coarse = problem.out_dtype in (BF16, *FP8) and problem.amax_axes is None
        precision = lax.Precision.HIGH if coarse else lax.Precision.HIGHEST
    return dataclasses.replace(problem, dtypes=(wide, wide), precision=precision), operands


def _multiply(problem: Problem, operands: Operands, out_sharding: Any) -> Labelled:
    arithmetic, sizes = problem.arithmetic, sizes_of(operands)
    a_axes, b_axes = operands["a"].labels, operands["b"].labels
    a = operands["a"].spread(a_axes, sizes).astype(arithmetic.dtypes[0])
    b = operands["b"].spread(b_axes, sizes).astype(arithmetic.dtypes[1])

    precision = lax.Precision.HIGHEST
    if a.dtype in FP8:
        a, b = a.astype(BF16), b.astype(BF16)
    elif isinstance(problem.precision, Preset):
        a, b = _round(a, arithmetic.compute), _round(b, arithmetic.compute)
        if arithmetic.compute == "32F_FAST_TF32":
            precision = lax.Precision.HIGH
    else:
        precision = problem.precision

    axes = "".join(label for label in problem.out_axes if label in a_axes + b_axes)
    dot = functools.partial(
        jnp.einsum,
        f"{a_axes},{b_axes}->{axes}",
        precision=precision,
        preferred_element_type=I32 if arithmetic.compute == "32I" else widen(a.dtype),
        out_sharding=out_sharding,
    )
    if a.dtype == BF16:
        # XLA's CPU back end refuses bfloat16 x bfloat16 = float32 in some layouts.
        product = lax.platform_dependent(
            a, b, cpu=lambda a, b: dot(a.astype(F32), b.astype(F32)), default=dot
        )
    elif a.dtype == I8:
        # XLA's int8 kernel for GPUs can give wrong sums. Its int32 one is right, though slow.
        product = lax.platform_dependent(
            a,
            b,
            cuda=lambda a, b: dot(*lax.optimization_barrier((a.astype(I32), b.astype(I32)))),
            default=dot,
        )
    else:
        product = dot(a, b)
    return Labelled(product.astype(F16) if arithmetic.compute == "16F" else product, axes)


def _round(x: jax.Array, compute: Compute) -> jax.Array:
    """Rounds an operand as the tensor cores do under this compute type."""
    if x.dtype in COMPLEX:
        parts = (_round(part, compute).astype(part.dtype) for part in (x.real, x.imag))
        return lax.complex(*parts)
    if compute == "32F_FAST_TF32":
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)
    return x.astype(SIXTEEN_BIT_ROUNDING.get(compute, x.dtype))


def finish(problem: Problem, product: Labelled, operands: Operands) -> list[jax.Array]:
    """Applies everything in `operands` but `a` and `b` to their bare product."""
    sizes, wide = sizes_of(operands), problem.epilogue_dtype

    def spread(operand: Labelled) -> jax.Array:
        return operand.spread(problem.out_axes, sizes).astype(wide)

    def addend(name: str) -> jax.Array:
        return cast_addend(problem, operands[name].spread(problem.out_axes, sizes), wide)

    def scale(x: jax.Array, host: complex, *names: str) -> jax.Array:
        for name in names:
            if name in operands:
                x = x * spread(operands[name])
        return x if host == 1 else x * np.asarray(host, wide)

    y = scale(spread(product), problem.alpha, *FACTORS)
    if "c" in operands:
        c = addend("c")
        if "beta" in operands:
            # As in BLAS, a beta of 0 hides NaN and infinity in c.
            c = jnp.where((spread(operands["beta"]) != 0) | jnp.isfinite(c), c, 0)
        y = y + scale(c, problem.beta, "beta")
    if "bias" in operands:
        y = y + addend("bias")
    if "out_gelu" in operands:
        y = y * gelu_slope(spread(operands["out_gelu"]))
    z = y
    if problem.activation:
        y = gelu(z) if problem.activation == "gelu" else jax.nn.relu(z)

    results = [saturating_cast(scale(y, problem.out_scale, "out_scale"), problem.out_dtype)]
    if problem.amax_axes is not None:
        within = [i for i, label in enumerate(problem.out_axes) if label not in problem.amax_axes]
        # A mapped out_scale gives the result an axis that y lacks.
        results.append(amax(jnp.broadcast_to(y, results[0].shape), within))
    if problem.aux:
        # cuBLASLt's kernel for GELU's derivative gives NaN for huge arguments.
        z = z if wide in COMPLEX else jnp.clip(z, -_FLOAT16_MAX, _FLOAT16_MAX)
        results.append(z.astype(problem.out_dtype))
    return results


def cast_addend(problem: Problem, addend: jax.Array, dtype: np.dtype) -> jax.Array:
    """Casts `c` or the bias. Before GELU a huge mask stays finite, as GELU of -inf is NaN."""
    narrows = addend.dtype in (F32, F64) and addend.dtype.itemsize > dtype.itemsize
    if problem.activation == "gelu" and narrows:
        lowest = float(jnp.finfo(dtype).min)
        addend = jnp.where((addend < lowest) & jnp.isfinite(addend), lowest, addend)
    return addend.astype(dtype)


def expose_to_checkify(result: jax.Array) -> jax.Array:
    """`checkify` looks for NaN only after JAX's own primitives, so one of those reads the result.

    Nothing uses what that gives, so it is dropped before lowering unless `checkify` adds its test.
    """
    if jnp.issubdtype(result.dtype, jnp.inexact):
        lax.mul(lax.stop_gradient(result), np.ones((), result.dtype))
    return result


def amax(y: jax.Array, axes: list[int] | None = None) -> jax.Array:
    """The largest magnitude as float32: 0 if `y` is empty, NaN if it holds one."""
    magnitudes = jnp.abs(lax.stop_gradient(y).astype(widen(y.dtype))).astype(F32)
    # By their bits, because XLA's maximum of floats can lose a NaN.
    return jnp.max(magnitudes.view(I32) & 0x7FFFFFFF, axes, initial=0).view(F32)
