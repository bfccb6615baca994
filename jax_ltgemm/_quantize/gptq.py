"""GPTQ: rounds a matrix one row at a time, and lets the later rows make up for each error.

With `H = x.T @ x`, a column's error `e = w - q` costs `e @ H @ e`. If `H = U @ U.T` with `U` upper
triangular, that is a sum of squares, of which term k has only `e[:k + 1]`. Row k is rounded so as
to make its own term least. This is the method of Frantar et al. (2022).

The most active inputs go first. All scales are chosen beforehand, so the groups stay where they
are, and the result is stored like any other weight.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._core.axes import pad_axis, round_up
from jax_ltgemm._core.dtypes import E2M1, F32
from jax_ltgemm._quantize import pack
from jax_ltgemm._quantize.cholesky import cholesky
from jax_ltgemm._quantize.pack import Grid, Scheme
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._quantize.quantized import Quantized
from jax_ltgemm._quantize.tiled import Tiled

_DAMPING = 0.01  # This share of the diagonal's mean is added to it.
_BLOCK = 64  # Rows whose effect on one another is computed row by row.
# On a GPU the default is TF32, whose errors are larger than the damping of a quiet input.
_PRECISION = lax.Precision.HIGHEST


class Statistics(NamedTuple):
    """For each matrix, `x.T @ x` and how many rows `x` had."""

    sums: jax.Array
    rows: jax.Array

    @staticmethod
    def zeros(count: int, k: int, sharding: Any = None) -> "Statistics":
        return Statistics(*(jnp.zeros(x, F32, device=sharding) for x in ((count, k, k), (count,))))

    def are_finite(self) -> jax.Array:
        """No entry is larger than the diagonal's largest."""
        return jnp.isfinite(self.sums.diagonal(0, -2, -1)).all(-1)


class Factors(NamedTuple):
    """What rounding needs of one matrix's statistics. Siblings share it.

    Attributes:
        h: `H`, scaled so that its diagonal is about 1.
        order: The rows, in the order in which they are rounded.
        feedback: In that order, how much of each earlier row's error is added to a row.
        importance: What a squared error costs in each row, once the later ones have made up for it.
    """

    h: jax.Array
    order: jax.Array
    feedback: jax.Array
    importance: jax.Array


