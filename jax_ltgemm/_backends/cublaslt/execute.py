"""Carries out a plan: shapes the operands for the call, makes it, and shapes its results."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._backends.cublaslt import call as _call
from jax_ltgemm._backends.cublaslt.fusion import rounded_bias_dtype
from jax_ltgemm._backends.cublaslt.plan import NoKernel, Plan, make_plan
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import Labelled, extent
from jax_ltgemm._core.dtypes import F32, F64, FP8, holds
from jax_ltgemm._core.problem import Operands, Problem, sizes_of


def prepare(problem: Problem, operands: Operands, device: Device) -> tuple[Plan, Operands]:
    """A plan, and its operands, which may have been dequantised. Raises `NoKernel`."""
    operands = _round_bias(problem, operands)
    try:
        return make_plan(problem, operands, device), operands
    except NoKernel:
        if not reference.scaled_along_k(operands):
            raise
    problem, operands = reference.dequantize(problem, operands)
    return make_plan(problem, operands, device), operands


def _round_bias(problem: Problem, operands: Operands) -> Operands:
    """Rounds a bias that GELU follows as the fused kernel needs it, whether or not it is fused.

    GELU is often fused only without `grad`, and the value must not depend on that.
    """
    bias, dtype = operands.get("bias"), rounded_bias_dtype(problem)
    if problem.activation != "gelu" or not bias or bias.array.dtype not in (F32, F64):
        return operands
    if holds(dtype, bias.array.dtype) or problem.dtypes[0] not in (problem.out_dtype, *FP8):
        return operands
    # Without the barrier, XLA would cancel this cast against one back to float32.
    rounded = lax.optimization_barrier(reference.cast_addend(problem, bias.array, dtype))
    return {**operands, "bias": Labelled(rounded, bias.axes)}


def fill_buffers(plan: Plan, operands: Operands) -> dict[str, jax.Array]:
    return {name: _fill(name, plan, operands) for name in plan.call.operands}


def evaluate(plan: Plan, operands: Operands) -> list[jax.Array]:
    """What `reference.evaluate` gives, with the product in cuBLASLt."""
    results = _finish(plan, operands, _call.launch(plan.call, fill_buffers(plan, operands)))
    return [jax.nn.relu(results[0])] if plan.relu_follows else results


def _finish(plan: Plan, operands: Operands, results: dict[str, jax.Array]) -> list[jax.Array]:
    """Gives the call's results their final shapes, and applies what it did not fuse."""
    problem, layout, sizes = plan.problem, plan.layout, sizes_of(operands)

    def unfold(name: str) -> Labelled:
        matrices = results[name][..., : extent(layout.rows, sizes), : extent(layout.columns, sizes)]
        shape = [sizes[label] for label in layout.result_axes]
        return Labelled(matrices.reshape(shape), layout.result_axes)

    if plan.fusion.complete:
        amax = [results["amax"].reshape(())] if "amax" in results else []
        aux = [unfold("aux").spread(problem.out_axes, sizes)] if problem.aux else []
        return [unfold("d").spread(problem.out_axes, sizes), *amax, *aux]
    remaining = {name: x for name, x in operands.items() if name not in plan.fusion.applied}
    return reference.finish(problem, unfold("d"), remaining)


def _fill(name: str, plan: Plan, operands: Operands) -> jax.Array:
    """The contents of one of the call's buffers."""
    layout, fusion, buffer = plan.layout, plan.fusion, plan.call.operands[name]
    sizes, matrix = sizes_of(operands), _matrix_labels(name, plan)
    sources = {"x": (layout.x,), "w": (layout.w,), **fusion.sources}[name]
    host = {"alpha": fusion.alpha, "beta": fusion.beta, "d_scale": fusion.d_scale}.get(name, 1)

    shape = (*buffer.shape[:-2], *(extent(group, sizes) for group in matrix))
    factors = [operands[s].fold([*layout.batch, *matrix], sizes) for s in sources]
    if host != 1 or not factors:
        factors.append(jnp.full([1] * len(shape), host, buffer.dtype))
    array, *others = (factor.astype(buffer.dtype) for factor in factors)
    for other in others:
        array = array * other

    array = jnp.broadcast_to(array, shape)
    if shape == buffer.shape:
        return array
    padding = [(0, full - size, 0) for size, full in zip(shape, buffer.shape, strict=True)]
    return lax.pad(array, jnp.zeros((), buffer.dtype), padding)


def _matrix_labels(name: str, plan: Plan) -> tuple[str, str]:
    """The labels that make up the last two axes of a buffer."""
    layout, call = plan.layout, plan.call
    rows, columns, depth = layout.rows, layout.columns, layout.depth

    def scale(mode: _call.ScaleMode, outer: str) -> tuple[str, str]:
        layouts = {"vector": ("", outer), "1x128": ("K", outer), "128x128": (outer.upper(), "K")}
        return layouts.get(mode, ("", ""))

    return {
        "x": (depth, rows) if layout.x_transposed else (rows, depth),
        "w": (columns, depth) if layout.w_transposed else (depth, columns),
        "c": (rows, columns),
        "aux": (rows, columns),
        "bias": ("", columns),
        "x_scale": scale(call.x_scale_mode, rows),
        "w_scale": scale(call.w_scale_mode, columns),
    }.get(name, ("", ""))
