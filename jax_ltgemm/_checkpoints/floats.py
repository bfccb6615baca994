"""FP8, MXFP4 and ModelOpt's formats, whose codes are small floating-point numbers."""

import functools

import numpy as np

from jax_ltgemm._checkpoints.layer import WHOLE, Block, Format, Layer
from jax_ltgemm._checkpoints.repack import Layout, as_frozen, as_quantized
from jax_ltgemm._checkpoints.settings import Settings
from jax_ltgemm._core.axes import BLOCK
from jax_ltgemm._core.dtypes import E2M1, E4M3, F32, U8
from jax_ltgemm._quantize.frozen import Frozen

MXFP4_GROUP, NVFP4_GROUP = 32, 16


def fp8(settings: Settings) -> Format:
    settings.choice("fmt", ["e4m3"], "e4m3")
    has_exponents = settings.choice("scale_fmt", ("float", "ue8m0"), "float") == "ue8m0"
    has_blocks = settings.choice("weight_block_size", ([BLOCK, BLOCK], None)) is not None

    def read(layer: Layer) -> Frozen:
        # The prefix is the weight's whole name, since stacked experts do not end in ".weight".
        # Despite its name, `scale_inv` multiplies the data too.
        suffix = "_scale_inv" if "_scale_inv" in layer else "_scale"
        rank = max(len(layer.peek("").shape), 2)
        data = layer.take("", [E4M3], [None] * rank)
        block = (BLOCK, BLOCK) if has_blocks else WHOLE
        is_bytes = has_exponents and layer.peek(suffix).dtype == U8
        take = layer.take_exponents if is_bytes else layer.take_blocks
        return as_quantized(data, take(suffix, data.shape, block), block)

    return Format(r"_scale_inv|(?<=\.weight)_scale", read, suffix="")


def mxfp4(settings: Settings) -> Format:
    return Format("_blocks", _read_mxfp4_experts, suffix="")


def modelopt(settings: Settings) -> Format:
    if settings.choice("quant_algo", ("NVFP4", "W4A16_NVFP4", "FP8")) == "FP8":
        return Format(r"\.weight_scale", functools.partial(read_fp8, block=WHOLE))
    settings.choice("group_size", [NVFP4_GROUP], NVFP4_GROUP)

    def read(layer: Layer) -> Frozen:
        return read_nvfp4(layer, ".weight", take_tensor_scale(layer, ".weight_scale_2"))

    return Format(r"\.weight_scale", read)


def read_fp8(layer: Layer, block: Block) -> Frozen:
    data = layer.take(".weight", [E4M3], (None, None))
    return as_quantized(data, layer.take_blocks(".weight_scale", data.shape, block), block)


def read_nvfp4(layer: Layer, suffix: str, factor: np.ndarray) -> Frozen:
    stored = layer.take(suffix, [U8], (None, None))
    shape, block = (stored.shape[0], 2 * stored.shape[1]), (1, NVFP4_GROUP)
    scale = layer.take_blocks(".weight_scale", shape, block, [E4M3])
    return as_frozen(stored, Layout(E2M1), shape, block, scale, factor=factor)


def read_mxfp4(layer: Layer, suffix: str) -> Frozen:
    stored = layer.take(suffix, [U8], (None, None))
    shape, block = (stored.shape[0], 2 * stored.shape[1]), (1, MXFP4_GROUP)
    scale = layer.take_exponents(".weight_scale", shape, block)
    return as_frozen(stored, Layout(E2M1), shape, block, scale)


def take_tensor_scale(layer: Layer, suffix: str) -> np.ndarray:
    return layer.take_blocks(suffix, (1, 1), WHOLE).astype(F32)


def _read_mxfp4_experts(layer: Layer) -> Frozen:
    stored = layer.take("_blocks", [U8], (None, None, None, MXFP4_GROUP // 2))
    experts, n, groups, _ = stored.shape
    shape, block = (experts, n, groups * MXFP4_GROUP), (1, MXFP4_GROUP)
    scale = layer.take_exponents("_scales", shape, block)
    # Unquantised, gpt-oss holds its experts as [E, K, N].
    return as_frozen(stored.reshape(experts, n, -1), Layout(E2M1), shape, block, scale).mT
