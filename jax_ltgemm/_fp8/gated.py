"""The first half of a gated MLP under a recipe: `up = a @ b`, `gate = a @ b2`, and their product.

The hidden array is written in plain JAX, and is dead code: the second half is handed `up` and
`gate` as its operands `a_up` and `a_gate`, from which the quantiser makes the array's copies. Its
tangent likewise leaves the activation's slope to the quantiser of the backward pass.
"""

import functools
from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.problem import Operands, Problem, select
from jax_ltgemm._fp8 import passes
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._quantize import gating


def _run(
    recipe: Recipe, problem: Problem, operands: Operands, live: Container[str]
) -> tuple[list[jax.Array], passes.Copies, dict[str, passes.Copies]]:
    """The results, and the copies of `a` and of the weights that the `live` tangents need."""
    a = passes.copies(recipe, problem, operands, "a", keep="b" in live or "b2" in live)
    weights = {
        name: passes.copies(recipe, problem, {**operands, "b": weight}, "b", keep="a" in live)
        for name, weight in select(operands, "b", "b2").items()
    }
    up, gate = (passes.forward(recipe, problem, a, b)[0] for b in weights.values())
    return [*gating.outputs(problem.gating, [up, gate]), up, gate], a, weights


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def project(recipe: Recipe, problem: Problem, operands: Operands) -> list[jax.Array]:
    """The hidden array, `up` and `gate`. Only the first has a derivative."""
    return _run(recipe, problem, operands, ())[0]


@functools.partial(project.defjvp, symbolic_zeros=True)
def _project_jvp(
    recipe: Recipe, problem: Problem, primals: Sequence[Operands], tangents: Sequence[Operands]
) -> tuple[list[jax.Array], list[jax.Array]]:
    (operands,), live = primals, passes.live(tangents[0])
    (hidden, up, gate), a, weights = _run(recipe, problem, operands, live)
    gates = {"gate": Labelled(gate, problem.out_axes), "up": Labelled(up, problem.out_axes)}
    (tangent,) = passes.tangent_terms(recipe, problem, {**operands, **gates}, live, a, weights)
    return [hidden, up, gate], [tangent, *map(jnp.zeros_like, (up, gate))]
