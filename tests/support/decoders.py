"""The tiny random models in `tests/fixtures/decoders`, run by the examples' Llama."""

import functools
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np

import jax_ltgemm as lt
import llama
from jax_ltgemm import checkpoints

DECODERS = Path(__file__).parents[1] / "fixtures" / "decoders"
# A tokenizer for texts that spell out their tokens.
NUMBERS = SimpleNamespace(
    encode=lambda text: SimpleNamespace(ids=[int(word) for word in text.split()]),
    decode=lambda ids: " ".join(map(str, ids)),
)


def read(name, dtype="float32"):
    """The weights, the configuration, a batch of one text, and transformers' logits for it."""
    folder = DECODERS / name
    params, config = checkpoints.load(folder, progress=False), llama.read_config(folder, dtype)
    with np.load(folder / "logits.npz") as stored:
        return params, config, stored["tokens"][None], stored["logits"][None]


def logits_of(params, config, tokens):
    model = lt.convert(functools.partial(llama.forward, config=config))
    return np.asarray(jax.jit(model)(params, tokens))
