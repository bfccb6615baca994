"""Tells which layers are no `Linear`, from their names and the model's configuration."""

import re
from collections.abc import Iterator
from typing import Any

from jax_ltgemm._checkpoints.layer import Layer
from jax_ltgemm._checkpoints.settings import Settings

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


def is_conv1d(layer: Layer, config: Settings) -> bool:
    if not _CONV1D.fullmatch(_last_name(layer)):
        return False
    return any(str(x) in _MODELS_WITH_CONV1D for x in _values_of("model_type", config.values))


def is_embedding(layer: Layer) -> bool:
    return bool(_EMBEDDING.fullmatch(_last_name(layer)))


def has_vocabulary_as_inputs(layer: Layer, shape: tuple[int, ...], config: Settings) -> bool:
    """Finds an embedding of an unusual name, but neither a head nor a projection of embeddings."""
    if "emb" not in _last_name(layer):
        return False
    sizes = list(_values_of("vocab_size", config.values))
    return shape[-1] in sizes and shape[-2] not in sizes


def _last_name(layer: Layer) -> str:
    """Leaves out the index in a list of modules."""
    return re.sub(r"(\.\d+)+$", "", layer.prefix).rpartition(".")[2]


def _values_of(key: str, config: dict[str, Any]) -> Iterator[Any]:
    """A model of several parts has a configuration for each."""
    yield config.get(key)
    for part in config.values():
        if isinstance(part, dict):
            yield from _values_of(key, part)
