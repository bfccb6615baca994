"""Carries out a plan: shapes the operands into buffers, makes the call, and shapes its results."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._backends.cublaslt import call
from jax_ltgemm._backends.cublaslt.plan import Plan
from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import Labelled, flat_size
from jax_ltgemm._core.problem import sizes_of


def execute(plan: Plan) -> list[jax.Array]:
    return finish(plan, call.launch(plan.call, fill_buffers(plan)))


def fill_buffers(plan: Plan) -> dict[str, jax.Array]:
    return {name: _fill(name, plan) for name in plan.call.operands}


def finish(plan: Plan, buffers: dict[str, jax.Array]) -> list[jax.Array]:
    """Gives the call's results their final shapes, and applies what the call did not fuse."""
    problem, layout, sizes = plan.problem, plan.layout, sizes_of(plan.operands)

    def unflatten(name: str) -> Labelled:
        m, n = flat_size(layout.rows, sizes), flat_size(layout.columns, sizes)
        shape = [sizes[label] for label in layout.result_axes]
        return Labelled(buffers[name][..., :m, :n].reshape(shape), layout.result_axes)

    if plan.fusion.complete:
        results = [unflatten("d").arrange(problem.out_axes, sizes)]
        if "amax" in buffers:
            results.append(buffers["amax"].reshape(()))
        if problem.returns_preactivation:
            results.append(unflatten("aux").arrange(problem.out_axes, sizes))
    else:
        rest = {name: x for name, x in plan.operands.items() if name not in plan.fusion.applied}
        results = reference.apply_epilogue(problem, unflatten("d"), rest)
    return [jax.nn.relu(results[0])] if plan.relu_follows else results


def _fill(name: str, plan: Plan) -> jax.Array:
    """The contents of one of the call's buffers: the product of its sources, padded with zeros."""
    layout, fusion, buffer = plan.layout, plan.fusion, plan.call.operands[name]
    sizes, matrix = sizes_of(plan.operands), _matrix_labels(name, plan)
    sources = {"x": (layout.x,), "w": (layout.w,), **fusion.sources}[name]
    number = {"alpha": fusion.alpha, "beta": fusion.beta, "d_scale": fusion.d_scale}.get(name, 1)

    shape = (*buffer.shape[:-2], *(flat_size(group, sizes) for group in matrix))
    factors = [plan.operands[s].merge_axes([*layout.batch, *matrix], sizes) for s in sources]
    if number != 1 or not factors:
        factors.append(jnp.full([1] * len(shape), number, buffer.dtype))
    array, *others = (factor.astype(buffer.dtype) for factor in factors)
    for other in others:
        array = array * other

    array = jnp.broadcast_to(array, shape)
    if shape == buffer.shape:
        return array
    padding = [(0, full - size, 0) for size, full in zip(shape, buffer.shape, strict=True)]
    return lax.pad(array, jnp.zeros((), buffer.dtype), padding)


def _matrix_labels(name: str, plan: Plan) -> tuple[str, str]:
    """The labels that make up each of the last two axes of a buffer."""
    layout = plan.layout

    def scale(mode: call.ScaleMode, outer: str) -> tuple[str, str]:
        k_blocks = layout.k_axes.upper()
        return {
            "scalar": ("", ""),
            "vector": ("", outer),
            "1x128": (k_blocks, outer),
            "128x128": (outer.upper(), k_blocks),
        }[mode]

    return {
        "x": layout.x_matrix,
        "w": layout.w_matrix,
        "c": (layout.rows, layout.columns),
        "aux": (layout.rows, layout.columns),
        "bias": ("", layout.columns),
        "x_scale": scale(plan.call.x_scale_mode, layout.rows),
        "w_scale": scale(plan.call.w_scale_mode, layout.columns),
    }.get(name, ("", ""))
