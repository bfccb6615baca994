"""Trains a byte-level transformer in stock Flax, with and without jax_ltgemm.

    python examples/transformer.py          # both loss curves, from the same seed
    python examples/transformer.py --time --dtype bfloat16 --width 768 --heads 12 --length 1024

The model knows nothing of the library, which one line of `main` switches on. The text is Python's
own language reference. Needs Flax and Optax.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.training.train_state import TrainState

from jax_ltgemm.linen import substitute

VOCABULARY = 256

Step = Callable[[TrainState, Any], tuple[TrainState, jax.Array]]


class Block(nn.Module):
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        width = x.shape[-1]
        y = nn.LayerNorm(dtype=self.dtype)(x)
        x += nn.MultiHeadDotProductAttention(self.heads, dtype=self.dtype)(y, mask=mask)
        y = nn.LayerNorm(dtype=self.dtype)(x)
        y = nn.gelu(nn.Dense(4 * width, dtype=self.dtype)(y))
        return x + nn.Dense(width, dtype=self.dtype)(y)


class Transformer(nn.Module):
    layers: int
    width: int
    heads: int
    dtype: Any

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        length = tokens.shape[1]
        x = nn.Embed(VOCABULARY, self.width, dtype=self.dtype)(tokens)
        x += nn.Embed(length, self.width, dtype=self.dtype)(jnp.arange(length)[None])
        mask = nn.make_causal_mask(tokens[:1], dtype=bool)
        for _ in range(self.layers):
            x = Block(self.heads, self.dtype)(x, mask)
        x = nn.LayerNorm(dtype=self.dtype)(x)
        return nn.Dense(VOCABULARY, dtype=self.dtype, name="head")(x)


def train_step(state: TrainState, tokens: jax.Array) -> tuple[TrainState, jax.Array]:
    def loss_of(params: Any) -> jax.Array:
        logits = state.apply_fn({"params": params}, tokens[:, :-1]).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=gradients), loss


def make_batches(steps: int, batch: int, length: int) -> np.ndarray:
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    starts = np.random.default_rng(0).integers(len(text) - length, size=(steps, batch, 1))
    return text[starts + np.arange(length + 1)]


def make_state(model: Transformer, tokens: np.ndarray, steps: int) -> TrainState:
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-3, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule))

    def create(key: jax.Array) -> TrainState:
        params = model.init(key, tokens[:, :-1])["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    return jax.jit(create)(jax.random.key(0))


def train(step: Step, state: TrainState, batches: Any) -> np.ndarray:
    losses = []
    for tokens in batches:
        state, loss = step(state, tokens)
        losses.append(loss)
    jax.block_until_ready(state)
    return np.array(jax.device_get(losses))


def compare_losses(steps: dict[str, Step], state: TrainState, batches: np.ndarray) -> None:
    stock, ours = (train(steps[name], state, batches) for name in ("stock", "ours"))
    print(f"{'step':>5} {'stock':>8} {'ours':>8}")
    for index in np.unique(np.linspace(0, len(batches) - 1, 11, dtype=int)):
        print(f"{index:5} {stock[index]:8.4f} {ours[index]:8.4f}")
    print(f"largest difference in {len(batches)} steps: {np.abs(stock - ours).max():.2g}")


def compare_times(steps: dict[str, Step], state: TrainState, batches: np.ndarray) -> None:
    """Takes turns, in alternating order, so that a drifting clock rate affects both alike."""
    turn = [jax.device_put(tokens) for tokens in batches[:10]]
    for step in steps.values():
        train(step, state, turn)
    times: dict[str, list[float]] = {name: [] for name in steps}
    for index in range(len(batches) // len(turn)):
        for name in sorted(steps, reverse=index % 2 == 1):
            start = time.perf_counter()
            train(steps[name], state, turn)
            times[name].append(1e3 * (time.perf_counter() - start) / len(turn))
    for name, each in times.items():
        print(f"{name}: {statistics.median(each):.3f} ms a step ({min(each):.3f}-{max(each):.3f})")
    ratio = statistics.median(np.divide(times["stock"], times["ours"]))
    print(f"stock time over ours: {ratio:.3f}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--time", action="store_true", help="compare step times, not losses")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    sizes = {"steps": 200, "layers": 2, "width": 128, "heads": 4, "batch": 8, "length": 128}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args(argv)

    model = Transformer(args.layers, args.width, args.heads, jnp.dtype(args.dtype))
    batches = make_batches(args.steps, args.batch, args.length)
    state = make_state(model, batches[0], args.steps)

    our_step = substitute()(train_step)  # The one added line. It can be written `@substitute()`.

    print(f"{jax.devices()[0].device_kind}, {args.dtype}, {args.batch * args.length} tokens a step")
    steps: dict[str, Step] = {}
    for name, step in (("stock", train_step), ("ours", our_step)):
        lowered = jax.jit(step).lower(state, batches[0])
        print(f"{name}: {lowered.as_text().count('@ltgemm_matmul')} calls into jax_ltgemm")
        steps[name] = lowered.compile()
    (compare_times if args.time else compare_losses)(steps, state, batches)


if __name__ == "__main__":
    main()
