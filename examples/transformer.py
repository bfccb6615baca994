"""Trains and decodes a byte-level transformer, in plain JAX and under `jax_ltgemm.convert`.

    python examples/transformer.py
    python examples/transformer.py --recipe fp8_block --format int8

It prints both times, and fails if the converted model strays from the plain one. The model knows
nothing of the library. The text is Python's own language reference. Needs Optax.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_ltgemm as lt

Params = dict[str, Any]
PLAIN, OURS = "plain JAX", "jax_ltgemm"
VOCABULARY, HEAD, PROMPT = 256, 128, b"The "
# How far the converted model may stray: in its final loss, and in its predictions, in nats.
LOSS_TOLERANCE, DIVERGENCE_TOLERANCE = 0.05, 0.02


class Sizes(NamedTuple):
    layers: int
    width: int
    hidden: int
    batch: int
    length: int
    steps: int
    dtype: str


# FP8 pays only in large layers, so a GPU gets two that are as large as those of Llama 2 7B.
ON_GPU = Sizes(2, 4096, 11008, batch=32, length=256, steps=200, dtype="bfloat16")
ON_CPU = Sizes(2, 512, 512, batch=4, length=48, steps=50, dtype="float32")


# ---- The model, in plain JAX.


def initialize(sizes: Sizes) -> Params:
    width, hidden, rng = sizes.width, sizes.hidden, jax.random.key(0, impl="rbg")
    keys = iter(jax.random.split(rng, 3 + 5 * sizes.layers))

    def matrix(rows: int, columns: int, deviation: float) -> jax.Array:
        return deviation * jax.random.normal(next(keys), (rows, columns))

    shapes = {
        "qkv": (width, 3 * width),
        "out": (width, width),
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }
    return {
        "tokens": matrix(VOCABULARY, width, 1),
        "positions": matrix(sizes.length, width, 0.3),
        "layers": [
            {name: matrix(k, n, 0.5 / k**0.5) for name, (k, n) in shapes.items()}
            for _ in range(sizes.layers)
        ],
        "head": matrix(width, VOCABULARY, 0.5 / width**0.5),
    }


def normalize(x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype)


def forward(
    params: Params, tokens: jax.Array, caches: Any = None, position: Any = 0
) -> tuple[jax.Array, Any]:
    """The logits of whole sequences or, given the caches of keys and values, of one position."""
    batch, length = tokens.shape
    x = params["tokens"][tokens] + params["positions"][position + jnp.arange(length)][None]
    new_caches = []
    for index, w in enumerate(params["layers"]):
        q, k, v = jnp.split((normalize(x) @ w["qkv"]).reshape(batch, length, -1, HEAD), 3, axis=2)
        if caches is None:
            mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        else:
            keys, values = caches[index]
            k, v = keys.at[:, position].set(k[:, 0]), values.at[:, position].set(v[:, 0])
            new_caches.append((k, v))
            filled = jnp.full(batch, position + 1)
            mixed = jax.nn.dot_product_attention(q, k, v, key_value_seq_lengths=filled)
        x += mixed.reshape(x.shape) @ w["out"]
        y = normalize(x)
        x += (jax.nn.silu(y @ w["gate"]) * (y @ w["up"])) @ w["down"]
    return (normalize(x) @ params["head"]).astype(jnp.float32), new_caches


def cast(params: Params, dtype: str) -> Params:
    return jax.tree.map(lambda w: w.astype(dtype), params)


def loss(params: Params, tokens: jax.Array, dtype: str) -> jax.Array:
    logits, _ = forward(cast(params, dtype), tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def generate(params: Params, prompt: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Samples until the sequences are full. Gives their tokens, and the logits after each."""
    (batch, given), (length, width) = prompt.shape, params["positions"].shape

    def step(carry: Any, position: jax.Array) -> Any:
        sampled, caches = carry
        token = jnp.where(position < given, prompt[:, position % given], sampled)
        logits, caches = forward(params, token[:, None], caches, position)
        key = jax.random.fold_in(jax.random.key(0), position)
        return (jax.random.categorical(key, logits[:, 0] / 0.7), caches), (token, logits[:, 0])

    empty = jnp.zeros((batch, length, width // HEAD, HEAD), params["positions"].dtype)
    start = prompt[:, 0], [(empty, empty)] * len(params["layers"])
    _, (tokens, logits) = jax.lax.scan(step, start, jnp.arange(length))
    return tokens.T, logits.swapaxes(0, 1)


# ---- The comparison. The library appears in three lines.


def train(sizes: Sizes, recipe: str) -> Params:
    """Trains both versions in turns, on the same batches. Gives the converted one's weights."""
    plain = functools.partial(loss, dtype=sizes.dtype)
    functions = {PLAIN: plain, OURS: lt.convert(plain, recipe)}

    rate = optax.warmup_cosine_decay_schedule(0, 0.4 / sizes.width, sizes.steps // 10, sizes.steps)
    optimizer = optax.adam(rate, b2=0.95)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def step(name: str, state: Any, tokens: jax.Array) -> Any:
        params, moments = state
        value, gradients = jax.value_and_grad(functions[name])(params, tokens)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(params, updates), moments), value

    @jax.jit
    def start() -> Any:
        params = initialize(sizes)
        return params, optimizer.init(params)

    print(f"\nTraining on {sizes.batch * sizes.length} tokens a step, {sizes.dtype} and {recipe}")
    print(f"{'step':>6} {PLAIN:>11} {OURS:>11}", flush=True)
    states = {name: start() for name in functions}
    losses, times = ({name: [] for name in functions} for _ in range(2))
    for done, tokens in enumerate(make_batches(sizes), start=1):
        for name in functions:
            (states[name], value), seconds = timed(step, name, states[name], tokens)
            losses[name].append(float(value))
            times[name].append(seconds)
        if done == 1 or done % (sizes.steps // 5) == 0:
            print(f"{done:6} {losses[PLAIN][-1]:11.3f} {losses[OURS][-1]:11.3f}", flush=True)

    report_times("A step", times)
    want, got = (statistics.mean(losses[name][-10:]) for name in (PLAIN, OURS))
    check("The last ten losses differ by a fraction of", abs(got / want - 1), LOSS_TOLERANCE)
    return states[OURS][0]


def decode(params: Params, format: str) -> None:
    prompt = jnp.array([list(PROMPT)] * 4)
    served = lt.quantize_weights(generate, params, prompt, format=format)
    runs = {PLAIN: (jax.jit(generate), params), OURS: (jax.jit(lt.convert(generate)), served)}

    mib = [sum(x.nbytes for x in jax.tree.leaves(tree)) / 2**20 for tree in (params, served)]
    print(f"\nDecoding {len(prompt)} sequences, from {mib[0]:.0f} MiB of weights", end=" ")
    print(f"and from {mib[1]:.0f} MiB in {format}", flush=True)
    results, times = {}, {name: [] for name in runs}
    for _ in range(3):
        for name, (function, weights) in runs.items():
            results[name], seconds = timed(function, weights, prompt)
            times[name].append(seconds / len(params["positions"]))
    for name, (tokens, _) in results.items():
        print(f"{name:>11}: {bytes(tokens[0, :64].tolist()).decode(errors='replace')!r}")

    report_times("A token", times)
    # One different token changes all later ones, so plain JAX predicts from the same text.
    tokens, got = results[OURS]
    want, _ = jax.jit(forward)(params, tokens)
    divergence = optax.losses.kl_divergence(jax.nn.log_softmax(got), jax.nn.softmax(want)).mean()
    check("The predictions have a KL divergence of", float(divergence), DIVERGENCE_TOLERANCE)


def make_batches(sizes: Sizes) -> np.ndarray:
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    shape = sizes.steps, sizes.batch, 1
    starts = np.random.default_rng(0).integers(len(text) - sizes.length, size=shape)
    return text[starts + np.arange(sizes.length + 1)]


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.perf_counter()
    return jax.block_until_ready(function(*arguments)), time.perf_counter() - start


def report_times(what: str, seconds: dict[str, list[float]]) -> None:
    """Leaves out the first call, which compiles."""
    plain, ours = (1e3 * statistics.median(seconds[name][1:]) for name in (PLAIN, OURS))
    print(f"{what} takes {plain:.2f} ms in {PLAIN} and {ours:.2f} ms with {OURS}:", end=" ")
    print(f"{plain / ours:.2f} times the speed.")


def check(what: str, value: float, limit: float) -> None:
    if not value <= limit:
        sys.exit(f"{what} {value:.4f}, which is over the limit of {limit}.")
    print(f"{what} {value:.4f}, which is within {limit}.")


def run(sizes: Sizes, recipe: str, format: str) -> None:
    decode(cast(train(sizes, recipe), sizes.dtype), format)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    recipes = ["fp8_row", "fp8_tensor", "fp8_block"]
    parser.add_argument("--recipe", choices=recipes, default="fp8_row", help="for training")
    parser.add_argument("--format", choices=["int4", "int8", *recipes], default="int4")
    args = parser.parse_args()

    device = jax.devices()[0]
    on_gpu = "cuda" in device.client.platform_version
    sizes = ON_GPU if on_gpu else ON_CPU
    print(f"{sizes.layers} layers of width {sizes.width}, on {device.device_kind}.")
    if not on_gpu:
        print("Without an NVIDIA GPU, the converted products run as plain JAX. They round as on a")
        print("GPU, which is extra work here, so this run shows the accuracy and no gain in speed.")
    run(sizes, args.recipe, args.format)


if __name__ == "__main__":
    main()
