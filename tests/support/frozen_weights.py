"""Frozen weights of each kind, and inputs whose products with them are exact."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltgemm as lt
from tests.support import fp8_oracle
from tests.support.oracle import BF16, E4M3, wide
from tests.support.packed_oracle import packed, quantized

int4 = functools.partial(packed, group_size=16)


def fp8(shape):
    """Its data is so small that even a GPU's fast accumulation is exact."""
    w, _ = quantized(shape)
    data = np.asarray(w.data) // 32
    return w._replace(data=jnp.asarray(data.astype(E4M3))), (data * wide(w.scale)).mT


each_weight = pytest.mark.parametrize(
    ("weight", "recipe"), [(int4, None), (quantized, None), (fp8, "fp8_row")], ids=["4", "8", "fp8"]
)


def signs(shape, dtype=BF16, seed=0):
    """Any recipe quantises these exactly, with a scale that is a power of two."""
    return np.random.default_rng(seed).choice([-3.5, 3.5], shape).astype(dtype)


BLOCK_OF = {"fp8_tensor": (-1, -1), "fp8_row": (1, -1), "fp8_block": (128, 128)}


def stored(w, recipe, transposed=True):
    """As a checkpoint from elsewhere would have it."""
    data, scale = fp8_oracle.quantize(w.T, E4M3, BLOCK_OF[recipe])
    return lt.Quantized(data, scale, True) if transposed else lt.Quantized(data.T, scale.T)
