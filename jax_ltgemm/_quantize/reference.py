"""The definition of quantising in plain JAX, for matrices `x[..., m, n]`."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._core.axes import (
    BLOCK,
    UNIT,
    Labelled,
    Size,
    ceil_div,
    label_sizes,
    pad_axis,
    round_up,
)
from jax_ltgemm._core.dtypes import F32, I8, saturating_cast
from jax_ltgemm._core.reference import amax

# The elements that share a scale, along the last two axes. -1 is the whole axis.
Block = tuple[int, int]
Tile = Literal["whole", "rows", "columns", "row_blocks", "column_blocks", "squares"]

TILES: dict[Block, Tile] = {
    (-1, -1): "whole",
    (1, -1): "rows",
    (-1, 1): "columns",
    (1, BLOCK): "row_blocks",
    (BLOCK, 1): "column_blocks",
    (BLOCK, BLOCK): "squares",
}

# cuBLASLt takes 8-bit operands only if their rows are a multiple of this long.
_ROW_MULTIPLE = 16
# Below this magnitude a scale could be subnormal, and its reciprocal infinite.
NEGLIGIBLE = 2.0**-110


@dataclasses.dataclass(frozen=True)
class Copy:
    """One 8-bit copy of the input, with its scale.

    Attributes:
        block: The elements that share a scale, in the input's orientation.
        transposed: The data and the scale have their last two axes swapped.
        padded: Zeros lengthen the data's last axis to what cuBLASLt takes.
    """

    dtype: np.dtype
    block: Block
    transposed: bool = False
    padded: bool = False

    def labels(self, axes: str) -> tuple[str, str]:
        """The labels of the data and of the scale, given those of the input."""
        step = -1 if self.transposed else 1
        return axes[:-2] + axes[-2:][::step], axes[:-2] + scale_labels(axes, self.block)[::step]

    def length(self, shape: tuple[Size, ...]) -> Size:
        """The length of the data's last axis, given the input's shape."""
        return round_up(shape[-2 if self.transposed else -1], _ROW_MULTIPLE if self.padded else 1)

    def orient(self, array: jax.Array) -> jax.Array:
        return array.mT if self.transposed else array


def scale_labels(axes: str, block: Block) -> str:
    pairs = zip(axes[-2:], block, strict=True)
    return "".join({-1: UNIT, 1: label, BLOCK: label.upper()}[size] for label, size in pairs)


def maxima(x: jax.Array, block: Block) -> jax.Array:
    """The largest magnitude of each tile of `x[count, m, n]`, in float32. NaN wins."""
    shape: list[Size] = [x.shape[0]]
    for axis, size in zip((1, 2), block, strict=True):
        length = x.shape[axis]
        count = 1 if size == -1 else ceil_div(length, size)
        shape += [count, length if size == -1 else size]
        x = pad_axis(x, axis, count * shape[-1])
    return amax(x.reshape(shape), [2, 4])


def scale_for(largest: jax.Array, dtype: np.dtype) -> jax.Array:
    limit = float(jnp.iinfo(dtype).max if dtype == I8 else jnp.finfo(dtype).max)
    return jnp.where(largest < NEGLIGIBLE, 1, largest / limit)


def cast(x: jax.Array, scale: jax.Array, copy: Copy) -> jax.Array:
    """The copy's data, from `x[count, m, n]` and its scale in the same orientation."""
    labelled = Labelled(scale, "b" + scale_labels("mn", copy.block))
    divisor = labelled.arrange("bmn", label_sizes([("bmn", x.shape)]))
    data = saturating_cast(x.astype(F32) / divisor, copy.dtype)
    return pad_axis(copy.orient(data), 2, copy.length(x.shape))
