"""Layers as functions: `linear` and `mlp`."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._api.run import run
from jax_ltgemm._core.checks import (
    Activation,
    Description,
    as_array,
    as_operand,
    check_quantizable,
    describe,
)
from jax_ltgemm._core.dtypes import BF16, F16, F32, I32
from jax_ltgemm._core.precision import parse_precision
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._core.shapes import Shape, label_matmul
from jax_ltgemm._core.tuning import Tuning
from jax_ltgemm._fp8.recipe import Recipe, RecipeLike, parse_recipe
from jax_ltgemm._gemm.derivatives import partial_jvp
from jax_ltgemm._quantize.quantized import Quantized, check_recipe, checked


def linear(
    x: ArrayLike,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None = None,
    *,
    activation: Activation = None,
    recipe: RecipeLike = None,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`activation(x @ w + bias)`, for `x[..., K]`, `w[K, N]` and `bias[N]`.

    Args:
        w: If it is `Quantized`, it is frozen, and by default the result has the type of `x`.
        recipe: `"fp8_tensor"`, `"fp8_row"`, `"fp8_block"` or a `Recipe`, to run the product and its
            gradients in FP8. It does not change the result's type. A `Quantized` weight must have
            the recipe's tiles.

    The other arguments and the errors are those of `gemm`.
    """
    x, recipe = as_operand("x", x), parse_recipe(recipe)
    w, bias = check_layer(("x", "w", "bias"), x.shape, w, bias, recipe)
    options = {"precision": precision, "implementation": implementation, "tuning": tuning}
    description = describe_layer(
        x, w, bias, recipe, activation=activation, out_dtype=out_dtype, **options
    )
    return run(*description, out_sharding, recipe)[0]


def describe_layer(
    x: jax.Array,
    w: jax.Array | Quantized,
    bias: jax.Array | None = None,
    recipe: Recipe | None = None,
    **options: Any,
) -> Description:
    if recipe:
        check_quantizable("x", x)
    values, transposed = {"a": x, "b": w, "bias": bias}, False
    if isinstance(w, Quantized):
        values, transposed = values | {"b": w.data, "b_scale": w.scale}, w.transposed
    label = functools.partial(label_matmul, transpose_b=transposed)
    return describe(values, label, quantizes=recipe is not None, **options)


def mlp(
    x: ArrayLike,
    w1: ArrayLike | Quantized,
    b1: ArrayLike | None,
    w2: ArrayLike | Quantized,
    b2: ArrayLike | None,
    *,
    activation: Activation = "gelu",
    recipe: RecipeLike = None,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`activation(x @ w1 + b1) @ w2 + b2`, for `x[..., K]`, `w1[K, H]` and `w2[H, N]`.

    It gives what two calls of `linear` give. With GELU, 16-bit types and no recipe its backward
    pass is faster, because the activation's slope is fused into a product. `out_dtype` and
    `out_sharding` are the second layer's; the other arguments and the errors are those of `linear`.
    """
    x, recipe = as_operand("x", x), parse_recipe(recipe)
    w1, b1 = check_layer(("x", "w1", "b1"), x.shape, w1, b1, recipe)
    w2, b2 = check_layer(("x @ w1", "w2", "b2"), (*x.shape[:-1], w1.shape[1]), w2, b2, recipe)
    # Parsed now, since the derivative may be traced outside `jax.default_matmul_precision`.
    shared: dict[str, Any] = {"precision": parse_precision(precision)}
    shared |= {"implementation": implementation, "tuning": tuning}
    options = {"activation": activation, **shared}, {"out_dtype": out_dtype, **shared}
    if recipe or isinstance(w1, Quantized) or isinstance(w2, Quantized):
        options = options[0] | {"recipe": recipe}, options[1] | {"recipe": recipe}
        return _two_layers(options, out_sharding, x, w1, b1, w2, b2)

    gelu = activation is jax.nn.gelu or (isinstance(activation, str) and activation == "gelu")
    dtypes = x.dtype, w1.dtype, w2.dtype, x.dtype if out_dtype is None else out_dtype
    fused = gelu and all(dtype in (BF16, F16, F32) for dtype in dtypes)
    return (_gelu_mlp if fused else _two_layers)(options, out_sharding, x, w1, b1, w2, b2)


def check_layer(
    names: tuple[str, str, str],
    x_shape: Shape,
    w: ArrayLike | Quantized,
    bias: ArrayLike | None,
    recipe: Recipe | None,
) -> tuple[jax.Array | Quantized, jax.Array | None]:
    x_name, w_name, bias_name = names
    w = checked(w_name, w) if isinstance(w, Quantized) else as_operand(w_name, w)
    if len(w.shape) != 2 or x_shape[-1:] != w.shape[:1]:
        raise ValueError(
            f"{x_name} has shape {x_shape} and {w_name} has shape {w.shape}, but they need shapes "
            "(..., K) and (K, N). For stacked or transposed weights, use gemm."
        )
    if recipe:
        check_recipe(w_name, w, recipe)
    bias = None if bias is None else as_array(bias_name, bias)
    if bias is not None and bias.shape != w.shape[1:]:
        raise ValueError(
            f"{bias_name} has shape {bias.shape}, but needs shape {w.shape[1:]}: one entry for "
            f"each column of {w_name}."
        )
    return w, bias


def _two_layers(options: Any, out_sharding: Any, *arrays: Any) -> jax.Array:
    hidden = linear(*arrays[:3], **options[0])
    if hidden.dtype == I32:
        raise TypeError(
            "x and w1 are int8 with no bias or activation, so x @ w1 is int32, which the second "
            "layer cannot multiply. Pass a bias or an activation, or convert x to a floating type."
        )
    return linear(hidden, *arrays[3:], **options[1], out_sharding=out_sharding)


def _gelu_mlp_jvp(
    options: Any, out_sharding: Any, arrays: Sequence[Any], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    """Leaves GELU's slope to the second product, whose transpose is then cuBLASLt's DGELU."""
    live = [None if isinstance(tangent, SymbolicZero) else tangent for tangent in tangents]
    if all(tangent is None for tangent in live[:3]):
        return partial_jvp(functools.partial(_two_layers, options, out_sharding), arrays, live)

    def first(x: jax.Array, w: jax.Array, bias: jax.Array | None) -> Sequence[jax.Array]:
        problem, operands, _ = describe_layer(x, w, bias, **options[0])
        return run(dataclasses.replace(problem, aux=True), operands, None, None)

    (hidden, z), (_, dz) = partial_jvp(first, arrays[:3], live[:3])
    problem, operands, _ = describe_layer(dz, arrays[3], **options[1])
    (tangent,) = run(problem.with_more("a_gelu", like="a"), [*operands, z], None, out_sharding)

    second = functools.partial(linear, hidden, **options[1], out_sharding=out_sharding)
    if all(tangent is None for tangent in live[3:]):
        return second(*arrays[3:]), tangent
    out, more = partial_jvp(second, arrays[3:], live[3:])
    return out, tangent + more


_gelu_mlp = jax.custom_jvp(_two_layers, nondiff_argnums=(0, 1))
_gelu_mlp.defjvp(_gelu_mlp_jvp, symbolic_zeros=True)
