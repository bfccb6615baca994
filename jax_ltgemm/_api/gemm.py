"""`gemm`, the library's one verb."""

import functools
from collections.abc import Mapping
from typing import Any

from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._api.run import run
from jax_ltgemm._core.checks import Activation, Description, check_flags, describe
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._core.shapes import label_matmul
from jax_ltgemm._core.tuning import Tuning

# The arguments that are arrays or numbers.
VALUES = ("a", "b", "c", "bias", "alpha", "beta", "a_scale", "b_scale", "out_scale")


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: Activation = None,
    alpha: ArrayLike = 1.0,
    beta: ArrayLike = 1.0,
    a_scale: ArrayLike | None = None,
    b_scale: ArrayLike | None = None,
    out_scale: ArrayLike | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    return_amax: bool = False,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
    tuning: Tuning | None = None,
) -> Any:
    """A matrix product with scales, bias and activation: in cuBLASLt on NVIDIA GPUs, else in JAX.

    ::

        y   = activation(alpha * (a * a_scale) @ (b * b_scale) + beta * c + bias)
        out = cast(out_scale * y)

    Everything around the product is computed in float32 or wider and cast once. Every
    floating argument has derivatives, forward and reverse, to any order.

    Args:
        a, b: Shaped as for `jnp.matmul`. float64, float32, bfloat16, float16, complex64,
            complex128, float8_e4m3fn, float8_e5m2 or int8.
        c: Broadcasts to the result. It has no effect if `beta` is 0, even if it holds NaN.
        bias: Of shape `(N,)`. A float32 bias may be rounded to 16 bits if the result is no wider.
        activation: `"relu"`, `"gelu"` (the tanh form) or an elementwise function. The strings,
            `jax.nn.relu` and `jax.nn.gelu` are fused; other functions run after the product.
        alpha, beta, out_scale: Python numbers, which are compiled in, or scalar arrays.
        a_scale, b_scale: A scalar, or an array of the operand's rank, oriented as the operand is
            stored. Each of its last two axes has length 1, the operand's length, or
            `ceil(length / 128)` for blocks of 128.
        transpose_a, transpose_b: The operand's last two axes are stored swapped.
        out_dtype: By default `jnp.matmul`'s type; bfloat16 for FP8; the wide type for wide x 8-bit;
            for int8, int32 if only the product is asked for and float32 otherwise. Casts to FP8
            and integers round to nearest even and saturate.
        precision: As for `lax.dot_general`, so float32 uses TF32 unless this is `"highest"`. FP8
            accumulates precisely unless this is `ANY_F8_ANY_F8_F32_FAST_ACCUM`.
        return_amax: Also return `max(abs(y))`, a float32 scalar taken before `out_scale`.
        out_sharding: As for `lax.dot_general`.
        implementation: `"cublaslt"` or `"xla"` to insist on one. `None` uses cuBLASLt wherever it
            has a kernel.
        tuning: How cuBLASLt's algorithm is chosen. See `Tuning`.

    Returns:
        `out`, or `(out, amax)` with `return_amax`.

    Raises:
        ValueError, TypeError: While tracing, for a wrong shape, type or option.
        ValueError: While lowering, if `implementation="cublaslt"` or `tuning.algorithm` cannot
            be met.
    """
    values = (a, b, c, bias, alpha, beta, a_scale, b_scale, out_scale)
    description = describe_gemm(
        dict(zip(VALUES, values, strict=True)),
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        activation=activation,
        out_dtype=out_dtype,
        precision=precision,
        return_amax=return_amax,
        implementation=implementation,
        tuning=tuning,
    )
    results = run(*description, out_sharding)
    return tuple(results) if return_amax else results[0]


def describe_gemm(
    values: Mapping[str, Any], *, transpose_a: bool, transpose_b: bool, **options: Any
) -> Description:
    check_flags(
        transpose_a=transpose_a, transpose_b=transpose_b, return_amax=options["return_amax"]
    )
    label = functools.partial(label_matmul, transpose_a=transpose_a, transpose_b=transpose_b)
    return describe(values, label, **options)
