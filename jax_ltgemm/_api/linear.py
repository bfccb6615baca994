"""`linear`, and the checked `Layer` that the MLPs are also made of."""

from typing import NamedTuple

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._api.deferred import deferrable
from jax_ltgemm._api.options import Options, check_options
from jax_ltgemm._api.product import Product, make_product
from jax_ltgemm._api.run import run
from jax_ltgemm._core.activations import ActivationLike
from jax_ltgemm._core.axes import Labelled, batch_labels
from jax_ltgemm._core.checks import as_array, as_operand, check_quantizable
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._core.shapes import Shape
from jax_ltgemm._core.tuning import Tuning
from jax_ltgemm._fp8.recipe import RecipeLike, check_weight
from jax_ltgemm._quantize.frozen import Frozen, Weight, as_weight, with_weight


@deferrable("w")
def linear(
    x: ArrayLike,
    w: ArrayLike | Frozen,
    bias: ArrayLike | None = None,
    *,
    activation: ActivationLike = None,
    recipe: RecipeLike = None,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`activation(x @ w + bias)`, for `x[..., K]`, `w[K, N]` and `bias[N]`.

    Args:
        w: If it is frozen (a `Quantized`, a `Packed` or a leaf from `quantize_weights`), it gets no
            gradient, and by default the result has the type of `x`.
        recipe: `"fp8_tensor"`, `"fp8_row"`, `"fp8_block"` or a `Recipe`, to run the product and its
            gradients in FP8. It does not change the result's type, and `precision` can then only
            turn fast accumulation off. Only first derivatives exist. A `Quantized` weight must have
            the recipe's scales or, under `"fp8_row"`, a single one. A `Packed` one takes no recipe.
            With a frozen weight and up to 32 rows, a 16-bit `x` is not quantised.

    The other arguments and the errors are those of `gemm`.
    """
    options = check_options(
        activation, recipe, out_dtype, precision, out_sharding, implementation, tuning
    )
    x = check_input(x, options)
    return apply_layer(x, check_layer(x.shape, w, bias, options), options)


class Layer(NamedTuple):
    """A weight and a bias whose types and shapes have been checked."""

    weight: Weight
    bias: jax.Array | None = None


def check_input(x: ArrayLike, options: Options) -> jax.Array:
    x = as_operand("x", x)
    if options.recipe:
        check_quantizable("x", x)
    return x


def check_layer(
    x_shape: Shape,
    w: ArrayLike | Frozen,
    bias: ArrayLike | None,
    options: Options,
    *,
    x_name: str = "x",
    w_name: str = "w",
    bias_name: str = "bias",
) -> Layer:
    """The names are what errors call the input, the weight and the bias."""
    w = as_weight(w_name, w)
    if len(w.shape) != 2 or x_shape[-1:] != w.shape[:1]:
        raise ValueError(
            f"{x_name} has shape {x_shape} and {w_name} has shape {w.shape}, but they need shapes "
            "(..., K) and (K, N). Transpose or index the weight, or use einsum."
        )
    if options.recipe:
        check_weight(w_name, w, options.recipe)
    bias = None if bias is None else as_array(bias_name, bias)
    if bias is not None and bias.shape != w.shape[1:]:
        raise ValueError(
            f"{bias_name} has shape {bias.shape}, but needs shape {w.shape[1:]}: one entry for "
            f"each column of {w_name}."
        )
    return Layer(w, bias)


def layer_product(x: jax.Array, layer: Layer, options: Options) -> Product:
    rows = batch_labels(x.ndim - 2) + "m" if x.ndim > 1 else ""
    operands = dict(with_weight(Labelled(x, rows + "k"), layer.weight, "kn"))
    if layer.bias is not None:
        operands["bias"] = Labelled(layer.bias, "n")
    return make_product(operands, rows + "n", options)


def apply_layer(x: jax.Array, layer: Layer, options: Options) -> jax.Array:
    return run(layer_product(x, layer, options))[0]
