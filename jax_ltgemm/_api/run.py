"""Runs a described problem, and around it an activation that cannot be fused."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_ltgemm._backends import record as _records
from jax_ltgemm._core.dtypes import COMPLEX, as_weakly_typed, saturating_cast
from jax_ltgemm._core.problem import Problem
from jax_ltgemm._core.reference import amax, expose_to_checkify
from jax_ltgemm._fp8 import layer
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._gemm import lowering as _lowering
from jax_ltgemm._gemm.primitive import bind
from jax_ltgemm._sharding import meshes


def run(
    problem: Problem,
    arrays: Sequence[jax.Array],
    activation: Callable[[jax.Array], jax.Array] | None,
    out_sharding: Any,
    recipe: Recipe | None = None,
) -> Sequence[jax.Array]:
    """The problem's results, given what `describe` returned."""
    if not isinstance(out_sharding, NamedSharding | PartitionSpec | None):
        raise TypeError(
            f"out_sharding is {out_sharding!r}. Pass a NamedSharding, a PartitionSpec or None."
        )
    product = functools.partial(_bind, recipe, out_sharding)
    if activation is None:
        out, *others = product(problem, *arrays)
    else:
        out, *others = _with_activation(product, problem, arrays, activation)
    return [as_weakly_typed(out) if problem.weak_type else out, *others]


# Under jit, like layers share one trace, and eager derivatives compile as a whole. The scope
# shows a profiler what XLA does for us, and `explain` where the caller's own names end.
@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
@functools.partial(jax.named_call, name="ltgemm")
def _bind(
    recipe: Recipe | None, out_sharding: Any, problem: Problem, *arrays: jax.Array
) -> Sequence[jax.Array]:
    operands = problem.label(arrays)
    types = meshes.types_of(operands)
    typed = out_sharding is not None or meshes.explicit_mesh(types)
    results = [meshes.result_type(problem, operands, out_sharding)] if typed else []
    if any(map(meshes.is_partial_sum, types + results)):
        reason = "a sharding has reduced or unreduced axes"
        if recipe:
            raise ValueError(f"The recipe cannot be met: {reason}. Reshard to a plain spec first.")
        reason += ", so it and its gradients are plain dots"
        return _lowering.fall_back(_records.attach, problem, operands, reason, out_sharding)
    evaluate = functools.partial(layer.evaluate, recipe) if recipe else bind
    if mesh := meshes.explicit_mesh(results):
        with jax.sharding.use_abstract_mesh(mesh):
            cuts = meshes.cuts_of(problem.out_axes, *results)
            out, *others = evaluate(meshes.cut_result(problem, cuts), operands)
            return [expose_to_checkify(out), *others]
    out, *others = evaluate(problem, operands)
    return [expose_to_checkify(out), *others]


def _with_activation(
    product: Callable[..., Sequence[jax.Array]],
    problem: Problem,
    arrays: Sequence[jax.Array],
    activation: Callable[[jax.Array], jax.Array],
) -> Sequence[jax.Array]:
    """Runs the function outside the primitive, because it may close over traced values."""
    wide, operands = problem.epilogue_dtype, problem.label(arrays)
    inner, inner_arrays = before_activation(problem, arrays)
    y = recomputed(functools.partial(activate, activation), *product(inner, *inner_arrays))
    out = y
    if "out_scale" in operands:
        out = y * operands["out_scale"].array.reshape(()).astype(wide)
    elif problem.out_scale != 1:
        out = y * np.asarray(problem.out_scale, wide)
    out = saturating_cast(out, problem.out_dtype)
    return [out] if problem.amax_axes is None else [out, amax(y)]


def recomputed(function: Callable[..., jax.Array], *arrays: jax.Array) -> jax.Array:
    """Calls a function that holds a user's activation. The backward pass keeps only `arrays`."""
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        # `checkpoint` refuses a function with state, such as a Flax module, or one that needs
        # concrete values. Any other error is raised again by the call below.
        with contextlib.suppress(Exception):
            return jax.checkpoint(function, prevent_cse=False)(*arrays)
    return function(*arrays)


def before_activation(
    problem: Problem, arrays: Sequence[jax.Array]
) -> tuple[Problem, list[jax.Array]]:
    """The problem and the operands that give the activation's argument."""
    operands = {name: x for name, x in problem.label(arrays).items() if name != "out_scale"}
    inner = dataclasses.replace(
        problem.with_operands(operands),
        amax_axes=None,
        out_scale=1.0,
        out_dtype=problem.epilogue_dtype,
        remark="XLA applies the activation: only ReLU and GELU can be fused",
    )
    return inner, [operand.array for operand in operands.values()]


def activate(activation: Callable[[jax.Array], jax.Array], z: jax.Array) -> jax.Array:
    """Applies a user's function, and keeps the type."""
    y = activation(z)
    if not isinstance(y, jax.Array | np.ndarray) or y.shape != z.shape:
        raise ValueError(
            f"activation turned shape {z.shape} into {getattr(y, 'shape', type(y).__name__)}, but "
            "must be elementwise. Apply any other function to the result."
        )
    if y.dtype in COMPLEX and z.dtype not in COMPLEX:
        raise TypeError(f"activation returned {y.dtype}. Pass a complex out_dtype to keep it.")
    return jnp.asarray(y).astype(z.dtype)
