"""GPTQ, AWQ and auto-round, which store `qweight`, `qzeros` and `scales` with the outputs last."""

import dataclasses
import enum
import re
from collections.abc import Callable

import numpy as np

from jax_ltgemm._checkpoints.layer import SCALE_TYPES, Format, Layer, count_blocks
from jax_ltgemm._checkpoints.repack import Layout, as_frozen, infer_group_size, take_order
from jax_ltgemm._checkpoints.settings import Settings
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._core.dtypes import I4, I8, I32, U4, U8, U32
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.packed import GROUP_SIZES

# From its lowest bits up, a word holds outputs 0, 2, 4, 6, 1, 3, 5 and 7.
_AWQ_LAYOUT = Layout(U4, "kn", along="n", places=(0, 4, 1, 5, 2, 6, 3, 7))


class _Zeros(enum.Enum):
    """How zero points are stored. Version 1 of GPTQ subtracts one, in either of two ways."""

    EXACT = enum.auto()
    FIELD_MINUS_ONE = enum.auto()
    WORD_MINUS_ONES = enum.auto()  # A zero point of 0 borrows from the next.


# auto-round's `packing_format`, with `None` for AWQ's layout.
_PACKINGS = {
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq"), _Zeros.FIELD_MINUS_ONE),
    **dict.fromkeys(("auto_round", "auto_round:gptqmodel"), _Zeros.EXACT),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq")),
}


@dataclasses.dataclass(frozen=True)
class _Scheme:
    """What the settings say of a layer. Its tensors overrule all but `zeros`."""

    bits: int
    group_size: int
    symmetric: bool
    reordered: bool
    zeros: _Zeros


def gptq(settings: Settings) -> Format:
    default = _parse_gptq(settings)
    # GPTQModel's settings for single layers. A pattern after "-:" names unquantised ones.
    overrides = {
        settings.pattern("dynamic", pattern.removeprefix("+:")): _parse_gptq(
            changes.completed_by(settings)
        )
        for pattern, changes in settings.sections("dynamic").items()
        if not pattern.startswith("-:")
    }
    return _gptq_format(
        lambda name: next((x for p, x in overrides.items() if p.match(name)), default)
    )


def awq(settings: Settings) -> Format:
    is_early = "bits" not in settings and "w_bit" in settings
    settings.choice("w_bit" if is_early else "bits", [4])
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ["gemm"], "gemm")
    if settings.values.get("backend") == "llm-awq":
        settings.refuse("backend", "Only AutoAWQ's layout is supported.")
    group_size = settings.choice("q_group_size" if is_early else "group_size", GROUP_SIZES)
    return Format(lambda layer: _read_awq(layer, group_size))


def auto_round(settings: Settings) -> Format:
    # Early releases named the packing in `backend`, which is now only a choice of kernel.
    is_early = "packing_format" not in settings and settings.get("backend", str, "auto") != "auto"
    key = "backend" if is_early else "packing_format"
    zeros = _PACKINGS[settings.choice(key, _PACKINGS, "auto_round:auto_gptq")]

    def parse(each: Settings) -> _Scheme:
        if "int" not in each.get("data_type", str, "int"):
            each.refuse("data_type", "Only integers are supported.")
        return _parse_scheme(each, zeros or _Zeros.EXACT)

    default = parse(settings)
    overrides = {
        name: parse(changes.completed_by(settings))
        for name, changes in settings.sections("extra_config").items()
        if changes.get("bits", int, default.bits) < 16
    }
    patterns: dict[re.Pattern[str], _Scheme] = {
        settings.pattern("extra_config", name): scheme for name, scheme in overrides.items()
    }

    def scheme_of(name: str) -> _Scheme:
        matches = (scheme for pattern, scheme in patterns.items() if pattern.search(name))
        return overrides.get(name) or next(matches, default)

    if zeros is None:
        return Format(lambda layer: _read_awq(layer, scheme_of(layer.prefix).group_size))
    return _gptq_format(scheme_of)


def _parse_gptq(settings: Settings) -> _Scheme:
    settings.choice("is_marlin_format", [False], False)
    versions = ("gptq", "gptq_v2")
    version = settings.choice("format", versions, "gptq")  # The key has two names.
    version = settings.choice("checkpoint_format", versions, version)
    if settings.choice("format", versions, version) != version:
        settings.refuse("format", f"That contradicts checkpoint_format, which is {version}.")
    if version == "gptq_v2":
        return _parse_scheme(settings, _Zeros.EXACT)
    by_gptqmodel = "gptqmodel" in str(settings.section("meta").values.get("quantizer")).lower()
    return _parse_scheme(
        settings, _Zeros.WORD_MINUS_ONES if by_gptqmodel else _Zeros.FIELD_MINUS_ONE
    )


