"""The serving example, on tiny random models whose logits come from transformers."""

import functools
import json
import re
import shutil

import jax
import numpy as np
import pytest

pytest.importorskip("safetensors")

import jax_ltgemm as lt
import llama
import quantize
import serve
import texts
from tests.support.decoders import DECODERS, NUMBERS, logits_of, read

# With Mistral's window of 4, one prompt is shorter than the cache, and the others wrap around it.
PROMPTS = [[3, 14, 15, 9, 26, 5, 3], [8], [9, 7, 9, 3, 2]]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def logits_after(params, config, prompts, results):
    """What one pass with no cache gives in the place of each result's tokens."""
    pairs = list(zip(prompts, results, strict=True))
    logits = logits_of(params, config, serve.pad([prompt + new for prompt, new in pairs])[0])
    return [row[len(x) - 1 :][: len(new)] for row, (x, new) in zip(logits, pairs, strict=True)]


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "int4"])
def test_the_logits_are_those_of_transformers(name):
    params, config, tokens, want = read(name)
    np.testing.assert_allclose(logits_of(params, config, tokens), want, atol=1e-4)


def test_float16_runs_on_a_cpu():
    params, config, tokens, want = read("llama", "float16")
    assert np.linalg.norm(logits_of(params, config, tokens) - want) < 0.01 * np.linalg.norm(want)


def test_quantised_layers_reach_our_kernels_through_convert(way):
    params, config, tokens, want = read("int4", "bfloat16")
    error = logits_of(params, config, tokens) - want
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(want)

    run = functools.partial(serve.run, count=4, config=config, fuse=False)
    products = lt.explain(run, params, *serve.pad(PROMPTS))
    routes = [product.implementation for product in products if "uint4" in product.dtypes]
    # For the prompts and for a step: three layers less one unquantised projection, and the head.
    assert routes == ["kernel"] * 2 * (3 * 7 - 1 + 1)


@pytest.mark.parametrize(("name", "fuse"), [("mistral", True), ("llama", False)])
def test_a_batch_with_caches_picks_what_a_whole_pass_would(name, fuse):
    params, config, *_ = read(name)
    results = serve.generate(params, config, PROMPTS, 11, fuse=fuse)
    assert results == [
        x.argmax(-1).tolist() for x in logits_after(params, config, PROMPTS, results)
    ]
    assert [len(new) for new in results] == [11] * 3 and len(np.unique(results)) > 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["llama", "mistral", "int4"])
def test_with_cudnn_each_token_is_the_likeliest_up_to_rounding(name, dtype):
    with jax.default_device(jax.devices("cuda")[0]):
        params, config, *_ = read(name, dtype)
        assert config.attention == "cudnn"
        in_a_batch = serve.generate(params, config, PROMPTS, 20)
        alone = [serve.generate(params, config, [prompt], 20)[0] for prompt in PROMPTS]
    params, config, *_ = read(name)
    results = in_a_batch + alone
    for new, logits in zip(
        results, logits_after(params, config, PROMPTS * 2, results), strict=True
    ):
        assert len(new) == 20
        assert (logits.max(-1) - logits[np.arange(20), new]).max() < 0.05 * logits.std()


def test_the_command_gives_each_prompt_its_own_text_until_the_stop_token(
    tmp_path, monkeypatch, capsys
):
    params, config, *_ = read("mistral")
    alone = [serve.generate(params, config, [prompt], 11)[0] for prompt in PROMPTS]
    stop = alone[0][3]
    alone = [new[: new.index(stop) + 1] if stop in new else new for new in alone]
    assert len(set(map(len, alone))) > 1
    stored = json.loads((DECODERS / "mistral" / "config.json").read_text())
    folder = shutil.copytree(DECODERS / "mistral", tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(stored | {"eos_token_id": [99, stop]}))
    monkeypatch.setattr(texts, "read_tokenizer", lambda folder: NUMBERS)

    options = [f"--prompt={NUMBERS.decode(prompt)}" for prompt in PROMPTS]
    serve.main([str(folder), *options, "--tokens=11", "--dtype=float32"])
    _, *lines, rate = capsys.readouterr().out.splitlines()
    assert lines == [NUMBERS.decode(x + new) for x, new in zip(PROMPTS, alone, strict=True)]
    assert re.fullmatch(rf"{sum(map(len, alone))} tokens, [\d.]+ tokens per second", rate)


def test_the_perplexity_is_that_of_the_logits(tmp_path):
    params, config, (tokens,), (logits,) = read("llama")
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    want = probabilities[np.arange(11), tokens[1:]].prod(dtype=np.float64) ** (-1 / 11)
    (tmp_path / "text").write_text(NUMBERS.decode([*tokens, *tokens, 1]), "utf-8-sig")
    windows = texts.read_windows(tmp_path / "text", NUMBERS, 12)
    assert texts.perplexity(params, config, windows) == pytest.approx(want, 1e-4)


@pytest.mark.parametrize(("format", "least", "most"), [("int8", 1e-3, 0.05), ("int4", 0.05, 0.5)])
def test_quantising_shrinks_the_layers_and_keeps_the_logits_close(format, least, most):
    params, config, tokens, want = read("qwen2")
    small = quantize.quantize_layers(params, config, tokens, format=format)
    for name, weight in small.items():
        assert (weight is params[name]) != name.endswith("proj.weight")
    error = logits_of(small, config, tokens) - want
    assert least < np.linalg.norm(error) / np.linalg.norm(want) < most


def test_the_tokenizer_ignores_a_stored_length_limit(tmp_path):
    pytest.importorskip("tokenizers")
    stored = {
        "version": "1.0",
        "model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"},
        "pre_tokenizer": {"type": "Whitespace"},
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    tokenizer = texts.read_tokenizer(tmp_path)
    assert tokenizer.encode("b a b").ids == [1, 0, 1]
    assert tokenizer.decode([1, 0, 1]) == "b a b"


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma"}')
    with pytest.raises(ValueError, match="model_type is 'gemma'"):
        llama.read_config(tmp_path, "float32")
