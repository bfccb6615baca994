"""What the benchmarks of our own kernels share: random arrays, checks, timing and profiles."""

import functools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks import kernels
from benchmarks.contestants import Contestant
from benchmarks.races import BF16, F32
from benchmarks.timing import take_turns, warm_up

_ROUNDS, _SECONDS = 5, 0.04


@functools.partial(jax.jit, static_argnums=(1, 2))
def normal(seed: int, shape: tuple[int, ...], deviation: float = 1.0) -> jax.Array:
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, BF16) * deviation


def jitted(function: Callable[..., Any], *arguments: Any) -> Contestant:
    return Contestant(functools.partial(jax.jit(function), *arguments), jax.block_until_ready)


def check(name: str, got: jax.Array, want: np.ndarray, tolerance: float) -> None:
    error = np.linalg.norm(np.asarray(got, F32) - want) / np.linalg.norm(want)
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.1e}")


def medians(contestants: dict[str, Contestant], rounds: int = _ROUNDS) -> dict[str, float]:
    for contestant in contestants.values():
        warm_up(contestant)
    times = take_turns(contestants, rounds, _SECONDS)
    return {name: statistics.median(each) for name, each in times.items()}


def profile_rows(contestant: Contestant) -> Iterator[str]:
    for kernel, time in kernels.profile(contestant).items():
        yield f"| `{kernel[:60]}` | {time:.0f} | | |"
