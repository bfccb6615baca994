"""`mlp` and `gated_mlp`: layers whose activation is fused into the products on both sides of it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._api.custom_activation import apply_function, saving_little
from jax_ltgemm._api.deferred import deferrable
from jax_ltgemm._api.joint import can_join_gate, make_joint, run_joint
from jax_ltgemm._api.linear import Layer, apply_layer, check_input, check_layer, layer_product
from jax_ltgemm._api.options import Options, check_options
from jax_ltgemm._api.product import Product
from jax_ltgemm._api.run import run
from jax_ltgemm._core.activations import Activation, ActivationLike, Elementwise, gated
from jax_ltgemm._core.dtypes import BF16, F16, F32, I32, SIXTEEN_BIT, as_weakly_typed
from jax_ltgemm._core.problem import Implementation, subset
from jax_ltgemm._core.tuning import Tuning
from jax_ltgemm._fp8.recipe import RecipeLike
from jax_ltgemm._gemm.derivatives import is_zero, jvp_of_nonzero
from jax_ltgemm._quantize.frozen import Frozen, Weight

# They build the two products of an MLP from their inputs. The second also takes the hidden array.
_First = Callable[[Any], Product]
_Second = Callable[[jax.Array, Any], Product]


@deferrable("w1", "w2")
def mlp(
    x: ArrayLike,
    w1: ArrayLike | Frozen,
    b1: ArrayLike | None,
    w2: ArrayLike | Frozen,
    b2: ArrayLike | None,
    *,
    activation: ActivationLike = "gelu",
    recipe: RecipeLike = None,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`activation(x @ w1 + b1) @ w2 + b2`, for `x[..., K]`, `w1[K, H]` and `w2[H, N]`.

    It gives what two calls of `linear` give, and either bias may be `None`. With GELU, 16-bit
    types, no recipe and H a multiple of 8, its backward pass is faster, because the activation's
    derivative is fused into a product.

    `out_dtype` and `out_sharding` are the second layer's. The other arguments and the errors are
    those of `linear`.
    """
    options = check_options(
        activation, recipe, out_dtype, precision, out_sharding, implementation, tuning
    )
    x = check_input(x, options)
    first = check_layer(x.shape, w1, b1, options, w_name="w1", bias_name="b1")
    hidden_shape = *x.shape[:-1], first.weight.shape[1]
    second = check_layer(
        hidden_shape, w2, b2, options, x_name="x @ w1", w_name="w2", bias_name="b2"
    )
    if not can_fuse_derivative(options, x, first.weight, second.weight):
        return _two_layers(options, x, first, second)
    return with_fused_derivative(
        lambda inputs: layer_product(inputs[0], inputs[1], options.for_hidden_layer()),
        lambda hidden, layer: layer_product(hidden, layer, options.without_activation()),
        (x, first),
        second,
    )


def _two_layers(options: Options, x: jax.Array, first: Layer, second: Layer) -> jax.Array:
    hidden = apply_layer(x, first, options.for_hidden_layer())
    if hidden.dtype == I32:
        raise TypeError(
            "x and w1 are int8 with no bias or activation, so x @ w1 is int32, which the second "
            "layer cannot multiply. Pass a bias or an activation, or convert x to a floating type."
        )
    return apply_layer(hidden, second, options.without_activation())


def can_fuse_derivative(options: Options, *arrays: Any) -> bool:
    """`options` are those of the first layer, and `arrays` the input and the two weights."""
    activation, dtypes = options.activation, (BF16, F16, F32)
    return (
        isinstance(activation, Activation)
        and activation.cublaslt_derivative is not None
        and options.recipe is None
        and (options.out_dtype is None or options.out_dtype in dtypes)
        and all(not isinstance(each, Frozen) and each.dtype in dtypes for each in arrays)
    )


def _in_turn(first: _First, second: _Second, first_inputs: Any, second_inputs: Any) -> jax.Array:
    return run(second(run(first(first_inputs))[0], second_inputs))[0]


with_fused_derivative = jax.custom_jvp(_in_turn, nondiff_argnums=(0, 1))


@functools.partial(with_fused_derivative.defjvp, symbolic_zeros=True)
def _mlp_jvp(
    first: _First, second: _Second, primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array]:
    """Leaves the activation's derivative to the second product, whose transpose then fuses it."""
    if is_zero(tangents[0]):
        return jvp_of_nonzero(functools.partial(_in_turn, first, second), primals, tangents)

    def first_layer(inputs: Any) -> Sequence[jax.Array]:
        return run(first(inputs).with_problem(returns_preactivation=True))

    def second_layer(inputs: Any) -> jax.Array:
        return run(second(hidden, inputs))[0]

    (hidden, z), (_, z_tangent) = jvp_of_nonzero(first_layer, primals[:1], tangents[:1])
    product, at_z = second(z_tangent, primals[1]), second(z, primals[1]).operands["a"]
    product = dataclasses.replace(
        product, operands={**subset(product.operands, "a", "b"), "a_preactivation": at_z}
    )
    (tangent,) = run(product.with_problem(hidden_activation=first(primals[0]).problem.activation))
    if is_zero(tangents[1]):
        return second_layer(primals[1]), tangent
    out, more = jvp_of_nonzero(second_layer, primals[1:], tangents[1:])
    return out, tangent + more


