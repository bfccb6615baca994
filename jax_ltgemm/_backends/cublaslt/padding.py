"""Which sizes to pad with zeros: those that cuBLASLt refuses, and those that it runs slowly."""

from typing import NamedTuple

import numpy as np

from jax_ltgemm._backends.layout import Layout
from jax_ltgemm._core.axes import Size, round_up
from jax_ltgemm._core.dtypes import EIGHT_BIT, F32, I8, SIXTEEN_BIT
from jax_ltgemm._core.precision import Arithmetic

# The fast kernels need every row of every matrix to start on a multiple of this many bytes.
ALIGNMENT = 16

# An H100's speeds, rounded. Only their ratios matter.
_COPIED_BYTES_PER_SECOND = 1.2e12
_SECONDS_PER_COPY = 2e-6
_SECONDS_SAVED_PER_FLOP = 1 / 120e12 - 1 / 650e12

# A small result with a long K fills the GPU only if cuBLASLt splits K. We allow only even splits,
# because of a known fault, so it can pay to pad K until there are some.
_LONG_K = 4096
_SMALL_RESULT = 2**18
_EVENLY_SPLIT_K = 128
_SECONDS_SAVED_PER_K = 4e-9


class Dims(NamedTuple):
    m: Size
    n: Size
    k: Size


class Counts(NamedTuple):
    """The number of matrices in each buffer."""

    x: Size
    w: Size
    d: Size


def pad(
    dims: Dims,
    counts: Counts,
    layout: Layout,
    arithmetic: Arithmetic,
    d_dtype: np.dtype,
    *,
    blocks: bool,
) -> Dims:
    """The sizes to run the product at. `blocks` says that cuBLASLt applies 128-block scales."""
    dtype = arithmetic.dtypes[0]
    if dtype in EIGHT_BIT:
        n_multiple = 4 if dtype == I8 else ALIGNMENT // min(d_dtype.itemsize, 2)
        return _round_up(dims, Dims(4 if blocks else 1, n_multiple, ALIGNMENT))

    tensor_cores = dtype in SIXTEEN_BIT or (dtype == F32 and arithmetic.compute != "32F")
    if not tensor_cores or not all(isinstance(size, int) for size in (*dims, *counts)):
        return dims

    step = ALIGNMENT // dtype.itemsize
    k_step = step if layout.w_transposed or not layout.x_transposed else 1
    multiples = Dims(step if layout.x_transposed else 1, step, k_step)
    saving = 0.0
    if _round_up(dims, multiples) != dims:
        saving += 2 * counts.d * dims.m * dims.n * dims.k * _SECONDS_SAVED_PER_FLOP
    if dims.k >= _LONG_K and dims.k % step and counts.d * dims.m * dims.n <= _SMALL_RESULT:
        multiples = multiples._replace(k=_EVENLY_SPLIT_K)
        saving += dims.k * _SECONDS_SAVED_PER_K
    padded = _round_up(dims, multiples)
    return padded if _copy_seconds(dims, padded, counts, dtype, d_dtype) < saving else dims


def _round_up(dims: Dims, multiples: Dims) -> Dims:
    return Dims(*map(round_up, dims, multiples))


def _copy_seconds(
    dims: Dims, padded: Dims, counts: Counts, dtype: np.dtype, d_dtype: np.dtype
) -> float:
    def sizes_in_bytes(of: Dims) -> list[int]:
        return [
            counts.x * of.m * of.k * dtype.itemsize,
            counts.w * of.k * of.n * dtype.itemsize,
            counts.d * of.m * of.n * d_dtype.itemsize,
        ]

    pairs = zip(sizes_in_bytes(dims), sizes_in_bytes(padded), strict=True)
    copied = [new for old, new in pairs if new != old]
    return len(copied) * _SECONDS_PER_COPY + sum(copied) / _COPIED_BYTES_PER_SECOND
