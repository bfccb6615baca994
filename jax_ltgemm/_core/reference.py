"""The definition of `gemm` in plain JAX. It also applies whatever a back end leaves unfused."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import max_dim

from jax_ltgemm._core.activations import gated
from jax_ltgemm._core.axes import Labelled, Sizes, flat_size
from jax_ltgemm._core.dtypes import (
    BF16,
    COMPLEX,
    F16,
    F32,
    F64,
    FLOAT16_MAX,
    FP8,
    I8,
    I32,
    at_least_f32,
    saturating_cast,
)
from jax_ltgemm._core.precision import FP8_PRESETS, SIXTEEN_BIT_ROUNDING, Compute, Preset
from jax_ltgemm._core.problem import (
    FACTORS,
    Evaluate,
    Operands,
    Problem,
    contracted,
    sizes_of,
    without,
)
from jax_ltgemm._core.weight import CodedWeight, weight_of

_LONGEST_INT8_SUM = (2**31 - 1) // 128**2


def gemm(problem: Problem, operands: Operands, out_sharding: Any = None) -> list[jax.Array]:
    """Computes the problem's results."""
    if "b_gate" in operands:
        return with_gate_unfused(
            functools.partial(gemm, out_sharding=out_sharding), problem, operands
        )
    problem, operands = dequantize(problem, apply_input_derivative(problem, operands))
    return apply_epilogue(problem, _multiply(problem, operands, out_sharding), operands)


def with_gate_unfused(multiply: Evaluate, problem: Problem, operands: Operands) -> list[jax.Array]:
    """Computes the result of a problem that has `b_gate` from two plain products."""
    plain, others = (
        dataclasses.replace(problem, hidden_activation=None),
        without(operands, "b_gate"),
    )
    up, gate = (multiply(plain, {**others, "b": operands[name]})[0] for name in ("b", "b_gate"))
    return [_gate(problem.hidden_activation, up, gate)]


# The checkpoint makes the backward pass save the projections, and no float32 values.
_gate = jax.jit(jax.checkpoint(gated, static_argnums=0, prevent_cse=False), static_argnums=0)


def apply_input_derivative(problem: Problem, operands: Operands) -> Operands:
    """Removes `a_preactivation`, and multiplies `a` by the hidden activation's derivative there."""
    if "a_preactivation" not in operands:
        return operands
    assert problem.hidden_activation
    sizes, operands = sizes_of(operands), dict(operands)
    a, z = operands["a"], operands.pop("a_preactivation")
    axes = _joint_axes(a, z)
    product = problem.hidden_activation.times_derivative(*(x.arrange(axes, sizes) for x in (a, z)))
    return operands | {"a": Labelled(product, axes)}


def apply_scale(data: Labelled, scale: Labelled, dtype: np.dtype, sizes: Sizes) -> Labelled:
    """Multiplies the two elementwise, in `dtype`."""
    axes = _joint_axes(data, scale)
    x, y = (each.arrange(axes, sizes).astype(dtype) for each in (data, scale))
    return Labelled(x * y, axes)


def _joint_axes(data: Labelled, *factors: Labelled) -> str:
    """The data's axes, after any that only a factor has because `vmap` maps it alone."""
    labels = dict.fromkeys(x for factor in factors for x in factor.labels.lower())
    return "".join(x for x in labels if x not in data.axes) + data.labels


def scaled_along_k(problem: Problem, operands: Operands) -> list[str]:
    """Which of `a` and `b` have a scale that varies along a contracted axis.

    Such a scale cannot be applied after the product. That of a packed weight never is.
    """
    k_axes = set(contracted(operands, problem.out_axes))
    scales = {name: operands.get(f"{name}_scale") for name in "ab"}
    return [
        name
        for name, scale in scales.items()
        if scale and (k_axes & scale.varies or operands[name].packing)
    ]


