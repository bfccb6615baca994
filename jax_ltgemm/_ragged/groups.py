"""Which rows belong to which group. All of it is computed on the device.

`bounds` is an int32 array with one entry more than there are groups. It never decreases and lies
within [0, M]. Group `e` has the rows from `bounds[e]` up to `bounds[e + 1]`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import min_dim

from jax_ltgemm._core.axes import Size, ceil_div
from jax_ltgemm._core.dtypes import I32
from jax_ltgemm._sharding import meshes


def bounds_of(sizes: jax.Array, rows: Size, offset: jax.Array | None, groups: Size) -> jax.Array:
    """The bounds of `groups` groups, which are those of `sizes` from the index `offset` on."""
    ends = jnp.cumsum(clip_to_int32(sizes, 0, rows).astype(jnp.uint32))
    ends = jnp.minimum(ends, jnp.uint32(rows)).astype(I32)
    most = rows * sizes.size
    if not isinstance(most, int) or most >= 2**32:
        ends = lax.cummax(ends)  # The sum may wrap around, but only after it has reached `rows`.
    bounds = jnp.pad(ends, (1, 0))
    if offset is None:
        return bounds
    indices = clip_to_int32(offset, -groups, sizes.size) + jnp.arange(groups + 1, dtype=I32)
    return bounds[jnp.clip(indices, 0, sizes.size)]


def clip_to_int32(x: jax.Array, low: Size, high: Size) -> jax.Array:
    """Clips integers of any type to a range that int32 holds. `low` is at most 0."""
    x = x if x.dtype.itemsize >= 4 else x.astype(I32)
    if jnp.issubdtype(x.dtype, jnp.signedinteger):
        x = jnp.maximum(x, jnp.asarray(low, x.dtype))
    return jnp.minimum(x, jnp.asarray(high, x.dtype)).astype(I32)


def zero_outside_groups(x: jax.Array, bounds: jax.Array) -> jax.Array:
    """Replaces the rows of a matrix that are in no group by zeros."""
    row = jnp.arange(x.shape[0], dtype=I32)[:, None]
    return jnp.where((bounds[0] <= row) & (row < bounds[-1]), x, jnp.zeros((), x.dtype))


def group_of_each_row(bounds: jax.Array, rows: Size) -> jax.Array:
    """A row in no group gets the number of groups."""
    group = count_at_most(bounds, jnp.arange(rows, dtype=I32)) - 1
    return jnp.where(group < 0, bounds.size - 1, group)


def count_at_most(ascending: jax.Array, limits: jax.Array) -> jax.Array:
    """How many of the sorted values are at most each limit, by a binary search.

    `jnp.searchsorted` would refuse a symbolic size.
    """
    size, count = ascending.size, jnp.zeros_like(limits)
    for bit in reversed(range(size.bit_length() if isinstance(size, int) else 31)):
        trial = count + 2**bit
        fits = (trial <= size) & (ascending.take(trial - 1, mode="clip") <= limits)
        count = jnp.where(fits, trial, count)
    return count


def list_tiles(bounds: jax.Array, rows: Size, height: int) -> tuple[jax.Array, ...]:
    """The group, first row and number of rows of as many tiles as any `bounds` could need."""
    counts = ceil_div(jnp.diff(bounds), height)
    ends = jnp.cumsum(counts, dtype=I32)
    index = jnp.arange(min_dim(rows, rows // height + counts.size), dtype=I32)
    group = jnp.minimum(count_at_most(ends, index), counts.size - 1)
    # Tiles that these groups do not need start past the last row, and are empty.
    first = bounds[group] + (index - (ends - counts)[group]) * height
    first = jnp.where(index < ends[-1], first, rows)
    return group, first, jnp.clip(bounds[group + 1] - first, 0, height)


class Sorting(NamedTuple):
    """Rows sorted by group. Place `i` holds row `order[i]`, and row `r` is at `inverse[r]`."""

    order: jax.Array
    inverse: jax.Array
    bounds: jax.Array


def sort_by_group(group: jax.Array, groups: Size) -> Sorting:
    """Sorts stably. Rows whose `group` is `groups` come last, and are in no group."""
    # `jnp.argsort` is not used: in JAX 0.10 it gives a wrong type under `shard_map`, which makes
    # gradients silently wrong.
    group, rows = meshes.vary_alike([group, jnp.arange(group.size, dtype=I32)])
    ascending, order = lax.sort((group, rows), num_keys=1)
    _, inverse = lax.sort((order, rows), num_keys=1)
    return Sorting(order, inverse, count_at_most(ascending, jnp.arange(groups + 1, dtype=I32) - 1))
