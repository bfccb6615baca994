"""The formats of the compressed-tensors library, which llm-compressor writes."""

import dataclasses
import re

import numpy as np

from jax_ltgemm._checkpoints import floats
from jax_ltgemm._checkpoints.layer import INDEX_TYPES, WHOLE, Block, Format, Layer, count_blocks
from jax_ltgemm._checkpoints.repack import Layout, as_frozen, take_order
from jax_ltgemm._checkpoints.settings import Settings
from jax_ltgemm._core.axes import BLOCK, ceil_div
from jax_ltgemm._core.dtypes import E4M3, I4, I8, I32, U4, U8
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.packed import GROUP_SIZES

# The formats that can hold each type of code.
_FORMATS = {
    ("int", 4): ("pack-quantized", "int-quantized", "naive-quantized"),
    ("int", 8): ("pack-quantized", "int-quantized", "naive-quantized"),
    ("float", 8): ("float-quantized", "naive-quantized"),
    ("float", 4): ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
}


@dataclasses.dataclass(frozen=True)
class _Scheme:
    """One of the `config_groups`."""

    targets: tuple[str, ...]
    format: str
    type: str
    bits: int
    block: Block
    symmetric: bool
    reordered: bool


def compressed_tensors(settings: Settings) -> Format:
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    for transform in settings.section("transform_config").sections("config_groups").values():
        _check_transform(transform)
    groups = settings.sections("config_groups").values()
    schemes = [_parse_scheme(group, settings) for group in groups if "weights" in group]

    def read(layer: Layer) -> Frozen:
        scheme = _scheme_of(layer, schemes)
        if scheme.type == "int":
            return _read_integers(layer, scheme)
        return _read_floats(layer, scheme)

    return Format(r"\.weight_scale", read)


def _check_transform(transform: Settings) -> None:
    """A rotation of the weights alone is already in their values. Any other needs the model."""
    for use in transform.get("apply", list):
        location = use.get("location") if isinstance(use, dict) else None
        if location not in ("weight_input", "weight_output"):
            transform.refuse("apply", "Transforms of activations are not supported.")


def _parse_scheme(group: Settings, settings: Settings) -> _Scheme:
    weights = group.section("weights")
    kind, bits = weights.choice("type", ("int", "float"), "int"), weights.choice("num_bits", (4, 8))
    source = group if "format" in group else settings
    format = source.choice("format", (*_FORMATS[kind, bits], "mixed-precision"))

    block = _parse_block(weights, kind, bits, format)
    symmetric = weights.choice("symmetric", (True, False) if kind == "int" else [True], True)
    reordered = weights.values.get("actorder") in (True, "group", "dynamic")
    targets = tuple(map(str, group.get("targets", list, [])))
    for target in targets:
        if target.startswith("re:"):
            group.pattern("targets", target[3:])
    return _Scheme(targets, format, kind, bits, block, symmetric, reordered)


def _parse_block(weights: Settings, kind: str, bits: int, format: str) -> Block:
    if (kind, bits) == ("float", 4):
        weights.choice("strategy", ("group", "tensor_group"))
        sizes = {
            "nvfp4-pack-quantized": [floats.NVFP4_GROUP],
            "mxfp4-pack-quantized": [floats.MXFP4_GROUP],
            "mixed-precision": [floats.NVFP4_GROUP, floats.MXFP4_GROUP],
        }
        return 1, weights.choice("group_size", sizes[format])
    implied = "group" if "group_size" in weights else "tensor"
    strategy = weights.choice("strategy", ("tensor", "channel", "group", "block"), implied)
    if strategy == "group":
        # FP8 codes fit only in a `Quantized`, which has one size of block.
        return 1, weights.choice("group_size", GROUP_SIZES if kind == "int" else (BLOCK, -1))
    if strategy == "block":
        return tuple(weights.choice("block_structure", [[BLOCK, BLOCK]]))
    return WHOLE if strategy == "tensor" else (1, -1)