def int32_may_overflow(problem: Problem, operands: Operands, shards_of_k: int = 1) -> bool:
    """Whether this is an int8 product whose K is, or could be, too long for sums in int32."""
    if problem.arithmetic.compute != "32I" or scaled_along_k(problem, operands):
        return False
    k = flat_size(contracted(operands, problem.out_axes), sizes_of(operands)) * shards_of_k
    return max_dim(k, _LONGEST_INT8_SUM) != _LONGEST_INT8_SUM


def widen(weight: CodedWeight, dtype: np.dtype) -> CodedWeight:
    """The values that the weight stands for, rounded to `dtype`, as a weight with no scale."""
    parts, wide = weight.as_operands(), at_least_f32(dtype)
    sizes, axes = sizes_of(parts), _joint_axes(*parts.values())
    values = weight.codes.arrange(axes, sizes).astype(wide)
    if weight.zero:
        values -= weight.zero.arrange(axes, sizes).astype(wide)
    for scale in filter(None, [weight.scale, weight.factor]):
        values *= scale.arrange(axes, sizes).astype(wide)
    return CodedWeight(Labelled(values.astype(dtype), axes))


def dequantize(problem: Problem, operands: Operands) -> tuple[Problem, Operands]:
    """The same problem, with the scales that vary along K multiplied into their operands."""
    names = scaled_along_k(problem, operands)
    if not names:
        return problem, operands
    sizes, dtype, operands = sizes_of(operands), at_least_f32(*problem.dtypes), dict(operands)
    if "a" in names:
        operands["a"] = apply_scale(operands["a"], operands.pop("a_scale"), dtype, sizes)
    if "b" in names:
        operands = widen(weight_of(operands), dtype).put_in(operands)

    precision = problem.precision
    if problem.dtypes[0] != dtype and precision in (lax.Precision.DEFAULT, *FP8_PRESETS):
        # The caller expects the accuracy of 8- or 16-bit operands, which multiply exactly. So we
        # allow TF32 only if the result's type is too coarse to show the difference.
        coarse = problem.out_dtype in (BF16, *FP8) and problem.amax_axes is None
        precision = lax.Precision.HIGH if coarse else lax.Precision.HIGHEST
    return dataclasses.replace(problem, dtypes=(dtype, dtype), precision=precision), operands


def _multiply(problem: Problem, operands: Operands, out_sharding: Any) -> Labelled:
    arithmetic, sizes = problem.arithmetic, sizes_of(operands)
    a_axes, b_axes = operands["a"].labels, operands["b"].labels
    a = operands["a"].arrange(a_axes, sizes).astype(arithmetic.dtypes[0])
    b = operands["b"].arrange(b_axes, sizes).astype(arithmetic.dtypes[1])

    precision = lax.Precision.HIGHEST
    if a.dtype in FP8:
        a, b = a.astype(BF16), b.astype(BF16)
    elif problem.epilogue_dtype != I32 and int32_may_overflow(problem, operands):
        a, b = a.astype(F32), b.astype(F32)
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
        preferred_element_type=I32 if a.dtype == I8 else at_least_f32(a.dtype),
        out_sharding=out_sharding,
    )
    if a.dtype in (BF16, F16, F32, F64):
        product = lax.platform_dependent(a, b, cpu=functools.partial(_on_the_cpu, dot), default=dot)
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


def _on_the_cpu(dot: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """Avoids two faults of XLA's CPU back end.

    It refuses bfloat16 x bfloat16 = float32 in some layouts. And in JAX 0.10.2 and 0.11.2, it gives
    garbage if it fuses a constant operand, the product and a sum. It does not fuse across a
    rounding, even one that changes nothing.
    """
    wide = jnp.finfo(at_least_f32(a.dtype))
    product = dot(a.astype(wide.dtype), b.astype(wide.dtype))
    return lax.reduce_precision(product, wide.nexp, wide.nmant)


def _round(x: jax.Array, compute: Compute) -> jax.Array:
    """Rounds an operand as the tensor cores do under this compute type."""
    if x.dtype in COMPLEX:
        parts = (_round(part, compute).astype(part.dtype) for part in (x.real, x.imag))
        return lax.complex(*parts)
    if compute == "32F_FAST_TF32":
        return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=10)
    return x.astype(SIXTEEN_BIT_ROUNDING.get(compute, x.dtype))


