"""Runs one product of a traced program in this library."""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax_ltgemm._api.dot_general import dot_general
from jax_ltgemm._api.linear import linear
from jax_ltgemm._api.ragged_dot import ragged_dot
from jax_ltgemm._convert.equations import Axes, axes_of, precision_of, size_of
from jax_ltgemm._convert.layout import Factor, NoLayout, in_source_order, join, size
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.dtypes import at_least_f32
from jax_ltgemm._fp8.recipe import Recipe, check_weight
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._sharding import meshes

# XLA copies a slice before any custom call reads it. With this few rows that would cost more than
# the product, so the grouped kernel gets the whole stack, in which the other groups are empty.
_FEW_ROWS = 64


def with_array(eqn: JaxprEqn, side: int, recipe: Recipe | None, operands: Sequence[Any]) -> Any:
    """The product, for a weight that is an array."""
    x, w, x_axes, w_axes = operands[1 - side], operands[side], *_both_axes(eqn, side)
    precision, dtype = precision_of(eqn), eqn.outvars[0].aval.dtype
    sharding = eqn.params["out_sharding"]
    has_experts = recipe and size_of(w.shape, w_axes.batch) != 1 and not _may_be_sharded(x, w)
    if w_axes.groups or has_experts:
        w, is_transposed = _as_stack(w, w_axes)
        rows = _as_matrix(x, x_axes.batch + x_axes.free, x_axes.summed)
        sizes = operands[2] if w_axes.groups else jnp.full(len(w), size_of(x.shape, x_axes.free))
        options: dict[str, Any] = {"recipe": recipe, "out_sharding": sharding}
        out = ragged_dot(rows, w, sizes, precision, dtype, transpose_rhs=is_transposed, **options)
        shape = [eqn.outvars[0].aval.shape[axis] for axis in _weight_last(eqn, side)]
        return _in_order_of(eqn, side, out.reshape(shape))
    if sharding is not None:
        spec = [*sharding.spec, *[None] * eqn.outvars[0].aval.ndim]
        spec = [spec[axis] for axis in _weight_last(eqn, side)]
        sharding = sharding.update(spec=sharding.spec.update(partitions=spec))
    dimensions = (x_axes.summed, w_axes.summed), (x_axes.batch, w_axes.batch)
    out = dot_general(x, w, dimensions, precision, dtype, out_sharding=sharding, recipe=recipe)
    return _in_order_of(eqn, side, out)


def with_view(eqn: JaxprEqn, side: int, recipe: Recipe | None, operands: Sequence[Any]) -> Any:
    """The product, for a frozen weight. Raises `NoLayout` if its axes do not allow that."""
    x, view, x_axes, w_axes = operands[1 - side], operands[side], *_both_axes(eqn, side)
    factors = view.layout.axes()
    batch, summed, free, groups = (join(factors[axis] for axis in axes) for axes in w_axes)
    rank = view.weight.ndim - 2
    stack, first, second = (
        in_source_order(f for f in join(factors) if max(f.axis - rank, -1) == i) for i in (-1, 0, 1)
    )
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
    missing = [] if w_axes.groups else [f for f in stack if f in free]
    leading = [] if w_axes.groups else stack
    x = _arrange(
        lax.broadcast(x, _lengths(missing)),
        [*missing, *batch, *rows, *summed],
        [*leading, *rows, *k],
    )
    x = x.reshape([size(leading), *row_shape, size(k)])

    dtype, to_sum = eqn.outvars[0].aval.dtype, [i for i, f in enumerate(stack) if f in summed]
    sizes = operands[2] if w_axes.groups else None
    wide = at_least_f32(dtype) if to_sum else dtype
    out = _multiply(x, view, is_transposed, sizes, recipe, precision_of(eqn), wide)
    out = out.reshape([*_lengths(leading), *row_shape, *_lengths(n)])
    out = out.sum(to_sum).astype(dtype) if to_sum else out
    kept = [f for f in leading if f not in summed]
    out = _arrange(out, [*kept, *rows, *n], [*batch, *rows, *free])
    shape = [eqn.outvars[0].aval.shape[axis] for axis in _weight_last(eqn, side)]
    return _in_order_of(eqn, side, out.reshape(shape))


