"""A product under a recipe: its operands become matrices, and those are quantised."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.dtypes import COMPLEX, EIGHT_BIT, I32, saturating_cast, widen
from jax_ltgemm._core.problem import Operands, Problem, contracted, select, sizes_of
from jax_ltgemm._fp8 import gated, passes
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._gemm import derivatives
from jax_ltgemm._sharding import meshes


def evaluate(recipe: Recipe, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
    """The result, for activations `a` and weights `b`, which are frozen if they have a scale."""
    if problem.out_dtype in (*EIGHT_BIT, I32, *COMPLEX):
        real = np.finfo(widen(problem.epilogue_dtype)).dtype
        wide = dataclasses.replace(problem, epilogue_dtype=real, out_dtype=real)
        return [saturating_cast(evaluate(recipe, wide, operands)[0], problem.out_dtype)]

    a, b = operands["a"].labels, operands["b"].labels
    batch = {label: label for label in problem.out_axes if label in a and label in b}
    groups = {
        "m": "".join(label for label in a if label not in b),
        "k": contracted(operands, problem.out_axes),
        "n": "".join(label for label in b if label not in a),
    }

    def as_matrix(operand: Labelled, first: str, last: str) -> Labelled:
        if groups[first] and operand.labels[-1] in groups[first]:
            first, last = last, first  # It is stored the other way round, and stays so.
        return meshes.flatten(operand, batch | {first: groups[first], last: groups[last]})

    flat = dict(operands)
    for names, labels in ((("a", "a_up", "a_gate"), "mk"), (("b", "b2"), "kn")):
        flat |= {name: as_matrix(x, *labels) for name, x in select(operands, *names).items()}
    if bias := operands.get("bias"):
        present = {x: x for x in batch if x in bias.labels} | {"n": groups["n"]}
        flat["bias"] = meshes.flatten(bias, present)

    out_groups, cuts = batch | {"m": groups["m"], "n": groups["n"]}, dict(problem.out_cuts)
    flat_problem = meshes.cut_result(problem, meshes.join_cuts(cuts, out_groups))
    flat_problem = dataclasses.replace(flat_problem, out_axes="".join(out_groups))
    results = (gated.project if "b2" in flat else _layer)(recipe, flat_problem, flat)
    sizes = sizes_of(operands)
    shape = {label: sizes[label] for label in problem.out_axes}
    return [meshes.reshape(result, shape, cuts) for result in results]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _layer(recipe: Recipe, problem: Problem, operands: Operands) -> list[jax.Array]:
    a, b = (passes.copies(recipe, problem, operands, name) for name in "ab")
    return list(passes.forward(recipe, problem, a, b, operands.get("bias")))


@functools.partial(_layer.defjvp, symbolic_zeros=True)
def _layer_jvp(
    recipe: Recipe, problem: Problem, primals: Sequence[Operands], tangents: Sequence[Operands]
) -> tuple[list[jax.Array], list[jax.Array]]:
    (operands,), bias, live = primals, primals[0].get("bias"), passes.live(tangents[0])
    a = passes.copies(recipe, problem, operands, "a", keep="b" in live)
    b = passes.copies(recipe, problem, operands, "b", keep="a" in live)

    affine = dataclasses.replace(problem, activation=None)
    product = functools.partial(passes.forward, recipe, affine, a, b)
    if "bias" in live:
        (z,), terms = jax.jvp(product, [bias], [live["bias"]])
    else:
        (z,), terms = product(bias), []
    terms += passes.tangent_terms(recipe, affine, operands, live, a, {"b": b})
    dz = sum(terms[1:], terms[0]) if terms else jax.numpy.zeros_like(z)

    if problem.activation == "relu":
        (out,) = passes.forward(recipe, problem, a, b, bias)
        return [out], [derivatives.through_relu(out, dz)]
    if problem.activation == "gelu":
        out, z = passes.forward(recipe, dataclasses.replace(problem, aux=True), a, b, bias)
        return [out], [derivatives.through_gelu(z, dz)]
    return [z], [dz]
