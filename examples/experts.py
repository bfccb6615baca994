"""Trains a small mixture of experts in Flax, in bfloat16 and with an FP8 recipe.

    python examples/experts.py --plot loss.png
    python examples/experts.py --recipe fp8_block --width 256 --steps 1000 --plot loss.png

The model is a byte-level transformer whose MLPs are `jax_ltgemm.moe`. The text is Python's own
language reference. Needs Flax and Optax, and matplotlib for the plot.
"""

import argparse
import sys
from pydoc_data.topics import topics
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax_ltgemm as lt

VOCABULARY, LAYERS, HEADS, CHOSEN = 256, 2, 4, 2
BALANCE_WEIGHT = 0.01


class Experts(nn.Module):
    """Returns the layer's output, and a loss that is least when the experts are used evenly."""

    count: int
    recipe: str | None

    @nn.compact
    def __call__(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        width, init = x.shape[-1], nn.initializers.lecun_normal(batch_axis=0)
        inward, outward = (self.count, width, 2 * width), (self.count, 2 * width, width)
        shapes = {"w_gate": inward, "w_up": inward, "w_down": outward}
        matrices = [self.param(name, init, shape).astype(x.dtype) for name, shape in shapes.items()]

        probabilities = nn.softmax(nn.Dense(self.count, use_bias=False, name="router")(x))
        weights, experts = jax.lax.top_k(probabilities, CHOSEN)
        weights /= weights.sum(-1, keepdims=True)
        y = lt.moe(x, experts, weights, *matrices, recipe=self.recipe)

        shares = nn.one_hot(experts, self.count).mean((0, 1, 2))
        return y, self.count * shares @ probabilities.mean((0, 1))


class Model(nn.Module):
    width: int
    experts: int
    recipe: str | None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        length, dtype = tokens.shape[1], jnp.bfloat16
        x = nn.Embed(VOCABULARY, self.width, dtype=dtype)(tokens)
        x += nn.Embed(length, self.width, dtype=dtype)(jnp.arange(length)[None])
        mask, imbalance = nn.make_causal_mask(tokens[:1], dtype=bool), jnp.zeros(())
        for _ in range(LAYERS):
            attention = nn.MultiHeadDotProductAttention(HEADS, dtype=dtype)
            x += attention(nn.LayerNorm(dtype=dtype)(x), mask=mask)
            y, layer_imbalance = Experts(self.experts, self.recipe)(nn.LayerNorm(dtype=dtype)(x))
            x, imbalance = x + y, imbalance + layer_imbalance
        return nn.Dense(VOCABULARY, name="head")(nn.LayerNorm()(x)), imbalance


def train(model: Model, batches: np.ndarray) -> np.ndarray:
    """Returns each step's cross-entropy."""
    optimizer = optax.adamw(optax.cosine_decay_schedule(3e-3, len(batches)))

    def loss(params: Any, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, imbalance = model.apply(params, tokens[:, :-1])
        entropy = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
        return entropy + BALANCE_WEIGHT * imbalance, entropy

    @jax.jit
    def step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
        gradients, entropy = jax.grad(loss, has_aux=True)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, entropy

    params = jax.jit(model.init)(jax.random.key(0), batches[0, :, :-1])
    state, losses = jax.jit(optimizer.init)(params), []
    for done, tokens in enumerate(batches, start=1):
        params, state, entropy = step(params, state, tokens)
        losses.append(entropy)
        print(f"\rstep {done} of {len(batches)}", end="", file=sys.stderr, flush=True)
    print(file=sys.stderr)
    return np.array(jax.device_get(losses))


def plot(curves: dict[str, np.ndarray], path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, losses in curves.items():
        axes.plot(losses, label=name, linewidth=0.8)
    axes.set(xlabel="step", ylabel="cross-entropy (nats per byte)")
    axes.legend()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    sizes = {"steps": 300, "width": 64, "experts": 8, "batch": 8, "length": 64}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument(
        "--recipe", choices=["fp8_tensor", "fp8_row", "fp8_block"], default="fp8_row"
    )
    parser.add_argument("--plot", help="write the loss curves to this image")
    args = parser.parse_args(argv)
    if (
        min(getattr(args, name) for name in sizes) < 1
        or args.width % HEADS
        or args.experts < CHOSEN
    ):
        parser.error(
            f"sizes must be positive, --experts at least {CHOSEN}, --width a multiple of {HEADS}"
        )

    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    starts = np.random.default_rng(0).integers(
        len(text) - args.length, size=(args.steps, args.batch, 1)
    )
    batches, curves = text[starts + np.arange(args.length + 1)], {}
    for name, recipe in (("bfloat16", None), (args.recipe, args.recipe)):
        curves[name] = losses = train(Model(args.width, args.experts, recipe), batches)
        print(f"{name}: the loss fell from {losses[0]:.3f} to {losses[-10:].mean():.3f}")
    if args.plot:
        plot(curves, args.plot)


if __name__ == "__main__":
    main()
