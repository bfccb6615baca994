"""Generates text with a model of the Llama family, whose weights may be in 4 or 8 bits.

    hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smol
    python examples/serve.py smol --prompt "The capital of France is"
    python examples/serve.py smol --quantize int4 --perplexity some.txt

The folder holds a Llama, Mistral, Qwen2 or Qwen3 model in any format that `checkpoints.load` reads.
The model is plain JAX: `jax_ltgemm.convert` finds its products. Needs tokenizers, and the
`checkpoints` extra.
"""

import argparse
import dataclasses
import functools
import itertools
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt
from jax_ltgemm import checkpoints

Params = dict[str, Any]
Cache = tuple[jax.Array, jax.Array]  # Keys and values, each [layers, length, heads, head size].


@dataclasses.dataclass(frozen=True)
class Config:
    layers: int
    cached_heads: int
    head_size: int
    epsilon: float
    frequencies: tuple[float, ...]  # Of the rotary embedding.
    window: int | None  # How many positions attention looks at, if not all.
    stop_tokens: tuple[int, ...]
    dtype: str  # Of the activations.


def require(key: str, value: Any, supported: list[Any]) -> None:
    if value not in supported:
        raise ValueError(f"{key} is {value!r}, but this example runs only {supported}.")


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
    return Config(
        layers=stored["num_hidden_layers"],
        cached_heads=stored.get("num_key_value_heads") or heads,
        head_size=head_size,
        epsilon=stored["rms_norm_eps"],
        frequencies=tuple(frequencies),
        window=stored.get("sliding_window") if stored["model_type"] == "mistral" else None,
        stop_tokens=tuple(np.ravel(stored.get("eos_token_id", [])).tolist()),
        dtype=dtype,
    )


def read_params(folder: Path, config: Config) -> Params:
    """Puts stacks of layers under "layers". There is one stack unless their formats differ."""
    params = checkpoints.load(folder)
    layers = []
    for prefix in (f"model.layers.{i}." for i in range(config.layers)):
        names = [name for name in params if name.startswith(prefix)]
        layers.append({name.removeprefix(prefix): params.pop(name) for name in names})

    def format_of(layer: Params) -> Any:
        leaves, structure = jax.tree.flatten(layer)
        return structure, [(leaf.shape, leaf.dtype) for leaf in leaves]

    runs = [list(alike) for _, alike in itertools.groupby(layers, format_of)]
    return params | {"layers": [stack_layers(alike) for alike in runs]}


def stack_layers(layers: list[Params]) -> Params:
    """Empties `layers` as it goes, so that the device never holds the model twice."""
    stack = {}
    for name in list(layers[0]):
        weights = [layer.pop(name) for layer in layers]
        stack[name] = jax.tree.map(lambda *leaves: jnp.stack(leaves), *weights)
    return stack


def read_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    stored = json.loads((folder / "tokenizer.json").read_bytes())
    # A quantiser's calibration can leave these settings in the file.
    tokenizer = Tokenizer.from_str(json.dumps(stored | {"truncation": None, "padding": None}))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0.


def project(x: jax.Array, params: Params, name: str) -> jax.Array:
    y = jnp.einsum("ti,oi->to", x, params[f"{name}.weight"].astype(x.dtype))
    return y + params[f"{name}.bias"].astype(x.dtype)[None] if f"{name}.bias" in params else y


def normalize(x: jax.Array, weight: jax.Array, config: Config) -> jax.Array:
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + config.epsilon)
    return (wide * jnp.broadcast_to(weight, x.shape)).astype(x.dtype)


def rotate(x: jax.Array, positions: jax.Array, config: Config) -> jax.Array:
    angles = jnp.outer(positions, jnp.array(config.frequencies, jnp.float32))[:, None]
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def attend(
    x: jax.Array, layer: Params, cache: Cache, index: jax.Array, start: jax.Array, config: Config
) -> tuple[jax.Array, Cache]:
    """Attention of layer `index` for the positions from `start` on, which it adds to the cache."""
    positions = start + jnp.arange(len(x))
    q, k, v = (
        project(x, layer, f"self_attn.{name}_proj").reshape(len(x), -1, config.head_size)
        for name in "qkv"
    )
    if "self_attn.q_norm.weight" in layer:  # Qwen3
        q = normalize(q, layer["self_attn.q_norm.weight"], config)
        k = normalize(k, layer["self_attn.k_norm.weight"], config)
    q, k = rotate(q, positions, config), rotate(k, positions, config)
    keys = jax.lax.dynamic_update_slice(cache[0], k[None], (index, start, 0, 0))
    values = jax.lax.dynamic_update_slice(cache[1], v[None], (index, start, 0, 0))

    q = q.reshape(len(x), config.cached_heads, -1, config.head_size)
    scores = jnp.einsum("thgd,shd->hgts", q, keys[index]).astype(jnp.float32)
    age = positions[None, None, :, None] - jnp.arange(keys.shape[1])[None, None, None]
    visible = (age >= 0) & (age < (config.window or keys.shape[1]))
    weights = jax.nn.softmax(scores * config.head_size**-0.5, where=visible).astype(x.dtype)
    y = jnp.einsum("hgts,shd->thgd", weights, values[index]).reshape(len(x), -1)
    return project(y, layer, "self_attn.o_proj"), (keys, values)


