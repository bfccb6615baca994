"""`Packed`: a weight in 4 or 8 bits, with a scale and a zero point for each group along K."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import BLOCK, UNIT, Labelled, Size, batch_labels, ceil_div, label_sizes
from jax_ltgemm._core.checks import as_array, check_quantizable, list_types
from jax_ltgemm._core.dtypes import CODE_TYPES, I8, U32
from jax_ltgemm._core.packing import Packing
from jax_ltgemm._core.problem import Operands
from jax_ltgemm._core.shapes import Shape
from jax_ltgemm._core.weight import CodedWeight
from jax_ltgemm._quantize import array_like
from jax_ltgemm._quantize.tiled import Tiled, unbox

GROUP_SIZES = (16, 32, 64, 128, 256, -1)
# Of the stored fields and of `Packing`. Orbax stores only the leaves, so a later version must also
# rename `words`.
VERSION = 1


class _Fields(NamedTuple):
    words: Any  # uint32 [..., ceil(K / codes in a word), N]
    scale: Any  # [..., groups, N]
    zero_point: Any  # Like the scale, or None.
    factor: Any  # A further scale for each matrix: float32 [..., 1, 1], or None.
    order: Any  # Stored row i is the weight's row order[i]: int32 [..., K, 1], or None.
    code_type: str
    group_size: int
    padding: int  # K is not stored, as it is shorter within `shard_map`.
    transposed: bool = False
    version: int = VERSION


class Packed(Tiled, _Fields):  # type: ignore[misc]
    """A weight `[..., K, N]` in 4 or 8 bits, which stands for `(codes - zero_point) * scale`.

    Make one with `pack`, `Packed.from_codes` or `checkpoints.load`, and shard it with `device_put`.
    It is a pytree whose leaves are private, and the same on every platform. They all have the axes
    `[..., K, N]`, with the inputs before the outputs, even after `.T` and in a loaded weight of
    shape `[out, in]`. K can be sharded only in whole groups, and not at all if its rows are
    reordered (`desc_act`).

    It has no arithmetic. `len`, iteration, indices and slices run along the first axis of a stack.
    That it is also a tuple is not part of its interface.
    """

    __module__ = "jax_ltgemm"  # Pickles then name the public path.
    _children = 5

    @staticmethod
    def from_codes(
        codes: ArrayLike, scale: ArrayLike, zero_point: ArrayLike | None = None, *, group_size: int
    ) -> "Packed":
        """Packs a weight that was quantised elsewhere.

        Args:
            codes: `[..., K, N]`, of type int4, uint4, int8, uint8 or float4_e2m1fn.
            scale: `[..., ceil(K / group_size), N]`, of any floating type.
            zero_point: Integers of the scale's shape. They may lie outside the codes' range.
            group_size: 16, 32, 64, 128 or 256, or -1 for all of K. The last group may be partial.
        """
        codes, scale = as_array("codes", codes), as_array("scale", scale)
        if codes.dtype not in CODE_TYPES:
            raise TypeError(
                f"codes has type {codes.dtype}, but must be one of {list_types(CODE_TYPES)}. "
                "Convert it with astype."
            )
        if codes.ndim < 2:
            raise ValueError(f"codes has shape {codes.shape}, but needs shape (..., K, N).")
        zero = None if zero_point is None else as_array("zero_point", zero_point)
        group_size = check_group_size(group_size)
        _check_scales("", codes.shape, scale, zero, group_size)
        if zero is not None and jnp.iinfo(zero.dtype).bits < 8:
            zero = zero.astype(I8)  # How JAX stores a 4-bit array depends on the platform.
        packing = Packing(codes.dtype, padding=-codes.shape[-2] % Packing(codes.dtype).per_word)
        words = _pack_words(packing, codes)
        return Packed(words, scale, zero, None, None, codes.dtype.name, group_size, packing.padding)

    def __repr__(self) -> str:
        # A tree of shardings, say, has no shape.
        what = f"shape={self.shape}" if self._lengths() else repr(jax.tree.leaves(self))
        return f"Packed({what}, {self.code_type}, group_size={self.group_size})"

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Computes the array that it stands for."""
        return _dequantize(self._checked("this Packed"), np.dtype(dtype))

    def _checked(self, name: str) -> "Packed":
        if self.version != VERSION:
            raise ValueError(
                f"{name} has format version {self.version}, but this release reads only {VERSION}. "
                "Upgrade jax_ltgemm."
            )
        self._check_not_cut(name)
        weight = self._map(lambda leaf: as_array(f"A leaf of {name}", leaf))
        if weight.words.dtype != U32 or weight.words.ndim < 2:
            raise TypeError(
                f"The leaves of {name} have been converted or reshaped. Leave a Packed out of such "
                "a jax.tree.map with is_leaf."
            )
        shape = weight._stored_shape()
        _check_scales(f"In {name}, ", shape, weight.scale, weight.zero_point, weight.group_size)
        if weight.order is not None and weight.order.shape[-2] != shape[-2]:
            raise ValueError(
                f"{name} has {shape[-2]} rows, but an order of {weight.order.shape[-2]}. A weight "
                "with reordered rows (desc_act) must stay whole along K. Shard another axis."
            )
        return jax.lax.stop_gradient(weight)

    def _stored_shape(self) -> Shape:
        *stack, words, n = unbox(self.words).shape
        return *stack, words * per_word(self.code_type) - self.padding, n

    def _tiles(self, axis: int) -> "Packed":
        stored, group = self._stored_axis(axis) - self.ndim, max(self.group_size, 0)
        along_k = {"words": per_word(self.code_type), "scale": group, "zero_point": group}
        special = {-2: {**along_k, "factor": 0}, -1: {"factor": 0, "order": 0}}.get(stored, {})
        leaves = (x for x in self._fields[: self._children] if getattr(self, x) is not None)
        return self._replace(**{name: special.get(name, 1) for name in leaves})

    def _units(self) -> tuple[int, ...]:
        is_divisible = self.order is None and not self.padding
        return max(self.group_size, per_word(self.code_type)) if is_divisible else 0, 1

    def _labelled(self, axes: str) -> CodedWeight:
        """It ignores `order`."""
        stack = axes[:-2]
        k, n = (axes[-1], axes[-2]) if self.transposed else (axes[-2], axes[-1])
        packing = Packing(np.dtype(getattr(jnp, self.code_type)), k, self.padding)
        groups, size = (UNIT, BLOCK) if self.group_size == -1 else (k.upper(), self.group_size)
        scale, zero = (
            None if leaf is None else Labelled(leaf, stack + groups + n, size)
            for leaf in (self.scale, self.zero_point)
        )
        factor = None if self.factor is None else Labelled(self.factor, stack + 2 * UNIT)
        return CodedWeight(
            Labelled(self.words, stack + k + n, packing=packing), scale, zero, factor
        )

    def _times(self, a: Labelled, axes: str) -> Operands:
        check_quantizable("The input", a.array, "to meet a Packed weight")
        if self.order is not None:
            k = axes[-1 if self.transposed else -2]
            if not set(axes[:-2] + k) <= set(a.axes):
                return {"a": a, "b": Labelled(self.dequantize(a.dtype), axes)}
            # The weight's rows are stored in another order, so `a` takes that order too.
            order = Labelled(self.order, axes[:-2] + k + UNIT)
            indices = order.arrange(a.axes, label_sizes([(a.axes, a.shape)]))
            a = a.with_array(reorder(a.array, indices, a.axes.index(k)))
        return super()._times(a, axes)


