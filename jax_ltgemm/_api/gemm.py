"""`gemm`, the general product."""

from typing import Any

import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._api.options import check_options
from jax_ltgemm._api.product import Product, make_product
from jax_ltgemm._api.run import run
from jax_ltgemm._core.activations import ActivationLike
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.checks import as_array, as_operand, check_flags
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._core.shapes import label_matmul
from jax_ltgemm._core.tuning import Tuning


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: ActivationLike = None,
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
        c: Broadcasts to the result's shape. It has no effect if `beta` is 0, even if it holds NaN.
        bias: Of shape `(N,)`. If the result is bfloat16 or FP8, it may be rounded to bfloat16.
        activation: `"relu"`, `"gelu"` (the tanh form), `"silu"` or an elementwise function.
            `jax.nn.relu`, `jax.nn.gelu` and `jax.nn.silu` mean the same as their names. cuBLASLt
            fuses ReLU and GELU, and XLA applies the others to a float32 product. Wrap a function
            of your own in `jax.checkpoint`, and the backward pass saves only its argument.
        alpha, beta, out_scale: Python numbers, which are compiled in, or scalar arrays.
        a_scale, b_scale: A scalar, or an array of the operand's rank, oriented as the operand is
            stored. Each of its last two axes has length 1, the operand's length, or
            `ceil(length / 128)` for blocks of 128.
        transpose_a, transpose_b: The operand's last two axes are stored swapped.
        out_dtype: An operand type or int32.
            By default `jnp.matmul`'s type; bfloat16 for FP8; the other operand's type if
            only one has 8 bits; for int8, int32 if only the product is asked for and float32
            otherwise. Casts to FP8 and integers round to nearest even and saturate. A formula
            that has only integers wraps around in int32, as JAX's integer arithmetic does.
        precision: As for `lax.dot_general`, so float32 uses TF32 unless this is `"highest"`. FP8
            accumulates precisely unless this is `ANY_F8_ANY_F8_F32_FAST_ACCUM`.
        return_amax: Also return `max(abs(y))`, a float32 scalar taken before `out_scale`. It is 0
            if `y` is empty, and NaN if `y` holds one.
        out_sharding: As for `lax.dot_general`.
        implementation: `None` chooses by fixed rules, which `explain` shows. `"cublaslt"` insists
            on cuBLASLt, `"cuda"` on cuBLASLt or a kernel of this library, and `"xla"` on plain JAX.
        tuning: How cuBLASLt's algorithm is chosen. See `Tuning`.

    Returns:
        `out`, or `(out, amax)` with `return_amax`.

    Raises:
        ValueError, TypeError: While tracing, for a wrong shape, type or option, or an axis other
            than the rows with a length of 2**31 or more.
        ValueError: While lowering, if `implementation` or `tuning.algorithm` cannot be met.
    """
    results = run(gemm_product(**locals()))  # The only locals here are the arguments.
    return tuple(results) if return_amax else results[0]


def gemm_product(*, transpose_a: bool, transpose_b: bool, **arguments: Any) -> Product:
    """Checks `gemm`'s arguments, all of which are given by name, and labels the arrays."""
    check_flags(transpose_a=transpose_a, transpose_b=transpose_b)
    arrays = {name: as_operand(name, arguments.pop(name)) for name in ("a", "b")}
    for name in ("c", "bias"):
        if (addend := arguments.pop(name)) is not None:
            arrays[name] = as_array(name, addend)
    numbers: dict[str, complex] = {}
    for name in ("alpha", "beta", "a_scale", "b_scale", "out_scale"):
        factor = arguments.pop(name)
        if isinstance(factor, int | float | complex | np.number):
            numbers[name] = complex(factor) if np.iscomplexobj(factor) else float(factor.real)
        elif factor is not None or name in ("alpha", "beta"):
            arrays[name] = as_array(name, factor, "a number or an array")

    shapes = {name: array.shape for name, array in arrays.items()}
    axes, out_axes = label_matmul(shapes, transpose_a, transpose_b)
    operands = {name: Labelled(array, axes[name]) for name, array in arrays.items()}
    return make_product(operands, out_axes, check_options(**arguments), numbers)
