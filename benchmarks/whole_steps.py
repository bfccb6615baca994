"""Whole training steps of language models, AdamW included, in plain XLA and under `convert`."""

import dataclasses
import functools
import os
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

import jax_ltgemm as lt
from benchmarks import kernels
from benchmarks.contestants import Contestant
from benchmarks.language_models import Gpt2, Llama
from benchmarks.races import F32
from benchmarks.report import against_target
from benchmarks.timing import take_turns

XLA, BEST_POLICY, NO_RECIPE = "XLA", "XLA, best policy", "no recipe"
RECIPES = {NO_RECIPE: None, "fp8_tensor": "fp8_tensor", "fp8_row": "fp8_row"}

_ROUNDS = 3
# The rate is too small to change a weight, so that all contestants can share one state.
_OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-12))
_HEADER = (
    "| Model | Through | Time (ms) | XLA / this (target) | Peak GiB | Over XLA's peak (target) "
    "| Loss | Gradient's norm |\n|---|---|--:|---|--:|---|--:|--:|"
)


class Case(NamedTuple):
    """A model and its batch.

    Attributes:
        tokens: The number of sequences and their length.
        speedups: The least that each of `RECIPES` should gain, in their order.
        memory: The most that our peak memory should be, over XLA's.
    """

    name: str
    model: Llama | Gpt2
    tokens: tuple[int, int]
    speedups: tuple[float, ...]
    memory: float | None = None


_QWEN = Llama(
    layers=28,
    width=1024,
    hidden=3072,
    query_heads=16,
    key_heads=8,
    head=128,
    vocabulary=151936,
    norms_heads=True,
)
_LLAMA = Llama(
    layers=16, width=2048, hidden=8192, query_heads=32, key_heads=8, head=64, vocabulary=128256
)
_UNROLLED = dataclasses.replace(_LLAMA, is_scanned=False)
_CHECKPOINTED = dataclasses.replace(_LLAMA, policy=jax.checkpoint_policies.nothing_saveable)
CASES = [
    Case("Qwen3-0.6B, scanned", _QWEN, (4, 2048), (1.24, 1.21, 1.19), 0.55),
    Case("Llama-3.2-1B, scanned", _LLAMA, (4, 2048), (1.15, 1.29, 1.27), 0.7),
    Case("Llama-3.2-1B, unrolled", _UNROLLED, (4, 2048), (1.02, 1.2)),
    Case("Llama-3.2-1B, checkpointed", _CHECKPOINTED, (4, 2048), (1.02, 1.22)),
    Case("GPT-2 in Flax, scanned", Gpt2(12, 768, 12, 50257), (16, 1024), (1.25, 1.2)),
]


class _Result(NamedTuple):
    milliseconds: float
    peak_bytes: int
    loss: float
    norm: float
    kernels: dict[str, float]


def report(cases: Sequence[Case], profile: bool, directory: Path) -> Iterator[str]:
    """The lines of a table. A profile adds another, and lists each kernel in a file."""
    # Nothing is timed until all is compiled, because XLA tunes its kernels on the same GPU.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = [_compile(case, pool) for case in cases]

    results, wrong = dict[str, _Result](), []
    yield _HEADER
    for case, (start, steps) in zip(cases, compiled, strict=True):
        found = _race(start.result(), {x: y.result() for x, y in steps.items()}, profile)
        for name, result in found.items():
            results[f"{case.name} | {name}"] = result
            wrong += [] if _agrees(name, result, found[XLA]) else [f"{name} at {case.name}"]
            yield _row(case, name, result, found[XLA])
        if profile:
            (directory / "model_kernels.md").write_text("\n".join(_list_kernels(results)) + "\n")
    if profile:
        yield f"\n| Model | Through | {' | '.join(f'{kind} (ms)' for kind in kernels.KINDS)} |"
        yield "|---|---|" + "--:|" * len(kernels.KINDS)
        for title, result in results.items():
            times = kernels.by_kind(result.kernels).values()
            yield f"| {title} | {' | '.join(f'{time / 1e3:.1f}' for time in times)} |"
    if wrong:
        raise AssertionError(f"The loss or the gradient is not XLA's: {'; '.join(wrong)}")


def losses(model: Llama | Gpt2) -> dict[str, Callable[..., jax.Array]]:
    """Each contestant's function of the parameters and the tokens."""
    best = dataclasses.replace(model, policy=_saves_products_and_attention)
    converted = {name: lt.convert(model.loss, recipe) for name, recipe in RECIPES.items()}
    return {XLA: model.loss, BEST_POLICY: best.loss, **converted}


