"""Frozen weights with the NumPy arrays that they stand for. All their products are exact."""

import jax.numpy as jnp
import ml_dtypes
import numpy as np

import jax_ltgemm as lt

CODE_TYPES = ["uint4", "int4", "uint8", "int8", "float4_e2m1fn"]


def small_integers(shape, dtype=jnp.bfloat16, seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def random_codes(rng, shape, code_type):
    dtype = np.dtype(getattr(jnp, code_type))
    if code_type == "float4_e2m1fn":
        return rng.integers(0, 16, shape, np.uint8).view(dtype)
    info = ml_dtypes.iinfo(dtype)
    return rng.integers(info.min, info.max + 1, shape).astype(dtype)


def packed(shape, code_type="uint4", group_size=128, *, zeros=True, scale_dtype=np.float32, seed=1):
    """A `Packed` and its values. The scales are powers of two."""
    rng = np.random.default_rng(seed)
    *stack, k, n = shape
    length = max(k, 1) if group_size == -1 else group_size
    groups = (*stack, 1 if group_size == -1 else -(-k // length), n)
    codes = random_codes(rng, shape, code_type)
    scale = (2.0 ** rng.integers(-3, 0, groups)).astype(scale_dtype)
    zero = None
    if zeros:
        # For the 8-bit types, a difference must fit bfloat16's 8 bits.
        low, high = {"uint8": (0, 256), "int8": (-128, 128)}.get(code_type, (-2, 18))
        zero = rng.integers(low, high, groups).astype(np.uint8 if low == 0 else np.int8)

    def spread(x):
        return np.repeat(x.astype(np.float64), length, -2)[..., :k, :]

    values = (codes.astype(np.float64) - (spread(zero) if zeros else 0)) * spread(scale)
    return lt.Packed.from_codes(codes, scale, zero, group_size=group_size), values


def quantized(shape, dtype="int8", block=(-1, 1), *, transposed=True, seed=1):
    """A `Quantized` and its values. `block` is what shares a scale along K and along N."""
    rng = np.random.default_rng(seed)
    *stack, k, n = shape
    data = rng.integers(-128, 128, shape).astype(np.float32).astype(getattr(jnp, dtype))
    lengths = [size if each == -1 else each for size, each in zip((k, n), block, strict=True)]
    counts = [-(-size // each) for size, each in zip((k, n), lengths, strict=True)]
    scale = (2.0 ** rng.integers(-3, 0, (*stack, *counts))).astype(np.float32)
    spread = scale.repeat(lengths[0], -2).repeat(lengths[1], -1)[..., :k, :n]
    values = data.astype(np.float64) * spread
    if transposed:
        data, scale = (np.ascontiguousarray(x.swapaxes(-1, -2)) for x in (data, scale))
    return lt.Quantized(jnp.asarray(data), jnp.asarray(scale), transposed), values


def assert_rounds_to(found, want):
    """`found` must be `want`, rounded once to its type."""
    rounded = np.asarray(want).astype(np.float32).astype(found.dtype)
    np.testing.assert_array_equal(np.asarray(found, np.float64), rounded.astype(np.float64))