def _scheme_of(layer: Layer, schemes: list[_Scheme]) -> _Scheme:
    """A target that is the layer's name comes before a pattern, and that before its class."""
    name = layer.prefix
    kind = "Embedding" if "embed" in name.rpartition(".")[2] else "Linear"
    targets = {target: scheme for scheme in schemes for target in scheme.targets}
    patterns = sorted(x for x in targets if x.startswith("re:") and re.match(x[3:], name))
    for target in (name, *patterns, kind):
        if target in targets:
            return targets[target]
    if len(schemes) != 1:
        layer.refuse(".weight_scale", "belongs to a layer that none of config_groups targets")
    return schemes[0]  # Its target is a class of the model's own.


def _read_floats(layer: Layer, scheme: _Scheme) -> Frozen:
    if scheme.bits == 8:
        weight = floats.read_fp8(layer, scheme.block)
    elif scheme.block[1] == floats.MXFP4_GROUP:
        weight = floats.read_mxfp4(layer, ".weight_packed")
    else:
        factor = 1 / floats.take_tensor_scale(layer, ".weight_global_scale")
        weight = floats.read_nvfp4(layer, ".weight_packed", factor)
    _drop_zero_points(layer, weight.shape, scheme)
    return weight


def _read_integers(layer: Layer, scheme: _Scheme) -> Frozen:
    signed, unsigned = (I4, U4) if scheme.bits == 4 else (I8, U8)
    is_mixed = scheme.format == "mixed-precision"
    is_packed = ".weight_packed" in layer if is_mixed else scheme.format == "pack-quantized"
    if is_packed:
        n, k = layer.take(".weight_shape", INDEX_TYPES, (2,)).tolist()
        stored = layer.take(".weight_packed", [I32], (n, ceil_div(k * scheme.bits, 32)))
        layout = Layout(signed, biased=True) if scheme.symmetric else Layout(unsigned)
    else:
        stored = layer.take(".weight", [I8], (None, None))
        n, k = stored.shape
        if scheme.bits == 4 and not -8 <= stored.min() <= stored.max() < 8:
            layer.refuse(".weight", "has values that do not fit in num_bits=4")
        layout = Layout(signed, places=(0,))  # One code in each byte.

    scale, zero = layer.take_blocks(".weight_scale", (n, k), scheme.block), None
    if scheme.symmetric:
        _drop_zero_points(layer, (n, k), scheme)
    elif is_packed:
        zero = _take_biased_zero_points(layer, (n, k), scheme)
    else:
        zero = layer.take_blocks(".weight_zero_point", (n, k), scheme.block, [I8])
    has_order = scheme.reordered or ".weight_g_idx" in layer
    order = take_order(layer, ".weight_g_idx", k, scheme.block[1]) if has_order else None
    return as_frozen(stored, layout, (n, k), scheme.block, scale, zero, order=order)


def _take_biased_zero_points(layer: Layer, shape: tuple[int, int], scheme: _Scheme) -> np.ndarray:
    """The zero points plus 8 or 128, to match the unsigned codes."""
    (n, k), suffix = shape, ".weight_zero_point"
    if layer.peek(suffix).dtype == I8:  # Those of a whole tensor or of blocks are not packed.
        signed = layer.take_blocks(suffix, shape, scheme.block, [I8])
        zero = signed.view(U8) + 2 ** (scheme.bits - 1)
    else:
        words = (ceil_div(n * scheme.bits, 32), count_blocks(k, scheme.block[1]))
        layout = Layout(U4 if scheme.bits == 4 else U8, along="n")
        zero = layout.unpack(layer.take(suffix, [I32], words)).T[:n]
    return zero.view(I8 if scheme.bits == 4 else U8)


def _drop_zero_points(layer: Layer, shape: tuple[int, ...], scheme: _Scheme) -> None:
    """Some writers store a symmetric weight's zero points, which are all 0."""
    suffix = ".weight_zero_point"
    if suffix in layer and layer.take_blocks(suffix, shape, scheme.block, (I8, E4M3)).any():
        layer.refuse(suffix, "is not zero, although the configuration says symmetric")
