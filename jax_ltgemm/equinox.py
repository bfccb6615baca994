"""Equinox: a `Linear` that runs in cuBLASLt."""

from typing import Any, Literal

import jax
import jax.numpy as jnp

from jax_ltgemm._api.dot_general import contract
from jax_ltgemm._api.options import check_options
from jax_ltgemm._core.activations import ActivationLike, parse_activation
from jax_ltgemm._fp8.recipe import Recipe, RecipeLike, parse_recipe
from jax_ltgemm._quantize.frozen import Frozen

try:
    import equinox as eqx
except ModuleNotFoundError as error:
    raise ImportError(
        'jax_ltgemm.equinox needs Equinox: pip install "jax_ltgemm[equinox]"'
    ) from error

__all__ = ["Linear"]


class Linear(eqx.nn.Linear):
    """`equinox.nn.Linear` with the bias and an activation fused into the product.

    It has the same arguments, leaves and initial values. It too takes one vector, and `jax.vmap`
    makes one matrix product of many. Its `weight` may be replaced by a `Quantized` or a `Packed` of
    the same shape.

    Args:
        activation: Applied to the result, as for `jax_ltgemm.gemm`. It is static, so it cannot have
            parameters to train.
        recipe: Runs the product in FP8, as for `jax_ltgemm.linear`. Each vector has its own scales.
    """

    activation: ActivationLike = eqx.field(static=True)
    recipe: Recipe | None = eqx.field(static=True)

    def __init__(
        self,
        in_features: int | Literal["scalar"],
        out_features: int | Literal["scalar"],
        use_bias: bool = True,
        dtype: Any = None,
        *,
        key: jax.Array,
        activation: ActivationLike = None,
        recipe: RecipeLike = None,
    ) -> None:
        parse_activation(activation)
        super().__init__(in_features, out_features, use_bias, dtype, key=key)
        self.activation, self.recipe = activation, parse_recipe(recipe)

    def __call__(self, x: jax.Array, *, key: jax.Array | None = None) -> jax.Array:
        """Applies the layer to one example. `key` is ignored, as in Equinox."""
        shape = () if self.in_features == "scalar" else self.weight.shape[-1:]
        if jnp.shape(x) != shape:
            raise ValueError(
                f"x has shape {jnp.shape(x)}, but the layer takes {shape}. For a batch, use "
                "jax.vmap."
            )
        dtype = jnp.result_type(x, x if isinstance(self.weight, Frozen) else self.weight)
        out_dtype = dtype if self.bias is None else jnp.result_type(dtype, self.bias)
        options = check_options(activation=self.activation, recipe=self.recipe, out_dtype=out_dtype)
        x = jnp.asarray(x, dtype).reshape(shape or (1,))
        y = contract(x, self.weight, (((0,), (1,)), ((), ())), self.bias, options)
        return y.reshape(()) if self.out_features == "scalar" else y
