"""`Packed`: a weight in 4 or 8 bits, with a scale and a zero point for each group along K."""

import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import UNIT, Labelled, Size, batch_labels, ceil_div
from jax_ltgemm._core.checks import as_array, list_types
from jax_ltgemm._core.dtypes import CODE_TYPES, I8, U32
from jax_ltgemm._core.packing import Packing
from jax_ltgemm._core.problem import Operands
from jax_ltgemm._core.shapes import Shape
from jax_ltgemm._quantize import array_like

GROUP_SIZES = (16, 32, 64, 128, 256, -1)
# Of the stored fields and of `Packing`. Orbax stores only the leaves, so a later version must also
# rename `words`.
VERSION = 1
_LEAVES = ("words", "scale", "zero_point", "factor", "order")


# It is a named tuple because `flax.serialization` handles those without our importing Flax.
class Packed(NamedTuple):
    """A weight `[..., K, N]` in 4 or 8 bits, which stands for `(codes - zero_point) * scale`.

    Make one with `pack`, `Packed.from_codes` or `checkpoints.load`. It is a pytree whose leaves
    are private, and the same on every platform. They all have the axes `[..., K, N]`, with the
    inputs before the outputs, even after `.T` and in a loaded weight of shape `[out, in]`. So one
    `PartitionSpec` shards them all, except along a leaf's axis of length 1, which must stay whole.
    K can be sharded only in whole groups, and not at all if its rows are reordered (`desc_act`).

    It has no arithmetic. `w[i]` picks along the first axis of a stack. That it is also a tuple is
    not part of its interface.
    """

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

    @property
    def shape(self) -> Shape:
        """The shape of the array that it stands for."""
        *stack, words, n = self.words.shape
        k = _packing(self).length(words)
        return (*stack, n, k) if self.transposed else (*stack, k, n)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "Packed":
        """The transpose of a matrix. It moves no data."""
        return array_like.transpose_matrix(self)

    @property
    def mT(self) -> "Packed":
        """Swaps the last two axes. It moves no data."""
        return array_like.transpose_stack(self)

    def __getitem__(self, index: Any) -> "Packed":
        index = array_like.check_index(self, index)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], self)

    def __repr__(self) -> str:
        has_shape = hasattr(self.words, "shape")  # A tree of shardings, say, has none.
        what = f"shape={self.shape}" if has_shape else repr(jax.tree.leaves(self))
        return f"Packed({what}, {self.code_type}, group_size={self.group_size})"

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Computes the array that it stands for."""
        return _dequantize(check_packed("this Packed", self), np.dtype(dtype))


def _flatten(weight: Packed) -> tuple[Any, Any]:
    fields = tuple(weight)
    return fields[: len(_LEAVES)], fields[len(_LEAVES) :]


def _unflatten(static: Any, leaves: Any) -> Packed:
    return Packed(*leaves, *static)


array_like.refuse_arithmetic(Packed)
Packed.__module__ = "jax_ltgemm"  # Pickles then name the public path.
jax.tree_util.register_pytree_with_keys(
    Packed,
    lambda w: ([(GetAttrKey(x), getattr(w, x)) for x in _LEAVES], _flatten(w)[1]),
    _unflatten,
    _flatten,  # Every call of a jitted model runs this for every weight.
)
jax.export.register_pytree_node_serialization(
    Packed,
    serialized_name="jax_ltgemm.Packed",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
)


def check_group_size(group_size: Any) -> int:
    if not isinstance(group_size, int | np.integer) or group_size not in GROUP_SIZES:
        raise ValueError(f"group_size is {group_size!r}. Pass one of {list(GROUP_SIZES)}.")
    return int(group_size)


def count_groups(k: Size, group_size: int) -> Size:
    return 1 if group_size == -1 else ceil_div(k, group_size)


def check_packed(name: str, weight: Packed) -> Packed:
    """Checks a Packed's leaves, and returns it with JAX arrays and no gradient."""
    if weight.version != VERSION:
        raise ValueError(
            f"{name} has format version {weight.version}, but this release reads only {VERSION}. "
            "Upgrade jax_ltgemm."
        )
    weight = jax.tree.map(lambda leaf: as_array(f"A leaf of {name}", leaf), weight)
    if weight.words.dtype != U32 or weight.words.ndim < 2:
        raise TypeError(
            f"The leaves of {name} have been converted or reshaped. Leave a Packed out of such a "
            "jax.tree.map with is_leaf."
        )
    shape = weight._replace(transposed=False).shape
    _check_scales(f"In {name}, ", shape, weight.scale, weight.zero_point, weight.group_size)
    return jax.lax.stop_gradient(weight)


def as_operands(weight: Packed, axes: str) -> Operands:
    """Labels a checked weight, given the labels of the array it stands for. It ignores `order`."""
    stack = axes[:-2]
    k, n = (axes[-1], axes[-2]) if weight.transposed else (axes[-2], axes[-1])
    operands = {"b": Labelled(weight.words, stack + k + n, packing=_packing(weight, k))}
    for name, leaf in (("b_scale", weight.scale), ("b_zero", weight.zero_point)):
        if leaf is not None and weight.group_size == -1:
            operands[name] = Labelled(leaf, stack + UNIT + n)
        elif leaf is not None:
            operands[name] = Labelled(leaf, stack + k.upper() + n, weight.group_size)
    if weight.factor is not None:
        operands["b_factor"] = Labelled(weight.factor, stack + 2 * UNIT)
    return operands


def _packing(weight: Packed, label: str = "k") -> Packing:
    return Packing(np.dtype(getattr(jnp, weight.code_type)), label, weight.padding)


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
        operands = as_operands(stored, batch_labels(stored.ndim - 2) + "kn")
        values = reference.widen_weight(operands, dtype)["b"].array
        if stored.order is None:
            return values
        return jnp.take_along_axis(values, jnp.argsort(stored.order, -2), -2)

    # Without its padding, K may not be a multiple of the number of shards.
    *stack, k, n = jax.typeof(weight.words).sharding.spec
    spec = PartitionSpec(*stack, None if weight.padding else k, n)
    values = array_like.compute_sharded(spec, widen, weight._replace(transposed=False))
    return values.mT if weight.transposed else values
