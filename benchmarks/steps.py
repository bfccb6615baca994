"""Layers that are raced forward and backward, and their targets."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jax_ltgemm as lt
from benchmarks import models
from benchmarks.models import HIDDEN, WIDTH

TOKENS = 8192
XLA, FLAX = "XLA", "Flax's FP8"
RECIPES = ["fp8_tensor", "fp8_row", "fp8_block"]

Layer = Callable[..., jax.Array]
Targets = dict[str, float]  # For each peer, the least that its time over ours should be.


@dataclasses.dataclass(frozen=True)
class Entry:
    """One way in which jax_ltgemm runs a step."""

    layer: Layer
    targets: Targets


@dataclasses.dataclass(frozen=True)
class Step:
    """A layer in bfloat16, as its peers run it and as we do.

    Attributes:
        shapes: Those of its arguments.
        tolerance: The most that a result or a gradient may differ from XLA's, relative to its norm.
        apart: The cotangent waits for the result, as it does for a loss. Otherwise XLA may fuse the
            backward pass's elementwise work with the forward pass's.
    """

    name: str
    shapes: list[tuple[int, ...]]
    xla: Layer
    ours: dict[str, Entry]
    flax: Any = None
    tolerance: float = 0.02
    apart: bool = False


class _FlaxFp8(nn.Module):
    model: Layer

    @nn.compact
    def __call__(self, *arguments: jax.Array) -> jax.Array:
        def dense(x: jax.Array, w: jax.Array) -> jax.Array:
            return nn.Fp8DirectDotGeneralOp()(x, w, (((1,), (0,)), ((), ())), precision=None)

        return self.model(dense, *arguments)


_insist = functools.partial(lt.linear, implementation="cublaslt")


def _linear(k: int, n: int) -> Step:
    return Step(
        f"Linear {k} to {n}, with bias",
        [(TOKENS, k), (k, n), (n,)],
        lambda x, w, bias: x @ w + bias,
        {"linear": Entry(_insist, {XLA: 0.97})},
    )


def _mlp(width: int, hidden: int) -> Step:
    ours = functools.partial(lt.mlp, implementation="cublaslt")
    return Step(
        f"GELU MLP {width}, {hidden}",
        [(TOKENS, width), (width, hidden), (hidden,), (hidden, width), (width,)],
        lambda x, w1, b1, w2, b2: jax.nn.gelu(x @ w1 + b1) @ w2 + b2,
        {"mlp": Entry(ours, {XLA: 1.03})},
    )


def _in_fp8(
    name: str,
    model: Layer,
    weights: list[tuple[int, ...]],
    targets: dict[str, Targets],
    tokens: int = TOKENS,
    gated: Mapping[str | None, Targets] = {},
) -> Step:
    """`gated` has the recipes that also run with `gated_mlp`, and their targets."""

    def entry(recipe: str | None, targets: Targets, **options: Any) -> Entry:
        dense = functools.partial(_insist, recipe=recipe)
        return Entry(functools.partial(model, dense, **options), targets)

    ours = {recipe: entry(recipe, targets.get(recipe, {})) for recipe in RECIPES}
    for recipe, its_targets in gated.items():
        fused = functools.partial(lt.gated_mlp, recipe=recipe, implementation="cublaslt")
        ours[f"gated_mlp, {recipe or 'no recipe'}"] = entry(recipe, its_targets, fused=fused)

    return Step(
        f"FP8 {name}",
        [(tokens, weights[0][0]), *weights],
        functools.partial(model, jnp.dot),
        ours,
        _FlaxFp8(model) if FLAX in targets.get("fp8_tensor", {}) else None,
        # A product of e5m2 and e4m3 is 6% off, and the errors of products in a row add in squares.
        tolerance=0.08 * len(weights) ** 0.5,
    )


def _swiglu(name: str, targets: dict[str, Targets], gated: dict[str | None, Targets]) -> Step:
    gated = {recipe: {} for recipe in RECIPES} | gated
    return _in_fp8(name, models.swiglu, models.SWIGLU_SHAPES, targets, gated=gated)


STEPS = [
    _linear(768, 3072),
    _linear(4096, 16384),
    _mlp(768, 3072),
    _mlp(4096, 16384),
    _in_fp8(
        f"linear {WIDTH} to {HIDDEN}",
        models.linear,
        [(WIDTH, HIDDEN)],
        {"fp8_tensor": {XLA: 1.66, FLAX: 1.05}, "fp8_row": {XLA: 1.5}, "fp8_block": {XLA: 1.35}},
    ),
    _swiglu(
        "SwiGLU MLP",
        {"fp8_tensor": {XLA: 1.6}},
        {"fp8_tensor": {XLA: 1.75}, "fp8_block": {XLA: 1.45}, None: {XLA: 0.99}},
    ),
    dataclasses.replace(_swiglu("SwiGLU MLP, passes apart", {}, {}), apart=True),
    _in_fp8(
        "Llama 3 8B block",
        models.llama_block,
        models.BLOCK_SHAPES,
        {"fp8_tensor": {XLA: 1.44, FLAX: 1.08}},
        gated={"fp8_tensor": {XLA: 1.55}, "fp8_row": {}, "fp8_block": {}},
    ),
    # Where FP8 stops paying.
    *(
        _in_fp8(f"linear {k} to {n}, {tokens} tokens", models.linear, [(k, n)], {}, tokens)
        for tokens, k, n in [
            (TOKENS, 768, 3072),
            (TOKENS, 1024, 4096),
            (TOKENS, 2048, 2048),
            (TOKENS, 2048, 8192),
            (1024, WIDTH, HIDDEN),
        ]
    ),
]
