"""`ragged_p`, the primitive of grouped products, and its rule for `vmap`.

Its parameters are those of `gemm_p`, and a `recipe`. With ragged rows, that does not change its
value: it says that the transpose is to run in FP8. With a ragged K, the product itself may.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import PartitionSpec

from jax_ltgemm._core import grouped
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.problem import (
    Operands,
    Problem,
    Structure,
    group_count,
    has_ragged_k,
)
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._gemm import derivatives as dense_derivatives
from jax_ltgemm._gemm import saving
from jax_ltgemm._gemm.primitive import bind_labelled, result_types
from jax_ltgemm._quantize.primitive import refuse_derivative
from jax_ltgemm._ragged import derivatives, groups, lowering
from jax_ltgemm._ragged.permute import batch_first, permute
from jax_ltgemm._sharding import meshes
from jax_ltgemm._sharding.partition import spec_of

ragged_p = Primitive("ltgemm_ragged")
ragged_p.multiple_results = True

# The operands that have a value for each row, or one that all rows share.
_ROW_OPERANDS = ("a", "a_scale", "a_source", "out_scale")


def bind(problem: Problem, operands: Operands, recipe: Recipe | None = None) -> Sequence[jax.Array]:
    return bind_labelled(ragged_p, problem, operands, recipe=recipe)


def _ragged_abstract_eval(*avals: Any, recipe: Recipe | None, **params: Any) -> list[Any]:
    count = group_count(params["structure"].unflatten(avals))
    return result_types(*avals, lengths={"e": count}, **params)


def _ragged_jvp(*args: Any, recipe: Recipe | None, **params: Any) -> Any:
    if recipe:
        refuse_derivative()
    return dense_derivatives.jvp(functools.partial(derivatives.jvp, bind), *args, **params)


def _ragged_transpose(*args: Any, recipe: Recipe | None, **params: Any) -> list[Any]:
    gradients = functools.partial(derivatives.gradients, bind, recipe)
    return dense_derivatives.transpose(gradients, *args, **params)


def _ragged_batch(
    arrays: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    problem: Problem,
    structure: Structure,
    recipe: Recipe | None,
) -> tuple[Sequence[jax.Array], list[int]]:
    """Examples that share their weights become one product. Others run one after another."""
    operands = structure.unflatten(arrays)
    mapped = {
        name: jnp.moveaxis(x.array, dim, 0)
        for (name, x), dim in zip(operands.items(), dims, strict=True)
        if dim is not None
    }
    shares_weights = not has_ragged_k(problem) and mapped.keys() <= {*_ROW_OPERANDS, "bounds"}
    rule = _as_one_product if shares_weights else _one_after_another
    mesh = meshes.explicit_mesh(map(jax.typeof, arrays))
    if mesh is None:
        return rule(problem, recipe, operands, mapped), [0] * len(problem.results)

    # Neither rule can be typed with a sharded batch axis, so XLA chooses the shardings within.
    batch_spec = jax.typeof(next(iter(mapped.values()))).sharding.spec[0]
    spec = PartitionSpec(batch_spec, *spec_of(problem.out_axes, dict(problem.out_partition)))
    unpartitioned = functools.partial(rule, dataclasses.replace(problem, out_partition=()), recipe)
    specs = [spec] * len(problem.results)
    results = meshes.with_automatic_axes(unpartitioned, mesh, specs)(operands, mapped)
    return results, [0] * len(results)


def _one_after_another(
    problem: Problem, recipe: Recipe | None, operands: Operands, mapped: dict[str, jax.Array]
) -> list[jax.Array]:
    def one(example: dict[str, jax.Array]) -> list[jax.Array]:
        own = {name: operands[name].with_array(array) for name, array in example.items()}
        return list(bind(problem, {**operands, **own}, recipe))

    return lax.map(one, mapped)


def _as_one_product(
    problem: Problem, recipe: Recipe | None, operands: Operands, mapped: dict[str, jax.Array]
) -> list[jax.Array]:
    """Sorts the rows of all examples by their group, multiplies them, and puts them back."""
    size = next(iter(mapped.values())).shape[0]

    def batched(name: str) -> jax.Array:
        return mapped[name] if name in mapped else batch_first(operands[name].array, None, size)

    rows, bounds = batched("a").shape[1], batched("bounds")
    group = jax.vmap(lambda bounds: grouped.group_of_each_row(bounds, rows))(bounds)
    order, inverse, joint_bounds = groups.sort_by_group(group.ravel(), bounds.shape[1] - 1)
    joint = {**operands, "bounds": operands["bounds"].with_array(joint_bounds)}
    for name in operands.keys() & _ROW_OPERANDS:
        x, array = operands[name], batched(name)
        matrix = lax.collapse(jnp.broadcast_to(array, (size, rows, array.shape[2])), 0, 2)
        joint[name] = Labelled(permute(matrix, order, inverse), "m" + x.axes[1], x.block)
    results = (permute(result, inverse, order) for result in bind(problem, joint, recipe))
    return [result.reshape(size, rows, result.shape[1]) for result in results]


ragged_p.def_impl(functools.partial(xla.apply_primitive, ragged_p))
ragged_p.def_abstract_eval(_ragged_abstract_eval)
batching.primitive_batchers[ragged_p] = _ragged_batch
ad.primitive_jvps[ragged_p] = _ragged_jvp
ad.primitive_transposes[ragged_p] = _ragged_transpose
saving.define_rules(ragged_p)
mlir.register_lowering(ragged_p, functools.partial(lowering.lower, False))
mlir.register_lowering(ragged_p, functools.partial(lowering.lower, True), platform="cuda")
