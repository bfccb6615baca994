"""`gated_mlp`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._api.linear import check_layer, describe_layer
from jax_ltgemm._api.run import activate, recomputed, run
from jax_ltgemm._core.checks import Activation, as_operand, parse_activation
from jax_ltgemm._core.dtypes import I32, as_weakly_typed, widen
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._core.tuning import Tuning
from jax_ltgemm._fp8.recipe import RecipeLike, parse_recipe
from jax_ltgemm._quantize import gating
from jax_ltgemm._quantize.quantized import Quantized


def gated_mlp(
    x: ArrayLike,
    w_gate: ArrayLike | Quantized,
    w_up: ArrayLike | Quantized,
    w_down: ArrayLike | Quantized,
    *,
    activation: Activation = jax.nn.silu,
    recipe: RecipeLike = None,
    out_dtype: DTypeLike | None = None,
    precision: lax.PrecisionLike = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`(activation(x @ w_gate) * (x @ w_up)) @ w_down`, which by default is SwiGLU.

    The shapes are `x[..., K]`, `w_gate[K, H]`, `w_up[K, H]` and `w_down[H, N]`. It gives what three
    calls of `linear` give, but rounds the gated product only once. With a recipe and `jax.nn.silu`,
    GELU or ReLU the quantiser applies the activation and its slope, which saves memory.

    `out_dtype` and `out_sharding` are the last layer's. The other arguments and the errors are
    those of `linear`.
    """
    x, recipe = as_operand("x", x), parse_recipe(recipe)
    w_gate, _ = check_layer(("x", "w_gate", ""), x.shape, w_gate, None, recipe)
    w_up, _ = check_layer(("x", "w_up", ""), x.shape, w_up, None, recipe)
    if w_gate.shape != w_up.shape:
        raise ValueError(
            f"w_gate has shape {w_gate.shape} and w_up has shape {w_up.shape}, but they must agree."
        )
    hidden_shape = *x.shape[:-1], w_up.shape[1]
    w_down, _ = check_layer(("x @ w_up", "w_down", ""), hidden_shape, w_down, None, recipe)
    name, function = parse_activation(activation)
    known = name or ("silu" if function is jax.nn.silu else None)
    function = gating.ACTIVATIONS[known][0] if known else function

    describe = functools.partial(
        describe_layer,
        recipe=recipe,
        precision=precision,
        implementation=implementation,
        tuning=tuning,
    )
    alike = (
        isinstance(w_up, jax.Array)
        and isinstance(w_gate, jax.Array)
        and jax.typeof(w_up) == jax.typeof(w_gate)
    )
    if recipe and known and alike:
        problem, arrays, _ = describe(x, w_up)
        problem = dataclasses.replace(problem.with_more("b2", like="b"), gating=known)
        hidden, up, gate = run(problem, [*arrays, as_operand("w_gate", w_gate)], None, None, recipe)
    else:
        up, gate = (run(*describe(x, w), None, recipe)[0] for w in (w_up, w_gate))
        hidden = _gate(function, up, gate)

    problem, arrays, _ = describe(hidden, w_down, out_dtype=out_dtype)
    if recipe and known and up.dtype == gate.dtype:
        problem = dataclasses.replace(problem.with_more("a_up", "a_gate", like="a"), gating=known)
        arrays += lax.stop_gradient([up, gate])
    return run(problem, arrays, None, out_sharding, recipe)[0]


def _gate(function: Callable[..., Any] | None, up: jax.Array, gate: jax.Array) -> jax.Array:
    def gated(up: jax.Array, gate: jax.Array) -> jax.Array:
        wide = widen(up.dtype, gate.dtype)
        factor = activate(function, gate.astype(wide)) if function else gate.astype(wide)
        dtype = jnp.result_type(up, gate)
        return (factor * up.astype(wide)).astype(wide if dtype == I32 else dtype)

    hidden = recomputed(gated, up, gate)
    return as_weakly_typed(hidden) if all(jax.typeof(x).weak_type for x in (up, gate)) else hidden
