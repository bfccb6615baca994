"""Each format gives the values that its own library reads back, and refuses what it cannot hold."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("safetensors")

import jax_ltgemm as lt
from jax_ltgemm.checkpoints import load
from tests.support.checkpoints import FIXTURES, LAYER, Checkpoint, assert_is_writers, writers_values

WEIGHT = f"{LAYER}.weight"
# The class of each fixture's weight, and the types of its codes, scales and zero points.
KINDS = {
    "fp8_block": "Quantized float8_e4m3fn float32",
    "ct_fp8_row": "Quantized float8_e4m3fn bfloat16",
    "ct_fp8_block": "Quantized float8_e4m3fn bfloat16",
    "ct_int8_row": "Quantized int8 bfloat16",
    "ct_int8_packed_row": "Quantized int8 bfloat16",
    "ct_int8_zeros": "Packed uint8 bfloat16 uint8",
    "ct_int4": "Packed int4 bfloat16",
    "ct_int4_zeros": "Packed uint4 bfloat16 int8",
    "ct_int4_tensor": "Packed uint4 bfloat16 int8",
    "ct_int4_unpacked": "Packed int4 bfloat16",
    "ct_nvfp4": "Packed float4_e2m1fn float8_e4m3fn",
    "ct_mxfp4": "Packed float4_e2m1fn float8_e8m0fnu",
    "ct_actorder": "Packed int4 bfloat16 reordered",
    "gptqmodel_v1": "Packed uint4 float16 int8",
    "gptqmodel_v1_8bit": "Packed uint8 float16 uint8",
    "gptqmodel_v2": "Packed uint4 float16 int8 reordered",
    "autogptq_desc_act": "Packed int4 float16 reordered",
    "autogptq_zeros": "Packed uint4 float16 int8",
    "autogptq_8bit_row": "Quantized int8 float16",
    "awq": "Packed uint4 float16 int8",
    "gpt_oss": "Packed float4_e2m1fn float8_e8m0fnu",
    "modelopt_nvfp4": "Packed float4_e2m1fn float8_e4m3fn",
    "modelopt_fp8": "Quantized float8_e4m3fn float32",
    "gptqmodel_fp8_row": "Quantized float8_e4m3fn float32",
    "gptqmodel_fp8_tensor": "Quantized float8_e5m2 float32",
    "gptqmodel_fp8_block": "Quantized float8_e4m3fn float32",
    "auto_round_gptq": "Packed int8 float16",
    "auto_round_zeros": "Packed uint4 float16 int8",
    "auto_round_awq": "Packed uint4 float16 int8",
    "deepseek_v4_expert": "Packed float4_e2m1fn float8_e8m0fnu",
    "modelopt_fp8_row": "Quantized float8_e4m3fn float32",
    "modelopt_fp8_block": "Quantized float8_e4m3fn float32",
    "modelopt_mixed": "Quantized float8_e4m3fn float32",
    "modelopt_int4": "Packed int4 float32",
    "modelopt_fp8_experts": "Quantized float8_e4m3fn float32",
    "modelopt_nvfp4_experts": "Packed float4_e2m1fn float8_e4m3fn",
}
STACKS = ["gpt_oss", "modelopt_fp8_experts", "modelopt_nvfp4_experts"]
NOT_LINEAR = ["gptqmodel_embedding", "gptqmodel_conv1d"]  # They are tested under other names.


def kind_of(w):
    if isinstance(w, lt.Quantized):
        assert w.transposed == (w.ndim == 3)  # The inputs are last in memory.
        return f"Quantized {w.data.dtype} {w.scale.dtype}"
    zero = "" if w.zero_point is None else f" {w.zero_point.dtype}"
    return f"Packed {w.code_type} {w.scale.dtype}{zero}" + " reordered" * (w.order is not None)


def test_every_fixture_is_tested():
    assert {path.parent.name for path in FIXTURES.glob("*/config.json")} == {*KINDS, *NOT_LINEAR}


@pytest.mark.parametrize("name", KINDS)
def test_a_weight_is_what_its_writer_reads_back(name):
    ((key, weight),) = load(FIXTURES / name).items()
    assert key == (LAYER if name in STACKS else WEIGHT)
    assert kind_of(weight) == KINDS[name]
    assert_is_writers(weight, name)


def assert_is_product(found, x, values):
    """Allows for rounding the weight, twice where the writer did too, and the result."""
    x, values = x.astype(np.float64), values.astype(np.float64)
    error = np.asarray(found, np.float64) - x @ values
    assert np.linalg.norm(error) < 2**-7 * np.linalg.norm(x @ values)


def test_one_line_multiplies_by_every_format(way):
    implementation = None if way == "plain" else "cuda"
    for name in sorted(set(KINDS) - set(STACKS)):
        weight = load(FIXTURES / name)[WEIGHT]
        x = np.random.default_rng(0).normal(size=(3, weight.shape[1])).astype(jnp.bfloat16)
        y = lt.linear(x, weight.T, implementation=implementation)
        assert_is_product(y, x, writers_values(name).T)


@pytest.mark.parametrize("name", STACKS)
def test_stacked_experts_go_into_ragged_dot(way, name):
    experts, values = load(FIXTURES / name)[LAYER], writers_values(name)
    count, k, _ = values.shape
    x = np.random.default_rng(0).normal(size=(2 * count, k)).astype(jnp.bfloat16)
    y = np.asarray(lt.ragged_dot(x, experts, np.full(count, 2)))
    for e in range(count):
        assert_is_product(y[2 * e : 2 * e + 2], x[2 * e : 2 * e + 2], values[e])


@pytest.mark.parametrize(
    ("name", "recipe"), [("ct_fp8_row", "fp8_row"), ("ct_fp8_block", "fp8_block")]
)
def test_an_fp8_weight_fits_its_recipe(way, name, recipe):
    values = writers_values(name).T
    x = np.random.default_rng(0).choice([-1, 0.5, 2], (16, len(values))).astype(jnp.bfloat16)
    assert_is_product(lt.linear(x, load(FIXTURES / name)[WEIGHT].T, recipe=recipe), x, values)


@pytest.mark.parametrize("name", ["gptqmodel_v2", "modelopt_nvfp4", "modelopt_fp8"])
def test_loaded_layers_stack(name):
    weight = load(FIXTURES / name)[WEIGHT]
    assert_is_writers(jax.tree.map(lambda *x: jnp.stack(x), weight, weight)[1], name)


def test_autogptq_reads_a_stored_zero_point_of_all_ones_as_the_next_integer(tmp_path):
    for bits in (4, 8):
        tensors = {
            ".qweight": np.zeros((bits, 8), np.int32),
            ".qzeros": np.full((1, bits // 4), -1, np.int32),
            ".scales": np.ones((1, 8), np.float16),
        }
        settings = {"quant_method": "gptq", "bits": bits, "group_size": 32, "sym": False}
        weight = load(Checkpoint(settings, tensors).save(tmp_path))[WEIGHT]
        np.testing.assert_array_equal(weight.dequantize(), np.full((8, 32), -(2**bits)))


def test_the_fixtures_of_gptqmodel_have_zero_points_that_borrow():
    for name in ("gptqmodel_v1", "gptqmodel_v1_8bit"):
        assert (load(FIXTURES / name)[WEIGHT].zero_point == 0).any()


def test_gptq_keeps_zero_points_that_its_configuration_calls_symmetric(tmp_path):
    checkpoint = Checkpoint.of("autogptq_zeros")
    checkpoint.settings["sym"] = True
    assert_is_writers(load(checkpoint.save(tmp_path))[WEIGHT], "autogptq_zeros")


def test_gptqmodel_can_override_the_settings_of_a_layer(tmp_path):
    checkpoint = Checkpoint.of("gptqmodel_v1")
    checkpoint.settings["dynamic"] = {"-:.*gate": {}, r"+:.*\.up_proj": {"bits": 8}}
    params = load(checkpoint.save(tmp_path, Checkpoint.of("gptqmodel_v1_8bit").named("a.up_proj")))
    assert_is_writers(params[WEIGHT], "gptqmodel_v1")
    assert_is_writers(params["a.up_proj.weight"], "gptqmodel_v1_8bit")


@pytest.mark.parametrize("groups_name_formats", [True, False])
def test_compressed_tensors_mixes_formats_by_their_targets(tmp_path, groups_name_formats):
    layers = {
        "ct_int8_row": ("b.up_proj", "Linear"),
        "ct_int8_zeros": ("b.embed_tokens", "Embedding"),
        "ct_fp8_row": ("a.q_proj", r"re:a\..*"),
        "ct_nvfp4": ("a.k_proj", "a.k_proj"),
    }
    groups, tensors = {}, {}
    for name, (layer, target) in layers.items():
        part = Checkpoint.of(name)
        groups[name] = part.settings["config_groups"]["group_0"] | {"targets": [target]}
        groups[name]["format"] = part.settings["format"] if groups_name_formats else None
        tensors |= part.named(layer)
    settings = part.settings | {"format": "mixed-precision", "config_groups": groups}
    params = load(Checkpoint(settings, {}).save(tmp_path, tensors))
    for name, (layer, _) in layers.items():
        assert_is_writers(params[f"{layer}.weight"], name)

    del groups["ct_int8_row"]
    with pytest.raises(ValueError, match=r"b.up_proj.* none of config_groups"):
        load(Checkpoint(settings, {}).save(tmp_path, tensors))


def test_compressed_tensors_reads_plain_bytes_with_zero_points(tmp_path):
    checkpoint = Checkpoint.of("ct_int8_row")
    checkpoint.weights["symmetric"] = False
    zero = checkpoint.tensors[".weight_zero_point"] = np.arange(-128, 128, 8, np.int8)[:, None]
    codes, scale = (checkpoint.tensors[x].astype(np.float32) for x in (".weight", ".weight_scale"))
    weight = load(checkpoint.save(tmp_path))[WEIGHT]
    np.testing.assert_array_equal(weight.dequantize(), (codes - zero) * scale)


@pytest.mark.parametrize(
    ("name", "dtype"), [("ct_int8_row", "int8"), ("ct_fp8_row", "float8_e4m3fn")]
)
def test_compressed_tensors_may_store_the_zero_points_of_a_symmetric_weight(tmp_path, name, dtype):
    checkpoint = Checkpoint.of(name)
    zero = checkpoint.tensors[".weight_zero_point"] = np.zeros((32, 1), getattr(jnp, dtype))
    assert kind_of(load(checkpoint.save(tmp_path))[WEIGHT]) == KINDS[name]
    zero[5] = 1
    with pytest.raises(ValueError, match="weight_zero_point is not zero"):
        load(checkpoint.save(tmp_path))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e8m0fnu", "uint8"])
def test_fp8_blocks_may_be_partial_and_stacked_with_scales_of_any_type(tmp_path, dtype):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(2, 130, 260)).astype(jnp.float8_e4m3fn)
    exponents = rng.permutation(12).reshape(2, 2, 3) - 6
    scale = (exponents + 127 if dtype == "uint8" else 2.0**exponents).astype(getattr(jnp, dtype))
    settings = Checkpoint.of("fp8_block").settings | {"scale_fmt": "ue8m0"}
    weight = load(Checkpoint(settings, {"": data, "_scale_inv": scale}).save(tmp_path))[LAYER]
    spread = (2.0**exponents).repeat(128, 1).repeat(128, 2)[:, :130, :260]
    assert weight.scale.itemsize == scale.itemsize
    np.testing.assert_array_equal(weight.dequantize(), data.astype(np.float64) * spread)


@pytest.mark.parametrize("suffix", [".weight_scale", ".weight_scale_inv"])
def test_fp8_may_have_one_scale_and_drops_those_of_activations(tmp_path, suffix):
    tensors = Checkpoint.of("modelopt_fp8").tensors
    tensors[suffix] = tensors.pop(".weight_scale")
    assert ".input_scale" in tensors
    others = dict.fromkeys(["attn.k_scale", "attn.v_scale", "logit_scale"], np.float32(2))
    params = load(Checkpoint({"quant_method": "fp8"}, tensors).save(tmp_path, others))
    assert list(params) == ["logit_scale", WEIGHT]
    assert_is_writers(params[WEIGHT], "modelopt_fp8")


@pytest.mark.parametrize(
    ("name", "file", "keys"),
    [
        ("awq", "config.json", ["text_config", "quantization_config"]),
        ("awq", "config.json", ["llm_config", "quantization_config"]),
        ("awq", "config.json", ["language_config", "quantization_config"]),
        ("modelopt_mixed", "hf_quant_config.json", ["quantization"]),
        ("autogptq_zeros", "quant_config.json", []),
        ("ct_int4", "config.json", ["compression_config"]),
        ("modelopt_nvfp4", "config.json", ["quantization_config"]),
        ("modelopt_nvfp4", "hf_quant_config.json", ["quantization"]),
        ("autogptq_zeros", "quantize_config.json", []),
    ],
)
def test_the_settings_are_found_wherever_writers_put_them(tmp_path, name, file, keys):
    checkpoint = Checkpoint.of(name)
    settings = checkpoint.settings
    (checkpoint.save(tmp_path) / "config.json").write_text("{}")
    if file != "config.json":
        settings.pop("quant_method", None)
    for key in reversed(keys):
        settings = {key: settings}
    (tmp_path / file).write_text(json.dumps(settings))
    assert_is_writers(load(tmp_path)[WEIGHT], name)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("awq", "quant_method", "bitsandbytes"),
        ("awq", "quant_method", None),
        ("awq", "bits", 8),
        ("awq", "version", "gemv"),
        ("awq", "backend", "llm-awq"),
        ("awq", "group_size", 48),
        ("gptqmodel_v1", "bits", 3),
        ("gptqmodel_v1", "bits", "4"),
        ("gptqmodel_v1", "group_size", None),
        ("gptqmodel_v1", "group_size", 1024),
        ("gptqmodel_v1", "desc_act", "no"),
        ("gptqmodel_v1", "checkpoint_format", "marlin"),
        ("gptqmodel_v1", "format", "gptq_v2"),
        ("gptqmodel_v1", "dynamic", {"+:(": {}}),
        ("autogptq_zeros", "is_marlin_format", True),
        ("fp8_block", "weight_block_size", [64, 64]),
        ("fp8_block", "weight_scale_semantics", "direct"),
        ("gptqmodel_v1", "rotation", "hadamard"),
        ("gptqmodel_fp8_row", "rotation", "random"),
        ("awq", "adapter", {"name": "lora", "rank": 8}),
        ("gptqmodel_v1", "dynamic", {"+:.*": {"adapter": {"rank": 8}}}),
        ("auto_round_gptq", "rotation_config", {"block_size": 32}),
        ("auto_round_gptq", "packing_format", "auto_round:mlx"),
        ("auto_round_gptq", "data_type", "mx_fp"),
        ("auto_round_gptq", "extra_config", {"q_proj": {"bits": 2}}),
        ("modelopt_mixed", "quantized_layers", {"q_proj": {"quant_algo": "NVFP4_SVD"}}),
        ("modelopt_int4", "has_zero_point", True),
        ("modelopt_nvfp4", "quant_algo", "NVFP4_SVD"),
        ("modelopt_nvfp4", "group_size", 32),
        ("ct_actorder", "format", "marlin-24"),
        ("ct_actorder", "format", "float-quantized"),
        ("ct_int4", "config_groups", []),
        ("ct_int4", "sparsity_config", {"format": "sparse-24-bitmask"}),
        (
            "ct_int4",
            "transform_config",
            {"config_groups": {"u": {"apply": [{"location": "input"}]}}},
        ),
        ("ct_int4", "weights.num_bits", 3),
        ("ct_int4", "weights.group_size", 96),
        ("ct_int4", "weights.strategy", "token"),
        ("ct_nvfp4", "weights.group_size", 32),
        ("ct_fp8_row", "weights.symmetric", False),
        ("ct_fp8_block", "weights.block_structure", [128, 64]),
    ],
)
def test_an_unsupported_setting_is_refused_by_its_key(tmp_path, name, key, value):
    checkpoint = Checkpoint.of(name)
    (checkpoint.weights if "." in key else checkpoint.settings)[key.rpartition(".")[2]] = value
    with pytest.raises(ValueError, match=rf"config\.json, quantization_config\.\S*{key}"):
        load(checkpoint.save(tmp_path))


@pytest.mark.parametrize("name", KINDS)
def test_a_missing_or_misshapen_or_retyped_tensor_is_refused(tmp_path, name):
    original = Checkpoint.of(name)
    for suffix, tensor in original.tensors.items():
        if "input" in suffix:
            continue
        # With a further axis, these codes would be a valid stack that their scales still fit.
        could_stack = name in ("gptqmodel_fp8_row", "modelopt_fp8_row", "modelopt_fp8_experts")
        is_flattened = could_stack and "scale" not in suffix
        misshapen = tensor.ravel() if is_flattened else np.stack([tensor] * 3, -1)
        changes = [misshapen, np.zeros(tensor.shape, np.uint16)]
        damaged = [original.tensors | {suffix: changed} for changed in changes]
        if suffix != ".g_idx" or "reordered" in KINDS[name]:
            damaged.append({key: x for key, x in original.tensors.items() if key != suffix})
        for tensors in damaged:
            with pytest.raises(ValueError, match=LAYER):
                load(Checkpoint(original.settings, tensors).save(tmp_path))


@pytest.mark.parametrize("name", ["awq", "ct_int4", "fp8_block", "gpt_oss"])
@pytest.mark.parametrize("settings", [None, "ct_nvfp4", "gptqmodel_v1_8bit"])
def test_tensors_that_contradict_the_configuration_are_refused(tmp_path, name, settings):
    settings = settings and Checkpoint.of(settings).settings
    with pytest.raises(ValueError, match=LAYER):
        load(Checkpoint(settings, Checkpoint.of(name).tensors).save(tmp_path))


@pytest.mark.parametrize(
    ("name", "suffix", "value", "message"),
    [
        ("autogptq_desc_act", ".g_idx", np.arange(288, dtype=np.int32) % 3, "g_idx must put 288"),
        ("ct_actorder", ".weight_g_idx", np.full(256, -1, np.int32), "g_idx must put 256"),
        ("ct_int4", ".weight_shape", np.array([256, 32]), "weight_packed has shape"),
        ("ct_int4_unpacked", ".weight", np.full((32, 256), 8, np.int8), "do not fit"),
        ("awq", ".weight", np.ones((32, 256), np.float16), "both quantised and unquantised"),
    ],
)
def test_inconsistent_values_are_refused(tmp_path, name, suffix, value, message):
    checkpoint = Checkpoint.of(name)
    checkpoint.tensors[suffix] = value
    with pytest.raises(ValueError, match=message):
        load(checkpoint.save(tmp_path))
