"""Runs one training step's race: checks the gradients, then times them in turns."""

import dataclasses
import functools
import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.contestants import Contestant
from benchmarks.data import normal
from benchmarks.races import BF16, F32
from benchmarks.steps import XLA, Layer, Step
from benchmarks.timing import take_turns, warm_up


@dataclasses.dataclass(frozen=True)
class StepResult:
    step: Step
    microseconds: dict[str, list[float]]
    peak_bytes: dict[str, int]  # Arguments, results and temporaries, workspaces among them.
    errors: dict[str, float]

    def median(self, contestant: str) -> float:
        return statistics.median(self.microseconds[contestant])


def run(step: Step, rounds: int, seconds: float) -> StepResult:
    x, *weights = (normal(shape, BF16, seed) for seed, shape in enumerate(step.shapes))
    arguments = [x, *(weight / math.sqrt(len(weight)) for weight in weights)]
    cotangent = normal(jax.eval_shape(step.xla, *arguments).shape, BF16, len(arguments))

    layers = {XLA: step.xla} | {name: entry.layer for name, entry in step.ours.items()}
    contestants, peak_bytes = {}, {}
    for name, layer in layers.items():
        both_passes = jax.jit(functools.partial(_forward_and_backward, layer))
        compiled = both_passes.lower(cotangent, *arguments).compile()
        start = functools.partial(compiled, cotangent, *arguments)
        contestants[name] = Contestant(start, jax.block_until_ready)
        memory = compiled.memory_analysis()
        peak_bytes[name] = (
            memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        )

    want, errors = warm_up(contestants[XLA]), {}
    for name, entry in step.ours.items():
        errors[name] = float(_worst_error(warm_up(contestants[name]), want))
        if not errors[name] <= entry.tolerance:
            raise AssertionError(f"{name} at {step.name} is {errors[name]:.1e} away from XLA")
    return StepResult(step, take_turns(contestants, rounds, seconds), peak_bytes, errors)


def _forward_and_backward(layer: Layer, cotangent: jax.Array, *arguments: Any) -> list[jax.Array]:
    out, backward = jax.vjp(layer, *arguments)
    return [out, *backward(cotangent)]


@jax.jit
def _worst_error(got: list[jax.Array], want: list[jax.Array]) -> jax.Array:
    pairs = ((x.astype(F32), y.astype(F32)) for x, y in zip(got, want, strict=True))
    return jnp.array(
        [jnp.linalg.norm((x - y).ravel()) / jnp.linalg.norm(y.ravel()) for x, y in pairs]
    ).max()
