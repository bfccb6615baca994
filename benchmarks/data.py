"""Random inputs for a race, and the check of its results."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.races import BF16, F32, Race

Inputs = dict[str, jax.Array]

_POOL_SIZE = 2**29
_SAMPLED = 48


@functools.cache
def _pool() -> jax.Array:
    """Inputs are sliced from one array, because XLA takes a second to compile each random shape."""
    return jax.random.normal(jax.random.key(0, impl="rbg"), (_POOL_SIZE,), F32)


@functools.partial(jax.jit, static_argnames=("shape", "dtype", "is_scale"))
def _cut(
    pool: jax.Array, start: int, shape: tuple[int, ...], dtype: Any, is_scale: bool
) -> jax.Array:
    values = jax.lax.dynamic_slice_in_dim(pool, start, math.prod(shape)).reshape(shape)
    if is_scale:
        return 0.5 + jnp.abs(values)
    return (values * 32 if dtype == jnp.int8 else values).astype(dtype)


def normal(shape: tuple[int, ...], dtype: Any, seed: int) -> jax.Array:
    start = int(np.random.default_rng(seed).integers(_POOL_SIZE - math.prod(shape)))
    return _cut(_pool(), start, shape, dtype, False)


def make_inputs(race: Race, copies: int) -> list[Inputs]:
    m, n, k = race.shape
    shapes = {"a": (m, k), "b": (n, k) if race.transpose_b else (k, n)} | race.extras
    rng = np.random.default_rng(0)

    def make(name: str, shape: tuple[int, ...]) -> jax.Array:
        start = int(rng.integers(_POOL_SIZE - math.prod(shape)))
        dtype = BF16 if name == "bias" else race.dtype
        return _cut(_pool(), start, shape, dtype, name.endswith("scale"))

    return [{name: make(name, shape) for name, shape in shapes.items()} for _ in range(copies)]


class Sample:
    """The answer in float64 at some rows and columns, the first and the last among them."""

    def __init__(self, race: Race, inputs: Inputs) -> None:
        m, n, k = race.shape
        self.rows, self.columns = (np.linspace(0, size - 1, _SAMPLED, dtype=int) for size in (m, n))
        a = _take(inputs["a"], self.rows, 0)
        b = _take(inputs["b"], self.columns, 0 if race.transpose_b else 1)
        if "a_scale" in inputs:
            a = a * _scales(inputs["a_scale"], self.rows, m, k)
            b = b * _scales(inputs["b_scale"], self.columns, n, k)
        y = a @ b.T
        if "bias" in inputs:
            y = y + np.asarray(inputs["bias"]).astype(float)[self.columns]
        if race.options.get("activation") == "gelu":
            y = y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3)))
        self.want = y
        # Three roundings to bfloat16, or float16 sums over the longest K, stay within 1%.
        self.tolerance = 0 if race.dtype == jnp.int8 and not race.extras else 1e-2

    def check(self, contestant: str, out: jax.Array) -> None:
        got = _take(out, self.rows, 0)[:, self.columns]
        error = np.linalg.norm(got - self.want) / np.linalg.norm(self.want)
        if not error <= self.tolerance:
            raise AssertionError(f"{contestant} is wrong: its relative error is {error:.1e}")


def _take(matrix: jax.Array, indices: np.ndarray, axis: int) -> np.ndarray:
    """Rows or columns, as rows on the host."""
    return np.moveaxis(np.asarray(jnp.take(matrix, indices, axis)).astype(float), axis, 0)


def _scales(scale: jax.Array, indices: np.ndarray, length: int, k: int) -> np.ndarray:
    tiles = np.atleast_2d(np.asarray(scale)).astype(float)
    rows, columns = indices * tiles.shape[0] // length, np.arange(k) * tiles.shape[1] // k
    return tiles[np.ix_(rows, columns)]