@deferrable("w_gate", "w_up", "w_down")
def gated_mlp(
    x: ArrayLike,
    w_gate: ArrayLike | Frozen,
    w_up: ArrayLike | Frozen,
    w_down: ArrayLike | Frozen,
    *,
    activation: ActivationLike = jax.nn.silu,
    recipe: RecipeLike = None,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`(activation(x @ w_gate) * (x @ w_up)) @ w_down`, which by default is SwiGLU.

    The shapes are `x[..., K]`, `w_gate[K, H]`, `w_up[K, H]` and `w_down[H, N]`. It gives what three
    calls of `linear` give, but rounds the gated product only once. With a recipe and a named
    activation, the quantiser applies the activation and its derivative, which saves memory.

    `out_dtype` and `out_sharding` are the last layer's. The other arguments and the errors are
    those of `linear`.
    """
    options = check_options(
        activation, recipe, out_dtype, precision, out_sharding, implementation, tuning
    )
    x = check_input(x, options)
    gate = check_layer(x.shape, w_gate, None, options, w_name="w_gate")
    up = check_layer(x.shape, w_up, None, options, w_name="w_up")
    if gate.weight.shape != up.weight.shape:
        raise ValueError(
            f"w_gate has shape {gate.weight.shape} and w_up has shape {up.weight.shape}, but they "
            "must agree."
        )
    hidden_shape = *x.shape[:-1], up.weight.shape[1]
    down = check_layer(hidden_shape, w_down, None, options, x_name="x @ w_up", w_name="w_down")
    return _gated_mlp(x, gate, up, down, options)


def _gated_mlp(x: jax.Array, gate: Layer, up: Layer, down: Layer, options: Options) -> jax.Array:
    """The first product applies the gate if it can. Under a recipe, see `_fp8/gated.py`."""
    activation, last = options.activation, options.without_activation()
    first = last.for_hidden_layer()
    gate_in_quantizer = options.recipe is not None and isinstance(activation, Activation)

    if can_join_gate(x, up.weight, gate.weight, options, math.prod(x.shape[:-1])):
        return apply_layer(_joint_gate(x, up, gate, options.for_hidden_layer()), down, last)
    if _can_share_a_product(options, x, gate.weight, up.weight):
        assert isinstance(gate.weight, jax.Array)
        both = layer_product(x, up, first).with_operands_like("b", b_gate=gate.weight)
        hidden, *projections = run(both.with_problem(hidden_activation=activation))
    else:
        projections = [apply_layer(x, layer, first) for layer in (up, gate)]
        hidden = _gate(activation, *projections)

    product = layer_product(hidden, down, last)
    if gate_in_quantizer and projections[0].dtype == projections[1].dtype:
        # The last product quantises these two in place of `hidden`, which carries the derivative.
        x_up, x_gate = lax.stop_gradient(projections)
        product = product.with_operands_like("a", a_up=x_up, a_gate=x_gate)
        product = product.with_problem(hidden_activation=activation)
    return run(product)[0]


def _joint_gate(x: jax.Array, up: Layer, gate: Layer, options: Options) -> jax.Array:
    def apart(x: jax.Array, *layers: Layer) -> list[jax.Array]:
        projections = (apply_layer(x, layer, options.without_activation()) for layer in layers)
        return [_gate(options.activation, *projections)]

    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    stacks = [(jax.tree.map(lambda leaf: leaf[None], w), "ekn") for w, _ in (up, gate)]
    return run_joint(make_joint(rows, stacks, options, is_gated=True), apart, x, up, gate)[0]


def _can_share_a_product(options: Options, x: jax.Array, gate: Weight, up: Weight) -> bool:
    if isinstance(gate, Frozen) or isinstance(up, Frozen) or jax.typeof(gate) != jax.typeof(up):
        return False
    is_16_bit = x.dtype == up.dtype and x.dtype in SIXTEEN_BIT
    return isinstance(options.activation, Activation) and (bool(options.recipe) or is_16_bit)


def _gate(activation: Elementwise | None, up: jax.Array, gate: jax.Array) -> jax.Array:
    function = activation and functools.partial(apply_function, activation)
    hidden = saving_little(activation, functools.partial(gated, function), up, gate)
    return as_weakly_typed(hidden) if all(jax.typeof(x).weak_type for x in (up, gate)) else hidden
