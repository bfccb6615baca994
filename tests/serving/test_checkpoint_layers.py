"""A layer's tensors decide how it is read, and nothing that changes its result is passed over."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("safetensors")

import jax_ltgemm as lt
from jax_ltgemm.checkpoints import load
from tests.support.checkpoints import LAYER, Checkpoint, assert_is_writers, writers_values

WEIGHT = f"{LAYER}.weight"
E4M3, E8M0 = jnp.float8_e4m3fn, jnp.float8_e8m0fnu


def random_fp8(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(E4M3)


def powers_of_two(*shape):
    return 2.0 ** np.random.default_rng(1).integers(-6, 6, shape).astype(np.float32)


@pytest.mark.parametrize("key", ["weight_scale_semantics", "weight_scale_method"])
@pytest.mark.parametrize("shape", [(), (128,), (1, 2)])
def test_gptqmodel_divides_by_its_fp8_scales(tmp_path, key, shape):
    value = "inverse" if "semantics" in key else ["tensor", "row", "block"][len(shape)]
    codes, scale = np.full((128, 256), 448, E4M3), np.full(shape, 448, np.float32)
    checkpoint = Checkpoint({"quant_method": "fp8", key: value}, {".weight": codes})
    weight = load(checkpoint.save(tmp_path, {f"{WEIGHT}_scale_inv": scale}))[WEIGHT]
    np.testing.assert_allclose(weight.dequantize(), np.ones((128, 256)), rtol=2**-23)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("fp8_block", {"fmt": "float8_e4m3fn"}),
        ("fp8_block", {"fmt": "e5m2", "expert_dtype": "fp4"}),
        ("fp8_block", {"weight_block_size": None}),
        ("gptqmodel_fp8_row", {"weight_block_size": [128, 128]}),
        ("gptqmodel_v1", {"bits": 8, "group_size": 128, "rotation": None}),
        ("autogptq_desc_act", {"group_size": 32, "desc_act": False}),
        ("autogptq_8bit_row", {"bits": 4, "group_size": 64}),
        ("auto_round_gptq", {"extra_config": {"transformer.adapter": {"bits": 16}}}),
        ("awq", {"group_size": 32}),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_AWQ", "pre_quant_scale": True}),
        ("modelopt_fp8", {"quant_algo": "NVFP4"}),
        ("ct_int4_zeros", {"num_bits": 8, "group_size": 128}),
        ("ct_int8_packed_row", {"strategy": "group", "group_size": 64}),
        ("ct_fp8_block", {"strategy": "channel"}),
    ],
)
def test_tensors_overrule_the_settings(tmp_path, name, changes):
    checkpoint = Checkpoint.of(name)
    (checkpoint.weights if name.startswith("ct_") else checkpoint.settings).update(changes)
    assert_is_writers(load(checkpoint.save(tmp_path))[WEIGHT], name)


@pytest.mark.parametrize(
    ("suffix", "dtype", "block"),
    [
        (".scale", E8M0, (128, 128)),
        (".scale", E8M0, (32, 32)),
        (".scale", np.float32, (128, 128)),
        (".qscale_weight", jnp.bfloat16, (1, 128)),
    ],
)
def test_fp8_layers_lie_beside_mxfp4_experts_as_in_deepseek(way, tmp_path, suffix, dtype, block):
    codes, scale = random_fp8(128, 256), powers_of_two(128 // block[0], 256 // block[1])
    others = {"wq.weight": codes, f"wq{suffix}": scale.astype(dtype)}
    others |= {"q_norm.scale": np.ones(4, np.float32), "q_norm.weight": np.ones(4, np.float32)}
    params = load(Checkpoint.of("deepseek_v4_expert").save(tmp_path, others))
    assert list(params) == [WEIGHT, "q_norm.scale", "q_norm.weight", "wq.weight"]
    want = codes.astype(np.float32) * np.kron(scale, np.ones(block, np.float32))
    found = lt.linear(jnp.eye(256, dtype=jnp.bfloat16), params["wq.weight"].T)
    np.testing.assert_array_equal(found.astype(np.float32), want.T)


def test_fbgemm_scales_the_outputs_of_layers_and_of_square_experts(tmp_path):
    codes, scale = random_fp8(3, 16, 16), powers_of_two(3, 1, 16)
    tensors = {"q.weight": codes[0], "q.weight_scale": scale[0].T}
    tensors |= {"e.gate_up_proj": codes, "e.gate_up_proj_scale": scale}
    tensors |= {"e.down_proj": codes, "e.down_proj_scale": scale.mT}
    settings = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
    params = load(Checkpoint(settings, {}).save(tmp_path, tensors))
    values = codes.astype(np.float32)
    np.testing.assert_array_equal(params.pop("q.weight").dequantize(), values[0] * scale[0].T)
    assert list(params) == ["e.down_proj", "e.gate_up_proj"]
    for experts in params.values():
        np.testing.assert_array_equal(experts.dequantize(), values * scale)


@pytest.mark.parametrize("first", ["ct_int8_zeros", "ct_fp8_row", "ct_int8_packed_row"])
@pytest.mark.parametrize("name", ["ct_int4", "ct_int4_zeros"])
def test_of_overlapping_targets_the_one_that_fits_the_tensors_wins(tmp_path, first, name):
    checkpoint = Checkpoint.of(name)
    groups = checkpoint.settings["config_groups"]
    other = Checkpoint.of(first).settings["config_groups"]["group_0"]
    groups["group_1"] = other | {"targets": ["re:.*"]}
    opposite = checkpoint.weights | {"symmetric": not checkpoint.weights["symmetric"]}
    groups["group_2"] = groups["group_0"] | {"targets": [LAYER], "weights": opposite}
    assert_is_writers(load(checkpoint.save(tmp_path))[WEIGHT], name)


@pytest.mark.parametrize(
    ("layer", "config", "is_transposed"),
    [
        ("model.embed_tokens", {}, True),
        ("transformer.wte", {}, True),
        ("model.tok_emb", {"text_config": {"vocab_size": 64}}, True),
        ("model.tok_embeddings", {}, True),
        ("vision.patch_embedding", {"vocab_size": 1000}, False),
        ("embed_out", {"vocab_size": 32}, False),
        ("model.embed_tokens.projection", {"vocab_size": 64}, False),
        ("h.0.attn.c_proj", {"model_type": "gpt2"}, True),
        ("decoder.h.0.mlp.c_fc", {"decoder": {"model_type": "gpt2"}}, True),
        ("lm_head", {"model_type": "gpt2"}, False),
        ("h.0.attn.c_proj", {"model_type": "gpt_bigcode"}, False),
    ],
)
def test_embeddings_and_conv1d_have_the_unquantised_shape(tmp_path, layer, config, is_transposed):
    name = "gptqmodel_conv1d" if "c_" in layer else "gptqmodel_embedding"
    checkpoint, want = Checkpoint.of(name), writers_values(name)
    Checkpoint(checkpoint.settings, {}).save(tmp_path, checkpoint.named(layer), **config)
    found = load(tmp_path)[f"{layer}.weight"].dequantize(want.dtype)
    np.testing.assert_array_equal(found, want if is_transposed else want.T)


@pytest.mark.parametrize(
    ("name", "is_transposed"), [("gptqmodel_fp8_row", True), ("awq", True), ("ct_int4", False)]
)
def test_only_compressed_tensors_stores_a_conv1d_as_it_is(tmp_path, name, is_transposed):
    checkpoint = Checkpoint.of(name)
    Checkpoint(checkpoint.settings, {}).save(tmp_path, checkpoint.named("c_fc"), model_type="gpt2")
    weight = load(tmp_path)["c_fc.weight"]
    assert_is_writers(weight.T if is_transposed else weight, name)


def load_stacked(folder, settings, experts):
    names = [f"mlp.experts.{i}.w1" for i in range(len(experts))]
    tensors = {name + k: x for name, e in zip(names, experts, strict=True) for k, x in e.items()}
    params = load(Checkpoint(settings, {}).save(folder, tensors))
    return jax.tree.map(lambda *x: jnp.stack(x), *(params[f"{name}.weight"] for name in names))


@pytest.mark.parametrize("is_stated", [True, False])
@pytest.mark.parametrize(
    ("name", "suffix"), [("autogptq_desc_act", ".g_idx"), ("ct_actorder", ".weight_g_idx")]
)
def test_experts_stack_although_one_has_its_groups_in_order(tmp_path, name, suffix, is_stated):
    checkpoint = Checkpoint.of(name)
    if not is_stated:
        checkpoint.settings["desc_act"] = False
        if name == "ct_actorder":
            checkpoint.weights["actorder"] = None
    in_order = checkpoint.tensors | {suffix: np.sort(checkpoint.tensors[suffix])}
    stack = load_stacked(tmp_path, checkpoint.settings, [in_order, checkpoint.tensors])
    assert_is_writers(stack[1], name)
    alone = load(Checkpoint(checkpoint.settings, in_order).save(tmp_path))[WEIGHT]
    np.testing.assert_array_equal(stack[0].dequantize(), alone.dequantize())
    assert (alone.order is not None) == is_stated


@pytest.mark.parametrize("changes", [{"static_groups": True}, {"group_size": -1}])
def test_groups_that_are_always_in_order_get_none(tmp_path, changes):
    checkpoint = Checkpoint.of("autogptq_8bit_row" if "group_size" in changes else "autogptq_zeros")
    checkpoint.settings |= changes | {"desc_act": True}
    assert getattr(load(checkpoint.save(tmp_path))[WEIGHT], "order", None) is None


@pytest.mark.parametrize("name", ["autogptq_desc_act", "autogptq_8bit_row"])
def test_experts_stack_although_one_has_other_zero_points(tmp_path, name):
    checkpoint = Checkpoint.of(name)
    shifted = checkpoint.tensors | {".qzeros": checkpoint.tensors[".qzeros"] - 1}
    stack = load_stacked(tmp_path, checkpoint.settings, [checkpoint.tensors, shifted])
    assert_is_writers(stack[0], name)
    assert (stack[0].zero_point - stack[1].zero_point).max() == 1


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("awq", "model.layers.0.mlp.act.scales"),
        ("awq", "h.0.mlp.gelu_impl.scales"),
        ("awq", "h.0.mlp.activation.scales"),
        ("awq", f"{LAYER}.input_scale"),
        ("gptqmodel_v1", f"{LAYER}.lora_A.weight"),
        ("modelopt_nvfp4", f"{LAYER}.pre_quant_scale"),
        ("modelopt_nvfp4", "lm_head.pre_quant_scale"),
        ("modelopt_nvfp4", f"{LAYER}.svdquant_lora_a"),
        ("modelopt_fp8", f"{LAYER}.weight_scale_2"),
        ("modelopt_fp8_experts", f"{LAYER}_smoothing"),
        ("fp8_block", f"{LAYER}.weight_scale"),
        ("fp8_block", f"{LAYER}.weight_offset"),
        ("ct_fp8_row", f"{LAYER}.weight_g_idx"),
        ("ct_int4", f"{LAYER}.smooth"),
        ("gpt_oss", f"{LAYER}_zeros"),
    ],
)
def test_a_tensor_that_may_change_a_layer_is_refused_by_name(tmp_path, name, tensor):
    with pytest.raises(ValueError, match=tensor):
        load(Checkpoint.of(name).save(tmp_path, {tensor: np.full(256, 2, np.float32)}))


@pytest.mark.parametrize("tensor", ["model.layers.0.mlp.act.scales", f"{LAYER}.pre_quant_scale"])
def test_factors_of_one_change_nothing(tmp_path, tensor):
    params = load(Checkpoint.of("awq").save(tmp_path, {tensor: np.ones(256, np.float16)}))
    assert list(params) == [WEIGHT]
    assert_is_writers(params[WEIGHT], "awq")


def test_a_scalar_of_the_model_is_not_taken_for_the_scale_of_an_activation(tmp_path):
    tensors = dict.fromkeys(["block.output_scale", "head.input_scale"], np.float32(2))
    tensors["head.weight"] = np.ones((4, 4), np.float32)
    params = load(Checkpoint.of("modelopt_fp8").save(tmp_path, tensors))
    assert list(params) == ["block.output_scale", "head.weight", WEIGHT]


def test_biases_and_neighbours_of_similar_names_stay_arrays(tmp_path):
    names = [f"{LAYER}.bias", f"{LAYER}_2.weight", "e.up_proj_bias", "attn.q_scale", "attn.v_bias"]
    tensors = dict.fromkeys(names, np.ones(32, np.float32))
    tensors |= Checkpoint.of("modelopt_fp8_experts").named("e.up_proj")
    params = load(Checkpoint.of("modelopt_fp8").save(tmp_path, tensors))
    assert set(params) == {*names, WEIGHT, "e.up_proj"}


@pytest.mark.parametrize("settings", [None, {"quant_method": "fp8"}])
@pytest.mark.parametrize(
    ("codes", "scale"),
    [
        (WEIGHT, f"{LAYER}.scale_weight"),
        (WEIGHT, f"{LAYER}.SCB"),
        (WEIGHT, "scales.0"),
        (f"{LAYER}.w1", f"{LAYER}.w1_sf"),
        (f"{LAYER}.w1", f"{LAYER}.scale_w1"),
    ],
)
def test_fp8_codes_never_come_without_their_scales(tmp_path, settings, codes, scale):
    tensors = {codes: random_fp8(4, 4), scale: np.float32(2)}
    with pytest.raises(ValueError, match=codes):
        load(Checkpoint(settings, {}).save(tmp_path, tensors))


def test_a_model_that_was_only_cast_to_fp8_loads_as_arrays(tmp_path):
    tensors = {".weight": random_fp8(4, 4), ".bias": random_fp8(4)}
    weight = load(Checkpoint(None, tensors).save(tmp_path))[WEIGHT]
    np.testing.assert_array_equal(weight, tensors[".weight"], strict=True)


def test_a_second_file_of_settings_is_applied_or_refused(tmp_path):
    checkpoint, path = Checkpoint.of("gptqmodel_v2"), tmp_path / "quantize_config.json"
    whole = dict(checkpoint.settings)
    del checkpoint.settings["format"], checkpoint.settings["checkpoint_format"]
    path.write_text(json.dumps(whole))
    assert_is_writers(load(checkpoint.save(tmp_path))[WEIGHT], "gptqmodel_v2")
    path.write_text(json.dumps(whole | {"rotation": "random"}))
    with pytest.raises(ValueError, match=r'quantize_config\.json, rotation is "random"'):
        load(tmp_path)
    path.write_text(json.dumps(whole))
    checkpoint.settings["format"] = "gptq"
    with pytest.raises(ValueError, match=r"format is .*quantize_config\.json has another value"):
        load(checkpoint.save(tmp_path))


def test_early_awq_folders_have_only_quant_config_json(tmp_path):
    Checkpoint(None, Checkpoint.of("awq").tensors).save(tmp_path)
    settings = {"zero_point": True, "q_group_size": 128, "w_bit": 4, "version": "GEMM"}
    (tmp_path / "quant_config.json").write_text(json.dumps(settings))
    assert_is_writers(load(tmp_path)[WEIGHT], "awq")