def _parse_scheme(settings: Settings, zeros: _Zeros) -> _Scheme:
    # Static groups are fixed before the inputs are sorted, so they stay in order.
    is_static = any(
        x.get("static_groups", bool, False) for x in (settings, settings.section("meta"))
    )
    return _Scheme(
        settings.choice("bits", (4, 8)),
        settings.choice("group_size", GROUP_SIZES),
        settings.get("sym", bool, True),
        settings.get("desc_act", bool, False) and not is_static,
        zeros,
    )


def _gptq_format(scheme_of: Callable[[str], _Scheme]) -> Format:
    def is_wrongly_called_symmetric(layer: Layer) -> bool:
        scheme = scheme_of(layer.prefix)
        if not scheme.symmetric:
            return False
        bits, zero = _take_zero_points(layer, scheme)
        return bool((zero != 2 ** (bits - 1)).any())

    def read(layer: Layer) -> Frozen:
        scheme = scheme_of(layer.prefix)
        is_symmetric = scheme.symmetric and not layer.kind.any(is_wrongly_called_symmetric)
        return _read_gptq(layer, scheme, is_symmetric)

    return Format(read)


def _read_gptq(layer: Layer, scheme: _Scheme, is_symmetric: bool) -> Frozen:
    bits, zero = _take_zero_points(layer, scheme)
    groups, n = zero.shape
    stored = layer.take(".qweight", [I32], (None, n))
    k = 32 // bits * stored.shape[0]
    group_size = infer_group_size(k, groups, scheme.group_size, is_checked=".g_idx" in layer)
    scale = layer.take(".scales", SCALE_TYPES, (count_blocks(k, group_size), n))
    order = take_order(layer, k, group_size, scheme.reordered)

    unsigned, signed = (U4, I4) if bits == 4 else (U8, I8)
    block = (1, group_size)
    if is_symmetric:  # Signed codes need no zero points.
        layout = Layout(signed, "kn", biased=True)
        return as_frozen(stored, layout, (n, k), block, scale.T, order=order)
    return as_frozen(stored, Layout(unsigned, "kn"), (n, k), block, scale.T, zero.T, order=order)


def _take_zero_points(layer: Layer, scheme: _Scheme) -> tuple[int, np.ndarray]:
    """The codes' width, which the number of words tells, and the zero points `[groups, N]`."""
    layer.peek(".qweight")
    groups, n = layer.take(".scales", SCALE_TYPES, (None, None)).shape
    stored = layer.peek(".qzeros").shape[-1:]
    widths = (bits for bits in (scheme.bits, 4, 8) if stored == (ceil_div(n * bits, 32),))
    bits = next(widths, scheme.bits)
    words = layer.take(".qzeros", [I32], (groups, ceil_div(n * bits, 32))).view(U32)

    if scheme.zeros is _Zeros.WORD_MINUS_ONES:
        words = words + sum(1 << shift for shift in range(0, 32, bits))
    zero = Layout(U4 if bits == 4 else U8, "kn", along="n").unpack(words)[:, :n]
    if scheme.zeros is _Zeros.FIELD_MINUS_ONE:
        zero = zero.astype(np.int16) + 1
    return bits, zero.astype(I8) if bits == 4 else zero


def _read_awq(layer: Layer, stated_group_size: int) -> Frozen:
    stored = layer.take(".qweight", [I32], (None, None))
    k, n = stored.shape[0], 8 * stored.shape[1]
    scale = layer.take(".scales", SCALE_TYPES, (None, n))
    group_size = infer_group_size(k, len(scale), stated_group_size)
    groups = count_blocks(k, group_size)
    if len(scale) != groups:
        layer.refuse(
            ".scales", f"has {len(scale)} groups, but group_size={group_size} needs {groups}"
        )
    zero = _AWQ_LAYOUT.unpack(layer.take(".qzeros", [I32], (groups, n // 8))).astype(I8)
    return as_frozen(stored, _AWQ_LAYOUT, (n, k), (1, group_size), scale.T, zero.T)
