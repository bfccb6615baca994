"""The formats of NVIDIA's ModelOpt."""

from jax_ltgemm._checkpoints.floats import MXFP4_GROUP, NVFP4_GROUP, read_floats
from jax_ltgemm._checkpoints.layer import Format, Layer
from jax_ltgemm._checkpoints.repack import Layout, as_frozen, infer_group_size
from jax_ltgemm._checkpoints.settings import Settings
from jax_ltgemm._core.axes import BLOCK
from jax_ltgemm._core.dtypes import BF16, F16, F32, I4, U8
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.packed import GROUP_SIZES

# Each `quant_algo` and the sizes that its groups may have, where it has any.
_ALGORITHMS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), ()),
    "FP8_PB_WO": (BLOCK,),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "NVFP4_AWQ"), (NVFP4_GROUP,)),
    **dict.fromkeys(("MXFP8", "MXFP4", "W4A16_MXFP4"), (MXFP4_GROUP,)),
    "W4A16_AWQ": GROUP_SIZES,
}
_WIDE_TYPES = (F32, BF16, F16)


def modelopt(settings: Settings) -> Format:
    """The settings only rule out unknown algorithms. The known ones differ in their tensors."""
    is_mixed = settings.choice("quant_algo", (*_ALGORITHMS, "MIXED_PRECISION")) == "MIXED_PRECISION"
    for each in settings.sections("quantized_layers").values() if is_mixed else [settings]:
        each.choice("has_zero_point", [False], False)
        if sizes := _ALGORITHMS[each.choice("quant_algo", _ALGORITHMS)]:
            each.choice("group_size", sizes, sizes[0])
    return Format(_read)


def _read(layer: Layer) -> Frozen:
    suffix = ".weight_scale" if layer.is_module else "_weight_scale"
    if layer.peek(layer.codes).dtype == U8 and layer.peek(suffix).dtype in _WIDE_TYPES:
        return _read_int4(layer, suffix)
    return read_floats(layer, suffix, outputs_last=True)


def _read_int4(layer: Layer, suffix: str) -> Frozen:
    stored = layer.take(layer.codes, [U8], (None, None))
    n, k = 2 * stored.shape[0], stored.shape[1]
    groups = layer.take(suffix, _WIDE_TYPES, (n, None)).shape[1]
    block = (1, infer_group_size(k, groups, BLOCK))
    scale = layer.take_blocks(suffix, (n, k), block)
    return as_frozen(stored, Layout(I4, along="n"), (n, k), block, scale)
