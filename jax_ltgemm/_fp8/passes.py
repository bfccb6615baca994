"""The steps that a plain and a gated layer share under a recipe, for `a[m, k] @ b[k, n]`."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.precision import Preset
from jax_ltgemm._core.problem import Operands, Problem, subset
from jax_ltgemm._fp8 import backward
from jax_ltgemm._fp8.products import Copies, fills_a_block, multiply, quantize_for_products
from jax_ltgemm._fp8.recipe import Recipe, Role
from jax_ltgemm._quantize.primitive import refuse_derivative
from jax_ltgemm._quantize.scaled import Scaled
from jax_ltgemm._sharding import meshes


def nonzero(tangents: Operands) -> Operands:
    return {name: t for name, t in tangents.items() if not isinstance(t.array, SymbolicZero)}


def quantize_operand(
    recipe: Recipe, problem: Problem, operands: Operands, name: str, *, save: bool = False
) -> Copies:
    """Quantises an operand for the forward product.

    `save` adds the copy that the other operand's gradient needs.
    """
    role: Role = "activation" if name == "a" else "weight"
    contracted = "k"
    if save and role == "weight":
        contracted += "n"
    elif save and not recipe.wide_weight_gradient:
        contracted += "m"

    operand, weight_is_frozen = operands[name], "b_scale" in operands
    if weight_is_frozen and role == "weight":
        return dict.fromkeys(contracted, Scaled.from_operands(operands, name))
    # A frozen weight has no padding to match, and on a mesh padding would move data.
    may_pad = not weight_is_frozen and not meshes.may_be_sharded(operands)
    lengths = {label: operand.length(label) for label in contracted if may_pad}
    padded = [
        x for x, length in lengths.items() if isinstance(length, int) and fills_a_block(length)
    ]
    inputs = [operand]
    if name == "a" and "a_up" in operands:
        inputs = [_in_place_of(operands["a_up"], operand), operands["a_gate"]]
    copies = quantize_for_products(inputs, contracted, recipe, role, problem, padded=padded)[0]
    if weight_is_frozen:
        copies["k"] = dataclasses.replace(copies["k"], source=lax.stop_gradient(operand))
    return copies


@jax.custom_jvp
def _in_place_of(up: Labelled, hidden: Labelled) -> Labelled:
    """Returns `up`, but depends on `hidden` so that a second derivative raises.

    `up` has no tangent, so without this a second derivative would silently be 0.
    """
    return up


_in_place_of.defjvp(refuse_derivative)


def forward(
    recipe: Recipe, problem: Problem, a: Copies, b: Copies, addends: Operands | None = None
) -> Sequence[jax.Array]:
    return multiply(forward_problem(recipe, problem), a["k"], b["k"], addends or {})


def forward_problem(recipe: Recipe, problem: Problem) -> Problem:
    """Turns fast accumulation on if the recipe wants it and the caller's precision allows it."""
    if recipe.fast_forward and problem.precision is lax.Precision.DEFAULT:
        return dataclasses.replace(problem, precision=Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM)
    return problem


def product_tangent(
    recipe: Recipe,
    problem: Problem,
    operands: Operands,
    tangents: Operands,
    a: Copies,
    weights: Mapping[str, Copies],
) -> Sequence[jax.Array]:
    """A list with the bare product's tangent. It is empty if neither `a` nor a weight has one."""
    inputs = dict(subset(tangents, "a", *weights))
    if not inputs:
        return []
    if "a" in tangents:
        for name, b in weights.items():
            inputs |= b["n"].as_operands(f"saved_{name}")
    if subset(tangents, *weights):
        inputs |= a.get("m", Scaled(operands["a"])).as_operands("saved_a")
    inputs |= subset(operands, "out_gate", "out_up")
    lengths = ("m", operands["a"].length("m")), ("n", operands["b"].length("n"))
    return backward.bind(problem, inputs, recipe=recipe, lengths=lengths)
