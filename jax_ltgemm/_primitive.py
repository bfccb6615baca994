"""The JAX primitive and its rules."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla
from jax.sharding import AxisType

from jax_ltgemm import _lowering
from jax_ltgemm._axes import fresh_labels, measure
from jax_ltgemm._dtypes import F32
from jax_ltgemm._problem import Problem

gemm_p = Primitive("ltgemm")
gemm_p.multiple_results = True


def bind(problem: Problem, arrays: Sequence[jax.Array], out_sharding: Any) -> Sequence[jax.Array]:
    """The result, followed by amax if the problem asks for it."""
    if out_sharding is None and not any(map(_is_on_a_mesh, arrays)):
        return gemm_p.bind(*arrays, problem=problem)
    # The primitive has no sharding rules, and the plain definition has JAX's own.
    return _lowering.fall_back(problem, problem.label(arrays), _lowering.ON_A_MESH, out_sharding)


def _is_on_a_mesh(array: jax.Array) -> bool:
    """Whether the array is spread over devices, or has a sharding in its type."""
    mesh = jax.typeof(array).sharding.mesh
    return mesh.size > 1 or any(kind != AxisType.Auto for kind in mesh.axis_types)


def _gemm_abstract_eval(*avals: Any, problem: Problem) -> list[Any]:
    pairs = zip(problem.operand_axes, avals, strict=True)
    sizes = measure((axes, aval.shape) for (_, axes), aval in pairs)
    results = [(problem.out_axes, problem.out_dtype)]
    if problem.amax_axes is not None:
        results.append((problem.amax_axes, F32))
    return [jax.core.ShapedArray([sizes[a] for a in axes], dtype) for axes, dtype in results]


def _gemm_batch(
    arrays: Sequence[jax.Array], dims: Sequence[int | None], *, problem: Problem
) -> tuple[Sequence[jax.Array], list[int]]:
    """Gives the mapped axis a label. No data moves."""
    label = next(fresh_labels(problem.out_axes))
    operand_axes = tuple(
        (name, axes if dim is None else axes[:dim] + label + axes[dim:])
        for (name, axes), dim in zip(problem.operand_axes, dims, strict=True)
    )
    problem = dataclasses.replace(
        problem,
        operand_axes=operand_axes,
        out_axes=label + problem.out_axes,
        amax_axes=None if problem.amax_axes is None else label + problem.amax_axes,
    )
    results = bind(problem, arrays, None)
    return results, [0] * len(results)


gemm_p.def_impl(functools.partial(xla.apply_primitive, gemm_p))
gemm_p.def_abstract_eval(_gemm_abstract_eval)
batching.primitive_batchers[gemm_p] = _gemm_batch
mlir.register_lowering(gemm_p, _lowering.lower_elsewhere)
mlir.register_lowering(gemm_p, _lowering.lower_for_cuda, platform="cuda")
