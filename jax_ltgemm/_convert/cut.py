"""Takes part of a frozen weight along one axis, without widening the rest."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._convert.layout import NoLayout
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._quantize.packed import Packed, per_word
from jax_ltgemm._quantize.tiled import Tiled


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


def cut(weight: Tiled, axis: int, selection: Selection) -> Tiled:
    """The selected part, still in its few bits. Raises `NoLayout` if it cuts words or groups."""
    if selection.is_all_of(weight.shape[axis]):
        return weight
    stored = weight._stored_axis(axis)

    def cut_leaf(leaf: jax.Array, tile: int) -> jax.Array:
        if not tile:
            return leaf
        if selection.is_range_from_multiple_of(tile):
            start = selection.start if tile == 1 else selection.start // tile
            return lax.dynamic_slice_in_dim(
                leaf, start, ceil_div(len(selection.offsets), tile), stored
            )
        return jnp.take(leaf, selection.indices() // tile, stored, mode="clip")

    tiles = weight._tiles(axis)
    if isinstance(weight, Packed) and stored == weight.ndim - 2:
        unit = max(tiles.words, tiles.scale)
        if weight.order is not None or not selection.is_range_from_multiple_of(unit):
            raise NoLayout
        count = len(selection.offsets)
        is_last = selection.start + count == weight.shape[axis]
        if count % tiles.words and not is_last:
            raise NoLayout
        return weight._map(cut_leaf, tiles)._replace(padding=-count % tiles.words)
    return weight._map(cut_leaf, tiles)


def widen_packed_rows(weight: Packed, rows: Any, dtype: np.dtype) -> jax.Array:
    """Dequantises these indices of the packed axis, by way of the word that holds each."""
    if weight.transposed:
        return widen_packed_rows(weight.mT, rows, dtype).mT
    stack = weight.shape[:-2]
    rows = jnp.broadcast_to(jnp.asarray(rows)[:, None], (*stack, rows.size, 1))
    if weight.order is not None:
        rows = jnp.take_along_axis(jnp.argsort(weight.order, -2), rows, -2)

    def entries(leaf: jax.Array, tile: int) -> jax.Array:
        indices = rows // tile if tile else jnp.zeros_like(rows)
        return jnp.take_along_axis(leaf, indices, -2, mode="clip")[..., None, :]

    weight = weight._replace(order=None)
    words = weight._map(entries, weight._tiles(weight.ndim - 2))
    values = words._replace(group_size=-1, padding=0).dequantize(dtype)
    places = rows[..., None] % per_word(weight.code_type)
    return jnp.take_along_axis(values, places, -2, mode="clip")[..., 0, :]
