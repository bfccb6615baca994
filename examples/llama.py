"""Llama, Mistral, Qwen2 and Qwen3 in plain JAX, for `serve.py` and `quantize.py`.

The weights are the dict that `checkpoints.load` returns. The layers are unrolled and each has its
own cache, because XLA would copy a layer's part out of a stacked cache for every token.
"""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

DTYPES = ["bfloat16", "float16", "float32"]  # That activations may have.
Params = dict[str, Any]
# A layer's keys and values, each [sequences, slots, heads, head size]. Position p is in slot
# p % slots, so a cache as long as a sliding window forgets just what leaves the window.
Cache = tuple[jax.Array, jax.Array]
# Takes a layer's index, queries, keys and values. Gives the attention's result and the new cache.
Attend = Callable[[int, jax.Array, jax.Array, jax.Array], tuple[jax.Array, Cache]]


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    head_size: int
    epsilon: float
    frequencies: tuple[float, ...]  # Of the rotary embedding.
    window: int | None  # How many positions attention looks at, if not all.
    stop_tokens: tuple[int, ...]
    dtype: str  # Of the activations.
    attention: Literal["cudnn", "xla"]


def require(key: str, value: Any, supported: list[Any]) -> None:
    if value not in supported:
        raise ValueError(f"{key} is {value!r}, but this example runs only {supported}.")


def fastest_attention(dtype: str, head_size: int) -> Literal["cudnn", "xla"]:
    """cuDNN's needs 16 bits, and an NVIDIA GPU from Ampere on."""
    device = jnp.zeros(()).device
    is_nvidia = "cuda" in device.client.platform_version
    capability = float(device.compute_capability) if is_nvidia else 0
    fits = head_size % 8 == 0 and head_size <= (256 if capability >= 9 else 128)
    return "cudnn" if capability >= 8 and fits and dtype != "float32" else "xla"


def read_config(folder: Path, dtype: str) -> Config:
    stored = json.loads((folder / "config.json").read_bytes())
    rope = stored | (stored.get("rope_parameters") or stored.get("rope_scaling") or {})
    rope_type = rope.get("rope_type", rope.get("type", "default"))
    require("model_type", stored.get("model_type"), ["llama", "mistral", "qwen2", "qwen3"])
    require("hidden_act", stored.get("hidden_act", "silu"), ["silu"])
    require("rope_type", rope_type, ["default", "llama3"])
    require("use_sliding_window", stored.get("use_sliding_window", False), [False])

    heads = stored["num_attention_heads"]
    head_size = stored.get("head_dim") or stored["hidden_size"] // heads
    frequencies = rope.get("rope_theta", 10000.0) ** -(np.arange(0, head_size, 2) / head_size)
    if rope_type == "llama3":  # It slows the rotations that have long wavelengths.
        turns = frequencies * rope["original_max_position_embeddings"] / (2 * np.pi)
        bounds = rope["low_freq_factor"], rope["high_freq_factor"]
        frequencies *= np.interp(turns, bounds, (1 / rope["factor"], 1))
    stop = stored.get("eos_token_id")
    return Config(
        layers=stored["num_hidden_layers"],
        head_size=head_size,
        epsilon=stored["rms_norm_eps"],
        frequencies=tuple(frequencies),
        window=stored.get("sliding_window") if stored["model_type"] == "mistral" else None,
        stop_tokens=tuple(np.ravel([] if stop is None else stop).tolist()),
        dtype=dtype,
        attention=fastest_attention(dtype, head_size),
    )


def project(x: jax.Array, params: Params, name: str) -> jax.Array:
    y = x @ params[f"{name}.weight"].astype(x.dtype).T
    if f"{name}.bias" in params:
        y += jax.lax.broadcast_to_rank(params[f"{name}.bias"].astype(x.dtype), y.ndim)
    return y


def rms_norm(x: jax.Array, params: Params, name: str, config: Config) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + config.epsilon)
    gain = jax.lax.broadcast_to_rank(params[f"{name}.weight"].astype(x.dtype), x.ndim)
    return wide.astype(x.dtype) * gain


