"""The formats of the compressed-tensors library, which llm-compressor writes."""

import dataclasses
import re

import numpy as np

from jax_ltgemm._checkpoints import floats
from jax_ltgemm._checkpoints.architecture import is_embedding
from jax_ltgemm._checkpoints.layer import (
    INDEX_TYPES,
    ROWS,
    WHOLE,
    Block,
    Format,
    Layer,
    block_counts,
    count_blocks,
    fits,
)
from jax_ltgemm._checkpoints.repack import Layout, as_frozen, infer_group_size, take_order
from jax_ltgemm._checkpoints.settings import Settings
from jax_ltgemm._core.axes import BLOCK, ceil_div
from jax_ltgemm._core.dtypes import FP8, I4, I8, I32, U4, U8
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
    """One of the `config_groups`. Its targets may name every layer of a large model."""

    targets: frozenset[str]
    patterns: tuple[str, ...]  # The targets that are regular expressions.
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

    return Format(read, transposes_conv1d=False)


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
    targets = list(map(str, group.get("targets", list, [])))
    patterns = tuple(target for target in targets if target.startswith("re:"))
    for pattern in patterns:
        group.pattern("targets", pattern[3:])
    return _Scheme(frozenset(targets), patterns, kind, bits, block, symmetric, reordered)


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
    return WHOLE if strategy == "tensor" else ROWS


def _scheme_of(layer: Layer, schemes: list[_Scheme]) -> _Scheme:
    """The group that describes the layer's tensors best, corrected by them.

    Libraries disagree on which of two overlapping targets wins, so targets only break ties.
    """
    targeted = _targeting(layer, schemes) or schemes[: len(schemes) == 1]
    corrected = {x: y for x in (*targeted, *schemes) if (y := _as_stored(layer, x))}
    candidates = [x for x in corrected if x in targeted or corrected[x] == x]
    if not candidates:
        codes = layer.peek(layer.codes)
        layer.refuse(
            layer.codes,
            f"holds {codes.dtype} codes, which none of config_groups describes for this layer",
        )
    has_zeros = ".weight_zero_point" in layer
    best = max(
        candidates, key=lambda x: (corrected[x] == x, x in targeted, x.symmetric != has_zeros)
    )
    return corrected[best]


def _targeting(layer: Layer, schemes: list[_Scheme]) -> list[_Scheme]:
    """A target that is the layer's name comes before a pattern, and that before its class."""
    name = layer.prefix
    patterns = sorted({x for scheme in schemes for x in scheme.patterns if re.match(x[3:], name)})
    ranked = (name, *patterns, "Embedding" if is_embedding(name) else "Linear")
    return [x for target in ranked for x in reversed(schemes) if target in x.targets]


def _as_stored(layer: Layer, scheme: _Scheme) -> _Scheme | None:
    """The scheme with the width and block that the tensors have, or None for other codes."""
    codes = layer.peek(layer.codes)
    if (scheme.type == "int") != (codes.dtype in (I8, I32)):
        return None
    if scheme.type == "float":
        return dataclasses.replace(scheme, bits=8 if codes.dtype in FP8 else 4)
    n, k = _take_shape(layer)
    bits = scheme.bits
    if layer.codes == ".weight_packed":
        widths = (x for x in (bits, 4, 8) if codes.shape == (n, ceil_div(k * x, 32)))
        bits = next(widths, bits)
    scale = layer.peek(".weight_scale").shape
    groups = (1, infer_group_size(k, scale[-1] if scale else 1, scheme.block[1]))
    blocks = (scheme.block, WHOLE, ROWS, groups, (BLOCK, BLOCK))
    block = next((x for x in blocks if fits(scale, block_counts((n, k), x))), scheme.block)
    return dataclasses.replace(scheme, bits=bits, block=block)


def _take_shape(layer: Layer) -> tuple[int, int]:
    if layer.codes == ".weight_packed":
        n, k = layer.take(".weight_shape", INDEX_TYPES, (2,)).tolist()
        return n, k
    return _shape_of_codes(layer)


def _shape_of_codes(layer: Layer) -> tuple[int, int]:
    shape = layer.peek(layer.codes).shape
    if len(shape) != 2:
        layer.refuse(layer.codes, f"has shape {shape}, but must be a matrix")
    return shape


def _read_floats(layer: Layer, scheme: _Scheme) -> Frozen:
    _shape_of_codes(layer)
    weight = floats.read_floats(layer, ".weight_scale", scheme.block)
    _drop_zero_points(layer)
    _drop_shape(layer, weight.shape)
    return weight


def _read_integers(layer: Layer, scheme: _Scheme) -> Frozen:
    signed, unsigned = (I4, U4) if scheme.bits == 4 else (I8, U8)
    is_packed, (n, k) = layer.codes == ".weight_packed", _take_shape(layer)
    if is_packed:
        stored = layer.take(".weight_packed", [I32], (n, ceil_div(k * scheme.bits, 32)))
        layout = Layout(signed, biased=True) if scheme.symmetric else Layout(unsigned)
    else:
        stored = layer.take(".weight", [I8])
        _drop_shape(layer, (n, k))
        if scheme.bits == 4 and not -8 <= stored.min() <= stored.max() < 8:
            layer.refuse(".weight", "has values that do not fit in num_bits=4")
        layout = Layout(signed, places=(0,))  # One code in each byte.

    scale, zero = layer.take_blocks(".weight_scale", (n, k), scheme.block), None
    if scheme.symmetric:
        _drop_zero_points(layer)
    elif is_packed:
        zero = _take_biased_zero_points(layer, (n, k), scheme)
    else:
        zero = layer.take_blocks(".weight_zero_point", (n, k), scheme.block, [I8])
    order = take_order(layer, k, scheme.block[1], scheme.reordered)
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


def _drop_zero_points(layer: Layer) -> None:
    """Some writers store a symmetric weight's zero points, which are all 0."""
    suffix = ".weight_zero_point"
    if suffix in layer and layer.take(suffix, (I8, U8, *FP8)).any():
        layer.refuse(suffix, "is not zero, although the configuration says symmetric")


def _drop_shape(layer: Layer, shape: tuple[int, ...]) -> None:
    """Some writers store it even where the codes tell it."""
    suffix = ".weight_shape"
    if suffix in layer and tuple(layer.take(suffix, INDEX_TYPES, [None])) != shape:
        layer.refuse(suffix, f"does not hold the weight's shape, which is {shape}")
