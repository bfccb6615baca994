"""Reads a weight in FP8, MXFP4 or NVFP4. Its tensors' types and shapes tell which it is."""

from typing import NoReturn

import numpy as np

from jax_ltgemm._checkpoints.layer import (
    ROWS,
    SCALE_TYPES,
    WHOLE,
    Block,
    Layer,
    block_counts,
    fits,
)
from jax_ltgemm._checkpoints.repack import Layout, as_frozen, as_quantized
from jax_ltgemm._core.axes import BLOCK
from jax_ltgemm._core.dtypes import E2M1, E4M3, E8M0, F32, F64, FP8, I8, U8
from jax_ltgemm._quantize.frozen import Frozen

MXFP4_GROUP, NVFP4_GROUP = 32, 16
FP8_BLOCKS = ((BLOCK, BLOCK), (1, BLOCK), (32, 32), (1, 32))


def read_floats(
    layer: Layer,
    suffix: str,
    block: Block | None = None,
    *,
    divides: bool = False,
    outputs_last: bool = False,
) -> Frozen:
    """Reads a matrix or a stack, which keeps the order of its axes.

    Args:
        layer: Holds the codes.
        suffix: Names their scales.
        block: What the settings say of FP8 scales. It decides between blocks that fit equally.
        divides: The weight is the codes divided by the scales.
        outputs_last: A stack that is not a module's `weight` is `[E, K, N]`.
    """
    rank = max(len(layer.peek(layer.codes).shape), 2)
    codes = layer.take(layer.codes, (*FP8, U8, I8), [None] * rank)
    scale = layer.take(suffix, (*SCALE_TYPES, U8) if codes.dtype in FP8 else (E4M3, E8M0, U8))
    if scale.dtype == U8:  # Most writers store exponents as plain bytes.
        scale = scale.view(E8M0)
    if divides:
        scale = 1 / scale.astype(F32)
    if rank == 2 and scale.ndim == 4 and scale.shape[1::2] == (1, 1):  # As ModelOpt stores blocks.
        scale = scale[:, 0, :, 0]

    is_swapped = outputs_last and rank > 2 and not layer.is_module
    if is_swapped:
        # A scale for each output may be [E, N], [E, 1, N] or [E, N, 1].
        is_column = scale.shape == (*codes.shape[:-2], codes.shape[-1], 1)
        codes, scale = codes.mT, scale.mT if scale.ndim == rank and not is_column else scale
    if codes.dtype in FP8:
        weight = _as_fp8(layer, suffix, codes, scale, block)
    else:
        weight = _as_fp4(layer, suffix, codes, scale)
    return weight.mT if is_swapped else weight


def read_mxfp4_blocks(layer: Layer) -> Frozen:
    stored = layer.take("_blocks", [U8], (None, None, None, MXFP4_GROUP // 2))
    scale = layer.take("_scales", (U8, E8M0), stored.shape[:-1]).view(E8M0)
    # Unquantised, gpt-oss holds its experts as [E, K, N].
    return _as_fp4(layer, "_scales", stored.reshape(*stored.shape[:2], -1), scale).mT


def _as_fp8(
    layer: Layer, suffix: str, codes: np.ndarray, scale: np.ndarray, stated: Block | None
) -> Frozen:
    n, k = codes.shape[-2:]
    # Blocks of 128 are the custom. A rarer size is inferred only where it leaves no partial block.
    known = [x for x in FP8_BLOCKS if x[1] == BLOCK or n % x[0] == k % x[1] == 0]
    if scale.size == 1 and not layer.is_module:  # It serves all the experts of a stack.
        scale = np.broadcast_to(scale.reshape(()), codes.shape[:-2])
    for block in (stated or WHOLE, WHOLE, ROWS, *known):
        if fits(scale.shape, counts := block_counts(codes.shape, block)):
            return as_quantized(codes, scale.reshape(counts), block)
    _refuse_shape(layer, suffix)


def _as_fp4(layer: Layer, suffix: str, codes: np.ndarray, scale: np.ndarray) -> Frozen:
    shape = (*codes.shape[:-1], 2 * codes.shape[-1])
    block = (1, NVFP4_GROUP if scale.dtype == E4M3 else MXFP4_GROUP)
    if not fits(scale.shape, counts := block_counts(shape, block)):
        _refuse_shape(layer, suffix)
    factor = _take_factor(layer, suffix, shape) if scale.dtype == E4M3 else None
    return as_frozen(codes, Layout(E2M1), shape, block, scale.reshape(counts), factor=factor)


def _take_factor(layer: Layer, scales: str, shape: tuple[int, ...]) -> np.ndarray:
    """NVFP4's second scale. compressed-tensors stores its inverse, under another name."""
    is_inverse = layer.codes == ".weight_packed"
    suffix = ".weight_global_scale" if is_inverse else f"{scales}_2"
    is_shared = layer.peek(suffix).size == 1
    covered = (1,) * len(shape) if is_shared else shape
    stored = layer.take_blocks(suffix, covered, WHOLE, (*SCALE_TYPES, F64)).astype(F64)
    factor = (1 / stored if is_inverse else stored).astype(F32)
    return np.broadcast_to(factor, block_counts(shape, WHOLE))


def _refuse_shape(layer: Layer, suffix: str) -> NoReturn:
    codes = layer.peek(layer.codes)
    layer.refuse(
        suffix,
        f"has shape {layer.peek(suffix).shape}, which fits no supported size of block for "
        f"{codes.dtype} codes of shape {codes.shape}",
    )
