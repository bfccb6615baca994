"""Makes the `bounds` of groups, from their sizes or by sorting rows. It all runs on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._core.axes import Size
from jax_ltgemm._core.dtypes import I32
from jax_ltgemm._core.grouped import count_at_most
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
