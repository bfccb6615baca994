"""A grouped product under a recipe.

The forward product and the input's gradient run in FP8. For the weights' gradient the input is
saved as it is, and `weight_gradient.py` quantises it where that pays.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax.ad_checkpoint import checkpoint_name

from jax_ltgemm._core.dtypes import BF16
from jax_ltgemm._core.problem import Operands, Problem, subset
from jax_ltgemm._fp8 import passes
from jax_ltgemm._fp8.products import Copies, quantize_for_products
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._quantize.scaled import Scaled
from jax_ltgemm._ragged import derivatives
from jax_ltgemm._ragged.primitive import bind

# What `jax.checkpoint` policies know the weights' copy for the input's gradient by. It is made
# together with the forward product's copy, so saving it spares a pass over the weights or two.
WEIGHT_COPY = "ltgemm_weight_copy"


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def apply_recipe(recipe: Recipe, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
    """Operands that come with a scale are already quantised, and are frozen."""
    return _forward(recipe, operands, _weights(recipe, problem, operands, "k")["k"], problem)


@functools.partial(apply_recipe.defjvp, symbolic_zeros=True)
def _apply_recipe_jvp(
    recipe: Recipe, problem: Problem, primals: Sequence[Operands], tangents: Sequence[Operands]
) -> tuple[Sequence[jax.Array], list[jax.Array]]:
    (operands,), nonzero = primals, passes.nonzero(tangents[0])
    weights = _weights(recipe, problem, operands, "kn" if "a" in nonzero else "k")
    affine = dataclasses.replace(problem, activation=None)
    terms: list[jax.Array] = []
    if "a" in nonzero:
        # A frozen weight's scales suit only the forward product, so its transpose is not in FP8.
        is_frozen, b = "b_scale" in operands, weights["n"].as_operands("b")
        b = b if is_frozen else jax.tree.map(lambda x: checkpoint_name(x, WEIGHT_COPY), b)
        factors = {"a": nonzero["a"], **b, "bounds": operands["bounds"]}
        terms += bind(affine, factors, None if is_frozen else recipe)
    if "b" in nonzero:
        # Float32 weights would promote this product, which could then not run in our kernel.
        # Unlike float16, bfloat16 has the range for it.
        if operands["a"].dtype == BF16:
            affine = dataclasses.replace(affine, dtypes=(BF16, BF16))
        factors = {**subset(operands, "a", "bounds"), "b": nonzero["b"]}
        terms += bind(affine, factors, None if recipe.wide_weight_gradient else recipe)
    forward = functools.partial(_forward, recipe, operands, weights["k"])
    return derivatives.epilogue_jvp(bind, forward, problem, operands, nonzero, terms)


def _weights(recipe: Recipe, problem: Problem, operands: Operands, contracted: str) -> Copies:
    if "b_scale" in operands:
        return dict.fromkeys(contracted, Scaled.from_operands(operands, "b"))
    b = operands["b"]
    (copies,) = quantize_for_products([b], contracted, recipe, "weight", problem, padded=())
    return copies


def _forward(
    recipe: Recipe, operands: Operands, b: Scaled, problem: Problem
) -> Sequence[jax.Array]:
    a = Scaled.from_operands(operands, "a")
    if a.scale is None:
        bounds = operands["bounds"].array
        a = derivatives.quantize_rows(
            recipe, "activation", problem, a.data, bounds, keep_source="b_scale" in operands
        )
    dtypes = a.data.array.dtype, b.data.array.dtype
    problem = dataclasses.replace(passes.forward_problem(recipe, problem), dtypes=dtypes)
    factors = {**a.as_operands("a"), **b.as_operands("b")}
    return list(bind(problem, {**factors, **subset(operands, "bias", "bounds")}))
