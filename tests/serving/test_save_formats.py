"""Which weights `checkpoints.save` writes, that `load` gives them back, and what is refused."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("safetensors")

import jax_ltgemm as lt
from jax_ltgemm.checkpoints import load, save
from tests.support.checkpoints import FIXTURES, LAYER
from tests.support.savable import E4M3, FP8_GROUPS, KINDS, digest_of, fp4, in_bytes, values_of

SAVED = Path(__file__).parents[1] / "fixtures" / "saved_v1"
NAME = f"{LAYER}.weight"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def round_trip(params, folder, **config):
    """Returns the settings that were written."""
    save(params, folder, config=config, progress=False)
    loaded = load(folder, progress=False)
    assert loaded.keys() == params.keys()
    for name, weight in params.items():
        assert isinstance(loaded[name], jax.Array) == isinstance(weight, jax.Array | np.ndarray)
        np.testing.assert_array_equal(values_of(loaded[name]), values_of(weight), name)
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def test_the_first_saved_folder_still_opens():
    with jax.default_device(jax.devices("cpu")[0]):  # Where the digests were taken.
        found = {name: digest_of(weight) for name, weight in load(SAVED / "model").items()}
    assert found == json.loads((SAVED / "digests.json").read_text())


def test_every_kind_comes_back_exactly_from_one_folder(rng, tmp_path):
    # Neither words of zero points nor blocks divide the outputs.
    params = {f"{kind}.weight": make(rng, 133, 160) for kind, make in KINDS.items()}
    params["fp8_groups.weight"] = FP8_GROUPS(rng, 5, 256)
    settings = round_trip(params | {"uint4.bias": np.ones(133, np.float32)}, tmp_path)
    assert settings["format"] == "mixed-precision"
    targets = [x for group in settings["config_groups"].values() for x in group["targets"]]
    assert sorted(f"{x}.weight" for x in targets) == sorted(params)


@pytest.mark.parametrize(
    ("widths", "size"), [((256, 128), 128), ((576, 1536), 64), ((48, 256), 16), ((21,), None)]
)
def test_partial_groups_become_smaller_ones_in_all_layers(widths, size, rng, tmp_path):
    params = {f"in_{k}.weight": KINDS["uint4"](rng, 8, k) for k in widths}
    params |= {"plain.weight": np.ones((2, 2), np.float32), "norm.weight": np.ones(2, np.float32)}
    weights = {"type": "int", "num_bits": 4, "symmetric": False, "dynamic": False}
    weights |= {"strategy": "group" if size else "channel", "group_size": size}
    group = {"format": "pack-quantized", "targets": sorted(f"in_{k}" for k in widths)}
    group |= {"weights": weights | {"block_structure": None}, "input_activations": None}
    assert round_trip(params, tmp_path) == {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "plain"],
    }


@pytest.mark.parametrize("format", ["int4", "int8", "fp8_tensor", "fp8_block", "mxfp4", "nvfp4"])
def test_what_quantize_weights_makes_comes_back_exactly(format, rng, tmp_path):
    def model(params, x):
        return x @ params[NAME].T

    params, x = {NAME: jnp.asarray(rng.normal(size=(133, 160)), jnp.bfloat16)}, np.ones((1, 160))
    round_trip(lt.quantize_weights(model, params, x, format=format, where=lambda _: True), tmp_path)


@pytest.mark.parametrize("name", ["awq", "autogptq_zeros", "modelopt_nvfp4", "deepseek_v4_expert"])
def test_a_checkpoint_of_another_format_is_converted_exactly(name, tmp_path):
    config = json.loads((FIXTURES / name / "config.json").read_text())
    round_trip(load(FIXTURES / name), tmp_path, **config)


def test_a_sharded_weight_is_gathered(rng, tmp_path):
    mesh = jax.make_mesh((2, 2), ("n", "k"), devices=jax.devices("cpu")[:4])
    params = {NAME: KINDS["uint4"](rng, 8, 256), "plain": np.eye(4, dtype=np.float32)}
    with jax.set_mesh(mesh):
        save(lt.device_put(params, jax.NamedSharding(mesh, jax.P("n", "k"))), tmp_path, config={})
    for name, weight in load(tmp_path).items():
        np.testing.assert_array_equal(values_of(weight), values_of(params[name]))


def test_settings_suit_the_modules_that_transformers_renames_and_fuses(rng, tmp_path):
    dense, expert = "language_model.model.layers.0.a", "language_model.model.layers.0.experts.0.up"
    params = {f"{dense}.weight": KINDS["fp8_rows"](rng, 8, 256)}
    params[f"{expert}.weight"] = KINDS["uint4"](rng, 8, 256)
    first, second = round_trip(params, tmp_path, text_config={})["config_groups"].values()
    assert expert in first["targets"]
    assert second["targets"] == [dense, "model.language_model.layers.0.a"]


def uint4(rng, k=256):
    return KINDS["uint4"](rng, 8, k)


UNWRITABLE = {
    "only matrices": lambda rng: jax.tree.map(lambda leaf: leaf[None], uint4(rng)),
    "shared along its first axis": lambda rng: uint4(rng).T,
    r"lt\.pack\(w\.T\)\.T": lambda rng: in_bytes(rng, 8, 256, np.int8, (-1, 1)),
    "200 inputs.*group_size=-1": lambda rng: uint4(rng, 200),
    "zero points outside": lambda rng: uint4(rng)._replace(zero_point=jnp.full((2, 8), 16)),
    "desc_act": lambda rng: uint4(rng)._replace(order=jnp.arange(256)[::-1, None]),
    "second scale": lambda rng: uint4(rng)._replace(factor=jnp.ones((1, 1))),
    "float8_e5m2": lambda rng: in_bytes(rng, 8, 256, jnp.float8_e5m2, (1, -1)),
    "in FP8, with a partial group": lambda rng: in_bytes(rng, 8, 160, E4M3, (1, 128)),
    "partial group of 32": lambda rng: fp4(rng, 8, 48),
    "neither MXFP4 nor NVFP4": lambda rng: fp4(rng, 8, 32)._replace(scale=jnp.ones((1, 8))),
    "safetensors lacks": lambda rng: np.ones(4, jnp.int4),
}


@pytest.mark.parametrize("reason", UNWRITABLE)
def test_a_weight_that_the_format_cannot_hold_is_refused_first(reason, rng, tmp_path):
    params = {"a.weight": uint4(rng), NAME: UNWRITABLE[reason](rng)}
    with pytest.raises(ValueError, match=f"^{NAME} .*{reason}"):
        save(params, tmp_path / "model", config={})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("experts.gate_up_proj", r"must end in \.weight"),
        ("h.0.attn.c_proj.weight", "Conv1D"),
        ("wte.weight", "embedding"),
        ("lm_head.weight", "tie_word_embeddings"),
    ],
)
def test_only_a_linear_layer_of_its_own_may_be_quantised(name, reason, rng, tmp_path):
    config = {"model_type": "gpt2", "tie_word_embeddings": True}
    with pytest.raises(ValueError, match=f"^{name} .*{reason}"):
        save({name: uint4(rng)}, tmp_path, config=config)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("up.weight_scale", np.float32),
        ("up.lora_A.weight", np.float32),
        ("down.weight", np.int8),
        ("down.weight_scale_inv", np.float32),
        ("mlp.act.scales", np.float32),
    ],
)
def test_an_array_that_load_would_misread_is_refused(name, dtype, rng, tmp_path):
    with pytest.raises(ValueError, match=name) as raised:
        save({"up.weight": uint4(rng), name: np.ones((2, 2), dtype)}, tmp_path, config={})
    assert "Rename it" in str(raised.value) and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "error", "text"),
    [
        ({"params": [np.ones(2)]}, TypeError, "dict of weights"),
        ({"params": {}}, ValueError, "empty"),
        ({"params": {"layers": {"w": np.ones(2)}}}, TypeError, "layers holds a dict.*flat"),
        ({"params": {"w": jax.ShapeDtypeStruct((2,), np.float32)}}, TypeError, "w holds a Shape"),
        ({"config": "config.json"}, TypeError, "as a dict"),
        ({"config": {"dtype": np.float32}}, TypeError, "JSON"),
        ({"max_shard_bytes": "5GB"}, ValueError, "max_shard_bytes"),
        ({"max_shard_bytes": 0}, ValueError, "max_shard_bytes"),
    ],
)
def test_bad_arguments(changes, error, text, tmp_path):
    with pytest.raises(error, match=text):
        save(**{"params": {"w": np.ones(2)}, "directory": tmp_path, "config": {}} | changes)
    assert not any(tmp_path.iterdir())
