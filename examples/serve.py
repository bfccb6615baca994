"""Generates text with a model of the Llama family, whose weights may be in 4 or 8 bits.

    hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smol
    python examples/serve.py smol --prompt "The capital of France is" --prompt "Once upon a time"
    python examples/serve.py smol --quantize int4 --perplexity some.txt

The folder holds a Llama, Mistral, Qwen2 or Qwen3 model in any format that `checkpoints.load` reads.
The model in `llama.py` is plain JAX: `jax_ltgemm.convert` finds its products. Needs tokenizers, and
the `checkpoints` extra.
"""

import argparse
import functools
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt
import llama
import quantize
import texts
from jax_ltgemm import checkpoints

# A GPU waits for the host whenever a `while_loop` tests its condition, but not within a loop of
# fixed length. So we ask only this often whether every sequence has ended.
STEPS_BETWEEN_TESTS = 8
PROMPT_MULTIPLE = 16  # Prompts of similar lengths then share a compiled program.


class State(NamedTuple):
    tokens: jax.Array  # [sequences, count]. The first `made` of each row have been generated.
    made: jax.Array
    caches: list[llama.Cache]


def decode_greedily(
    params: llama.Params, prompts: jax.Array, lengths: jax.Array, count: int, config: llama.Config
) -> tuple[jax.Array, jax.Array]:
    """Up to `count` tokens after each padded prompt, and how many there are."""
    rows, stop_tokens = jnp.arange(len(prompts)), jnp.array(config.stop_tokens, jnp.int32)

    def last_tokens(state: State) -> jax.Array:
        return state.tokens[rows, state.made - 1]

    def goes_on(state: State) -> jax.Array:
        return (state.made < count) & ~jnp.isin(last_tokens(state), stop_tokens)

    def add_token(_: Any, state: State) -> State:
        """A sequence that has ended repeats its last step, and keeps nothing of it."""
        positions = lengths + state.made - 1
        logits, caches = llama.step(params, last_tokens(state), positions, state.caches, config)
        tokens = state.tokens.at[rows, state.made].set(logits.argmax(-1), mode="drop")
        return State(tokens, state.made + goes_on(state), caches)

    logits, caches = llama.prefill(params, prompts, lengths, prompts.shape[1] + count, config)
    tokens = jnp.zeros((len(prompts), count), int).at[:, 0].set(logits.argmax(-1))
    state = jax.lax.while_loop(
        lambda state: goes_on(state).any(),
        lambda state: jax.lax.fori_loop(0, STEPS_BETWEEN_TESTS, add_token, state),
        State(tokens, jnp.ones_like(lengths), caches),
    )
    return state.tokens, state.made


@functools.partial(jax.jit, static_argnames=("count", "config", "fuse"))
def run(
    params: llama.Params, *prompts: jax.Array, count: int, config: llama.Config, fuse: bool
) -> tuple[jax.Array, jax.Array]:
    decode = functools.partial(decode_greedily, count=count, config=config)
    return lt.convert(decode, fuse=fuse)(params, *prompts)


def pad(prompts: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The prompts as the rows of one array, and their lengths."""
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    width = lengths.max() + -lengths.max() % PROMPT_MULTIPLE
    return np.array([[*each, *[0] * (width - len(each))] for each in prompts], np.int32), lengths


def generate(
    params: llama.Params,
    config: llama.Config,
    prompts: Sequence[Sequence[int]],
    count: int,
    *,
    fuse: bool = True,
) -> list[list[int]]:
    """Up to `count` tokens for each prompt. A stop token is the last."""
    tokens, made = jax.device_get(run(params, *pad(prompts), count=count, config=config, fuse=fuse))
    return [row[:length].tolist() for row, length in zip(tokens, made, strict=True)]


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--prompt", action="append", help="repeat it for a batch")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--quantize", choices=quantize.FORMATS, help="round to nearest")
    parser.add_argument("--dtype", choices=llama.DTYPES, default="bfloat16", help="of activations")
    parser.add_argument("--no-fuse", dest="fuse", action="store_false", help="pass fuse=False")
    parser.add_argument("--perplexity", type=Path, metavar="FILE", help="also score this text")
    parser.add_argument("--window", type=int, default=512, help="tokens that are scored together")
    options = parser.parse_args(arguments)
    if min(options.tokens, options.window) < 2:
        parser.error("--tokens and --window must be at least 2")

    try:
        config = llama.read_config(options.folder, options.dtype)
        tokenizer = texts.read_tokenizer(options.folder)
        prompts = [tokenizer.encode(x).ids for x in options.prompt or ["The capital of France is"]]
        if not all(prompts):
            parser.error("--prompt must not be empty")
        if options.perplexity:
            windows = texts.read_windows(options.perplexity, tokenizer, options.window)
        params = checkpoints.load(options.folder)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    if options.quantize:
        params = quantize.quantize_layers(params, config, pad(prompts)[0], format=options.quantize)
    print(f"{quantize.megabytes(params):.0f} MB of weights on {jax.devices()[0].device_kind}")

    results = generate(params, config, prompts, options.tokens, fuse=options.fuse)
    for prompt, tokens in zip(prompts, results, strict=True):
        print(tokenizer.decode(prompt + tokens))
    # The first call also compiled the program and tuned its products, so we time a second.
    began = time.perf_counter()
    count = sum(map(len, generate(params, config, prompts, options.tokens, fuse=options.fuse)))
    print(f"{count} tokens, {count / (time.perf_counter() - began):.1f} tokens per second")
    if options.perplexity:
        print(f"perplexity {texts.perplexity(params, config, windows, fuse=options.fuse):.3f}")


if __name__ == "__main__":
    main(sys.argv[1:])
