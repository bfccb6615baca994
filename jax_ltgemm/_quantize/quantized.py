"""`Quantized` and `quantize`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._core.axes import BLOCK, Labelled, batch_labels
from jax_ltgemm._core.checks import as_array, check_flags, check_quantizable
from jax_ltgemm._core.dtypes import EIGHT_BIT
from jax_ltgemm._core.shapes import Shape, broadcast_labels, scale_axes
from jax_ltgemm._core.weight import CodedWeight
from jax_ltgemm._quantize import array_like
from jax_ltgemm._quantize.primitive import quantize_p
from jax_ltgemm._quantize.reference import TILES, Block, Copy
from jax_ltgemm._quantize.restored import check_restored
from jax_ltgemm._quantize.scaled import Scaled
from jax_ltgemm._quantize.tiled import Tiled, unbox
from jax_ltgemm._sharding import meshes


class _Fields(NamedTuple):
    data: Any
    scale: Any
    transposed: bool = False


class Quantized(Tiled, _Fields):  # type: ignore[misc]
    """An array in 8 bits, which stands for `data * scale`. A pytree with those two leaves.

    It has no arithmetic. `len`, iteration, indices and slices run along the first axis of a stack.
    That it is also a tuple is not part of its interface.

    Attributes:
        data: float8_e4m3fn, float8_e5m2 or int8.
        scale: Of any floating type, and shaped like the scales of `gemm`.
        transposed: Both are stored with their last two axes swapped. It is static.
    """

    __module__ = "jax_ltgemm"  # Pickles then name the public path.
    _children = 2

    @property
    def code_type(self) -> str:  # type: ignore[override]
        """The name of the data's type."""
        return unbox(self.data).dtype.name

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Computes the array that it stands for."""
        weight = self._checked("this Quantized")
        axes = batch_labels(max(weight.ndim - 2, 0)) + "mn"[: weight.ndim]
        values = as_scaled(weight, axes).dequantize(np.dtype(dtype)).array
        return values.mT if weight.transposed else values

    def _checked(self, name: str) -> "Quantized":
        self._check_not_cut(name)
        data = as_array(f"{name}'s data", unbox(self.data))
        scale = as_array(f"{name}'s scale", unbox(self.scale))
        check_flags(transposed=self.transposed)
        if data.dtype not in EIGHT_BIT or not jnp.issubdtype(scale.dtype, jnp.floating):
            raise TypeError(
                f"{name} has data of type {data.dtype} and a scale of type {scale.dtype}, but "
                f"needs one of {[each.name for each in EIGHT_BIT]} and a floating type. Use view "
                "or astype."
            )
        # Stacking weights that each have a scale of shape () gives a scale with only leading axes.
        if scale.size != 1 and scale.shape == data.shape[:-2]:
            scale = scale[..., None, None]
        batches = zip(scale.shape[:-2], data.shape[:-2], strict=False)
        try:
            scale_axes("", scale.shape, data.shape, "mn")
            fits = all(size in (1, full) for size, full in batches)
        except ValueError:
            fits = False
        if not fits or (self.transposed and data.ndim < 2):
            raise ValueError(
                f"{name} has data of shape {data.shape} and a scale of shape {scale.shape}. The "
                "scale needs one element or the data's rank and orientation, with each of the last "
                "two axes of length 1, the data's, or one for each block of 128."
            )
        return jax.lax.stop_gradient(Quantized(data, scale, self.transposed))

    def _stored_shape(self) -> Shape:
        return tuple(unbox(self.data).shape)

    def _tiles(self, axis: int) -> "Quantized":
        return Quantized(1, self._scale_tile(self._stored_axis(axis)), self.transposed)

    def _units(self) -> tuple[int, ...]:
        return tuple(self._scale_tile(axis) or 1 for axis in range(self.ndim)[-2:])

    def _scale_tile(self, stored_axis: int) -> int:
        length, shape = self._stored_shape()[stored_axis], np.shape(unbox(self.scale))
        count = shape[stored_axis] if stored_axis < len(shape) else 1
        return 0 if count == 1 else 1 if count == length else BLOCK

    def _labelled(self, axes: str) -> CodedWeight:
        scaled = as_scaled(self, axes)
        return CodedWeight(scaled.data, scaled.scale)

    def _full_rank(self) -> "Quantized":
        scale = self.scale.reshape((1,) * self.ndim) if self.scale.size == 1 else self.scale
        return self._replace(scale=jnp.broadcast_to(scale, self.shape[:-2] + scale.shape[-2:]))

    def _stored_static(self) -> Any:
        return self.transposed

    @classmethod
    def _from_parts(cls, static: Any, children: Any) -> "Quantized":
        data, scale = children
        check_restored(data)
        return cls(data, scale, static)


array_like.register(
    Quantized,
    lambda static: bytes([getattr(static, "static", static)]),
    lambda stored: bool(stored[0]),
)


def quantize(
    x: ArrayLike, dtype: DTypeLike = jnp.float8_e4m3fn, *, block: Block | None = None
) -> Quantized:
    """Converts `x` to 8 bits, with a scale for each tile.

    A scale is the largest magnitude in its tile, divided by the largest value of `dtype`.
    A tile whose magnitudes are all below `2**-110` becomes zeros with a scale of 1. A NaN or an
    infinity makes NaN of its tile. The result has no derivative.

    Args:
        x: Of a real floating type of 16 bits or more.
        dtype: float8_e4m3fn, float8_e5m2 or int8.
        block: `None` for one scale of shape `()`. Otherwise the tile over the last two axes, with
            -1 for a whole axis: `(-1, -1)`, `(1, -1)`, `(-1, 1)`, `(1, 128)`, `(128, 1)` or
            `(128, 128)`. Leading axes then have scales of their own.

    Returns:
        The data, shaped like `x`, and a float32 scale that `gemm` takes as it is.
    """
    x = as_array("x", x)
    check_quantizable("x", x)
    if not any(dtype in (each, each.name, each.type) for each in EIGHT_BIT):
        raise TypeError(f"dtype is {dtype!r}. Pass one of {[each.name for each in EIGHT_BIT]}.")
    if block is None:
        return _quantize_whole(x, np.dtype(dtype))
    if not isinstance(block, tuple | list) or tuple(block) not in tuple(TILES):
        raise ValueError(f"block is {block!r}. Pass None or one of {list(TILES)}.")
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}, but block={block} needs two axes. Pass None.")
    return quantize_tiles(x, Copy(np.dtype(dtype), (int(block[0]), int(block[1]))))


def as_scaled(weight: Quantized, axes: str) -> Scaled:
    """Labels a checked weight's data and scale, given the labels of the array it stands for."""
    data, scale = weight.data, weight.scale
    axes = axes[:-2] + axes[:-3:-1] if weight.transposed else axes
    labels = scale_axes("data", scale.shape, data.shape, axes[-2:])
    if scale.size != 1:
        sizes = dict(zip(axes, data.shape, strict=True))
        labels = broadcast_labels(scale.shape[:-2], axes[:-2], sizes) + labels
    return Scaled(Labelled(data, axes), Labelled(scale, labels))


def quantize_tiles(x: jax.Array, copy: Copy) -> Quantized:
    data, scale = quantize_p.bind(x, copies=(copy,), implementation=None)
    return Quantized(data, scale, copy.transposed)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _quantize_whole(x: jax.Array, dtype: np.dtype) -> Quantized:
    axes = batch_labels(x.ndim)
    matrix = meshes.flatten(Labelled(x, axes), {"m": axes[:-1], "n": axes[-1:]})
    flat = quantize_tiles(matrix.array, Copy(dtype, (-1, -1)))
    shape, partition = (
        dict(zip(axes, x.shape, strict=True)),
        meshes.partition_of(axes, jax.typeof(x)),
    )
    return Quantized(meshes.reshape(flat.data, shape, partition), flat.scale.reshape(()))
