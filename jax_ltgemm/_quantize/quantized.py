"""`Quantized` and `quantize`."""

import functools
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._core.axes import Labelled, ceil_div, fresh_labels
from jax_ltgemm._core.checks import as_array, check_flags, check_quantizable
from jax_ltgemm._core.dtypes import E4M3, EIGHT_BIT
from jax_ltgemm._core.shapes import Shape, align, scale_axes
from jax_ltgemm._fp8.products import Scaled
from jax_ltgemm._fp8.recipe import Recipe, block_of
from jax_ltgemm._quantize.lowering import input_labels
from jax_ltgemm._quantize.primitive import quantize_p
from jax_ltgemm._quantize.reference import TILES, Block, Copy
from jax_ltgemm._sharding import meshes


# A named tuple, which `flax.serialization` knows without our importing Flax to tell it.
class Quantized(NamedTuple):
    """An array in 8 bits, which stands for `data * scale`. A pytree with those two leaves.

    It has no arithmetic. That it is also a tuple is not part of its interface.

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
        """That of the array it stands for, however that is stored."""
        shape = tuple(self.data.shape)
        return (*shape[:-2], *shape[:-3:-1]) if self.transposed else shape

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The array it stands for."""
        data, scale, transposed = checked("this Quantized", self)
        labels = fresh_labels()
        axes = "".join(next(labels) for _ in data.shape[:-2]) + "mn"[: data.ndim]
        own = scale_axes("data", scale.shape, data.shape, axes[-2:])
        if scale.size != 1:
            own = align(scale.shape[:-2], axes[:-2], dict(zip(axes, data.shape, strict=True))) + own
        values = Scaled(Labelled(data, axes), Labelled(scale, own)).widen(np.dtype(dtype)).array
        return values.mT if transposed else values

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError(
            "A Quantized is not an array and has no arithmetic. Pass it to jax_ltgemm.linear as "
            "the weight, or call its dequantize(). A Flax model with quantised weights must run "
            "under jax_ltgemm.linen.substitute, or come from jax_ltgemm.nnx.quantize_weights."
        )

    # Otherwise a tuple's operators would repeat or join the fields, and `jnp.asarray` stack them.
    __add__ = __radd__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _refuse
    __jax_array__ = _refuse
    __array_ufunc__ = None  # NumPy's operators then defer to those above.


jax.tree_util.register_pytree_with_keys(
    Quantized,
    lambda q: ([(GetAttrKey("data"), q.data), (GetAttrKey("scale"), q.scale)], q.transposed),
    lambda transposed, leaves: Quantized(*leaves, transposed=transposed),  # type: ignore[misc]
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
    """`x` in 8 bits. Each scale is the largest magnitude in its tile over the type's largest value.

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
        return _as_a_whole(x, np.dtype(dtype))
    if not isinstance(block, tuple | list) or tuple(block) not in tuple(TILES):
        raise ValueError(f"block is {block!r}. Pass None or one of {list(TILES)}.")
    if x.ndim < 2:
        raise ValueError(f"x has shape {x.shape}, but block={block} needs two axes. Pass None.")
    return _in_tiles(x, Copy(np.dtype(dtype), (int(block[0]), int(block[1]))))


def quantize_weight(w: jax.Array, recipe: Recipe) -> Quantized:
    """`w[..., K, N]` as the recipe's forward product reads it."""
    check_quantizable("The kernel", w)
    outer, inner = block_of(recipe, "weight")
    return _in_tiles(w, Copy(E4M3, (inner, outer), transposed=True))


def checked(name: str, weight: Quantized) -> Quantized:
    """With arrays for leaves, which are frozen."""
    data, scale = as_array(f"{name}'s data", weight.data), as_array(f"{name}'s scale", weight.scale)
    check_flags(transposed=weight.transposed)
    if data.dtype not in EIGHT_BIT or not jnp.issubdtype(scale.dtype, jnp.floating):
        raise TypeError(
            f"{name} has data of type {data.dtype} and a scale of type {scale.dtype}, but needs "
            f"one of {[each.name for each in EIGHT_BIT]} and a floating type. Use view or astype."
        )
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


def check_recipe(name: str, weight: jax.Array | Quantized, recipe: Recipe) -> None:
    """Raises unless the recipe can quantise the weight, or would have done it as it was done."""
    if not isinstance(weight, Quantized):
        return check_quantizable(name, weight)
    sizes = zip(weight.shape[:-3:-1], block_of(recipe, "weight"), strict=True)
    wanted = tuple(1 if tile == -1 else ceil_div(size, tile) for size, tile in sizes)
    wanted = wanted if weight.transposed else wanted[::-1]
    given = (1, 1) if weight.scale.size == 1 else weight.scale.shape[-2:]
    if weight.data.dtype != E4M3 or given != wanted:
        raise ValueError(
            f"{name} has {weight.data.dtype} data of shape {weight.data.shape} and a scale of "
            f'shape {weight.scale.shape}, but recipe="fp8_{recipe.scaling}" needs {E4M3} and a '
            f"scale of shape {wanted}. Pass the recipe that it was quantised for, or None."
        )


def _in_tiles(x: jax.Array, copy: Copy) -> Quantized:
    data, scale = quantize_p.bind(x, copies=(copy,), implementation=None)
    return Quantized(data, scale, copy.transposed)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _as_a_whole(x: jax.Array, dtype: np.dtype) -> Quantized:
    axes = input_labels(x.ndim + 2)[:-2]
    matrix = meshes.flatten(Labelled(x, axes), {"m": axes[:-1], "n": axes[-1:]})
    data, scale, _ = _in_tiles(matrix.array, Copy(dtype, (-1, -1)))
    shape, cuts = dict(zip(axes, x.shape, strict=True)), meshes.cuts_of(axes, jax.typeof(x))
    return Quantized(meshes.reshape(data, shape, cuts), scale.reshape(()))
