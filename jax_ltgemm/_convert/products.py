"""Runs one product of a traced program in this library."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._api.dot_general import dot_general, select_axes
from jax_ltgemm._api.ragged_dot import ragged_dot
from jax_ltgemm._convert import stacks
from jax_ltgemm._convert.equations import Axes, Equation, axes_of, precision_of, size_of
from jax_ltgemm._convert.layout import Factor, NoLayout, in_source_order, join, size
from jax_ltgemm._core.dtypes import at_least_f32
from jax_ltgemm._fp8.recipe import Recipe


def with_array(eqn: Equation, side: int, recipe: Recipe | None, operands: Sequence[Any]) -> Any:
    """The product, for a weight that is an array."""
    x, w, x_axes, w_axes = operands[1 - side], operands[side], *_both_axes(eqn, side)
    precision, dtype = precision_of(eqn), eqn.outvars[0].aval.dtype
    sharding = eqn.params["out_sharding"]
    has_experts = recipe and size_of(w.shape, w_axes.batch) != 1 and not stacks.may_be_sharded(x, w)
    if w_axes.groups or has_experts:
        w, is_transposed = _as_stack(w, w_axes)
        rows = _as_matrix(x, x_axes.batch + x_axes.free, x_axes.summed)
        sizes = operands[2] if w_axes.groups else jnp.full(len(w), size_of(x.shape, x_axes.free))
        options: dict[str, Any] = {"recipe": recipe, "out_sharding": sharding}
        out = ragged_dot(rows, w, sizes, precision, dtype, transpose_rhs=is_transposed, **options)
        return _as_result_of(eqn, side, out)
    sharding = select_axes(sharding, _weight_last(eqn, side))
    dimensions = (x_axes.summed, w_axes.summed), (x_axes.batch, w_axes.batch)
    out = dot_general(x, w, dimensions, precision, dtype, out_sharding=sharding, recipe=recipe)
    return _as_result_of(eqn, side, out)


def with_view(eqn: Equation, side: int, recipe: Recipe | None, operands: Sequence[Any]) -> Any:
    """The product, for a frozen weight. Raises `NoLayout` if its axes do not allow that."""
    x, view, x_axes, w_axes = operands[1 - side], operands[side], *_both_axes(eqn, side)
    factors = view.layout.axes()
    batch, summed, free, groups = (join(factors[axis] for axis in axes) for axes in w_axes)
    stored, rank = in_source_order(join(factors)), view.weight.ndim - 2
    stack = [f for f in stored if f.axis < rank]
    first, second = ([f for f in stored if f.axis == axis] for axis in (rank, rank + 1))
    is_transposed = not (set(first) <= set(summed) and set(second) <= set(free))
    k, n = (second, first) if is_transposed else (first, second)
    if not (set(k) <= set(summed) and set(n) <= set(free)):
        raise NoLayout
    if w_axes.groups and list(groups) != stack:
        raise NoLayout

    # Factors serve as the labels of axes, and so do the positions of the activations' free axes.
    rows, row_shape = x_axes.free, [x.shape[axis] for axis in x_axes.free]
    x = x.transpose(x_axes.batch + rows + x_axes.summed)
    x = x.reshape([*_lengths(batch), *row_shape, *_lengths(summed)])
    leading = [] if w_axes.groups else stack
    missing = [f for f in leading if f in free]  # Matrices that all take the same rows.
    x = _arrange(
        lax.broadcast(x, _lengths(missing)),
        [*missing, *batch, *rows, *summed],
        [*leading, *rows, *k],
    )
    x = x.reshape([size(leading), *row_shape, size(k)])

    dtype, to_sum = eqn.outvars[0].aval.dtype, [i for i, f in enumerate(stack) if f in summed]
    sizes = operands[2] if w_axes.groups else None
    wide = at_least_f32(dtype) if to_sum else dtype
    options = stacks.Options(is_transposed, recipe, precision_of(eqn), wide)
    out = stacks.multiply(x, view, sizes, options)
    out = out.reshape([*_lengths(leading), *row_shape, *_lengths(n)])
    out = out.sum(to_sum).astype(dtype) if to_sum else out
    kept = [f for f in leading if f not in summed]
    out = _arrange(out, [*kept, *rows, *n], [*batch, *rows, *free])
    return _as_result_of(eqn, side, out)


def _both_axes(eqn: Equation, side: int) -> tuple[Axes, Axes]:
    return axes_of(eqn, 1 - side), axes_of(eqn, side)


def _weight_last(eqn: Equation, side: int) -> list[int]:
    """The result's axes, in the order that they would have with the weight on the right."""
    axes, left = list(range(eqn.outvars[0].aval.ndim)), axes_of(eqn, 0)
    start, end = len(left.batch), len(left.batch + left.free)
    return axes if side else axes[:start] + axes[end:] + axes[start:end]


def _as_result_of(eqn: Equation, side: int, out: jax.Array) -> jax.Array:
    """Shapes a result whose elements are in the order of `_weight_last`."""
    axes, shape = _weight_last(eqn, side), eqn.outvars[0].aval.shape
    return _arrange(out.reshape([shape[axis] for axis in axes]), axes, range(len(axes)))


def _arrange(x: jax.Array, labels: Sequence[Hashable], wanted: Sequence[Hashable]) -> jax.Array:
    return lax.transpose(x, [labels.index(label) for label in wanted])


def _lengths(factors: Sequence[Factor]) -> list[int]:
    return [factor.length for factor in factors]


def _as_matrix(x: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """Makes one axis of each group of axes."""
    shape = [size_of(x.shape, group) for group in groups]
    return lax.transpose(x, [axis for group in groups for axis in group]).reshape(shape)


def _as_stack(w: jax.Array, axes: Axes) -> tuple[jax.Array, bool]:
    """`[G, K, N]`, or `[G, N, K]` if K is already last, and whether it is the latter."""
    is_transposed = w.ndim - 1 in axes.summed
    last_two = (axes.free, axes.summed) if is_transposed else (axes.summed, axes.free)
    return _as_matrix(w, axes.batch + axes.groups, *last_two), is_transposed
