"""A Cholesky factorisation that stays quick on a busy CPU.

JAX calls SciPy's OpenBLAS there, whose threads spin while they wait for one another. With other
processes on the same two cores, that took 25 times as long as on one thread (SciPy 1.17).
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._core.axes import pad_axis, round_up

_BLOCK = 64


def cholesky(a: jax.Array) -> jax.Array:
    """The lower factor of a symmetric matrix. It has a NaN unless that is positive definite."""
    usual = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    return lax.platform_dependent(a, cpu=_in_blocks, default=usual)


def _in_blocks(a: jax.Array) -> jax.Array:
    """Makes the upper factor row by row. The added rows come last, and affect no others."""
    k, length = len(a), round_up(len(a), _BLOCK)
    places = jnp.arange(length)
    a = pad_axis(pad_axis(a, 0, length), 1, length) + jnp.diag((places >= k).astype(a.dtype))

    def add_block(upper: jax.Array, start: jax.Array) -> tuple[jax.Array, None]:
        above = lax.dynamic_slice_in_dim(upper, start, _BLOCK, 1)
        rest = lax.dynamic_slice_in_dim(a, start, _BLOCK) - above.T @ upper

        def add_row(index: jax.Array, own: jax.Array) -> jax.Array:
            row, place = rest[index] - own[:, start + index] @ own, start + index
            return own.at[index].set(jnp.where(places < place, 0, row / jnp.sqrt(row[place])))

        own = lax.fori_loop(0, _BLOCK, add_row, jnp.zeros_like(rest))
        return lax.dynamic_update_slice_in_dim(upper, own, start, 0), None

    upper, _ = lax.scan(add_block, jnp.zeros_like(a), places[::_BLOCK])
    return upper[:k, :k].T
