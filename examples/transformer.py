"""Trains a byte-level transformer in stock Flax, with and without jax_ltgemm.

    python examples/transformer.py          # both loss curves, from the same seed
    python examples/transformer.py --recipe fp8_row --dtype bfloat16 --seeds 3 --plot loss.png
    python examples/transformer.py --time --dtype bfloat16 --width 768 --heads 12 --length 1024

The model knows nothing of the library, which one line of `main` switches on. The text is Python's
own language reference. Needs Flax and Optax, and matplotlib for the plot.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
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
RECIPES = ["fp8_tensor", "fp8_row", "fp8_block"]
LAST_STEPS = 50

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


def make_batches(steps: int, batch: int, length: int, seed: int = 0) -> np.ndarray:
    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    starts = np.random.default_rng(seed).integers(len(text) - length, size=(steps, batch, 1))
    return text[starts + np.arange(length + 1)]


def initializer(model: Transformer, length: int, steps: int) -> Callable[[int], TrainState]:
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-3, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule))

    def create(seed: int) -> TrainState:
        params = model.init(jax.random.key(seed), jnp.zeros((1, length), int))["params"]
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    return jax.jit(create)


def train(step: Step, state: TrainState, batches: Iterable[Any]) -> np.ndarray:
    losses = []
    for tokens in batches:
        state, loss = step(state, tokens)
        losses.append(loss)
    jax.block_until_ready(state)
    return np.array(jax.device_get(losses))


def with_progress(title: str, batches: np.ndarray) -> Iterator[np.ndarray]:
    for done, tokens in enumerate(batches, start=1):
        yield tokens
        if done % 50 == 0 or done == len(batches):
            print(f"\r{title}: step {done} of {len(batches)}", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)


def compare_losses(stock: np.ndarray, ours: np.ndarray) -> None:
    """Each has the losses of one seed in each row."""
    print(f"{'step':>5} {'stock':>8} {'ours':>8}")
    for index in np.unique(np.linspace(0, stock.shape[1] - 1, 11, dtype=int)):
        print(f"{index:5} {stock[:, index].mean():8.4f} {ours[:, index].mean():8.4f}")
    ends = {"stock": stock[:, -LAST_STEPS:].mean(1), "ours": ours[:, -LAST_STEPS:].mean(1)}
    for name, each in ends.items():
        print(f"{name}, last {LAST_STEPS} steps: {each.mean():.4f}, by seed {each.round(4)}")
    print(f"ours against stock: {ends['ours'].mean() / ends['stock'].mean() - 1:+.2%}")
    print(f"largest difference in {stock.shape[1]} steps: {np.abs(stock - ours).max():.2g}")


def plot_losses(losses: dict[str, np.ndarray], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(layout="constrained")
    axes = figure.subplots()
    for name, each in losses.items():
        axes.plot(each.mean(0), label=name, linewidth=0.8)
    axes.set(xlabel="step", ylabel="loss, mean over the seeds")
    axes.legend()
    figure.savefig(path)
    print(f"The plot is in {path}.")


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


def not_the_head(path: tuple[str, ...], _: nn.Module) -> bool:
    return path != ("head",)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--time", action="store_true", help="compare step times, not losses")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--recipe", choices=RECIPES, help="train all layers but the head in FP8")
    parser.add_argument("--plot", default="loss.png", help="default: loss.png")
    sizes = {
        "seeds": 1,
        "steps": 200,
        "layers": 2,
        "width": 128,
        "heads": 4,
        "batch": 8,
        "length": 128,
    }
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args(argv)

    model = Transformer(args.layers, args.width, args.heads, jnp.dtype(args.dtype))
    batches = [make_batches(args.steps, args.batch, args.length, s) for s in range(args.seeds)]
    initial_state = initializer(model, args.length, args.steps)

    # The one added line. It can be written as a decorator.
    our_step = substitute(args.recipe, not_the_head if args.recipe else None)(train_step)

    print(f"{jax.devices()[0].device_kind}, {args.dtype}, {args.batch * args.length} tokens a step")
    steps: dict[str, Step] = {}
    for name, step in (("stock", train_step), ("ours", our_step)):
        lowered = jax.jit(step).lower(initial_state(0), batches[0][0])
        print(f"{name}: {lowered.as_text().count('@ltgemm_matmul')} calls into jax_ltgemm")
        steps[name] = lowered.compile()
    if args.time:
        return compare_times(steps, initial_state(0), batches[0])

    def curve(name: str, seed: int) -> np.ndarray:
        shown = with_progress(f"{name}, seed {seed}", batches[seed])
        return train(steps[name], initial_state(seed), shown)

    losses = {name: np.array([curve(name, seed) for seed in range(args.seeds)]) for name in steps}
    compare_losses(**losses)
    plot_losses(losses, args.plot)


if __name__ == "__main__":
    main()