array_like.register(Packed)


@functools.cache
def per_word(code_type: str) -> int:
    return Packing(np.dtype(getattr(jnp, code_type))).per_word


def reorder(x: jax.Array, permutations: jax.Array, axis: int) -> jax.Array:
    """An index outside the axis gives NaN."""
    take = functools.partial(jnp.take_along_axis, axis=axis, mode="fill")
    return array_like.compute_sharded(jax.typeof(x).sharding.spec, take, x, permutations)


def check_group_size(group_size: Any) -> int:
    if not isinstance(group_size, int | np.integer) or group_size not in GROUP_SIZES:
        raise ValueError(f"group_size is {group_size!r}. Pass one of {list(GROUP_SIZES)}.")
    return int(group_size)


def count_groups(k: Size, group_size: int) -> Size:
    return 1 if group_size == -1 else ceil_div(k, group_size)


def _check_scales(
    context: str, shape: Shape, scale: jax.Array, zero: jax.Array | None, group_size: int
) -> None:
    if not jnp.issubdtype(scale.dtype, jnp.floating):
        raise TypeError(f"{context}scale has type {scale.dtype}. Pass a floating type.")
    if zero is not None and not jnp.issubdtype(zero.dtype, jnp.integer):
        raise TypeError(f"{context}zero_point has type {zero.dtype}. Pass integers.")
    wanted = (*shape[:-2], count_groups(shape[-2], group_size), shape[-1])
    for name, array in (("scale", scale), ("zero_point", zero)):
        if array is not None and array.shape != wanted:
            raise ValueError(
                f"{context}{name} has shape {array.shape}, but codes of shape {shape} with "
                f"group_size={group_size} need shape {wanted}."
            )


_pack_words = jax.jit(Packing.pack, static_argnums=0, inline=True)


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _dequantize(weight: Packed, dtype: np.dtype) -> jax.Array:
    def widen(stored: Packed) -> jax.Array:
        labelled = stored._labelled(batch_labels(stored.ndim - 2) + "kn")
        values = reference.widen(labelled, dtype).codes.array
        if stored.order is None:
            return values
        # An order that leaves the axis belongs to a part of a larger weight.
        values = jnp.take_along_axis(values, jnp.argsort(stored.order, -2), -2)
        is_whole = (stored.order < values.shape[-2]).all(-2, keepdims=True)
        return jnp.where(is_whole, values, jnp.nan)

    # Without its padding, K may not be a multiple of the number of shards.
    *stack, k, n = jax.typeof(weight.words).sharding.spec
    spec = PartitionSpec(*stack, None if weight.padding else k, n)
    values = array_like.compute_sharded(spec, widen, weight._replace(transposed=False))
    return values.mT if weight.transposed else values
