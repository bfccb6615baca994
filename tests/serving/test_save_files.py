"""The files that `checkpoints.save` writes, and what is left when it cannot finish."""

import copy
import errno
import json
import os
import tracemalloc
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("safetensors")

from jax_ltgemm.checkpoints import load, save
from tests.support.choices import run_python
from tests.support.savable import KINDS

ARRAYS = {name: np.arange(1000, dtype=np.float32) + i for i, name in enumerate("abcde")}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_holds(folder, arrays):
    np.testing.assert_equal(jax.device_get(load(folder, progress=False)), arrays)


def test_arrays_keep_their_types_and_are_aligned(tmp_path, capsys):
    types = ["bool", "float32", "uint8", "bfloat16", "int32", "float8_e4m3fn", "float16"]
    arrays = {
        str(i): np.arange(15).reshape(3, 5).astype(getattr(jnp, x)).T for i, x in enumerate(types)
    }
    arrays |= {"scalar": np.float32(3), "empty": np.zeros((0, 2), np.float32)}
    save(arrays | {"1": jnp.asarray(arrays["1"])}, str(tmp_path / "new/model"), config={"a": 1})
    folder = tmp_path / "new/model"
    assert "100%" in capsys.readouterr().err
    assert names_in(folder) == ["config.json", "model.safetensors"]
    assert json.loads((folder / "config.json").read_text()) == {"a": 1}
    loaded, stored = load(folder), (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(stored[:8], "little")
    for name, want in arrays.items():
        np.testing.assert_array_equal(loaded[name], want, strict=True)
        assert (start + json.loads(stored[8:start])[name]["data_offsets"][0]) % want.itemsize == 0


def test_shards_stay_within_their_size_unless_one_weight_is_larger(tmp_path, capsys):
    arrays = ARRAYS | {"c": np.ones(5000, np.float32)}
    save(arrays, tmp_path, config={}, max_shard_bytes=8000, progress=False)
    assert not capsys.readouterr().err
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    files = [f"model-0000{i}-of-00003.safetensors" for i in (1, 1, 2, 3, 3)]
    assert index["weight_map"] == dict(zip("abcde", files, strict=True))
    assert index["metadata"] == {"total_size": 36000}
    assert_holds(tmp_path, arrays)


def test_the_settings_of_the_old_checkpoint_are_dropped(tmp_path):
    old = {"quantization_config": {"quant_method": "gptq"}}
    config = old | {"text_config": old | {"a": 1}, "transformers_weights": "old.safetensors"}
    before = copy.deepcopy(config)
    save(ARRAYS, tmp_path, config=config)
    assert json.loads((tmp_path / "config.json").read_text()) == {"text_config": {"a": 1}}
    assert config == before


@pytest.mark.parametrize(
    "file", ["config.json", "old.safetensors", "pytorch_model.bin", "quantize_config.json"]
)
def test_a_folder_with_a_checkpoint_is_refused(file, tmp_path):
    (tmp_path / file).write_text("old")
    with pytest.raises(FileExistsError, match=f"already holds a checkpoint.*{file}"):
        save(ARRAYS, tmp_path, config={})
    with pytest.raises(FileExistsError, match="is a file"):
        save(ARRAYS, tmp_path / file, config={})
    assert names_in(tmp_path) == [file] and (tmp_path / file).read_text() == "old"


def test_of_two_saves_at_once_only_one_succeeds(tmp_path):
    others = {"a": np.ones(3, np.float32)}

    def overtake(_):
        with mock.patch("os.fsync"):
            save(others, tmp_path, config={})

    with mock.patch("os.fsync", overtake), pytest.raises(OSError):
        save(ARRAYS, tmp_path, config={}, max_shard_bytes=8000)
    assert names_in(tmp_path) == ["config.json", "model.safetensors"]
    assert_holds(tmp_path, others)


def test_a_write_that_finds_no_room_leaves_the_folder_as_it_was(tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "tokenizer.json").write_text("{}")
    arrays, limits = (
        ARRAYS | {"z": np.ones(2**22, np.float32)},
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        for folder in (tmp_path, tmp_path / "new"):
            with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
                save(arrays, folder, config={}, max_shard_bytes=8000, progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert names_in(tmp_path) == ["tokenizer.json"]
    save(ARRAYS, tmp_path, config={})
    assert_holds(tmp_path, ARRAYS)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space"), KeyboardInterrupt()])
@pytest.mark.parametrize("function", ["fsync", "replace"])
def test_a_failure_at_any_step_leaves_nothing(function, error, tmp_path):
    for step in range(5):  # Three shards, the index, and config.json.
        outcomes = [mock.DEFAULT] * step + [error]
        failing = mock.patch.object(os, function, wraps=getattr(os, function), side_effect=outcomes)
        with failing, pytest.raises(type(error)):
            save(ARRAYS, tmp_path, config={}, max_shard_bytes=8000, progress=False)
        assert not names_in(tmp_path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_killed_save_leaves_no_checkpoint_and_can_be_repeated(tmp_path):
    result = run_python("-m", "tests.support.processes.killed_save", tmp_path)
    assert result.returncode == 0, result.stderr
    *killed, finished = sorted(tmp_path.iterdir())
    assert len(killed) == 8 and len(load(finished)) == 2  # Four files are finished, and moved.
    for folder in killed:
        for each in (folder, *folder.glob(".*")):
            with pytest.raises(FileNotFoundError, match=r"config\.json"):
                load(each)
        save(ARRAYS, folder, config={})
        assert names_in(folder) == ["config.json", "model.safetensors"]
        assert_holds(folder, ARRAYS)


def test_the_host_holds_one_weight_at_a_time(tmp_path):
    weight = KINDS["uint4"](np.random.default_rng(0), 512, 1024)
    params = {f"{i}.weight": jax.tree.map(jnp.copy, weight) for i in range(24)}
    save({"0.weight": weight}, tmp_path / "first", config={})  # Compiles.
    tracemalloc.start()
    try:
        save(params, tmp_path / "second", config={})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert weight.words.nbytes < peak < 8 * weight.words.nbytes
