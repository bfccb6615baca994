"""Turns a frozen weight into the tensors of compressed-tensors, exactly or not at all.

This is a stored format: `load` must read what every release has written. The work is done in NumPy,
so it does not depend on how a weight is sharded.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._checkpoints.floats import MXFP4_GROUP, NVFP4_GROUP
from jax_ltgemm._checkpoints.layer import block_counts
from jax_ltgemm._convert.stored import tiled_part
from jax_ltgemm._core.axes import BLOCK, ceil_div
from jax_ltgemm._core.dtypes import BF16, E2M1, E4M3, E8M0, F16, F32, F64, I8, I32, U8, U32
from jax_ltgemm._core.packing import Packing
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.packed import GROUP_SIZES, Packed
from jax_ltgemm._quantize.quantized import Quantized

_QUANTISE_AGAIN = 'Quantise the original again, as "int4", "int8" or "fp8_row"'
_ALONG_OUTPUTS = (
    "has scales that are shared along its first axis, but a Linear's weight is [out, in] and "
    "shares them along its inputs. Pack such a weight as lt.pack(w.T).T, or quantise it with "
    "lt.quantize_weights"
)


@dataclasses.dataclass(frozen=True)
class Scheme:
    """What the layers of one of the `config_groups` have in common."""

    format: str
    type: str
    num_bits: int
    strategy: str
    group_size: int | None = None
    symmetric: bool = True

    def as_group(self, targets: list[str]) -> dict[str, Any]:
        weights = dataclasses.asdict(self) | {"dynamic": False}
        weights["block_structure"] = [BLOCK, BLOCK] if self.strategy == "block" else None
        format = weights.pop("format")
        return {"targets": targets, "format": format, "weights": weights, "input_activations": None}


@dataclasses.dataclass(frozen=True)
class Pending:
    """A large tensor, which comes to the host only when it is written."""

    dtype: np.dtype
    shape: tuple[int, ...]
    compute: Callable[[], np.ndarray]


Tensors = dict[str, np.ndarray | Pending]  # By what follows the module's name.
GroupSizes = dict[int, int]  # The size that is written, for each that integer weights have.


class Unwritable(Exception):
    """Its text continues a sentence that begins with the weight's name."""


def to_host(array: Any) -> np.ndarray:
    """JAX keeps an array's copy on the host for as long as the array lives, so we fetch a twin."""
    return np.asarray(jnp.copy(array) if isinstance(array, jax.Array) else array)


def choose_group_sizes(weights: Iterable[Frozen]) -> GroupSizes:
    """The format has no partial groups, so a group may become several with the same scale.

    Weights of one group size are all split alike, because some of transformers' ways of opening a
    model give one layer's settings to all the others.
    """
    sizes = GroupSizes()
    for weight in weights:
        size = getattr(tiled_part(weight), "group_size", -1)
        if (common := math.gcd(sizes.get(size, size), *weight.shape[-1:])) in GROUP_SIZES:
            sizes[size] = common
    return sizes


def encode(name: str, frozen: Frozen, sizes: GroupSizes) -> tuple[Scheme, Tensors]:
    """Takes a weight `[N, K]`. Raises `Unwritable`."""
    if frozen.ndim != 2:
        raise Unwritable(
            f"has shape {frozen.shape}, but the format holds only matrices. Give each layer or "
            "expert of a stack its own name, as in stack[0], or dequantize() it"
        )
    if 0 in frozen.shape:
        raise Unwritable("is empty. Pass its dequantize()")
    weight = frozen._checked(name)
    if isinstance(weight, Packed):
        return _encode_packed(weight, sizes)
    return _encode_bytes(weight, sizes)


def _refuse(reason: str) -> NoReturn:
    raise Unwritable(f"{reason}, which compressed-tensors cannot hold. {_QUANTISE_AGAIN}")


def _encode_packed(weight: Packed, sizes: GroupSizes) -> tuple[Scheme, Tensors]:
    if not weight.transposed:
        raise Unwritable(_ALONG_OUTPUTS)
    if weight.order is not None:
        _refuse("has reordered inputs (desc_act or actorder)")
    packing, (n, k) = Packing(np.dtype(getattr(jnp, weight.code_type))), weight.shape
    if packing.dtype == E2M1:
        return _encode_fp4(weight)
    if weight.factor is not None:
        _refuse("has integer codes with a second scale")

    # The format stores signed codes and zero points plus 8 or 128.
    bias = 2 ** (packing.bits - 1) * jnp.issubdtype(packing.dtype, jnp.signedinteger)
    scale, zero = to_host(weight.scale).T, None
    if weight.zero_point is not None:
        zero = to_host(weight.zero_point).T.astype(np.int64) + bias
        if not 0 <= zero.min() <= zero.max() < 2**packing.bits:
            _refuse(f"has zero points outside the range of {packing.dtype}")
    elif not bias:
        zero = np.zeros(scale.shape, U8)
    words = functools.partial(_words_in_order, weight, packing, bias)
    return _encode_integers(words, packing.bits, (n, k), weight.group_size, sizes, scale, zero)