def _saves_products_and_attention(primitive: Any, *types: Any, **params: Any) -> bool:
    """The fastest policy for a scan. None of JAX's own saves the results of cuDNN's attention."""
    return primitive.name.startswith(("dot_general", "dot_product_attention"))


def reserve_memory() -> None:
    """Makes JAX's pool one piece. One that grew bit by bit has no room for a step's temporaries."""
    if stats := jax.devices()[0].memory_stats():
        gibibytes = (stats["bytes_limit"] - stats.get("pool_bytes", 0)) * 9 // 10 // 2**30
        jnp.zeros((gibibytes, 2**28), F32).block_until_ready()


def _compile(case: Case, pool: ThreadPoolExecutor) -> tuple[Future[Any], dict[str, Future[Any]]]:
    """The program that makes the state and the tokens, and each contestant's step."""

    def start() -> tuple[Any, jax.Array]:
        for_tokens, for_params = jax.random.split(jax.random.key(0, impl="rbg"))
        shape = case.tokens[0], case.tokens[1] + 1
        tokens = jax.random.randint(for_tokens, shape, 0, case.model.vocabulary)
        params = case.model.init(for_params, tokens)
        return (params, _OPTIMIZER.init(params)), tokens

    def submit(loss: Callable[..., jax.Array]) -> Future[Any]:
        step = jax.jit(functools.partial(_step, loss), donate_argnums=0)
        return pool.submit(step.lower(*types).compile)

    types = jax.eval_shape(start)
    steps = {name: submit(loss) for name, loss in losses(case.model).items()}
    return pool.submit(jax.jit(start).lower().compile), steps


def _step(loss: Callable[..., jax.Array], state: Any, tokens: jax.Array) -> tuple[Any, Any]:
    params, moments = state
    value, gradients = jax.value_and_grad(loss)(params, tokens)
    updates, moments = _OPTIMIZER.update(gradients, moments, params)
    return (optax.apply_updates(params, updates), moments), (value, optax.tree.norm(gradients))


def _race(start: Any, steps: Mapping[str, Any], profile: bool) -> dict[str, _Result]:
    state, tokens = start()

    def run(step: Any) -> Any:
        nonlocal state
        state, figures = step(state, tokens)
        return figures

    contestants = {
        name: Contestant(functools.partial(run, step), jax.block_until_ready)
        for name, step in steps.items()
    }
    figures = {name: [float(x) for x in each.start()] for name, each in contestants.items()}
    times = take_turns(contestants, _ROUNDS, seconds=0)  # The shortest turns: two steps each.
    results = {}
    for name, step in steps.items():
        memory = step.memory_analysis()  # The new state takes the place of the old one.
        results[name] = _Result(
            statistics.median(times[name]) / 1e3,
            memory.argument_size_in_bytes + memory.temp_size_in_bytes,
            *figures[name],
            kernels=kernels.profile(contestants[name], calls=2) if profile else {},
        )
    return results


def _agrees(name: str, result: _Result, xla: _Result) -> bool:
    """The errors of single elements mostly cancel in a mean and in a norm."""
    tolerance = 0.1 if RECIPES.get(name) else 0.02
    errors = abs(result.loss / xla.loss - 1) * 10, abs(result.norm / xla.norm - 1)
    return all(error <= tolerance for error in errors)


def _row(case: Case, name: str, result: _Result, xla: _Result) -> str:
    target = dict(zip(RECIPES, case.speedups, strict=False)).get(name)
    share = result.peak_bytes / xla.peak_bytes
    cells = [
        case.name,
        name,
        f"{result.milliseconds:.1f}",
        against_target(xla.milliseconds / result.milliseconds, target),
        f"{result.peak_bytes / 2**30:.1f}",
        against_target(share, case.memory if name in RECIPES else None, is_limit=True),
        f"{result.loss:.4f}",
        f"{result.norm:.4f}",
    ]
    return f"| {' | '.join(cells)} |"


def _list_kernels(results: Mapping[str, _Result]) -> Iterator[str]:
    yield "| Model | Through | us | Kind | Kernel |\n|---|---|--:|---|---|"
    for title, result in results.items():
        for kernel, time in result.kernels.items():
            yield f"| {title} | {time:.0f} | {kernels.kind_of(kernel)} | `{kernel[:90]}` |"
