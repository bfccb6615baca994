"""The example that takes a folder and a text to a calibrated checkpoint."""

import re
import shutil
from unittest import mock

import jax
import numpy as np
import pytest

pytest.importorskip("safetensors")

import jax_ltgemm as lt
import quantize
import texts
from jax_ltgemm import checkpoints
from tests.support.decoders import DECODERS, NUMBERS, read

WINDOWS = np.random.default_rng(0).integers(0, 32, (10, 12))


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(texts, "read_tokenizer", lambda folder: NUMBERS)
    (tmp_path / "text").write_text(NUMBERS.decode(WINDOWS.ravel()))

    def run(folder, *options):
        paths = folder, tmp_path / "text", tmp_path / "new"
        quantize.main([*map(str, paths), "--window=12", "--dtype=float32", *options])

    with jax.default_device(jax.devices("cpu")[0]):
        yield run


def test_the_new_folder_is_whole_and_is_scored_on_unseen_text(run, tmp_path, capsys):
    folder = shutil.copytree(DECODERS / "llama", tmp_path / "model")
    (tmp_path / "blob").write_text("tokens")
    (folder / "tokenizer.json").symlink_to(tmp_path / "blob")  # As in Hugging Face's cache.
    (folder / "generation_config.json").write_text("{}")
    with mock.patch.object(lt, "quantize_weights", wraps=lt.quantize_weights) as call:
        run(folder, "--group-size=16")
    np.testing.assert_array_equal(call.call_args.kwargs["calibration"], WINDOWS[:8, None, None])

    new = tmp_path / "new"
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
    assert sorted(path.name for path in new.iterdir()) == files
    assert not (new / "tokenizer.json").is_symlink()
    (params, config, *_), small = read("llama"), checkpoints.load(new)
    for name, weight in small.items():
        assert isinstance(weight, lt.Packed) == name.endswith("proj.weight")
    counts, *lines = capsys.readouterr().out.splitlines()
    assert counts == "96 tokens to calibrate on, and 24 others to score"
    for line, each in zip(lines, (params, small), strict=True):
        printed = float(re.fullmatch(r"\w+: [\d.]+ MB, perplexity ([\d.]+)", line)[1])
        assert printed == pytest.approx(texts.perplexity(each, config, WINDOWS[8:]), abs=1e-3)


@pytest.mark.gpu
def test_it_calibrates_beside_the_attention_of_cudnn(run, tmp_path, capsys):
    with jax.default_device(jax.devices("cuda")[0]):
        run(DECODERS / "llama", "--group-size=16", "--dtype=bfloat16")
    want = texts.perplexity(checkpoints.load(tmp_path / "new"), read("llama")[1], WINDOWS[8:])
    assert float(capsys.readouterr().out.split()[-1]) == pytest.approx(want, 0.03)


@pytest.mark.parametrize(
    ("count", "seen", "unseen"), [(2, [0], [1]), (100, [0, 32, 64], [97, 98, 99])]
)
def test_calibration_is_spread_over_the_text_and_spares_its_end(count, seen, unseen):
    parts = quantize.split(np.arange(count).repeat(4).reshape(count, 4), 12)
    assert [part[:, 0].tolist() for part in parts] == [seen, unseen]


def test_mistakes_are_reported_before_the_model_is_loaded(run, tmp_path, capsys):
    def complaint(name, *options):
        with mock.patch.object(checkpoints, "load") as load, pytest.raises(SystemExit):
            run(DECODERS / name, *options)
        assert not load.called
        return capsys.readouterr().err

    assert "already quantised" in complaint("int4")
    assert "invalid choice" in complaint("llama", "--group-size=48")
    assert "only for int4 and int8" in complaint("llama", "--group-size=32", "--format=nvfp4")
    assert "two windows" in complaint("llama", "--window=100")
    assert "120 tokens, fewer than --window" in complaint("llama", "--window=200")
    for encoding in ("utf-16", "utf-16-le"):
        (tmp_path / "text").write_text("1 2 3", encoding)
        assert "not UTF-8" in complaint("llama")
    shutil.copytree(DECODERS / "llama", tmp_path / "new")
    assert "already holds a checkpoint" in complaint("llama")