def _encode_bytes(weight: Quantized, sizes: GroupSizes) -> tuple[Scheme, Tensors]:
    n, k = weight.shape
    scale = to_host(weight._full_rank().scale)
    scale = scale.T if weight.transposed else scale
    if scale.shape[1] == k > 1:
        raise Unwritable(_ALONG_OUTPUTS)

    def data() -> np.ndarray:
        return to_host(weight.data).T if weight.transposed else to_host(weight.data)

    group_size = -1 if scale.shape[1] == 1 else BLOCK
    rows = {1: np.zeros(n, int), n: np.arange(n)}.get(len(scale), np.arange(n) // BLOCK)
    if weight.data.dtype == I8:
        return _encode_integers(
            lambda: _join_rows((data().view(U8) ^ 128).T, 8).T,
            8,
            (n, k),
            group_size,
            sizes,
            scale[rows],
        )
    if weight.data.dtype != E4M3:
        _refuse(f"has codes of type {weight.data.dtype}")

    floats = functools.partial(Scheme, "float-quantized", "float", 8)
    if scale.size == 1:
        scheme, scale = floats("tensor"), scale.reshape(1)
    elif scale.shape == block_counts((n, k), (BLOCK, BLOCK)):
        scheme = floats("block")
    elif group_size == -1:
        scheme, scale = floats("channel"), scale[rows]
    elif k % BLOCK == 0:
        scheme, scale = floats("group", BLOCK), scale[rows]
    else:
        _refuse(f"has {k} inputs in FP8, with a partial group of {BLOCK}")
    return scheme, {".weight": Pending(E4M3, (n, k), data), ".weight_scale": _as_scale(scale)}


def _encode_integers(
    words: Callable[[], np.ndarray],
    bits: int,
    shape: tuple[int, int],
    group_size: int,
    sizes: GroupSizes,
    scale: np.ndarray,
    zero: np.ndarray | None = None,
) -> tuple[Scheme, Tensors]:
    """`scale` and `zero` are `[N, groups]`. The zero points are unsigned, as are the codes."""
    n, k = shape
    size = math.gcd(k, sizes.get(group_size, group_size))
    if size in GROUP_SIZES:
        scheme = Scheme("pack-quantized", "int", bits, "group", size, symmetric=zero is None)
        groups = np.arange(0, k, size) // group_size
    elif scale.shape[1] == 1:
        scheme = Scheme("pack-quantized", "int", bits, "channel", symmetric=zero is None)
        groups = np.arange(1)
    else:
        raise Unwritable(
            f"has {k} inputs, but compressed-tensors holds only whole groups, and no size of group "
            "divides that number. Quantise it with group_size=-1, or leave it out with `where`"
        )
    tensors: Tensors = {
        ".weight_packed": Pending(I32, (n, ceil_div(k * bits, 32)), lambda: words().view(I32)),
        ".weight_scale": _as_scale(scale[:, groups]),
        ".weight_shape": np.array(shape, np.int64),
    }
    if zero is not None:
        tensors[".weight_zero_point"] = _join_rows(zero[:, groups], bits).view(I32)
    return scheme, tensors


def _encode_fp4(weight: Packed) -> tuple[Scheme, Tensors]:
    (n, k), size, scale = weight.shape, weight.group_size, to_host(weight.scale).T
    is_mxfp4 = (size, scale.dtype) == (MXFP4_GROUP, E8M0) and weight.factor is None
    is_nvfp4 = (size, scale.dtype) == (NVFP4_GROUP, E4M3)
    if not (is_mxfp4 or is_nvfp4) or weight.zero_point is not None:
        _refuse("has 4-bit floats with the scales of neither MXFP4 nor NVFP4")
    if k % size:
        _refuse(f"has {k} inputs as 4-bit floats, with a partial group of {size}")

    def pairs() -> np.ndarray:
        return np.ascontiguousarray(_words_in_order(weight, Packing(E2M1), 0)).view(U8)

    tensors: Tensors = {".weight_packed": Pending(U8, (n, k // 2), pairs)}
    if is_mxfp4:
        tensors[".weight_scale"] = scale.view(U8)
        return Scheme("mxfp4-pack-quantized", "float", 4, "group", size), tensors
    factor = np.ones(1, F32) if weight.factor is None else to_host(weight.factor).reshape(1)
    tensors |= {".weight_scale": scale, ".weight_global_scale": _inverse(factor)}
    return Scheme("nvfp4-pack-quantized", "float", 4, "tensor_group", size), tensors


def _inverse(factor: np.ndarray) -> np.ndarray:
    """In float32, unless that is too coarse to give the factor back, as for one number in six."""
    with np.errstate(divide="ignore", over="ignore"):
        inverse = 1 / factor.astype(F64)
        is_exact = 1 / inverse.astype(F32) == factor
    return inverse.astype(F32) if is_exact else inverse


def _as_scale(scale: np.ndarray) -> np.ndarray:
    if scale.dtype.itemsize > F32.itemsize:
        _refuse(f"has scales of type {scale.dtype}")
    return scale if scale.dtype in (BF16, F16) else scale.astype(F32)


def _words_in_order(weight: Packed, packing: Packing, bias: int) -> np.ndarray:
    """The words `[N, ceil(K / codes in a word)]`, with the first code in the lowest bits."""
    stored = to_host(weight.words)
    words = np.zeros_like(stored)
    for place, shift in enumerate(packing._shifts(1, 0).tolist()):
        words |= (stored >> shift & 2**packing.bits - 1 ^ bias) << place * packing.bits
    return words.T


def _join_rows(fields: np.ndarray, bits: int) -> np.ndarray:
    """Packs unsigned fields into words along the first axis, the first in the lowest bits."""
    per_word = 32 // bits
    words = np.zeros_like(fields[::per_word], U32)
    for place in range(per_word):
        rows = fields[place::per_word]
        words[: len(rows)] |= rows.astype(U32) << place * bits
    return words
