"""Makes a calibrated, quantised checkpoint of a Hugging Face model of the Llama family.

    hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir smol
    python examples/quantize.py smol some.txt smol-int4
    python examples/serve.py smol-int4

The text should be like what the model will read. Its end is kept out of the calibration, and gives
the perplexity before and after. transformers opens the new folder too. Needs tokenizers, and the
`checkpoints` extra.
"""

import argparse
import functools
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jax_ltgemm as lt
import llama
import texts
from jax_ltgemm import checkpoints

FORMATS = ["int4", "int8", "fp8_row", "fp8_block", "mxfp4", "nvfp4"]
GROUP_SIZES = [16, 32, 64, 128, 256, -1]
# What a folder needs besides its weights and config.json.
OTHER_FILES = (
    *("tokenizer*", "vocab.*", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "generation_config.json", "LICENSE*"),
)


def quantize_layers(
    params: llama.Params, config: llama.Config, tokens: np.ndarray, **options: Any
) -> llama.Params:
    """The embedding and the output head stay as they are. Only the shape of `tokens` matters."""
    model = functools.partial(llama.forward, config=config)
    return lt.quantize_weights(
        model, params, tokens, where=lambda product: "layers" in product.weight, **options
    )


def megabytes(params: llama.Params) -> float:
    return sum(leaf.nbytes for leaf in jax.tree.leaves(params)) / 1e6


def split(windows: np.ndarray, most_tokens: int) -> tuple[np.ndarray, np.ndarray]:
    """Windows to calibrate on, spread over the text, and others from its last fifth to score."""
    most = most_tokens // windows.shape[1]
    rest = len(windows) - min(max(len(windows) // 5, 1), most)
    if not rest:
        raise ValueError(
            "The text must fill two windows. Pass a longer one, or a smaller --window."
        )
    count = min(rest, most)
    return windows[np.arange(count) * rest // count], windows[rest:]


def convert_folder(options: argparse.Namespace) -> None:
    if (options.output / "config.json").exists() or any(options.output.glob("*.safetensors")):
        raise FileExistsError(f"{options.output} already holds a checkpoint. Name another folder.")
    stored = json.loads((options.folder / "config.json").read_bytes())
    if stored.get("quantization_config"):
        raise ValueError(f"{options.folder} is already quantised. Pass the original model.")
    config = llama.read_config(options.folder, options.dtype)
    windows = texts.read_windows(options.text, texts.read_tokenizer(options.folder), options.window)
    seen, unseen = split(windows, options.tokens)
    print(f"{seen.size} tokens to calibrate on, and {unseen.size} others to score")

    def report(title: str, params: llama.Params) -> None:
        perplexity = texts.perplexity(params, config, unseen)
        print(f"{title}: {megabytes(params):.1f} MB, perplexity {perplexity:.3f}", flush=True)

    params = checkpoints.load(options.folder)
    report("before", params)
    # These go first, so that a folder that cannot be written fails before the long part.
    options.output.mkdir(parents=True, exist_ok=True)
    for pattern in OTHER_FILES:
        for path in filter(Path.is_file, options.folder.glob(pattern)):
            shutil.copyfile(path, options.output / path.name)
    params = quantize_layers(
        params,
        config,
        seen[:1],
        format=options.format,
        group_size=options.group_size,
        calibration=[(window[None],) for window in seen],
    )
    checkpoints.save(params, options.output, config=stored)
    del params
    report("after", checkpoints.load(options.output))


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the original model")
    parser.add_argument("text", type=Path, help="a file of text in UTF-8")
    parser.add_argument("output", type=Path, help="the folder to write")
    parser.add_argument("--format", choices=FORMATS, default="int4")
    parser.add_argument(
        "--group-size", type=int, choices=GROUP_SIZES, help="inputs that share a scale. -1 is all"
    )
    parser.add_argument("--tokens", type=int, default=16384, help="the most to calibrate on")
    parser.add_argument("--window", type=int, default=512, help="tokens that are read together")
    parser.add_argument("--dtype", choices=llama.DTYPES, default="bfloat16", help="of activations")
    options = parser.parse_args(arguments)
    if not 2 <= options.window <= options.tokens:
        parser.error("--window must be at least 2, and at most --tokens")
    if options.group_size and options.format not in ("int4", "int8"):
        parser.error("--group-size is only for int4 and int8")
    try:
        convert_folder(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))


if __name__ == "__main__":
    main(sys.argv[1:])
