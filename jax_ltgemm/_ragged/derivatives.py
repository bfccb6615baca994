"""The grouped primitive's JVP and transpose rules. They make further products with their `bind`."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._core import grouped
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.dtypes import at_least_f32
from jax_ltgemm._core.problem import Operands, Problem, has_ragged_k, subset, without
from jax_ltgemm._core.weight import weight_and
from jax_ltgemm._fp8.products import quantize_for_products
from jax_ltgemm._fp8.recipe import Recipe, Role
from jax_ltgemm._gemm import derivatives
from jax_ltgemm._quantize.scaled import Scaled

# Takes a problem, its operands and, optionally, a `recipe` for its derivatives.
Bind = Callable[..., Sequence[jax.Array]]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def jvp(
    bind: Bind, problem: Problem, operands: Operands, tangents: Operands
) -> tuple[Sequence[jax.Array], Sequence[Any]]:
    """`tangents` holds those that are not zero. Scales never have one."""
    if not tangents or not jnp.issubdtype(problem.out_dtype, jnp.inexact):
        return bind(problem, operands), [None] * len(problem.results)
    if "b_gate" in operands:
        # The backward pass needs both projections, so the gate cannot be fused.
        def unfused(varied: Operands) -> list[jax.Array]:
            return grouped.unfused(bind, problem, {**operands, **varied})

        return jax.jvp(unfused, [subset(operands, *tangents)], [tangents])

    affine = dataclasses.replace(problem, activation=None, returns_preactivation=False)
    factors = {name: x for name, x in operands.items() if name != "bias"}
    terms = [bind(affine, {**factors, x: tangents[x]})[0] for x in "ab" if x in tangents]
    forward = functools.partial(bind, operands=operands)
    return epilogue_jvp(bind, forward, problem, operands, tangents, terms)


def epilogue_jvp(
    bind: Bind,
    forward: Callable[[Problem], Sequence[jax.Array]],
    problem: Problem,
    operands: Operands,
    tangents: Operands,
    terms: list[jax.Array],
) -> tuple[Sequence[jax.Array], list[jax.Array]]:
    """The results of `forward(problem)` and their tangents, from the bare product's `terms`."""
    if "bias" in tangents:
        # Written as a product with a column of ones, its transpose needs no scatter-add.
        dtype, rows = problem.out_dtype, operands["a"].length("m")
        spread = dataclasses.replace(
            problem,
            activation=None,
            returns_preactivation=False,
            dtypes=(dtype, dtype),
            epilogue_dtype=at_least_f32(dtype),
            precision=lax.Precision.HIGHEST,
            weight_only=False,
        )
        ones = Labelled(jnp.ones((rows, 1), dtype), "mk")
        bias = Labelled(tangents["bias"].array[:, None, :], "ekn")
        terms = [*terms, *bind(spread, {"a": ones, "b": bias, "bounds": operands["bounds"]})]
    z_tangent = sum(terms[1:], terms[0])
    if problem.activation is None:
        return forward(problem), [z_tangent]
    return derivatives.activation_jvp(forward, problem, z_tangent)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def gradients(
    bind: Bind,
    recipe: Recipe | None,
    problem: Problem,
    wanted: derivatives.Wanted,
    cotangent: jax.Array,
    operands: Operands,
) -> dict[str, jax.Array]:
    """With a recipe, the input's gradient quantises the cotangent to match `b`, an FP8 copy of the
    weights. The weights' gradient takes the recipe along, and is quantised when it is lowered.
    """
    (name, aval), *others = wanted
    if others or name not in "ab" or problem.activation or subset(operands, "bias", "b_gate"):
        raise TypeError(
            "jax.linear_transpose needs a linear function, but this grouped product has a bias, "
            "an activation or a recipe, or uses its input twice. Use jax.vjp."
        )
    rest = without(weight_and(operands, "bounds"), "b")

    def bind_gradient(transposed: Problem, factors: Operands) -> Sequence[jax.Array]:
        a, b = sorted(
            subset(factors, "a", "b").values(), key=lambda x: "e" in x.axes
        )  # A stack must be `b`.
        if recipe is None or has_ragged_k(problem):
            return bind(transposed, {"a": a, "b": b, **rest})
        if name == "b":
            return bind(transposed, {"a": a, "b": b, **rest}, recipe)
        copy = quantize_rows(recipe, "gradient", transposed, a, rest["bounds"].array)
        in_fp8 = dataclasses.replace(transposed, dtypes=(copy.data.array.dtype, b.array.dtype))
        return bind(in_fp8, {**copy.as_operands("a"), "b": b, **rest})

    return {
        name: derivatives.bare_gradient(bind_gradient, problem, operands, name, aval, cotangent)
    }


def quantize_rows(
    recipe: Recipe,
    role: Role,
    problem: Problem,
    x: Labelled,
    bounds: jax.Array,
    *,
    keep_source: bool = False,
) -> Scaled:
    """Quantises a matrix along its last axis. Rows in no group do not affect the others' scales."""
    if recipe.scaling == "tensor":
        x = x.with_array(grouped.zero_outside_groups(x.array, bounds))
    summed = x.axes[-1]
    copy = quantize_for_products([x], summed, recipe, role, problem, padded=())[0][summed]
    return dataclasses.replace(copy, source=lax.stop_gradient(x)) if keep_source else copy
