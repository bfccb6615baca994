"""Runs a `Product`: binds the primitive or applies the recipe, then any function of the caller."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ltgemm._api.custom_activation import apply_function, saving_little
from jax_ltgemm._api.product import Product
from jax_ltgemm._backends import record, select
from jax_ltgemm._core.activations import Elementwise
from jax_ltgemm._core.dtypes import as_weakly_typed, saturating_cast
from jax_ltgemm._core.problem import Evaluate, Operands, Problem
from jax_ltgemm._core.reference import amax, expose_to_checkify, with_gate_unfused
from jax_ltgemm._fp8.layer import apply_recipe
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._gemm.primitive import bind
from jax_ltgemm._ragged import fp8 as ragged_fp8
from jax_ltgemm._ragged import primitive as ragged
from jax_ltgemm._sharding import meshes

SCOPE = "ltgemm"


def run(product: Product) -> Sequence[jax.Array]:
    """Returns the results that `product.problem.results` lists."""
    options = product.options
    if function := product.custom_activation:
        out, *others = _run_with_function(product, function)
    else:
        out, *others = _bind(
            product.problem, options.recipe, options.out_sharding, product.operands
        )
    return [as_weakly_typed(out) if product.weak_type else out, *others]


# Under jit, equal layers share one trace, and eager derivatives compile as a whole. The named scope
# shows in a profiler which of XLA's kernels belong to a product.
@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
@functools.partial(jax.named_call, name=SCOPE)
def _bind(
    problem: Problem, recipe: Recipe | None, out_sharding: Any, operands: Operands
) -> Sequence[jax.Array]:
    types, is_grouped = meshes.types_of(operands), "bounds" in operands
    has_sharding = out_sharding is not None or meshes.explicit_mesh(types)
    out_types = [meshes.result_type(problem, operands, out_sharding)] if has_sharding else []
    if any(map(meshes.is_partial_sum, types + out_types)):
        reason = "a sharding has reduced or unreduced axes"
        if recipe or is_grouped:
            what = "The recipe cannot be met" if recipe else "A grouped product cannot run"
            raise ValueError(f"{what}: {reason}. Reshard to a plain spec first.")
        reason += ", so it and its gradients are plain dots"
        route = select.Route(record.attach)
        dot = functools.partial(select.run_in_xla, route, reason=reason, out_sharding=out_sharding)
        if "b_gate" in operands:
            return with_gate_unfused(dot, problem, operands)
        return dot(problem, operands)

    mesh = meshes.explicit_mesh(out_types)
    if mesh:
        partition = meshes.partition_of(problem.out_axes, *out_types)
        problem = meshes.with_out_partition(problem, partition)
    multiply: Evaluate = ragged.bind if is_grouped else bind
    if recipe:
        multiply = functools.partial(
            ragged_fp8.apply_recipe if is_grouped else apply_recipe, recipe
        )
    with jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext():
        out, *others = multiply(problem, operands)
        return [expose_to_checkify(out), *others]


# In a product's name stack, the caller's names end at either of these. JAX 0.10 omits the first.
OWN_SCOPES = f"jit({inspect.unwrap(_bind).__name__})", SCOPE


def _run_with_function(product: Product, function: Elementwise) -> Sequence[jax.Array]:
    """Applies the function outside the primitive, because it may close over traced values."""
    problem, dtype = product.problem, product.problem.epilogue_dtype
    (z,) = run(product.before_activation())
    y = saving_little(function, functools.partial(apply_function, function), z)
    out = y
    if out_scale := product.operands.get("out_scale"):
        out = y * out_scale.array.reshape(()).astype(dtype)
    elif problem.out_scale != 1:
        out = y * np.asarray(problem.out_scale, dtype)
    out = saturating_cast(out, problem.out_dtype)
    return [out] if problem.amax_axes is None else [out, amax(y)]
