"""How `checkpoints.load` finds a folder's files, and what it makes of damaged ones."""

import json
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("safetensors")

from jax_ltgemm.checkpoints import load
from tests.support.checkpoints import LAYER, Checkpoint, save_tensors, writers_values

INDEX = "model.safetensors.index.json"
SHARDS = [f"model-0000{i}-of-00003.safetensors" for i in (1, 2, 3)]


@pytest.fixture
def sharded(tmp_path):
    """One quantised layer, whose three tensors lie in three files."""
    folder, checkpoint = tmp_path / "model", Checkpoint.of("awq")
    folder.mkdir()
    (checkpoint.save(folder) / "model.safetensors").unlink()
    tensors = checkpoint.named()
    places = dict(zip(sorted(tensors), SHARDS, strict=True))
    for name, file in places.items():
        save_tensors(folder / file, {name: tensors[name]})
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def assert_loads(folder):
    ((name, weight),) = load(folder).items()
    assert name == f"{LAYER}.weight"
    np.testing.assert_array_equal(weight.dequantize(jnp.float16), writers_values("awq"))


def point_index(folder, name, file):
    places = json.loads((folder / INDEX).read_text())["weight_map"]
    (folder / INDEX).write_text(json.dumps({"weight_map": places | {name: file}}))


@pytest.mark.parametrize("quantised", [False, True])
def test_other_tensors_come_as_they_are(tmp_path, quantised):
    types = ["float32", "bfloat16", "float16", "float8_e4m3fn", "int32", "int8", "uint8", "bool"]
    tensors = {name: np.arange(15).reshape(3, 5).astype(getattr(jnp, name)) for name in types}
    tensors |= {"scalar": np.float32(3), "empty": np.zeros((0, 2), np.float32)}
    tensors |= {f"{LAYER}.bias": np.ones(32, np.float16)}
    checkpoint = Checkpoint.of("awq") if quantised else Checkpoint(None, {})
    params = load(str(checkpoint.save(tmp_path, tensors)))
    assert len(params) == len(tensors) + quantised
    for name, want in tensors.items():
        assert isinstance(params[name], jax.Array)
        np.testing.assert_array_equal(params[name], want, strict=True)


def test_64_bit_integers_are_never_cut_short(tmp_path):
    assert load(Checkpoint(None, {".ids": np.array([7])}).save(tmp_path))[f"{LAYER}.ids"] == 7
    Checkpoint(None, {".ids": np.array([2**40])}).save(tmp_path)
    with pytest.raises(ValueError, match=r"\.ids in .* need 64 bits"):
        load(tmp_path)
    with jax.enable_x64(True):
        assert load(tmp_path)[f"{LAYER}.ids"] == 2**40


def test_an_unsupported_type_is_refused_by_its_tensor(tmp_path):
    Checkpoint(None, {".odd": np.zeros(4, jnp.float8_e4m3fnuz)}).save(tmp_path)
    with pytest.raises(ValueError, match=r"\.odd in .* unsupported type"):
        load(tmp_path)


def test_a_layer_may_span_files_and_the_index_says_which(sharded):
    (sharded / "consolidated.safetensors").write_bytes(b"Another copy of the model.")
    assert_loads(sharded)


def test_a_single_file_comes_before_an_old_index_and_old_shards(sharded):
    Checkpoint.of("awq").save(sharded)
    save_tensors(sharded / SHARDS[0], {"old": np.ones(1, np.float32)})
    assert_loads(sharded)


def test_the_configuration_may_name_the_file(tmp_path):
    Checkpoint.of("awq").save(tmp_path, transformers_weights="new.safetensors")
    (tmp_path / "model.safetensors").rename(tmp_path / "new.safetensors")
    save_tensors(tmp_path / "model.safetensors", {"old": np.ones(1, np.float32)})
    assert_loads(tmp_path)


@pytest.mark.parametrize("name", ["model-0000{}-of-00003.fp16", "model.fp16-0000{}-of-00003"])
def test_the_shards_of_a_variant_must_all_be_there(sharded, name):
    (sharded / INDEX).unlink()
    for number, shard in enumerate(SHARDS, 1):
        last = (sharded / shard).rename(sharded / f"{name.format(number)}.safetensors")
    assert_loads(sharded)
    last.unlink()
    with pytest.raises(FileNotFoundError, match=last.name):
        load(sharded)