def _multiply(
    x: jax.Array,
    view: View,
    is_transposed: bool,
    sizes: jax.Array | None,
    recipe: Recipe | None,
    precision: Any,
    dtype: np.dtype,
) -> jax.Array:
    """Multiplies `x[G, ..., K]` by the G matrices in view, or its groups of `sizes` rows if G is 1."""
    stack = view.weight.shape[:-2]
    selections = [view.selection(axis) for axis in range(view.weight.ndim)]
    is_whole = [x.is_all_of(n) for x, n in zip(selections, view.weight.shape, strict=True)]
    rows, is_sharded = math.prod(x.shape[:-1]), _may_be_sharded(x, *jax.tree.leaves(view.weight))
    in_place = not all(is_whole) and all(is_whole[-2:]) and not (is_sharded and len(stack) > 1)
    in_place = in_place and isinstance(rows, int) and rows <= _FEW_ROWS
    weight = view.weight if in_place else view.compact().weight
    weight = weight.mT if is_transposed else weight
    recipe = recipe if recipe and _fits(weight, recipe) else None

    count = math.prod(weight.shape[:-2])
    dense = functools.partial(linear, recipe=recipe, precision=precision, out_dtype=dtype)
    if sizes is None and count == 1:
        return dense(x[0], jax.tree.map(lambda leaf: leaf.reshape(leaf.shape[-2:]), weight))
    weight = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[-2:]), weight)
    if sizes is None and is_sharded and not in_place:
        return jax.vmap(dense)(x, weight)  # Unlike the grouped product, this can shard the stack.
    sizes = jnp.full(len(x), math.prod(x.shape[1:-1])) if sizes is None else sizes
    if in_place:
        sizes = sizes.reshape([len(selection.offsets) for selection in selections[:-2]])
        for axis, (selection, length) in enumerate(zip(selections, stack, strict=False)):
            sizes = _spread(sizes, axis, selection.indices(), length)
    x = x.reshape(rows, x.shape[-1])
    return ragged_dot(x, weight, sizes.ravel(), precision, dtype, recipe=recipe)


def _spread(sizes: jax.Array, axis: int, indices: Any, length: int) -> jax.Array:
    """Puts the sizes at these indices of a longer axis, with zeros elsewhere."""
    hits = lax.iota(jnp.int32, length)[:, None] == jnp.asarray(indices, jnp.int32)[None, :]
    sizes = jnp.moveaxis(sizes, axis, -1)[..., None, :]
    hits = lax.broadcast(hits, sizes.shape[:-2])
    return jnp.moveaxis(jnp.where(hits, sizes, 0).sum(-1), -1, axis)


def _fits(weight: Frozen, recipe: Recipe) -> bool:
    try:
        check_weight("The weight", weight, recipe)
    except ValueError:
        return False
    return True


def _both_axes(eqn: JaxprEqn, side: int) -> tuple[Axes, Axes]:
    return axes_of(eqn, 1 - side), axes_of(eqn, side)


def _weight_last(eqn: JaxprEqn, side: int) -> list[int]:
    """The result's axes, in the order that they would have with the weight on the right."""
    axes, left = list(range(eqn.outvars[0].aval.ndim)), axes_of(eqn, 0)
    start, end = len(left.batch), len(left.batch + left.free)
    return axes if side else axes[:start] + axes[end:] + axes[start:end]


def _in_order_of(eqn: JaxprEqn, side: int, out: jax.Array) -> jax.Array:
    return _arrange(out, _weight_last(eqn, side), range(out.ndim))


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


def _may_be_sharded(*arrays: jax.Array) -> bool:
    return meshes.may_be_sharded({str(i): Labelled(x, "") for i, x in enumerate(arrays)})
