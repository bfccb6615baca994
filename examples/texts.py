"""Turns text into tokens, and scores a model on them, for `serve.py` and `quantize.py`."""

import functools
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt
import llama


def read_tokenizer(folder: Path) -> Any:
    from tokenizers import Tokenizer

    stored = json.loads((folder / "tokenizer.json").read_bytes())
    # A quantiser's calibration can leave these settings in the file.
    tokenizer = Tokenizer.from_str(json.dumps(stored | {"truncation": None, "padding": None}))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From version 1.0.


def read_windows(path: Path, tokenizer: Any, window: int) -> np.ndarray:
    """Cuts a file's tokens into rows of `window`, and drops those that fill no row."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if "\0" in text:  # Without a byte order mark, English in UTF-16 decodes without an error.
        raise ValueError(f"{path} is not UTF-8 text (it has null bytes). Save it as UTF-8.")
    tokens = tokenizer.encode(text).ids
    if len(tokens) < window:
        raise ValueError(f"{path} has {len(tokens)} tokens, fewer than --window.")
    return np.array(tokens[: len(tokens) // window * window], np.int32).reshape(-1, window)


@functools.partial(jax.jit, static_argnames=("config", "fuse"))
def mean_loss(
    params: llama.Params, tokens: jax.Array, config: llama.Config, fuse: bool
) -> jax.Array:
    logits = lt.convert(functools.partial(llama.forward, config=config), fuse=fuse)(params, tokens)
    return -jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], -1).mean()


def perplexity(
    params: llama.Params, config: llama.Config, windows: np.ndarray, *, fuse: bool = True
) -> float:
    """Scores all but the first token of each window."""
    return float(np.exp(np.mean([mean_loss(params, row[None], config, fuse) for row in windows])))
