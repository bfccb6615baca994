"""Takes part of a frozen weight along one axis, without widening the rest."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._convert.layout import NoLayout
from jax_ltgemm._core.axes import BLOCK, ceil_div
from jax_ltgemm._core.packing import Packing
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._quantize.quantized import Quantized


class Selection(NamedTuple):
    """The indices `start + offsets`. Either may be traced. `offsets` is a vector or a range."""

    start: Any
    offsets: Any

    def indices(self) -> Any:
        is_range = isinstance(self.offsets, range)
        return self.start + (np.arange(len(self.offsets)) if is_range else self.offsets)

    def is_range_from_multiple_of(self, unit: int) -> bool:
        is_aligned = unit == 1 or (isinstance(self.start, int) and self.start % unit == 0)
        return isinstance(self.offsets, range) and is_aligned

    def is_all_of(self, length: int) -> bool:
        return isinstance(self.offsets, range) and len(self.offsets) == length


def leaf_axis(weight: Frozen, axis: int) -> int:
    """The axis of the weight's leaves that holds this axis of the array it stands for."""
    is_swapped = weight.transposed and axis >= weight.ndim - 2
    return 2 * weight.ndim - 3 - axis if is_swapped else axis


def is_packed_along(weight: Frozen, axis: int) -> bool:
    return isinstance(weight, Packed) and leaf_axis(weight, axis) == weight.ndim - 2


def tiles(weight: Frozen, axis: int) -> Any:
    """For each leaf, how many elements along the axis share an entry, or 0 if all of them do."""
    length, stored = weight.shape[axis], leaf_axis(weight, axis)

    def tile(leaf: jax.Array) -> int:
        return 1 if leaf.shape[stored] == length else 0 if leaf.shape[stored] == 1 else BLOCK

    result = jax.tree.map(tile, weight)
    if isinstance(weight, Packed) and is_packed_along(weight, axis):
        group = max(weight.group_size, 0)
        zero = None if weight.zero_point is None else group
        return result._replace(words=_per_word(weight), scale=group, zero_point=zero)
    return result


def cut(weight: Frozen, axis: int, selection: Selection) -> Frozen:
    """The selected part, still in its few bits. Raises `NoLayout` if it cuts words or groups."""
    if selection.is_all_of(weight.shape[axis]):
        return weight
    stored, count = leaf_axis(weight, axis), len(selection.offsets)

    def cut_leaf(leaf: jax.Array, tile: int) -> jax.Array:
        if not tile:
            return leaf
        if selection.is_range_from_multiple_of(tile):
            start = selection.start if tile == 1 else selection.start // tile
            return lax.dynamic_slice_in_dim(leaf, start, ceil_div(count, tile), stored)
        return jnp.take(leaf, selection.indices() // tile, stored, mode="clip")

    each_tile = tiles(weight, axis)
    if isinstance(weight, Packed) and is_packed_along(weight, axis):
        unit = max(each_tile.words, each_tile.scale)
        if weight.order is not None or not selection.is_range_from_multiple_of(unit):
            raise NoLayout
        is_last = selection.start + count == weight.shape[axis]
        if count % each_tile.words and not is_last:
            raise NoLayout
        return jax.tree.map(cut_leaf, weight, each_tile)._replace(padding=-count % each_tile.words)
    return jax.tree.map(cut_leaf, weight, each_tile)


def widen_packed_rows(weight: Packed, rows: Any, dtype: np.dtype) -> jax.Array:
    """Dequantises these indices of the packed axis, by way of the word that holds each."""
    if weight.transposed:
        return widen_packed_rows(weight.mT, rows, dtype).mT
    per_word, stack = _per_word(weight), weight.shape[:-2]
    rows = jnp.broadcast_to(jnp.asarray(rows)[:, None], (*stack, len(rows), 1))
    if weight.order is not None:
        rows = jnp.take_along_axis(jnp.argsort(weight.order, -2), rows, -2)

    def entries(leaf: jax.Array, tile: int) -> jax.Array:
        indices = rows // tile if tile else jnp.zeros_like(rows)
        return jnp.take_along_axis(leaf, indices, -2, mode="clip")[..., None, :]

    weight = weight._replace(order=None)
    words = jax.tree.map(entries, weight, tiles(weight, weight.ndim - 2))
    values = words._replace(group_size=-1, padding=0).dequantize(dtype)
    return jnp.take_along_axis(values, rows[..., None] % per_word, -2, mode="clip")[..., 0, :]


def with_full_scale(weight: Frozen) -> Frozen:
    """Gives a checked Quantized's scale the data's rank and leading axes, as Packed's leaves have."""
    if isinstance(weight, Packed):
        return weight
    data, scale = weight.data, weight.scale
    scale = scale.reshape((1,) * data.ndim) if scale.size == 1 else scale
    scale = jnp.broadcast_to(scale, data.shape[:-2] + scale.shape[-2:])
    return Quantized(data, scale, weight.transposed)


def _per_word(weight: Packed) -> int:
    return Packing(np.dtype(getattr(jnp, weight.code_type))).per_word
