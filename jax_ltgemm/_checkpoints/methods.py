"""Finds a folder's quantisation settings, and the format that their `quant_method` names."""

import re
from collections.abc import Mapping
from typing import Any

from jax_ltgemm._checkpoints import fp8, gptq
from jax_ltgemm._checkpoints.compressed_tensors import compressed_tensors
from jax_ltgemm._checkpoints.layer import Format
from jax_ltgemm._checkpoints.modelopt import modelopt
from jax_ltgemm._checkpoints.settings import Settings

_FORMATS = {
    "fp8": fp8.fp8,
    "fbgemm_fp8": fp8.fbgemm_fp8,
    "mxfp4": fp8.mxfp4,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq.gptq,
    "awq": gptq.awq,
    "auto-round": gptq.auto_round,
    "modelopt": modelopt,
}
_SETTINGS_KEYS = ("quantization_config", "compression_config")
# Where a multimodal model keeps the configuration of its language model.
_LANGUAGE_MODEL = ("text_config", "llm_config", "language_config")
# Tensors look the same whatever these keys say, so two files must not disagree on them.
_CONVENTIONS = ("format", "checkpoint_format", "packing_format", "weight_scale_semantics")
# Every library has its own keys for rotating a layer's input, or adding an adapter to its result.
_CHANGES_LAYERS = re.compile(
    r"rotat|hadamard|quarot|spinquant|transform(?!er)|adapter|(^|_)[le]ora(_|$)", re.IGNORECASE
)
# The keys of these objects are the names of layers, or patterns.
_BY_LAYER = re.compile(r"\b(dynamic|extra_config|quantized_layers|config_groups|layers)\.$")


def find_format(config: Settings) -> Format | None:
    found = _settings_in_config(config) + _settings_in_other_files(config)
    if not found:
        return None
    for method, settings in found:
        _check_layers_are_plain_products(settings, method)
    method, settings = found[0]
    for other_method, other in found[1:]:
        if other_method == method:  # Some writers put a setting in only one of their files.
            settings = settings.completed_by(other, must_agree=_CONVENTIONS)
    return _FORMATS[method](settings)


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a model's configuration, with none of the settings that `find_format` reads."""
    return {
        key: without_quantization(x) if key in _LANGUAGE_MODEL and isinstance(x, Mapping) else x
        for key, x in config.items()
        if key not in _SETTINGS_KEYS
    }


def _settings_in_config(config: Settings) -> list[tuple[str, Settings]]:
    for model in (config, *map(config.section, _LANGUAGE_MODEL)):
        for key in _SETTINGS_KEYS:
            if (settings := model.section(key)).values:
                by_modelopt = config.path.with_name("hf_quant_config.json").exists()
                default = "modelopt" if by_modelopt else None
                return [(settings.choice("quant_method", _FORMATS, default), settings)]
    return []


def _settings_in_other_files(config: Settings) -> list[tuple[str, Settings]]:
    """Early releases of ModelOpt, AutoGPTQ and AutoAWQ wrote only these, with no `quant_method`."""
    found = []
    if (path := config.path.with_name("hf_quant_config.json")).exists():
        found.append(("modelopt", Settings.read(path).section("quantization")))
    for name in ("quantize_config.json", "quant_config.json"):
        if (path := config.path.with_name(name)).exists():
            settings = Settings.read(path)
            implied = settings.choice("method", _FORMATS, "awq" if "w_bit" in settings else "gptq")
            found.append((settings.choice("quant_method", _FORMATS, implied), settings))
    return found


def _check_layers_are_plain_products(settings: Settings, method: str) -> None:
    for key, value in settings.values.items():
        if (method, key) == ("compressed-tensors", "transform_config"):
            continue  # That format tells which transforms are already in the weights.
        if value and _CHANGES_LAYERS.search(key) and not _BY_LAYER.search(settings.prefix):
            settings.refuse(
                key,
                "The model would have to transform its layers' inputs or results. Use a "
                "checkpoint that was quantised without this setting.",
            )
        if isinstance(value, dict):
            _check_layers_are_plain_products(settings.section(key), method)
