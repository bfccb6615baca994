"""Tells from a layer's name and the model's configuration what transformers makes of the layer."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

# GPTBigCode, GPT-Neo and Qwen give the same names to `Linear` layers.
_MODELS_WITH_CONV1D = {
    *("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp"),
    *("btlm", "jais"),
}
_CONV1D = re.compile(r"c_attn|q_attn|c_proj|c_fc2?")
_EMBEDDING = re.compile(
    r"wte|wpe|shared|embed(_in|_tokens.*|_positions)?|(tokens|positions)_embed"
    r"|((word|tok|token|token_type|position)_)?embeddings?"
)
# What transformers 5 does to the names in the checkpoint of a model with several parts, in order.
_RENAMES = (
    (r"^language_model\.lm_head$", "lm_head"),
    (r"^(language_model\.)?model\.layers\.", "model.language_model.layers."),
    (r"^vision_tower\.vision_model\.", "vision_tower."),
    (r"^(?!model\.|lm_head$)", "model."),
)


def names_in_transformers(module: str, config: Mapping[str, Any]) -> list[str]:
    """The module's name in the checkpoint, and any other that it may get when that is opened."""
    renamed = module
    if "vision_config" in config or "text_config" in config:
        for pattern, replacement in _RENAMES:
            renamed = re.sub(pattern, replacement, renamed)
    return sorted({module, renamed})


def is_conv1d(module: str, config: Mapping[str, Any]) -> bool:
    if not _CONV1D.fullmatch(_last_name(module)):
        return False
    return any(str(x) in _MODELS_WITH_CONV1D for x in _values_of("model_type", config))


def is_embedding(module: str) -> bool:
    return bool(_EMBEDDING.fullmatch(_last_name(module)))


def has_vocabulary_as_inputs(
    module: str, shape: tuple[int, ...], config: Mapping[str, Any]
) -> bool:
    """Finds an embedding of an unusual name, but neither a head nor a projection of embeddings."""
    if "emb" not in _last_name(module):
        return False
    sizes = list(_values_of("vocab_size", config))
    return shape[-1] in sizes and shape[-2] not in sizes


def _last_name(module: str) -> str:
    """Leaves out the index in a list of modules."""
    return re.sub(r"(\.\d+)+$", "", module).rpartition(".")[2]


def _values_of(key: str, config: Mapping[str, Any]) -> Iterator[Any]:
    """A model of several parts has a configuration for each."""
    yield config.get(key)
    for part in config.values():
        if isinstance(part, dict):
            yield from _values_of(key, part)
