"""GPTQ and AWQ, which both store `qweight`, `qzeros` and `scales` with the outputs last."""

import dataclasses
import functools

import numpy as np

from jax_ltgemm._checkpoints.layer import SCALE_TYPES, Format, Layer, count_blocks
from jax_ltgemm._checkpoints.repack import Layout, as_frozen, take_order
from jax_ltgemm._checkpoints.settings import Settings
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._core.dtypes import I4, I8, I32, U4, U8, U32
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.packed import GROUP_SIZES

# From its lowest bits up, a word holds outputs 0, 2, 4, 6, 1, 3, 5 and 7.
_AWQ_LAYOUT = Layout(U4, "kn", along="n", places=(0, 4, 1, 5, 2, 6, 3, 7))


@dataclasses.dataclass(frozen=True)
class _Scheme:
    bits: int
    group_size: int
    symmetric: bool
    reordered: bool

    @staticmethod
    def of(settings: Settings) -> "_Scheme":
        return _Scheme(
            settings.choice("bits", (4, 8)),
            settings.choice("group_size", GROUP_SIZES),
            settings.get("sym", bool, True),
            settings.get("desc_act", bool, False),
        )


def gptq(settings: Settings) -> Format:
    settings.choice("is_marlin_format", [False], False)
    versions = ("gptq", "gptq_v2")
    version = settings.choice("format", versions, "gptq")  # The key has two names.
    version = settings.choice("checkpoint_format", versions, version)
    if settings.choice("format", versions, version) != version:
        settings.refuse("format", f"That contradicts checkpoint_format, which is {version}.")
    by_gptqmodel = "gptqmodel" in str(settings.section("meta").values.get("quantizer")).lower()

    default = _Scheme.of(settings)
    # GPTQModel's settings for single layers. A pattern after "-:" names unquantised ones.
    overrides = {
        settings.pattern("dynamic", pattern.removeprefix("+:")): _Scheme.of(
            dataclasses.replace(changes, values=settings.values | changes.values)
        )
        for pattern, changes in settings.sections("dynamic").items()
        if not pattern.startswith("-:")
    }

    def read(layer: Layer) -> Frozen:
        matches = (each for pattern, each in overrides.items() if pattern.match(layer.prefix))
        return _read_gptq(layer, next(matches, default), version, by_gptqmodel)

    return Format(r"\.qweight", read)


def awq(settings: Settings) -> Format:
    settings.choice("bits", [4])
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, ["gemm"], "gemm")
    if settings.values.get("backend") == "llm-awq":
        settings.refuse("backend", "Only AutoAWQ's layout is supported.")
    group_size = settings.choice("group_size", GROUP_SIZES)
    return Format(r"\.qweight", functools.partial(_read_awq, group_size=group_size))


def _read_gptq(layer: Layer, scheme: _Scheme, version: str, by_gptqmodel: bool) -> Frozen:
    bits, per_word = scheme.bits, 32 // scheme.bits
    unsigned, signed = (U4, I4) if bits == 4 else (U8, I8)
    stored = layer.take(".qweight", [I32], (None, None))
    k, n = per_word * stored.shape[0], stored.shape[1]
    groups = count_blocks(k, scheme.group_size)
    scale = layer.take(".scales", SCALE_TYPES, (groups, n))
    words = layer.take(".qzeros", [I32], (groups, ceil_div(n, per_word))).view(U32)
    has_order = scheme.reordered or ".g_idx" in layer
    order = take_order(layer, ".g_idx", k, scheme.group_size) if has_order else None

    # Version 1 stores each zero point minus one. GPTQModel subtracts from the whole word, so that
    # a zero point of 0 borrows from the next. AutoGPTQ adds one to each field when it reads.
    unpack = Layout(unsigned, "kn", along="n").unpack
    if version == "gptq_v2":
        zero = unpack(words)
    elif by_gptqmodel:
        zero = unpack(words + sum(1 << shift for shift in range(0, 32, bits)))
    else:
        zero = unpack(words).astype(np.int16) + 1
    zero = zero[:, :n].astype(I8) if bits == 4 else zero[:, :n]

    block = (1, scheme.group_size)
    if scheme.symmetric and (zero == 2 ** (bits - 1)).all():  # Signed codes then need none.
        layout = Layout(signed, "kn", biased=True)
        return as_frozen(stored, layout, (n, k), block, scale.T, order=order)
    return as_frozen(stored, Layout(unsigned, "kn"), (n, k), block, scale.T, zero.T, order=order)


def _read_awq(layer: Layer, group_size: int) -> Frozen:
    stored = layer.take(".qweight", [I32], (None, None))
    k, n = stored.shape[0], 8 * stored.shape[1]
    groups = count_blocks(k, group_size)
    scale = layer.take(".scales", SCALE_TYPES, (groups, n))
    zero = _AWQ_LAYOUT.unpack(layer.take(".qzeros", [I32], (groups, n // 8))).astype(I8)
    return as_frozen(stored, _AWQ_LAYOUT, (n, k), (1, group_size), scale.T, zero.T)
