"""Times the tracing and lowering of a deep model's gradient. It needs no GPU."""

import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import jax_ltgemm as lt

LAYERS, WIDTH, TARGET = 48, 768, 2


def report(rounds: int = 5) -> str:
    dots = {
        "ours": lt.linear,
        "plain": lambda x, w, bias, activation=lambda y: y: activation(x @ w + bias),
    }
    turns = [{name: _seconds(dot) for name, dot in dots.items()} for _ in range(rounds)]
    ours, plain = (statistics.median(turn[name] for turn in turns) for name in dots)
    return (
        f"Tracing and lowering {LAYERS} layers takes {ours:.2f} s, {ours / plain:.2f} times as "
        f"long as with plain dots (target: at most {TARGET})."
    )


def _seconds(linear: Callable[..., jax.Array]) -> float:
    def spec(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16)

    def loss(layers: list[list[jax.Array]], x: jax.Array) -> jax.Array:
        for w1, b1, w2, b2 in layers:
            x += linear(linear(x, w1, b1, activation=jax.nn.gelu), w2, b2)
        return x.sum()

    layer = [spec(WIDTH, 4 * WIDTH), spec(4 * WIDTH), spec(4 * WIDTH, WIDTH), spec(WIDTH)]
    return seconds_to_lower(jax.grad(loss), [layer] * LAYERS, spec(8192, WIDTH))


def seconds_to_lower(function: Callable[..., Any], *types: Any) -> float:
    jax.clear_caches()
    gc.collect()  # Or one contestant would pay for the garbage of the last.
    start = time.process_time()
    jax.jit(function).trace(*types).lower(lowering_platforms=("cuda",))
    return time.process_time() - start
