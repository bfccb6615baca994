"""`linear_cross_entropy` with its gradients, against a product and optax's loss in XLA."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import jax
import optax

import jax_ltgemm as lt
from benchmarks.common import compile_all, medians, normal, profile_rows
from benchmarks.races import F32
from benchmarks.report import against_target
from benchmarks.training import worst_error

TOKENS, CHUNK = 16384, 4096
# Each width and vocabulary, and the least that its speedup should be, whole and in chunks.
HEADS: dict[tuple[int, int], tuple[float | None, float | None]] = {
    (768, 50257): (None, None),
    (1024, 151936): (1.45, 1.33),
    (2048, 128256): (1.25, 1.1),
    (4096, 128256): (1.1, 1.0),
}


def report(peers: Collection[str], profile: bool) -> Iterator[str]:
    yield "| Width, vocabulary | Call | Time (us) | Speedup | Temporaries (MiB) | Of XLA's |"
    yield "|---|---|--:|--:|--:|--:|"
    for (width, classes), targets in HEADS.items():
        yield from rows(TOKENS, width, classes, CHUNK, targets, profile)


def rows(
    tokens: int, width: int, classes: int, chunk: int, targets: tuple[Any, Any], profile: bool
) -> Iterator[str]:
    """The head is a tied embedding. The chunks' row comes last."""
    labels = jax.random.randint(jax.random.key(2), (tokens,), 0, classes)
    arguments = normal(0, (classes, width), width**-0.5), normal(1, (tokens, width)), labels
    losses = {
        "XLA": _in_xla,
        "`convert`": lt.convert(_in_xla),
        "Whole": _fused,
        f"`chunk_size={chunk}`": functools.partial(_fused, chunk_size=chunk),
    }
    steps, plans = compile_all(
        {name: (jax.value_and_grad(f, (0, 1)), *arguments) for name, f in losses.items()}
    )
    want = jax.tree.leaves(steps["XLA"].start())
    for name, step in steps.items():
        if not (error := worst_error(jax.tree.leaves(step.start()), want)) <= 0.01:
            raise AssertionError(f"{name} at {width} x {classes} is {error:.1e} away from XLA")

    times = medians(steps)
    memory = {name: plan.temporaries for name, plan in plans.items()}
    for name, target in zip(losses, (None, None, *targets), strict=True):
        speedup = against_target(times["XLA"] / times[name], target)
        sizes = f"{memory[name] / 2**20:.0f} | {memory[name] / memory['XLA']:.2f}"
        yield f"| {width}, {classes} | {name} | {times[name]:.0f} | {speedup} | {sizes} |"
        yield from profile_rows(steps[name]) if profile else ()


def _in_xla(table: jax.Array, x: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels((x @ table.T).astype(F32), labels).mean()


def _fused(table: jax.Array, x: jax.Array, labels: jax.Array, **options: Any) -> jax.Array:
    return lt.linear_cross_entropy(x, table.T, labels, **options)
