"""A product under a recipe: flattens its operands to matrices, quantises them and multiplies."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.dtypes import COMPLEX, EIGHT_BIT, I32, at_least_f32, saturating_cast
from jax_ltgemm._core.problem import Operands, Problem, contracted, sizes_of, subset
from jax_ltgemm._fp8 import gated, passes
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._gemm import derivatives
from jax_ltgemm._sharding import meshes

_ADDENDS = "bias", "c"


def apply_recipe(recipe: Recipe, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
    """Multiplies activations `a` by weights `b`. Weights that come with a scale are frozen."""
    if problem.out_dtype in (*EIGHT_BIT, I32, *COMPLEX):
        real = np.finfo(at_least_f32(problem.epilogue_dtype)).dtype
        uncast = dataclasses.replace(problem, epilogue_dtype=real, out_dtype=real)
        return [saturating_cast(apply_recipe(recipe, uncast, operands)[0], problem.out_dtype)]

    a, b = operands["a"].labels, operands["b"].labels
    batch = {label: label for label in problem.out_axes if label in a and label in b}
    groups = {
        "m": "".join(label for label in a if label not in b),
        "k": contracted(operands, problem.out_axes),
        "n": "".join(label for label in b if label not in a),
    }

    def as_matrix(operand: Labelled, first: str, last: str) -> Labelled:
        if groups[first] and operand.labels[-1] in groups[first]:
            first, last = last, first  # It is stored transposed, and stays so.
        return meshes.flatten(operand, batch | {first: groups[first], last: groups[last]})

    flat = dict(operands)
    for names, labels in ((("a", "a_up", "a_gate"), "mk"), (("b", "b_gate"), "kn")):
        flat |= {name: as_matrix(x, *labels) for name, x in subset(operands, *names).items()}
    if bias := operands.get("bias"):
        present = {x: x for x in batch if x in bias.labels} | {"n": groups["n"]}
        flat["bias"] = meshes.flatten(bias, present)

    out_groups = batch | {"m": groups["m"], "n": groups["n"]}
    if "c" in operands:
        flat["c"] = meshes.flatten(operands["c"], out_groups)
    partition = dict(problem.out_partition)
    flat_problem = meshes.with_out_partition(problem, meshes.merge_partition(partition, out_groups))
    flat_problem = dataclasses.replace(flat_problem, out_axes="".join(out_groups))
    results = (gated.project if "b_gate" in flat else _layer)(recipe, flat_problem, flat)
    sizes = sizes_of(operands)
    shape = {label: sizes[label] for label in problem.out_axes}
    return [meshes.reshape(result, shape, partition) for result in results]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _layer(recipe: Recipe, problem: Problem, operands: Operands) -> list[jax.Array]:
    a, b = (passes.quantize_operand(recipe, problem, operands, name) for name in "ab")
    return list(passes.forward(recipe, problem, a, b, subset(operands, *_ADDENDS)))


@functools.partial(_layer.defjvp, symbolic_zeros=True)
def _layer_jvp(
    recipe: Recipe, problem: Problem, primals: Sequence[Operands], tangents: Sequence[Operands]
) -> tuple[list[jax.Array], list[jax.Array]]:
    (operands,), nonzero = primals, passes.nonzero(tangents[0])
    a = passes.quantize_operand(recipe, problem, operands, "a", save="b" in nonzero)
    b = passes.quantize_operand(recipe, problem, operands, "b", save="a" in nonzero)

    # z is the activation's argument. If there is an activation, only its tangent is used.
    affine = dataclasses.replace(problem, activation=None)
    addends, moving = subset(operands, *_ADDENDS), subset(nonzero, *_ADDENDS)

    def of_addends(varied: Operands) -> Sequence[jax.Array]:
        return passes.forward(recipe, affine, a, b, {**addends, **varied})

    if moving:
        (z,), terms = jax.jvp(of_addends, [subset(addends, *moving)], [moving])
    else:
        (z,), terms = of_addends({}), []
    terms += passes.product_tangent(recipe, affine, operands, nonzero, a, {"b": b})
    z_tangent = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(z)
    if problem.activation is None:
        return [z], [z_tangent]
    forward = functools.partial(passes.forward, recipe, a=a, b=b, addends=addends)
    return derivatives.activation_jvp(forward, problem, z_tangent)
