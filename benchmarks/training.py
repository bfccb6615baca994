"""Runs one step's race: checks the results and the gradients, then times them in turns."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import kernels
from benchmarks.contestants import Contestant
from benchmarks.data import normal
from benchmarks.races import BF16, F32
from benchmarks.steps import FLAX, XLA, Layer, Step
from benchmarks.timing import take_turns, warm_up


@dataclasses.dataclass(frozen=True)
class StepResult:
    step: Step
    microseconds: dict[str, list[float]]
    peak_bytes: dict[str, int]  # Arguments, results and temporaries, workspaces among them.
    errors: dict[str, float]
    profiles: dict[str, dict[str, float]]

    def median(self, contestant: str) -> float:
        return statistics.median(self.microseconds[contestant])


def run(step: Step, rounds: int, seconds: float, profile: bool) -> StepResult:
    x, *weights = (normal(shape, BF16, seed) for seed, shape in enumerate(step.shapes, start=1))
    inputs = [x, *(weight / math.sqrt(len(weight)) for weight in weights)]
    cotangent = normal(jax.eval_shape(step.xla, *inputs).shape, BF16, 0)
    contestants, peak_bytes = {}, {}

    def enter(name: str, layer: Layer, arguments: list[Any]) -> Callable[..., Any]:
        jitted = jax.jit(functools.partial(_passes, layer, step.apart))
        passes = jitted.lower(cotangent, arguments).compile()
        start = functools.partial(passes, cotangent, arguments)
        contestants[name] = Contestant(start, jax.block_until_ready)
        memory = passes.memory_analysis()
        sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes
        peak_bytes[name] = sum(sizes) + memory.temp_size_in_bytes
        return passes

    enter(XLA, step.xla, inputs)
    for name, entry in step.ours.items():
        enter(name, entry.layer, inputs)
    if step.flax:
        # Flax's scales come from earlier steps, and each product's depend on those before it.
        arguments = [*inputs, jax.jit(step.flax.init)(jax.random.key(0), *inputs)]
        passes = enter(FLAX, lambda *args: step.flax.apply(args[-1], *args[:-1]), arguments)
        for _ in range(10):
            arguments[-1] = passes(cotangent, arguments)[-1]

    want, errors = warm_up(contestants[XLA]), {}
    for name in contestants.keys() - {XLA}:
        errors[name] = float(worst_error(warm_up(contestants[name])[: len(want)], want))
        if not errors[name] <= step.tolerance:
            raise AssertionError(f"{name} at {step.name} is {errors[name]:.1e} away from XLA")
    microseconds = take_turns(contestants, rounds, seconds)
    profiles = {name: kernels.profile(each) for name, each in contestants.items() if profile}
    return StepResult(step, microseconds, peak_bytes, errors, profiles)


def _passes(layer: Layer, apart: bool, cotangent: jax.Array, arguments: list[Any]) -> list[Any]:
    """The result and the gradients."""
    out, backward = jax.vjp(layer, *arguments)
    if apart:
        out, cotangent = jax.lax.optimization_barrier((out, cotangent))
    return [out, *backward(cotangent)]


@jax.jit
def worst_error(got: list[jax.Array], want: list[jax.Array]) -> jax.Array:
    pairs = ((x.astype(F32), y.astype(F32)) for x, y in zip(got, want, strict=True))
    return jnp.array(
        [jnp.linalg.norm((x - y).ravel()) / jnp.linalg.norm(y.ravel()) for x, y in pairs]
    ).max()
