"""Calibrates a model of Llama 3 8B's shape, with random weights and tokens."""

import dataclasses
import time
from collections.abc import Collection, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt
from benchmarks.language_models import Llama
from benchmarks.races import BF16, F32
from benchmarks.whole_steps import reserve_memory

LLAMA_3_8B = Llama(
    layers=32, width=4096, hidden=14336, query_heads=32, key_heads=8, head=128, vocabulary=128256
)


def report(peers: Collection[str], profile: bool) -> Iterator[str]:
    reserve_memory()
    yield "| Layers | Tokens | Time (s) | Peak GiB so far | First layer's error, of nearest's |"
    yield "|---|---|--:|--:|--:|"
    yield row(layers=32, samples=128)


def row(layers: int, samples: int, length: int = 2048, model: Llama = LLAMA_3_8B) -> str:
    """The time includes compiling. For the whole model on an H100, it should be under 300 s."""
    model = dataclasses.replace(model, layers=layers)
    # The rarer the token, the higher its number. So the inputs are correlated, as a text's are.
    tokens = np.random.default_rng(0).zipf(1.2, (samples + 1, 1, length + 1)) % model.vocabulary
    unseen, *tokens = tokens.astype(np.int32)

    @jax.jit
    def init(key: jax.Array) -> Any:
        return jax.tree.map(lambda x: x.astype(BF16), model.init(key, unseen))

    params = jax.block_until_ready(init(jax.random.key(0, impl="rbg")))
    began = time.perf_counter()
    calibration = ((x,) for x in tokens)
    served = lt.quantize_weights(model.loss, params, unseen, format="int4", calibration=calibration)
    jax.block_until_ready(served)
    seconds = time.perf_counter() - began
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", np.nan) / 2**30

    # Up to a factor for each row, the first layer's queries come straight from the embedding.
    x, w = params["embedding"][unseen[0]].astype(F32), params["layers"]["q"][0]
    ours, nearest = (
        jnp.linalg.norm(x @ (each.dequantize() - w.astype(F32)))
        for each in (served["layers"]["q"][0], lt.pack(w))
    )
    if not ours < nearest:
        raise AssertionError(f"Calibration's error is {ours}, and rounding to nearest's {nearest}")
    return (
        f"| {layers} | {samples} x {length} | {seconds:.0f} | {peak:.1f} | {ours / nearest:.2f} |"
    )