def test_shards_need_no_index(sharded):
    (sharded / INDEX).unlink()
    (sharded / f"._{SHARDS[0]}").write_bytes(b"macOS leaves these in archives.")
    assert_loads(sharded)


def test_files_may_be_links_as_in_the_cache_of_the_hub(sharded):
    for number, path in enumerate(list(sharded.iterdir())):
        path.rename(sharded.parent / str(number))
        path.symlink_to(f"../{number}")
    assert_loads(sharded)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_may_be_saved_as_windows_does(sharded, encoding):
    for path in sharded.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2)
        path.write_text(text, encoding, newline="\r\n")
    assert_loads(sharded)


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("file", ["config.json", *SHARDS[1:]])
def test_a_missing_file_is_an_os_error(sharded, file, has_index):
    (sharded / file).unlink()
    if not has_index:
        (sharded / INDEX).unlink()
    with pytest.raises(FileNotFoundError, match=file):
        load(sharded)


@pytest.mark.parametrize("place", ["publisher/model", SHARDS[0], ".."])
def test_a_path_that_is_not_the_folder_is_told_what_to_pass(sharded, place):
    with pytest.raises(FileNotFoundError, match="Pass the local folder"):
        load(sharded / place)


def test_an_adapter_beside_the_model_is_refused(sharded):
    (sharded / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(ValueError, match=r"adapter_config\.json adds an adapter"):
        load(sharded)


def test_a_folder_without_safetensors_is_an_os_error(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        load(tmp_path)
    (tmp_path / "pytorch_model.bin").touch()
    save_tensors(tmp_path / "adapter_model.safetensors", {"lora": np.ones(1, np.float32)})
    with pytest.raises(FileNotFoundError, match=r"it has pytorch_model\.bin.*save_pretrained"):
        load(tmp_path)


@pytest.mark.parametrize("length", [0, 5, 30, -2])
@pytest.mark.parametrize("file", ["config.json", INDEX, SHARDS[2]])
def test_a_truncated_file_is_refused_before_anything_is_read(sharded, capsys, file, length):
    (sharded / file).write_bytes((sharded / file).read_bytes()[:length])
    with pytest.raises(ValueError, match=file):
        load(sharded)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("content", ["[]", "{}", '{"weight_map": []}', '{"weight_map": {"a": 1}}'])
def test_an_index_of_another_structure_is_refused(sharded, content):
    (sharded / INDEX).write_text(content)
    with pytest.raises(ValueError, match=INDEX):
        load(sharded)


@pytest.mark.parametrize("place", ["../{name}", "{folder}/{name}", "a/../../{name}", "..\\{name}"])
def test_an_index_cannot_point_outside_the_folder(sharded, place):
    (sharded / SHARDS[0]).rename(sharded.parent / SHARDS[0])
    point_index(sharded, f"{LAYER}.qweight", place.format(name=SHARDS[0], folder=sharded.parent))
    with pytest.raises(ValueError, match=r"qweight is .* outside the folder"):
        load(sharded)


def test_an_index_cannot_name_a_tensor_that_its_file_lacks(sharded):
    point_index(sharded, "lm_head.weight", SHARDS[0])
    with pytest.raises(ValueError, match=rf"lm_head\.weight in .*{SHARDS[0]}"):
        load(sharded)


def test_a_tensor_cannot_be_in_two_files(sharded):
    save_tensors(sharded / SHARDS[0], Checkpoint.of("awq").named())
    with pytest.raises(ValueError, match="is also in"):
        load(sharded)


def test_progress_goes_to_standard_error(tmp_path, capsys):
    Checkpoint.of("awq").save(tmp_path, {str(i): np.ones(99, np.float32) for i in range(200)})
    load(tmp_path)
    out, err = capsys.readouterr()
    assert not out and f"Loading {tmp_path}: 100%" in err and err.count("\r") < 25
    load(tmp_path, progress=False)
    assert capsys.readouterr() == ("", "")


def test_the_host_holds_one_layer_at_a_time(tmp_path):
    layer = Checkpoint.of("awq")
    layer.tensors = {name: np.tile(x, (8, 32)) for name, x in layer.tensors.items()}
    load(layer.save(tmp_path))  # Compiles.
    layer.save(tmp_path, {k: x for i in range(16) for k, x in layer.named(str(i)).items()})
    tracemalloc.start()
    try:
        params = load(tmp_path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    size = layer.tensors[".qweight"].nbytes
    assert len(params) == 17 and size < peak < 5 * size