def factorize(statistics: Statistics) -> Factors:
    sums, k = statistics.sums, len(statistics.sums)
    mean = jnp.sum(sums.diagonal() / k)
    h = sums / jnp.where(mean > 0, mean, 1)
    backwards = jnp.argsort(h.diagonal())
    ordered = h[backwards][:, backwards]
    # Correlations that only the samples have would harm other data, and their spread is about this.
    # Raising each input's own weight by as much cuts SmolLM2's divergence on other text by a third.
    doubt = jnp.sqrt(k / jnp.maximum(statistics.rows, 1)) * ordered.diagonal()

    def attempt(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        return 10 * state[0], cholesky(ordered + jnp.diag(doubt + state[0]))

    def has_failed(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        """Rounding errors can leave a singular matrix indefinite, even with the usual damping."""
        return ~jnp.isfinite(state[1]).all() & jnp.isfinite(state[0])

    _, lower = lax.while_loop(
        has_failed, attempt, (jnp.float32(_DAMPING), jnp.full_like(h, jnp.nan))
    )
    pivots = lower.diagonal()
    feedback = jnp.tril((lower / pivots[None]).T[::-1, ::-1], -1)
    return Factors(h, backwards[::-1], feedback, pivots[jnp.argsort(backwards)] ** 2)


def round_matrix(w: jax.Array, nearest: Tiled, factors: Factors) -> Tiled:
    """`w[K, N]` in the format of `nearest`, from which it keeps the columns that cost no more."""
    w = w.astype(F32)

    def cost(weight: Tiled) -> jax.Array:
        errors = (w - weight.dequantize(F32)) / _unit(w)
        return jnp.sum(errors * jnp.dot(factors.h, errors, precision=_PRECISION), 0)

    if isinstance(nearest, Quantized):
        tiles = _round_tiles(w, nearest, factors)
        is_better = (cost(tiles) < cost(nearest))[:, None]
        return nearest._replace(data=jnp.where(is_better, tiles.data, nearest.data))
    assert isinstance(nearest, Packed)
    packed = _round_packed(w, nearest, factors)
    choose = functools.partial(jnp.where, (cost(packed) < cost(nearest))[None])
    return packed._replace(factor=None)._map(choose, nearest)._replace(factor=nearest.factor)


def _round_packed(w: jax.Array, nearest: Packed, factors: Factors) -> Packed:
    scheme = Scheme(
        np.dtype(getattr(jnp, nearest.code_type)), nearest.group_size, nearest.scale.dtype
    )
    grid = _best_grid(w, factors.importance, scheme, nearest.factor)
    span = len(w) if scheme.group_size == -1 else scheme.group_size
    return pack.assemble(_sweep(w, grid, span, scheme.dtype, factors), grid, scheme)


def _round_tiles(w: jax.Array, nearest: Quantized, factors: Factors) -> Quantized:
    """Clipping gains little in 8 bits, so the scales stay. Data and scales are stored `[N, K]`."""
    assert nearest.transposed
    span, width = (nearest._tiles(axis).scale or w.shape[axis] for axis in (0, 1))
    grid = Grid(nearest.scale.T[:, np.arange(w.shape[1]) // width])
    codes = _sweep(w, grid, span, nearest.data.dtype, factors)
    return nearest._replace(data=codes.T.astype(nearest.data.dtype))


def _best_grid(
    w: jax.Array, importance: jax.Array, scheme: Scheme, factor: jax.Array | None
) -> Grid:
    """Tries several ranges for each group, and keeps the one with the least weighted error."""
    groups, weights = (pack.in_groups(x, scheme.group_size) for x in (w, importance[:, None]))
    (low, high), unit = pack.ranges_of(groups), _unit(w)

    def grid_of(shares: jax.Array) -> Grid:
        return pack.grid_for(low * shares[0], high * shares[1], scheme, factor)

    def cost(shares: jax.Array) -> jax.Array:
        grid = grid_of(shares)
        codes = pack.round_groups(groups, grid, scheme.dtype)
        codes = codes if grid.zero is None else codes - grid.zero[:, None]
        return jnp.sum(weights * ((codes * grid.step[:, None] - groups) / unit) ** 2, 1)

    candidates = jnp.asarray(_shares(scheme), F32)
    return grid_of(jnp.moveaxis(candidates[lax.map(cost, candidates).argmin(0)], -1, 0))


def _shares(scheme: Scheme) -> np.ndarray:
    """Factors for the two ends of a range, which only a zero point lets differ."""
    if jnp.issubdtype(scheme.dtype, jnp.unsignedinteger):
        return np.array(list(itertools.product(np.linspace(1, 0.7, 4), repeat=2)))
    # E2M1 has finer steps below 4, so a wider range can win.
    shares = np.linspace(0.75, 1.5, 13) if scheme.dtype == E2M1 else np.linspace(1, 0.7, 7)
    return np.stack([shares, shares], 1)


def _sweep(w: jax.Array, grid: Grid, span: int, dtype: np.dtype, factors: Factors) -> jax.Array:
    """The codes of `w[K, N]`. Each row of the grid serves `span` of its rows."""
    (k, n), steps = w.shape, grid.step
    length = round_up(k, _BLOCK)
    order = pad_axis(factors.order, 0, length)  # The added rows come last, and affect no others.
    feedback = pad_axis(pad_axis(factors.feedback, 0, length), 1, length)

    def round_block(errors: jax.Array, start: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows, coupling = (lax.dynamic_slice_in_dim(x, start, _BLOCK) for x in (order, feedback))
        wanted = w[rows] + jnp.dot(coupling, errors, precision=_PRECISION)
        coupling = lax.dynamic_slice_in_dim(coupling, start, _BLOCK, 1)
        zeros = None if grid.zero is None else grid.zero[rows // span]

        def round_row(own: jax.Array, item: tuple[Any, ...]) -> tuple[jax.Array, jax.Array]:
            index, row, wanted, coupling, step, zero = item
            wanted += jnp.dot(coupling, own, precision=_PRECISION)
            codes = pack.nearest_codes(wanted, step, zero, dtype)
            error = row - (codes if zero is None else codes - zero) * step
            return lax.dynamic_update_index_in_dim(own, error, index, 0), codes

        items = jnp.arange(_BLOCK), w[rows], wanted, coupling, steps[rows // span], zeros
        own, codes = lax.scan(round_row, jnp.zeros((_BLOCK, n), F32), items)
        return lax.dynamic_update_slice_in_dim(errors, own, start, 0), codes

    _, codes = lax.scan(round_block, jnp.zeros((length, n), F32), jnp.arange(0, length, _BLOCK))
    return codes.reshape(length, n)[jnp.argsort(factors.order)]


def _unit(w: jax.Array) -> jax.Array:
    """Errors are divided by this, so that their squares neither overflow nor vanish."""
    return jnp.max(abs(w), where=jnp.isfinite(w), initial=jnp.finfo(F32).tiny)