def rotate(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def run_layers(
    params: Params, tokens: jax.Array, positions: jax.Array, attend: Attend, config: Config
) -> tuple[jax.Array, list[Cache]]:
    """`tokens` and `positions` are [sequences, length]."""
    frequencies = jnp.array(config.frequencies, jnp.float32)
    angles = positions[:, :, None, None].astype(jnp.float32) * frequencies[None, None, None]
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    x, caches = params["model.embed_tokens.weight"][tokens].astype(config.dtype), []
    for index in range(config.layers):
        layer = f"model.layers.{index}"
        h = rms_norm(x, params, f"{layer}.input_layernorm", config)
        q, k, v = (project(h, params, f"{layer}.self_attn.{name}_proj") for name in "qkv")
        q, k, v = (each.reshape(*tokens.shape, -1, config.head_size) for each in (q, k, v))
        if f"{layer}.self_attn.q_norm.weight" in params:  # Qwen3
            q = rms_norm(q, params, f"{layer}.self_attn.q_norm", config)
            k = rms_norm(k, params, f"{layer}.self_attn.k_norm", config)
        mixed, cache = attend(index, rotate(q, cos, sin), rotate(k, cos, sin), v)
        caches.append(cache)
        x += project(mixed.reshape(*tokens.shape, -1), params, f"{layer}.self_attn.o_proj")

        h = rms_norm(x, params, f"{layer}.post_attention_layernorm", config)
        gate, up = (project(h, params, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
        x += project(jax.nn.silu(gate) * up, params, f"{layer}.mlp.down_proj")
    return x, caches


def head(x: jax.Array, params: Params, config: Config) -> jax.Array:
    name = "lm_head" if "lm_head.weight" in params else "model.embed_tokens"
    return project(rms_norm(x, params, "model.norm", config), params, name).astype(jnp.float32)


def attention(q: jax.Array, k: jax.Array, v: jax.Array, config: Config, **masks: Any) -> jax.Array:
    # XLA's attention asks for a float16 product with float32 sums, which a CPU lacks.
    dtype = jnp.float32 if (config.attention, config.dtype) == ("xla", "float16") else q.dtype
    q, k, v = (each.astype(dtype) for each in (q, k, v))
    mixed = jax.nn.dot_product_attention(q, k, v, implementation=config.attention, **masks)
    return mixed.astype(config.dtype)


def read_from_start(
    params: Params, tokens: jax.Array, config: Config
) -> tuple[jax.Array, list[Cache]]:
    """The last layer's results, and each layer's keys and values, for all the positions."""
    length = tokens.shape[1]
    window = (config.window - 1, 0) if config.window and config.window < length else None

    def attend(_: int, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Cache]:
        return attention(q, k, v, config, is_causal=True, local_window_size=window), (k, v)

    return run_layers(params, tokens, jnp.arange(length)[None], attend, config)


def forward(params: Params, tokens: jax.Array, *, config: Config) -> jax.Array:
    """The logits that follow each of `tokens[sequences, length]`."""
    return head(read_from_start(params, tokens, config)[0], params, config)


def prefill(
    params: Params, prompts: jax.Array, lengths: jax.Array, longest: int, config: Config
) -> tuple[jax.Array, list[Cache]]:
    """The logits that follow each prompt, and caches for sequences of up to `longest` tokens.

    The prompts are padded at their ends, where causal attention hides the padding from them.
    """
    x, caches = read_from_start(params, prompts, config)
    rows, last = jnp.arange(len(prompts)), lengths[:, None] - 1
    slots = min(longest, config.window or longest)
    # Each slot gets the last position that belongs in it. Attention skips the slots that have none.
    held = jnp.maximum(last - (last - jnp.arange(slots)[None]) % slots, 0)
    caches = jax.tree.map(lambda each: each[rows[:, None], held], caches)
    return head(x[rows, lengths - 1], params, config), caches


def step(
    params: Params, tokens: jax.Array, positions: jax.Array, caches: list[Cache], config: Config
) -> tuple[jax.Array, list[Cache]]:
    """Adds one token to each sequence, at its own position, and gives the logits that follow."""
    rows, slots = jnp.arange(len(tokens)), caches[0][0].shape[1]
    places, filled = (rows, positions % slots), jnp.minimum(positions + 1, slots)

    def attend(index: int, q: jax.Array, k: jax.Array, v: jax.Array) -> tuple[jax.Array, Cache]:
        keys, values = caches[index]
        keys, values = keys.at[places].set(k[:, 0]), values.at[places].set(v[:, 0])
        # With lengths in place of a mask, cuDNN reads only the slots that are filled.
        return attention(q, keys, values, config, key_value_seq_lengths=filled), (keys, values)

    x, updated = run_layers(params, tokens[:, None], positions[:, None], attend, config)
    return head(x[:, 0], params, config), updated
