"""Models written with `jnp.einsum`, under `convert`, against themselves and against `linear`."""

import functools
import itertools
import statistics
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt
from benchmarks import language_models, models
from benchmarks.common import check, compile_all, medians, normal, profile_rows
from benchmarks.contestants import Contestant
from benchmarks.lowering import seconds_to_lower
from benchmarks.races import BF16, F32
from benchmarks.report import against_target

Weights = dict[str, Any]


class Block(NamedTuple):
    """The sizes of a transformer block."""

    width: int
    hidden: int
    query_heads: int
    key_heads: int
    head: int

    def shapes(self) -> dict[str, tuple[int, ...]]:
        queries, keys = (self.query_heads, self.head), (self.key_heads, self.head)
        return {
            "q": (self.width, *queries),
            "k": (self.width, *keys),
            "v": (self.width, *keys),
            "out": (*queries, self.width),
            "gate": (self.width, self.hidden),
            "up": (self.width, self.hidden),
            "down": (self.hidden, self.width),
        }


LLAMA = Block(models.WIDTH, models.HIDDEN, models.QUERY_HEADS, models.KEY_HEADS, models.HEAD)
# Each block that is trained, and the least that its speedup should be under each recipe.
TRAINED = {LLAMA: {"fp8_tensor": 1.42, None: 0.98}, Block(256, 1024, 4, 2, 64): {None: 0.98}}
_DENSE_TARGET, _LOWERING_TARGET = 0.97, 2


def report(peers: Collection[str], profile: bool) -> Iterator[str]:
    """The lines of a table. Each speedup is the peer's time over ours, with its target."""
    yield "| Under `convert` | Time (us) | Peer | Speedup |\n|---|--:|---|---|"
    yield from dense_rows(8192, 3072, 768)
    for block, targets in TRAINED.items():
        yield from training_rows(block, (2, models.SEQUENCE), targets, profile)


def dense_rows(m: int, n: int, k: int) -> Iterator[str]:
    """Flax's `Dense` and GELU with no recipe. Each `jit` has several, to hide its dispatch."""
    model = nn.Sequential([nn.Dense(n, dtype=BF16), nn.gelu])
    inputs = [
        (normal(i, (k, n), k**-0.5), normal(8 + i, (n,)), normal(16 + i, (m, k))) for i in range(8)
    ]

    def in_flax(apply: Callable[..., Any], w: jax.Array, bias: jax.Array, x: jax.Array) -> Any:
        return apply({"params": {"layers_0": {"kernel": w, "bias": bias}}}, x)

    layers: dict[str, Callable[..., jax.Array]] = {
        "ours": functools.partial(in_flax, lt.convert(model.apply)),
        "XLA": functools.partial(in_flax, model.apply),
        "`linear`": lambda w, bias, x: lt.linear(x, w, bias, activation="gelu"),
    }
    steps, _ = compile_all(
        {name: (lambda xs, f=f: [f(*x) for x in xs], inputs) for name, f in layers.items()}
    )
    check("Dense under convert", steps["ours"].start()[0], _results(steps["XLA"])[0], 0.01)
    times = medians(steps, rounds=21)
    title = f"Flax's Dense and GELU, {m} x {n} x {k} | {times['ours'] / len(inputs):.1f}"
    yield f"| {title} | XLA | {times['XLA'] / times['ours']:.2f} |"
    speedup = against_target(times["`linear`"] / times["ours"], _DENSE_TARGET)
    yield f"| {title} | `linear` | {speedup} |"


