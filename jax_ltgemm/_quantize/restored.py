"""Refuses FP8 data that Orbax has restored as int8, and int8 data that it has restored as FP8.

Orbax stores only leaves and their paths, which are the same for both, and casts each leaf to its
target's type. The paths cannot change, or older checkpoints would not open. So the values must
tell: a cast to int8 saturates or wraps the largest codes, and leaves only integers that FP8 can
hold. A cast to FP8 leaves only integers too, and rounds the largest to 128.
"""

from typing import Any

import jax
import numpy as np

from jax_ltgemm._core.dtypes import E4M3, F32, I8
from jax_ltgemm._quantize.array_like import is_called_by
from jax_ltgemm._quantize.tiled import unbox

_SAMPLE = 2**16  # Elements that are looked at.
_FEWEST_LEVELS = 4  # A weight of only a few values, such as powers of two, proves nothing.


def check_restored(data: Any) -> None:
    """Checks the data of a `Quantized` that is being unflattened, if Orbax is doing that."""
    data = unbox(data)
    is_concrete = isinstance(data, np.ndarray | jax.Array) and not isinstance(data, jax.core.Tracer)
    if not (is_concrete and data.dtype in (I8, E4M3) and is_called_by("orbax")):
        return
    saved, target, was_cast = (
        ("FP8", "int8", _was_fp8) if data.dtype == I8 else ("int8", "FP8", _was_int8)
    )
    if was_cast(_sample(data)):
        raise ValueError(
            f"This checkpoint holds a weight in {saved}, but the tree that it is restored into has "
            f"{target} there, and the cast loses its values. Make that tree with the format that "
            "was saved."
        )


def _sample(data: Any) -> np.ndarray:
    """Some whole rows that this process holds."""
    data = data.addressable_data(0) if isinstance(data, jax.Array) else data
    while data.ndim > 2 and data.size > _SAMPLE:
        data = data[0]
    if data.ndim > 1 and data.size > _SAMPLE:
        data = data[: _SAMPLE // data.shape[1] + 1]
    return np.asarray(data)


def _was_fp8(codes: np.ndarray) -> bool:
    values = np.unique(codes).astype(F32)
    # Above 16, FP8 skips most integers.
    large = values[(abs(values) > 16) & (abs(values) < 127)]
    levels = len(np.unique(abs(large)))
    # Our int8 has no -128, and rarely has anyone's with so few values.
    is_telling = levels >= (1 if -128 in values else _FEWEST_LEVELS)
    is_at_a_limit = 127 in values or -128 in values
    return is_at_a_limit and is_telling and bool((large.astype(E4M3).astype(F32) == large).all())


def _was_int8(codes: np.ndarray) -> bool:
    """Scaled FP8 reaches 448 and has fractions, but every scaled int8 row ends at 127."""
    values = np.unique(abs(codes.astype(F32)))
    large = values[(values > 16) & (values < 128)]
    is_telling = len(large) >= _FEWEST_LEVELS and values[-1] == 128
    return bool(is_telling and (values == values.round()).all())
