"""Quantising, and the three products of each recipe, in NumPy."""

import ml_dtypes
import numpy as np

from tests.support.oracle import E4M3, E5M2, F32, I8, dequantize, normal, wide

RECIPES = ["fp8_tensor", "fp8_row", "fp8_block"]
BLOCKS = [(-1, -1), (1, -1), (-1, 1), (1, 128), (128, 1), (128, 128)]


def uneven(shape, dtype=F32, seed=0):
    """Rows and columns differ in size, so that a scale in the wrong place shows."""
    rows, columns = normal((*shape[:-1], 1), seed=seed), normal(shape[-1:], seed=seed + 1)
    return (normal(shape, seed=seed) * np.exp(rows / 2) * np.exp(columns / 2)).astype(dtype)


def quantize(x, dtype, block):
    """The data and the scale."""
    x, limit = np.asarray(x, F32), 127 if dtype == I8 else float(ml_dtypes.finfo(dtype).max)
    largest = np.abs(x)
    for axis, size in zip((-2, -1), block, strict=True):
        starts = np.arange(0, x.shape[axis], x.shape[axis] if size == -1 else size)
        largest = np.maximum.reduceat(largest, starts, axis)
    scale = np.where(largest < 2.0**-110, 1, largest / F32.type(limit)).astype(F32)
    values = np.clip(x / dequantize(np.ones_like(x), scale, False).astype(F32), -limit, limit)
    return (np.rint(values) if dtype == I8 else values).astype(dtype), scale


def rounded(x, recipe, role):
    """What a product sees of `x`, whose last axis it contracts."""
    blocks = {"fp8_tensor": (-1, -1), "fp8_row": (1, -1), "fp8_block": (1, 128)}
    block = (128, 128) if (recipe, role) == ("fp8_block", "weight") else blocks[recipe]
    dtype = E5M2 if (recipe, role) == ("fp8_tensor", "gradient") else E4M3
    return dequantize(*quantize(x, dtype, block), False)


def step(recipe, x, w, g):
    """`x @ w` and, for its cotangent `g`, the gradients of `x` and `w`."""
    x2, w, g2 = wide(x).reshape(-1, len(w)), wide(w), wide(g).reshape(-1, w.shape[1])
    y = rounded(x2, recipe, "activation") @ rounded(w.T, recipe, "weight").T
    dx = rounded(g2, recipe, "gradient") @ rounded(w, recipe, "weight").T
    dw = rounded(x2.T, recipe, "activation") @ rounded(g2.T, recipe, "gradient").T
    return y.reshape(g.shape), dx.reshape(x.shape), dw


def distance(got, want):
    assert np.shape(got) == np.shape(want)
    return np.linalg.norm(wide(got) - wide(want)) / np.linalg.norm(wide(want))


def assert_near(got, want, tolerance=3e-3):
    """Fast accumulation is about 1e-3 off. Another recipe's rounding would be 3e-2 off."""
    distances = [distance(x, y) for x, y in zip(got, want, strict=True)]
    assert all(each <= tolerance for each in distances), distances


def assert_same_codes(data, scale, want_data, want_scale):
    """Scales are within one ulp and codes within one step, which only a tie may take."""
    data, scale = np.asarray(data), np.asarray(scale)
    assert (data.dtype, data.shape) == (want_data.dtype, want_data.shape)
    assert (scale.dtype, scale.shape) == (F32, want_scale.shape)
    np.testing.assert_array_max_ulp(scale, want_scale, 1)
    steps = np.abs(data.view(I8).astype(int) - want_data.view(I8))
    assert steps.max() <= 1 and steps.sum() <= 2 + 0.02 * steps.size
