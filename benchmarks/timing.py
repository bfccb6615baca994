"""Runs one race: checks every contestant, then times them in turns."""

import dataclasses
import random
import statistics
import time
from collections.abc import Collection
from typing import Any

import jax.numpy as jnp

from benchmarks.contestants import Contestant, in_jax, in_torch
from benchmarks.data import Sample, make_inputs
from benchmarks.races import Race

OURS, TORCH = "jax_ltgemm", "PyTorch"


@dataclasses.dataclass(frozen=True)
class Result:
    race: Race
    microseconds: dict[str, list[float]]  # Per product, for each contestant and round.

    def median(self, contestant: str) -> float:
        return statistics.median(self.microseconds[contestant])

    @property
    def best_xla(self) -> str | None:
        return min(self.race.xla.keys() & self.microseconds.keys(), key=self.median, default=None)

    def ratio(self, peer: str) -> float:
        return self.median(peer) / self.median(OURS)


def run(race: Race, peers: Collection[str], rounds: int, seconds: float) -> Result:
    """Each contestant gets `rounds` turns of about `seconds` each."""
    inputs = make_inputs(race, race.copies or _copies(race))
    spellings = {OURS: race.ours} | (race.xla | race.asides if "xla" in peers else {})
    contestants = {name: in_jax(spelling, inputs) for name, spelling in spellings.items()}
    if "torch" in peers:
        contestants[TORCH] = in_torch(race, inputs)

    sample = Sample(race, inputs[-1])
    for name, contestant in contestants.items():
        sample.check(f"{name} at {race.name} {race.shape}", jnp.from_dlpack(warm_up(contestant)))
    return Result(race, take_turns(contestants, rounds, seconds, copies=len(inputs)))


def warm_up(contestant: Contestant) -> Any:
    """The first run tunes and the second captures a graph. This gives the third one's result."""
    _seconds_per_call(contestant, 2)
    return contestant.wait(contestant.start())


def take_turns(
    contestants: dict[str, Contestant], rounds: int, seconds: float, copies: int = 1
) -> dict[str, list[float]]:
    """The microseconds that one copy took, for each contestant and round."""
    calls = {
        name: max(2, round(seconds / _seconds_per_call(contestant, 3)))
        for name, contestant in contestants.items()
    }
    # The GPU's clock follows its recent power draw, so a turn inherits some of the one before it.
    # Hence the changing order, and the half turn that is not timed.
    order = random.Random(0)
    microseconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds):
        for name in order.sample(list(contestants), len(contestants)):
            _seconds_per_call(contestants[name], calls[name] // 2)
            elapsed = _seconds_per_call(contestants[name], calls[name])
            microseconds[name].append(elapsed * 1e6 / copies)
    return microseconds


def _copies(race: Race) -> int:
    """Enough products to keep an H100 busy for half a millisecond."""
    m, n, k = race.shape
    moved = (m * k + k * n + m * n) * jnp.dtype(race.dtype).itemsize
    seconds = max(race.flops / 7e14, moved / 3e12)
    return max(1, min(32, round(5e-4 / seconds)))


def _seconds_per_call(contestant: Contestant, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        pending = contestant.start()
    contestant.wait(pending)
    return (time.perf_counter() - start) / calls
