"""Runs one step's race: checks the results and the gradients, then times them in turns."""

import dataclasses
import functools
import math
import statistics
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import kernels
from benchmarks.common import compile_all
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
    layers = {XLA: step.xla} | {name: entry.layer for name, entry in step.ours.items()}
    arguments = dict.fromkeys(layers, inputs)
    if step.flax:
        layers[FLAX] = lambda *args: step.flax.apply(args[-1], *args[:-1])
        arguments[FLAX] = [*inputs, jax.jit(step.flax.init)(jax.random.key(0), *inputs)]
    contestants, memory = compile_all(
        {
            name: (functools.partial(_passes, layer, step.apart), cotangent, arguments[name])
            for name, layer in layers.items()
        }
    )
    # Flax's scales come from earlier steps, and each product's depend on those before it.
    for _ in range(10 if step.flax else 0):
        arguments[FLAX][-1] = contestants[FLAX].start()[-1]

    want, errors = warm_up(contestants[XLA]), {}
    for name in contestants.keys() - {XLA}:
        errors[name] = float(worst_error(warm_up(contestants[name])[: len(want)], want))
        if not errors[name] <= step.tolerance:
            raise AssertionError(f"{name} at {step.name} is {errors[name]:.1e} away from XLA")
    microseconds = take_turns(contestants, rounds, seconds)
    profiles = {name: kernels.profile(each) for name, each in contestants.items() if profile}
    peak_bytes = {name: each.peak for name, each in memory.items()}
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
