"""Measures what each FP8 recipe costs GPT-2 in perplexity.

    python examples/gpt2.py [--text book.txt]

The model is stock Flax NNX with OpenAI's weights, `openai-community/gpt2` on Hugging Face, which
are downloaded once (550 MB). Needs `pip install flax huggingface_hub safetensors tokenizers`.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jax_ltgemm.nnx import convert

REPOSITORY = "openai-community/gpt2"
LAYERS, WIDTH, HEADS, VOCABULARY, POSITIONS = 12, 768, 12, 50257, 1024
RECIPES = ["fp8_tensor", "fp8_row", "fp8_block"]


# Attributes have the names of the checkpoint's arrays.
class Attention(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.c_attn = nnx.Linear(WIDTH, 3 * WIDTH, rngs=rngs)
        self.c_proj = nnx.Linear(WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        q, k, v = jnp.split(self.c_attn(x).reshape(len(x), 3 * HEADS, -1), 3, axis=1)
        return self.c_proj(jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape))


class Mlp(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.c_fc = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.c_proj = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.c_proj(nnx.gelu(self.c_fc(x)))


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.ln_1, self.attn = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs), Attention(rngs)
        self.ln_2, self.mlp = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs), Mlp(rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attn(self.ln_1(x))
        return x + self.mlp(self.ln_2(x))


class GPT2(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.wte = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.wpe = nnx.Embed(POSITIONS, WIDTH, rngs=rngs)
        self.h = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.ln_f = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The log-probabilities of what follows each token of one sequence."""
        x = self.wte(tokens) + self.wpe(jnp.arange(len(tokens)))
        for block in self.h:
            x = block(x)
        return nnx.log_softmax(self.wte.attend(self.ln_f(x)))


def in_a_block(path: tuple[Any, ...], _: nnx.Module) -> bool:
    return path[0] == "h"


def load_model() -> GPT2:
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    arrays = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    model = nnx.eval_shape(lambda: GPT2(nnx.Rngs(0)))
    for (*layer, name), variable in nnx.to_flat_state(nnx.state(model)):
        key = ".".join([*map(str, layer), "bias" if name == "bias" else "weight"])
        variable.set_value(jnp.asarray(arrays[key]))
    return model


def tokenize(text: str) -> np.ndarray:
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    return np.array(tokenizer.compile().encode(text).ids)


def compare(model: GPT2, sequences: np.ndarray) -> None:
    models = {"float32": model} | {each: convert(model, each, in_a_block) for each in RECIPES}
    predict = nnx.jit(GPT2.__call__)
    scores: dict[str, list[Any]] = {name: [] for name in models}
    for tokens in sequences:
        exact = predict(model, tokens[:-1])
        for name, each in models.items():
            predicted = exact if each is model else predict(each, tokens[:-1])
            loss = -predicted[np.arange(len(predicted)), tokens[1:]].mean()
            divergence = jnp.sum(jnp.exp(exact) * (exact - predicted), axis=1).mean()
            scores[name].append((float(loss), float(divergence)))

    print(f"{sequences[:, 1:].size} tokens\n{'':10} perplexity  change  KL (nats)")
    for name, pairs in scores.items():
        loss, divergence = np.mean(pairs, axis=0)
        change = np.expm1(loss - np.mean(scores["float32"], axis=0)[0])
        print(f"{name:10} {np.exp(loss):10.3f} {change:+7.2%} {divergence:10.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--sequences", type=int, default=16, help="of 512 tokens (default: 16)")
    args = parser.parse_args()

    text = args.text.read_text("utf-8") if args.text else "".join(topics.values())
    tokens, length = tokenize(" ".join(text.split())), 513
    if len(tokens) < length or args.sequences < 1:
        parser.error(
            f"it takes at least one sequence of {length} tokens; the text has {len(tokens)}"
        )
    starts = np.linspace(0, len(tokens) - length, args.sequences, dtype=int)
    compare(load_model(), tokens[starts[:, None] + np.arange(length)])


if __name__ == "__main__":
    main()
