"""Greedy decoding of a whole model in plain `jnp`, under `convert`, against XLA in bfloat16."""

import dataclasses
import functools
import os
import statistics
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ltgemm as lt
from benchmarks.common import check, normal, profile_rows
from benchmarks.contestants import Contestant
from benchmarks.language_models import Llama, attend, rms_norm
from benchmarks.races import BF16, F32
from benchmarks.report import against_target
from benchmarks.timing import take_turns

LLAMA = Llama(
    layers=32, width=4096, hidden=14336, query_heads=32, key_heads=8, head=128, vocabulary=128256
)
TOKENS, CACHE = 32, 1024
_BANDWIDTH, _ROUNDS, _CHECKED_LOGITS = 3.35e12, 3, 512


class Way(NamedTuple):
    """A way to run the model. `options` are those of `convert`, or `None` for plain XLA."""

    format: str | None = None
    is_scanned: bool = False
    options: tuple[tuple[str, Any], ...] | None = ()

    def __str__(self) -> str:
        through = "XLA" if self.options is None else "`convert`"
        given = (f"`{name}={value!r}`" for name, value in self.options or ())
        layers = "scanned" if self.is_scanned else "unrolled"
        return ", ".join([self.format or "bfloat16", layers, through, *given])


PEER, _FP8 = Way(options=None), Way("fp8_row", options=(("recipe", "fp8_row"),))
_UNFUSED = Way("int4", options=(("fuse", False),))
# For each number of sequences, the ways to run and the least that each should gain.
CASES: dict[int, dict[Way, float | None]] = {
    1: {
        Way("int4"): 2.75,
        _UNFUSED: None,
        Way("int4", is_scanned=True): 2.13,
        _FP8: None,
        Way(): 1.0,
        Way(is_scanned=True): 0.9,
        Way(is_scanned=True, options=None): None,
    },
    16: {Way("int4"): 1.9, _FP8: 1.35, Way(): 1.0},
    64: {Way("int4"): None, _UNFUSED: None},
}


def report(peers: Collection[str], profile: bool) -> Iterator[str]:
    yield "| Sequences | Weights and layers | A token (ms) | Speedup | Share of the bandwidth |"
    yield "|--:|---|--:|---|--:|"
    yield from rows(LLAMA, CASES, profile)


def rows(
    model: Llama, cases: Mapping[int, Mapping[Way, float | None]], profile: bool
) -> Iterator[str]:
    ways = {sequences: [PEER, *targets] for sequences, targets in cases.items()}
    weights = _Weights(model, {way[:2] for each in ways.values() for way in each})
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        programs = {
            (sequences, way): pool.submit(_lower(model, way, weights.of(way), sequences).compile)
            for sequences, each in ways.items()
            for way in each
        }
    for sequences, each in ways.items():
        compiled = {way: programs[sequences, way].result() for way in each}
        results = _race(model, compiled, weights, sequences)
        for way, (seconds, contestant) in results.items():
            speedup = against_target(results[PEER][0] / seconds, cases[sequences].get(way))
            share = _bytes_read(model, weights.of(way), sequences) / seconds / _BANDWIDTH
            yield f"| {sequences} | {way} | {seconds * 1e3:.2f} | {speedup} | {share:.0%} |"
            yield from profile_rows(contestant) if profile else ()


