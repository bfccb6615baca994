"""The parts of a layer's step under a recipe, on matrices: `a[m, k] @ b[k, n]`."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.precision import Preset
from jax_ltgemm._core.problem import Operands, Problem, select
from jax_ltgemm._fp8 import backward as tangent
from jax_ltgemm._fp8.products import Scaled, is_long, multiply, quantize_along
from jax_ltgemm._fp8.recipe import Recipe, Role
from jax_ltgemm._quantize.primitive import refuse_derivative
from jax_ltgemm._sharding import meshes

# By the label that the product which wants it contracts.
Copies = Mapping[str, Scaled]

_ROLES: dict[str, Role] = {"a": "activation", "b": "weight"}


def live(tangents: Operands) -> Operands:
    return {name: t for name, t in tangents.items() if not isinstance(t.array, SymbolicZero)}


def copies(
    recipe: Recipe, problem: Problem, operands: Operands, name: str, *, keep: bool = False
) -> Copies:
    """The operand for the forward product and, with `keep`, for the other operand's gradient."""
    keep = keep and not (name == "a" and recipe.wide_weight_gradient)
    depths = "k" + {"a": "m", "b": "n"}[name] * keep
    frozen, operand = "b_scale" in operands, operands[name]
    if frozen and name == "b":
        return dict.fromkeys(depths, Scaled.from_operands(operands, "b"))
    # A frozen weight has no padding to match, and on a mesh padding would move data.
    pads = not frozen and not meshes.may_be_sharded(operands)
    lengths = {depth: operand.length(depth) for depth in depths if pads}
    padded = [depth for depth, size in lengths.items() if isinstance(size, int) and is_long(size)]
    inputs = [operand]
    if name == "a" and "a_up" in operands:
        inputs = [_in_place_of(operands["a_up"], operand), operands["a_gate"]]
    return quantize_along(inputs, depths, recipe, _ROLES[name], problem, padded=padded)[0]


@jax.custom_jvp
def _in_place_of(up: Labelled, hidden: Labelled) -> Labelled:
    """`up` has no tangent, so a second derivative would be 0 where it must be refused."""
    return up


_in_place_of.defjvp(refuse_derivative)


def forward(
    recipe: Recipe, problem: Problem, a: Copies, b: Copies, bias: Labelled | None = None
) -> Sequence[jax.Array]:
    if recipe.fast_forward and problem.precision is lax.Precision.DEFAULT:
        problem = dataclasses.replace(problem, precision=Preset.ANY_F8_ANY_F8_F32_FAST_ACCUM)
    return multiply(problem, a["k"], b["k"], "k", {"bias": bias} if bias else {})


def tangent_terms(
    recipe: Recipe,
    problem: Problem,
    operands: Operands,
    tangents: Operands,
    a: Copies,
    weights: Mapping[str, Copies],
) -> Sequence[jax.Array]:
    """The bare product's tangent, or nothing if the `tangents` have neither `a` nor a weight."""
    linear = dict(select(tangents, "a", *weights))
    if not linear:
        return []
    if "a" in tangents:
        for name, b in weights.items():
            linear |= b["n"].as_operands(f"kept_{name}")
    if select(tangents, *weights):
        linear |= a.get("m", Scaled(operands["a"])).as_operands("kept_a")
    linear |= select(operands, "gate", "up")
    lengths = ("m", operands["a"].length("m")), ("n", operands["b"].length("n"))
    return tangent.bind(problem, linear, recipe=recipe, lengths=lengths)
