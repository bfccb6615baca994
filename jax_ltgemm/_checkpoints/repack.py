"""Makes a `Quantized` or a `Packed` of shape `[..., N, K]` from a checkpoint's codes and scales.

Codes go to the device as they are stored, and are rearranged there. Scales keep their type.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._checkpoints.layer import INDEX_TYPES, WHOLE, Block, Layer, count_blocks
from jax_ltgemm._core.axes import BLOCK
from jax_ltgemm._core.dtypes import I8, I32, U8, U32
from jax_ltgemm._core.packing import Packing
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.packed import GROUP_SIZES, Packed
from jax_ltgemm._quantize.quantized import Quantized


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the codes of a matrix lie in an array of integers, the first code in the lowest bits.

    Attributes:
        dtype: The codes' type.
        axes: "nk" or "kn".
        along: The axis whose codes share an integer.
        biased: Signed codes are stored plus 8 or 128, not in two's complement.
        places: Where each of an integer's codes lies, if they are not in order.
    """

    dtype: np.dtype
    axes: str = "nk"
    along: str = "k"
    biased: bool = False
    places: tuple[int, ...] | None = None

    def unpack(self, words: Any) -> Any:
        """The bits of each code as uint8 `[K, N]`, padding included. It takes NumPy arrays too."""
        bits, axis = Packing(self.dtype).bits, self.axes.index(self.along)
        places = self.places or range(8 * words.dtype.itemsize // bits)
        fields = [(words >> bits * place & 2**bits - 1).astype(U8) for place in places]
        shape = [-1 if i == axis else length for i, length in enumerate(words.shape)]
        codes = words.__array_namespace__().stack(fields, axis=axis + 1).reshape(shape)
        if self.biased:
            codes ^= 2 ** (bits - 1)
        return codes if self.axes == "kn" else codes.T


def as_quantized(data: Any, scale: np.ndarray, block: Block) -> Quantized:
    """`data` is `[..., N, K]`, which is how products read it fastest."""
    for axis, size in zip((-2, -1), block, strict=True):
        if size not in (-1, 1, BLOCK):  # A `Quantized` has no other blocks.
            scale = scale.take(np.arange(data.shape[axis]) // size, axis)
    is_scalar = block == WHOLE and data.ndim == 2
    return Quantized(jnp.asarray(data), jnp.asarray(scale.reshape(()) if is_scalar else scale))


def as_frozen(
    stored: np.ndarray,
    layout: Layout,
    shape: tuple[int, ...],
    block: Block,
    scale: np.ndarray,
    zero: np.ndarray | None = None,
    *,
    factor: np.ndarray | None = None,
    order: np.ndarray | None = None,
) -> Frozen:
    """`scale` and `zero` have an entry for each block, and are oriented like `shape`."""
    *_, n, k = shape
    words = stored.view(U32 if stored.dtype == I32 else U8)
    has_plain_scales = block[1] == -1 or block == (BLOCK, BLOCK)
    if layout.dtype == I8 and has_plain_scales and zero is None and order is None:
        return as_quantized(_as_int8(words, layout, n, k), scale, block)

    def for_each_output(blocks: np.ndarray) -> jax.Array:
        return jnp.asarray(blocks.repeat(n if block[0] == -1 else block[0], -2)[..., :n, :].mT)

    return Packed(
        words=_repack(words, order, layout, n, k),
        scale=for_each_output(scale),
        zero_point=None if zero is None else for_each_output(zero),
        factor=None if factor is None else jnp.asarray(factor),
        order=None if order is None else jnp.asarray(order[:, None]),
        code_type=layout.dtype.name,
        group_size=block[1],
        padding=-k % Packing(layout.dtype).per_word,
        transposed=True,
    )


def infer_group_size(k: int, groups: int, stated: int, *, is_checked: bool = False) -> int:
    """The size that cuts `k` inputs into `groups`. If none does, it is the stated one.

    Several sizes can leave a partial group, so that takes the settings' word, or `is_checked`,
    which says that `take_order` will test the size.
    """
    whole = (size for size in GROUP_SIZES if is_checked or k % size == 0)
    sizes = (size for size in (stated, -1, *whole) if count_blocks(k, size) == groups)
    return next(sizes, stated)


def take_order(layer: Layer, k: int, group_size: int, reordered: bool) -> np.ndarray | None:
    """Reads each input's group, and returns the order that sorts them.

    Inputs that happen to be sorted still get an order if the settings say `reordered`, or if
    another layer of their kind needs one.
    """
    suffix, count = _suffix_of_groups(layer), count_blocks(k, group_size)
    in_order = np.arange(k) // (k if group_size == -1 else group_size)
    is_needed = reordered and count > 1
    groups = layer.take(suffix, INDEX_TYPES, (k,)) if is_needed or suffix in layer else in_order
    order = np.argsort(groups, stable=True).astype(I32)
    if not np.array_equal(groups[order], in_order):
        layer.refuse(suffix, f"must put {k} inputs in {count} groups of group_size={group_size}")
    return order if is_needed or layer.kind.any(_is_out_of_order) else None


def _suffix_of_groups(layer: Layer) -> str:
    return ".g_idx" if layer.codes == ".qweight" else ".weight_g_idx"


def _is_out_of_order(layer: Layer) -> bool:
    suffix = _suffix_of_groups(layer)
    return suffix in layer and bool((np.diff(layer.peek(suffix).read().ravel()) < 0).any())


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _as_int8(words: jax.Array, layout: Layout, n: int, k: int) -> jax.Array:
    return layout.unpack(words)[:k, :n].T.view(I8)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _repack(words: jax.Array, order: jax.Array | None, layout: Layout, n: int, k: int) -> jax.Array:
    if words.ndim > 2:  # One expert at a time, so that the unpacked codes stay small.
        return jax.lax.map(lambda matrix: _repack(matrix, order, layout, n, k), words)
    codes = layout.unpack(words)[:k, :n]
    # A code keeps its bits, so every type is packed as an unsigned one.
    unsigned = np.dtype(getattr(jnp, f"uint{Packing(layout.dtype).bits}"))
    return Packing(unsigned, padding=-k % Packing(unsigned).per_word).pack(
        codes if order is None else codes[order]
    )