def generate(model: Llama, params: Any, cache: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    """Fills the last places of the cache. Also gives the first logits of each token."""

    def layer(x: jax.Array, w: Any, stacks: Any, index: Any, position: jax.Array) -> Any:
        q, *new = model.project(x, w, position[None])
        start = index, 0, position, 0, 0
        pairs = zip(stacks, new, strict=True)
        stacks = [lax.dynamic_update_slice(stack, y[None], start) for stack, y in pairs]
        keys, values = (stack[index] for stack in stacks)
        attended = attend(q, keys, values, jnp.full(len(x), position + 1))
        return model.finish(x, attended, w), stacks

    def step(state: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        cache, tokens = state
        x = params["embedding"][tokens][:, None]
        if model.is_scanned:
            (x, cache), _ = lax.scan(
                lambda state, item: (layer(state[0], item[0], state[1], item[1], position), None),
                (x, cache),
                (params["layers"], jnp.arange(model.layers)),
            )
        else:
            cache = list(cache)
            for index, w in enumerate(params["layers"]):
                x, cache[index] = layer(x, w, cache[index], 0, position)
        logits = rms_norm(x[:, 0], params["norm"]) @ params["head"]
        return (cache, logits.argmax(-1).astype(tokens.dtype)), logits[:, :_CHECKED_LOGITS]

    (cache, _), logits = lax.scan(step, (cache, tokens), jnp.arange(CACHE - TOKENS, CACHE))
    return cache, logits


class _Weights:
    """The same random weights in each format, as stacks or layer by layer."""

    def __init__(self, model: Llama, wanted: Collection[tuple[Any, ...]]) -> None:
        init = functools.partial(dataclasses.replace(model, is_scanned=True).init, dtype=BF16)
        params = jax.jit(init)(jax.random.key(0, impl="rbg"), None)
        params["head"] = normal(1, (model.width, model.vocabulary), 0.02)
        pick = jax.jit(lambda stacks, index: {name: x[index] for name, x in stacks.items()})
        layers = [pick(params["layers"], index) for index in range(model.layers)]
        plain = {True: params, False: params | {"layers": layers}}
        self._stored = {}
        for format, is_scanned in wanted:
            own, form = plain[is_scanned], dataclasses.replace(model, is_scanned=is_scanned)
            examples = jax.eval_shape(functools.partial(_start, form, 1))
            quantize = functools.partial(lt.quantize_weights, functools.partial(generate, form))
            self._stored[format, is_scanned] = (
                quantize(own, *examples, format=format) if format else own
            )

    def of(self, way: Way) -> Any:
        return self._stored[way[:2]]

    def dequantized(self, format: str | None) -> Any:
        params = self._stored[format, False]
        return params | {"layers": list(map(_dequantize, params["layers"]))} if format else params


@jax.jit
def _dequantize(layer: dict[str, Any]) -> dict[str, jax.Array]:
    return {
        name: w if isinstance(w, jax.Array) else w.dequantize(BF16) for name, w in layer.items()
    }


def _start(model: Llama, sequences: int) -> tuple[Any, jax.Array]:
    """A cache whose layers are all alike, and the first tokens."""
    pair = [normal(seed, (1, sequences, CACHE, model.key_heads, model.head)) for seed in (2, 3)]
    tokens = jnp.arange(sequences) * 7 % model.vocabulary
    if model.is_scanned:
        return [x.repeat(model.layers, 0) for x in pair], tokens
    return [[x.copy() for x in pair] for _ in range(model.layers)], tokens


def _lower(model: Llama, way: Way, params: Any, sequences: int) -> jax.stages.Lowered:
    model = dataclasses.replace(model, is_scanned=way.is_scanned)
    function: Any = functools.partial(generate, model)
    function = function if way.options is None else lt.convert(function, **dict(way.options))
    state = jax.eval_shape(functools.partial(_start, model, sequences))
    return jax.jit(function, donate_argnums=1).lower(params, *state)


def _race(
    model: Llama, compiled: Mapping[Way, Any], weights: _Weights, sequences: int
) -> dict[Way, tuple[float, Contestant]]:
    """The seconds that a token takes in each way."""
    forms = {way.is_scanned for way in compiled}
    states = {x: _start(dataclasses.replace(model, is_scanned=x), sequences) for x in forms}

    def run(way: Way, params: Any) -> jax.Array:
        cache, tokens = states[way.is_scanned]
        cache, logits = compiled[way](params, cache, tokens)
        states[way.is_scanned] = cache, tokens
        return logits

    # After the first token, a rounding may have changed the choice.
    formats = {way.format for way in compiled}
    wanted = {x: np.asarray(run(PEER, weights.dequantized(x))[0], F32) for x in formats}
    contestants = {
        str(way): Contestant(functools.partial(run, way, weights.of(way)), jax.block_until_ready)
        for way in compiled
    }
    for way in compiled:
        check(str(way), contestants[str(way)].start()[0], wanted[way.format], 0.15)
    times = take_turns(contestants, _ROUNDS, seconds=0)
    return {
        x: (statistics.median(times[str(x)]) / 1e6 / TOKENS, contestants[str(x)]) for x in compiled
    }


def _bytes_read(model: Llama, params: Any, sequences: int) -> int:
    """A token needs the layers' weights, the head and the cache."""
    cache = 2 * model.layers * sequences * CACHE * model.key_heads * model.head * 2
    return cache + sum(leaf.nbytes for leaf in jax.tree.leaves((params["layers"], params["head"])))