def apply_epilogue(problem: Problem, product: Labelled, operands: Operands) -> list[jax.Array]:
    """Gives the problem's results from the bare product, applying every operand but `a` and `b`."""
    sizes, dtype = sizes_of(operands), problem.epilogue_dtype

    def like_result(operand: Labelled) -> jax.Array:
        return operand.arrange(problem.out_axes, sizes).astype(dtype)

    def addend(name: str) -> jax.Array:
        return cast_addend(problem, operands[name].arrange(problem.out_axes, sizes), dtype)

    def scale(x: jax.Array, number: complex, *names: str) -> jax.Array:
        for name in names:
            if name in operands:
                x = x * like_result(operands[name])
        return x if number == 1 else x * np.asarray(number, dtype)

    z = scale(like_result(product), problem.alpha, *FACTORS)
    if "c" in operands:
        c = addend("c")
        if "beta" in operands:
            # As in BLAS, a beta of 0 hides NaN and infinity in c.
            c = jnp.where((like_result(operands["beta"]) != 0) | jnp.isfinite(c), c, 0)
        z = z + scale(c, problem.beta, "beta")
    if "bias" in operands:
        z = z + addend("bias")
    if "out_preactivation" in operands:
        assert problem.hidden_activation
        z = problem.hidden_activation.times_derivative(
            z, like_result(operands["out_preactivation"])
        )
    y = problem.activation(z) if problem.activation else z

    results = [saturating_cast(scale(y, problem.out_scale, "out_scale"), problem.out_dtype)]
    if problem.amax_axes is not None:
        within = [i for i, label in enumerate(problem.out_axes) if label not in problem.amax_axes]
        # If `vmap` maps out_scale alone, the result has an axis that y lacks.
        results.append(amax(jnp.broadcast_to(y, results[0].shape), within))
    if problem.returns_preactivation:
        # cuBLASLt's kernel for GELU's derivative gives NaN for huge arguments. The upper bound is
        # as high as it may be, because a checkpoint recomputes the result from this value.
        if problem.activation and problem.activation.cublaslt_derivative and dtype not in COMPLEX:
            z = jnp.clip(z, -FLOAT16_MAX, FLOAT16_MAX if problem.out_dtype == F16 else 2.0**40)
        results.append(z.astype(problem.out_dtype))
    return results


def cast_addend(problem: Problem, addend: jax.Array, dtype: np.dtype) -> jax.Array:
    """Casts `c` or the bias. A huge mask stays finite, because GELU and SiLU of -inf are NaN."""
    narrows = addend.dtype in (F32, F64) and addend.dtype.itemsize > dtype.itemsize
    if problem.activation and narrows:
        lowest = float(jnp.finfo(dtype).min)
        addend = jnp.where((addend < lowest) & jnp.isfinite(addend), lowest, addend)
    return addend.astype(dtype)


def expose_to_checkify(result: jax.Array) -> jax.Array:
    """Lets `checkify` test the result for NaN, which it does only after JAX's own primitives.

    The multiplication is dead code, and is dropped unless `checkify` adds its test.
    """
    if jnp.issubdtype(result.dtype, jnp.inexact):
        lax.mul(lax.stop_gradient(result), np.ones((), result.dtype))
    return result


def amax(y: jax.Array, axes: list[int] | None = None) -> jax.Array:
    """The largest magnitude as float32: 0 if `y` is empty, NaN if it holds one."""
    magnitudes = jnp.abs(lax.stop_gradient(y).astype(at_least_f32(y.dtype))).astype(F32)
    # We compare bit patterns, because XLA's maximum of floats can lose a NaN.
    return jnp.max(magnitudes.view(I32) & 0x7FFFFFFF, axes, initial=0).view(F32)
