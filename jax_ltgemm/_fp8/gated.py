"""The first half of a gated MLP under a recipe: `up = a @ b`, `gate = a @ b_gate`, and gating.

The hidden array is never written in 16 bits. The second half gets `up` and `gate` as its operands
`a_up` and `a_gate`, and the quantiser gates them as it makes the FP8 copies. The hidden array that
we return only carries the derivative, and XLA removes it as dead code. In the backward pass, the
quantiser likewise applies the activation's derivative.

Both projections share one tangent, so one pass quantises both cotangents, and the second of the two
products for the gradient of `a` takes the first as its `c`.
"""

import dataclasses
import functools
from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp

from jax_ltgemm._core.activations import apply_gate
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.problem import Operands, Problem
from jax_ltgemm._fp8 import passes
from jax_ltgemm._fp8.products import Copies
from jax_ltgemm._fp8.recipe import Recipe


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def project(recipe: Recipe, problem: Problem, operands: Operands) -> list[jax.Array]:
    """Returns the hidden array, `up` and `gate`. Only the first has a derivative."""
    return _forward(recipe, problem, operands, ())[0]


@functools.partial(project.defjvp, symbolic_zeros=True)
def _project_jvp(
    recipe: Recipe, problem: Problem, primals: Sequence[Operands], tangents: Sequence[Operands]
) -> tuple[list[jax.Array], list[jax.Array]]:
    (operands,), nonzero = primals, passes.nonzero(tangents[0])
    (hidden, up, gate), a, weights = _forward(recipe, problem, operands, nonzero)
    operands = {
        **operands,
        "out_gate": Labelled(gate, problem.out_axes),
        "out_up": Labelled(up, problem.out_axes),
    }
    (tangent,) = passes.product_tangent(recipe, problem, operands, nonzero, a, weights)
    return [hidden, up, gate], [tangent, *map(jnp.zeros_like, (up, gate))]


def _forward(
    recipe: Recipe, problem: Problem, operands: Operands, has_tangent: Container[str]
) -> tuple[list[jax.Array], Copies, dict[str, Copies]]:
    """Returns the results, and the FP8 copies of `a` and of the weights that the tangents need."""
    quantize = functools.partial(passes.quantize_operand, recipe, problem, operands)
    a = quantize("a", save="b" in has_tangent or "b_gate" in has_tangent)
    weights = {name: quantize(name, save="a" in has_tangent) for name in ("b", "b_gate")}
    plain = dataclasses.replace(problem, hidden_activation=None)
    up, gate = (passes.forward(recipe, plain, a, b)[0] for b in weights.values())
    return [*apply_gate(problem.hidden_activation, [up, gate]), up, gate], a, weights
