"""What the benchmarks share: random arrays, compiling, checks, timing and profiles."""

import functools
import statistics
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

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


class Memory(NamedTuple):
    """The bytes in XLA's plan. The peak has the arguments and the results too."""

    peak: int
    temporaries: int


def compile_all(
    programs: Mapping[str, tuple[Any, ...]],
) -> tuple[dict[str, Contestant], dict[str, Memory]]:
    """Each program is a function and its arguments. They are compiled side by side."""
    with ThreadPoolExecutor() as pool:
        futures = {
            name: pool.submit(jax.jit(function).lower(*arguments).compile)
            for name, (function, *arguments) in programs.items()
        }
    contestants, memory = {}, {}
    for name, (_, *arguments) in programs.items():
        compiled: Any = futures[name].result()
        start = functools.partial(compiled, *arguments)
        contestants[name] = Contestant(start, jax.block_until_ready)
        plan = compiled.memory_analysis()
        outside = plan.argument_size_in_bytes + plan.output_size_in_bytes
        memory[name] = Memory(outside + plan.temp_size_in_bytes, plan.temp_size_in_bytes)
    return contestants, memory


def check(name: str, got: jax.Array, want: np.ndarray, tolerance: float) -> None:
    error = np.linalg.norm(np.asarray(got, F32) - want) / np.linalg.norm(want)
    if not error <= tolerance:
        raise AssertionError(f"{name} is wrong: its relative error is {error:.1e}")


def medians(
    contestants: dict[str, Contestant], rounds: int = _ROUNDS, seconds: float = _SECONDS
) -> dict[str, float]:
    for contestant in contestants.values():
        warm_up(contestant)
    times = take_turns(contestants, rounds, seconds)
    return {name: statistics.median(each) for name, each in times.items()}


def profile_rows(contestant: Contestant) -> Iterator[str]:
    for kernel, time in kernels.profile(contestant).items():
        yield f"| `{kernel[:60]}` | {time:.0f} | | |"
