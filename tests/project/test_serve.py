"""The serving example, on tiny random models whose logits come from transformers."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest

pytest.importorskip("safetensors")

import jax_ltgemm as lt
from examples import serve

DECODERS = Path(__file__).parents[1] / "fixtures" / "decoders"


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def read(name, dtype="float32"):
    config = serve.read_config(DECODERS / name, dtype)
    with np.load(DECODERS / name / "logits.npz") as stored:
        return serve.read_params(DECODERS / name, config), config, *stored.values()


def logits_of(params, config, tokens):
    return serve.run(params, np.array(tokens), serve.empty_cache(config, len(tokens)), 0, config)[0]


@pytest.mark.parametrize("name", ["llama", "mistral", "qwen2", "qwen3", "int4"])
def test_the_logits_are_those_of_transformers(name):
    params, config, tokens, want = read(name)
    assert len(params["layers"]) == (2 if name == "int4" else 1)
    np.testing.assert_allclose(logits_of(params, config, tokens), want, atol=1e-4)


def test_quantised_layers_reach_our_kernels_through_convert(way):
    params, config, tokens, want = read("int4", "bfloat16")
    error = logits_of(params, config, tokens) - want
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(want)

    products = lt.explain(lambda params: logits_of(params, config, tokens), params)
    routes = [product.implementation for product in products if "uint4" in product.dtypes]
    # Each stack is listed once. The first has an unquantised projection, and the head is quantised.
    assert routes == ["kernel"] * (6 + 7 + 1)


def test_generating_with_the_cache_picks_what_a_whole_pass_would():
    params, config, tokens, _ = read("mistral")
    prompt = tokens[:4].tolist()
    new, rate = serve.generate(params, config, prompt, 8)
    assert new == logits_of(params, config, prompt + new).argmax(-1)[3:-1].tolist()
    assert len(set(new)) > 3 and rate > 0


def test_the_perplexity_is_that_of_the_logits():
    params, config, tokens, logits = read("llama")
    probabilities = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
    want = probabilities[np.arange(11), tokens[1:]].prod(dtype=np.float64) ** (-1 / 11)
    assert serve.perplexity(params, config, [*tokens, *tokens, 1], 12) == pytest.approx(want, 1e-4)


@pytest.mark.parametrize(("format", "least", "most"), [("int8", 1e-3, 0.05), ("int4", 0.05, 0.5)])
def test_quantising_shrinks_the_layers_and_keeps_the_logits_close(format, least, most):
    params, config, tokens, want = read("qwen2")
    small = serve.quantize(params, config, format)
    for name, weight in small["layers"][0].items():
        assert isinstance(weight, jax.Array) != name.endswith("proj.weight")
    assert small["lm_head.weight"] is params["lm_head.weight"]
    error = logits_of(small, config, tokens) - want
    assert least < np.linalg.norm(error) / np.linalg.norm(want) < most


def test_the_command_prints_text_until_the_stop_token(tmp_path, monkeypatch, capsys):
    params, config, tokens, _ = read("mistral")
    new, _ = serve.generate(params, config, tokens[:4].tolist(), 8)
    tokenizer = SimpleNamespace(
        encode=lambda text: SimpleNamespace(ids=[int(word) for word in text.split()]),
        decode=lambda ids: " ".join(map(str, ids)),
    )
    monkeypatch.setattr(serve, "read_tokenizer", lambda folder: tokenizer)
    folder = shutil.copytree(DECODERS / "mistral", tmp_path / "model")
    stored = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(stored | {"eos_token_id": [99, new[3]]}))

    prompt = tokenizer.decode(tokens[:4])
    serve.main([str(folder), f"--prompt={prompt}", "--tokens=8", "--dtype=float32"])
    _, text, rate = capsys.readouterr().out.splitlines()
    assert text == f"{prompt} {tokenizer.decode(new[: new.index(new[3]) + 1])}"
    assert re.fullmatch(r"[1-4] tokens, [\d.]+ tokens per second", rate)


def test_the_tokenizer_ignores_a_stored_length_limit(tmp_path):
    pytest.importorskip("tokenizers")
    stored = {
        "version": "1.0",
        "model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"},
        "pre_tokenizer": {"type": "Whitespace"},
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored))
    tokenizer = serve.read_tokenizer(tmp_path)
    assert tokenizer.encode("b a b").ids == [1, 0, 1]
    assert tokenizer.decode([1, 0, 1]) == "b a b"


def test_another_architecture_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gemma"}')
    with pytest.raises(ValueError, match="model_type is 'gemma'"):
        serve.read_config(tmp_path, "float32")