def training_rows(
    block: Block, tokens: tuple[int, int], targets: dict[str | None, float], profile: bool
) -> Iterator[str]:
    x, cotangent = (normal(seed, (*tokens, block.width)) for seed in (0, 1))
    arguments = _weights(block), x, cotangent
    plain = functools.partial(_layer, language_models.attend)
    layers = {"XLA": plain} | {str(recipe): lt.convert(plain, recipe) for recipe in targets}
    layers |= {f"unfused {x}": lt.convert(plain, x, fuse=False) for x in targets if x}
    steps, _ = compile_all(
        {name: (functools.partial(_step, f), *arguments) for name, f in layers.items()}
    )
    wanted = _results(steps["XLA"])
    for recipe in targets:
        # A product of e5m2 and e4m3 is 6% off, and the errors of products in a row add in squares.
        for got, want in zip(_results(steps[str(recipe)]), wanted, strict=True):
            check(f"convert with {recipe}", got, want, 0.2 if recipe else 0.02)
    times = medians(steps)
    for recipe, target in targets.items():
        ours, title = times[str(recipe)], f"A block of width {block.width}, {recipe or 'no recipe'}"
        yield f"| {title} | {ours:.0f} | XLA | {against_target(times['XLA'] / ours, target)} |"
        if unfused := times.get(f"unfused {recipe}"):
            yield f"| {title} | {ours:.0f} | `fuse=False` | {unfused / ours:.2f} |"
        yield from profile_rows(steps[str(recipe)]) if profile else ()


def lowering_report(layers: int = 48, rounds: int = 3) -> str:
    """Times the tracing and lowering of unrolled layers. It needs no GPU."""
    weights = {name: jax.ShapeDtypeStruct(shape, BF16) for name, shape in LLAMA.shapes().items()}
    x = jax.ShapeDtypeStruct((2, models.SEQUENCE, LLAMA.width), BF16)
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    plain = functools.partial(_layer, attend)

    def ratio(layer: Any, transform: Any, recipe: str | None, count: int) -> str:
        def loss(each: list[Weights], x: jax.Array) -> jax.Array:
            return functools.reduce(lambda x, w: layer(w, x), each, x).sum()

        def once() -> float:
            each = lt.convert(loss, recipe), loss
            ours, original = (seconds_to_lower(transform(f), [weights] * count, x) for f in each)
            return ours / original

        turns = [once() for _ in range(rounds if count == layers else 1)]
        return f"{statistics.median(turns):.2f}"

    lines = [
        f"Tracing and lowering under convert, over the original's (at most {_LOWERING_TARGET}):",
        "| Layers | Forward | With `fp8_tensor` | Gradient | With `fp8_tensor` |",
        "|---|--:|--:|--:|--:|",
    ]
    for count in layers, 10 * layers:
        for name, layer in ("", plain), (", checkpointed", jax.checkpoint(plain)):
            transforms = itertools.product((lambda f: f, jax.grad), (None, "fp8_tensor"))
            cells = (ratio(layer, transform, recipe, count) for transform, recipe in transforms)
            lines.append(f"| {count}{name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _layer(attend: Any, w: Weights, x: jax.Array) -> jax.Array:
    """Llama 3's, without RoPE or the norms' gains."""
    normed = models.rms_norm(x)
    mixed = attend(*(jnp.einsum("btd,dnh->btnh", normed, w[name]) for name in "qkv"))
    x += jnp.einsum("btnh,nhd->btd", mixed, w["out"])
    normed = models.rms_norm(x)
    gate, up = (jnp.einsum("btd,df->btf", normed, w[name]) for name in ("gate", "up"))
    return x + jnp.einsum("btf,fd->btd", jax.nn.silu(gate) * up, w["down"])


def _step(layer: Callable[..., Any], weights: Weights, x: jax.Array, cotangent: jax.Array) -> Any:
    out, backward = jax.vjp(layer, weights, x)
    return out, backward(cotangent)


def _weights(block: Block) -> Weights:
    return {
        name: normal(seed, shape, (block.hidden if name == "down" else block.width) ** -0.5)
        for seed, (name, shape) in enumerate(block.shapes().items(), start=2)
    }


def _results(contestant: Contestant) -> list[np.ndarray]:
    return [np.asarray(x, F32) for x in jax.tree.leaves(contestant.start())]