def forward(
    params: Params, tokens: jax.Array, cache: Cache, start: jax.Array, *, config: Config
) -> tuple[jax.Array, Cache]:
    """The logits that follow each token, given that the first is at position `start`."""

    def block(carry: Any, layer: Params) -> tuple[Any, None]:
        x, cache, index = carry
        h = normalize(x, layer["input_layernorm.weight"], config)
        y, cache = attend(h, layer, cache, index, start, config)
        h = normalize(x + y, layer["post_attention_layernorm.weight"], config)
        h = jax.nn.silu(project(h, layer, "mlp.gate_proj")) * project(h, layer, "mlp.up_proj")
        return (x + y + project(h, layer, "mlp.down_proj"), cache, index + 1), None

    carry = params["model.embed_tokens.weight"][tokens].astype(config.dtype), cache, 0
    for stack in params["layers"]:
        carry, _ = jax.lax.scan(block, carry, stack)
    x, cache, _ = carry
    head = "lm_head" if "lm_head.weight" in params else "model.embed_tokens"
    logits = project(normalize(x, params["model.norm.weight"], config), params, head)
    return logits.astype(jnp.float32), cache


def empty_cache(config: Config, length: int) -> Cache:
    shape = (config.layers, length, config.cached_heads, config.head_size)
    return jnp.zeros(shape, config.dtype), jnp.zeros(shape, config.dtype)


def quantize(params: Params, config: Config, format: str) -> Params:
    """Quantises the layers. The embedding and the output head stay as they are."""
    model = functools.partial(forward, config=config)
    example = jnp.array([0]), empty_cache(config, 1), jnp.array(0)
    return lt.quantize_weights(
        model, params, *example, format=format, where=lambda product: "layers" in product.weight
    )


@functools.partial(jax.jit, static_argnames="config", donate_argnames="cache")
def run(
    params: Params, tokens: jax.Array, cache: Cache, start: jax.Array, config: Config
) -> tuple[jax.Array, jax.Array, Cache]:
    """The logits, the likeliest token to follow the last, and the new cache."""
    model = lt.convert(functools.partial(forward, config=config))
    logits, cache = model(params, tokens, cache, start)
    return logits, logits[-1:].argmax(-1), cache


def generate(
    params: Params, config: Config, prompt: Sequence[int], count: int
) -> tuple[list[int], float]:
    """Returns up to `count` tokens, and the rate of those after the first, in tokens a second."""
    length = len(prompt) + count
    # This compiles the step for one token, which would otherwise be timed.
    jax.block_until_ready(run(params, jnp.array([0]), empty_cache(config, length), 0, config))
    _, token, cache = run(params, jnp.array(prompt), empty_cache(config, length), 0, config)
    tokens, began = [token.item()], time.perf_counter()
    while len(tokens) < count and tokens[-1] not in config.stop_tokens:
        _, token, cache = run(params, token, cache, len(prompt) + len(tokens) - 1, config)
        tokens.append(token.item())
    return tokens, (len(tokens) - 1) / (time.perf_counter() - began)


def perplexity(params: Params, config: Config, tokens: Sequence[int], window: int) -> float:
    """Cuts the text into windows, and scores all but the first token of each whole one."""
    losses = []
    for piece in np.reshape(tokens[: len(tokens) // window * window], (-1, window)):
        logits, _, _ = run(params, piece, empty_cache(config, window), 0, config)
        log_probabilities = jax.nn.log_softmax(logits)[np.arange(window - 1), piece[1:]]
        losses.append(-log_probabilities.mean().item())
    return float(np.exp(np.mean(losses)))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompt", default="The capital of France is")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--quantize", choices=["int4", "int8", "fp8_row", "fp8_block"])
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="also score this text")
    parser.add_argument("--window", type=int, default=512, help="tokens that are scored together")
    options = parser.parse_args(arguments)

    config = read_config(options.folder, options.dtype)
    tokenizer = read_tokenizer(options.folder)
    prompt = tokenizer.encode(options.prompt).ids
    if not prompt or min(options.tokens, options.window) < 2:
        parser.error("--prompt must not be empty, and --tokens and --window must be at least 2")
    if options.perplexity:
        text = tokenizer.encode(options.perplexity.read_text("utf-8-sig")).ids
        if len(text) < options.window:
            parser.error(f"{options.perplexity} has {len(text)} tokens, fewer than --window")

    params = read_params(options.folder, config)
    if options.quantize:
        params = quantize(params, config, options.quantize)
    size = sum(leaf.nbytes for leaf in jax.tree.leaves(params))
    print(f"{size / 1e6:.0f} MB of weights on {jax.devices()[0].device_kind}")

    tokens, rate = generate(params, config, prompt, options.tokens)
    print(tokenizer.decode(prompt + tokens))
    print(f"{len(tokens)} tokens, {rate:.1f} tokens per second")
    if options.perplexity:
        print(f"perplexity {perplexity(params, config, text, options.window):.3f}")


if __name__ == "__main__":
    main(sys.argv[1:])
