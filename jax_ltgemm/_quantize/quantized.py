"""`Quantized` and `quantize`."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._core.axes import Labelled, batch_labels
from jax_ltgemm._core.checks import as_array, check_flags, check_quantizable
from jax_ltgemm._core.dtypes import EIGHT_BIT
from jax_ltgemm._core.shapes import Shape, broadcast_labels, scale_axes
from jax_ltgemm._quantize import array_like
from jax_ltgemm._quantize.primitive import quantize_p
from jax_ltgemm._quantize.reference import TILES, Block, Copy
from jax_ltgemm._quantize.scaled import Scaled
from jax_ltgemm._sharding import meshes


# It is a named tuple because `flax.serialization` handles those without our importing Flax.
class Quantized(NamedTuple):
    """An array in 8 bits, which stands for `data * scale`. A pytree with those two leaves.

    It has no arithmetic. `w[i]` picks along the first axis of a stack, where `i` is an integer or
    an array of them. A slice gives fields, as a tuple's does.

    Attributes:
        data: float8_e4m3fn, float8_e5m2 or int8.
        scale: Of any floating type, and shaped like the scales of `gemm`.
        transposed: Both are stored with their last two axes swapped. It is static.
    """

    data: Any
    scale: Any
    transposed: bool = False

    @property
    def shape(self) -> Shape:
        """The shape of the array that it stands for, even if it is stored transposed."""
        shape = tuple(self.data.shape)
        return (*shape[:-2], *shape[:-3:-1]) if self.transposed else shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "Quantized":
        """The transpose of a matrix. It moves no data."""
        return array_like.transpose_matrix(self)

    @property
    def mT(self) -> "Quantized":
        """Swaps the last two axes. It moves no data."""
        return array_like.transpose_stack(self)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self)[index]  # Programs rely on `data, scale = w[:2]`.
        index = array_like.check_index(self, index)
        scale = _with_rank_of_data(self.scale, self.data)
        if scale.ndim == self.ndim:
            scale = jnp.broadcast_to(scale, self.shape[:1] + scale.shape[1:])[index]
        return Quantized(jnp.asarray(self.data)[index], scale, self.transposed)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Computes the array that it stands for."""
        frozen = check_quantized("this Quantized", self)
        rank = frozen.data.ndim
        axes = batch_labels(max(rank - 2, 0)) + "mn"[:rank]
        values = as_scaled(frozen, axes).dequantize(np.dtype(dtype)).array
        return values.mT if frozen.transposed else values


array_like.refuse_arithmetic(Quantized)
Quantized.__module__ = "jax_ltgemm"  # Pickles then name the public path.
jax.tree_util.register_pytree_with_keys(
    Quantized,
    lambda q: ([(GetAttrKey("data"), q.data), (GetAttrKey("scale"), q.scale)], q.transposed),
    lambda transposed, leaves: Quantized(*leaves, transposed=transposed),  # type: ignore[misc]
    lambda q: ((q.data, q.scale), q.transposed),
)
jax.export.register_pytree_node_serialization(
    Quantized,
    serialized_name="jax_ltgemm.Quantized",
    serialize_auxdata=lambda transposed: bytes([transposed]),
    deserialize_auxdata=lambda stored: bool(stored[0]),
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


def check_quantized(name: str, weight: Quantized) -> Quantized:
    """Checks a Quantized's types and shapes, and returns it with JAX arrays and no gradient."""
    data, scale = as_array(f"{name}'s data", weight.data), as_array(f"{name}'s scale", weight.scale)
    check_flags(transposed=weight.transposed)
    if data.dtype not in EIGHT_BIT or not jnp.issubdtype(scale.dtype, jnp.floating):
        raise TypeError(
            f"{name} has data of type {data.dtype} and a scale of type {scale.dtype}, but needs "
            f"one of {[each.name for each in EIGHT_BIT]} and a floating type. Use view or astype."
        )
    scale = _with_rank_of_data(scale, data)
    batches = zip(scale.shape[:-2], data.shape[:-2], strict=False)
    try:
        scale_axes("", scale.shape, data.shape, "mn")
        fits = all(size in (1, full) for size, full in batches)
    except ValueError:
        fits = False
    if not fits or (weight.transposed and data.ndim < 2):
        raise ValueError(
            f"{name} has data of shape {data.shape} and a scale of shape {scale.shape}. The scale "
            "needs one element or the data's rank and orientation, with each of the last two axes "
            "of length 1, the data's, or one for each block of 128."
        )
    return jax.lax.stop_gradient(Quantized(data, scale, weight.transposed))


def _with_rank_of_data(scale: Any, data: Any) -> Any:
    """Stacking weights that each have a scale of shape () gives a scale with only leading axes."""
    is_stacked = scale.size != 1 and scale.shape == data.shape[:-2]
    return scale[..., None, None] if is_stacked else scale


def as_scaled(weight: Quantized, axes: str) -> Scaled:
    """Labels a checked weight's data and scale, given the labels of the array it stands for."""
    data, scale, transposed = weight
    axes = axes[:-2] + axes[:-3:-1] if transposed else axes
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
    data, scale, _ = quantize_tiles(matrix.array, Copy(dtype, (-1, -1)))
    shape, partition = (
        dict(zip(axes, x.shape, strict=True)),
        meshes.partition_of(axes, jax.typeof(x)),
    )
    return Quantized(meshes.reshape(data, shape, partition), scale.reshape(()))
