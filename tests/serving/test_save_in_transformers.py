"""transformers, as an independent reader of what `checkpoints.save` writes.

It needs packages that the `test` extra lacks. CONTRIBUTING.md says how to run it.
"""

import functools

import jax
import numpy as np
import pytest

pytest.importorskip("compressed_tensors")  # It brings PyTorch and transformers.

import torch
import transformers

import llama
from jax_ltgemm.checkpoints import load, save
from tests.support.savable import FP8_GROUPS, KINDS, random_llama, values_of

TOKENS = np.array([[3, 14, 15, 9, 26, 5, 3, 5, 8, 9, 7, 9]])


def check(params, config, folder, dtype="float32", **options):
    save(params, folder, config=config, progress=False, **options)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, dtype), output_loading_info=True
    )
    assert not any(report.values()), report
    with torch.no_grad():  # This also widens the weights.
        logits = model(torch.tensor(TOKENS)).logits.float().numpy()

    arrays, theirs = {name: values_of(x) for name, x in params.items()}, model.state_dict()
    # In bfloat16 it rounds the scale, NVFP4's quotient of scales, and the weight.
    rtol, error = (0, 1e-5) if dtype == "float32" else (3 * 2**-8, 0.03)
    for name, want in arrays.items():
        np.testing.assert_allclose(theirs[name].float().numpy(), want, rtol=rtol, err_msg=name)
    forward = functools.partial(llama.forward, config=llama.read_config(folder, "float32"))
    with jax.default_matmul_precision("highest"):
        want = jax.jit(forward)(arrays, TOKENS)
    assert np.linalg.norm(logits - want) < error * np.linalg.norm(want)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_weight(kind, tmp_path):
    # compressed-tensors widens 4-bit floats only to bfloat16.
    dtype = "bfloat16" if "fp4" in kind else "float32"
    check(*random_llama([KINDS[kind]], width=160, hidden=576), tmp_path, dtype)


def test_whole_groups_and_blocks(tmp_path):
    kinds = [FP8_GROUPS, KINDS["fp8_blocks"], KINDS["uint4"]]
    check(*random_llama(kinds, width=128, hidden=256), tmp_path)


def test_all_kinds_in_several_files(tmp_path):
    check(*random_llama(list(KINDS.values())), tmp_path, "bfloat16", max_shard_bytes=10_000)


def test_a_quantised_head_beside_a_plain_layer(tmp_path):
    params, config = random_llama([KINDS["uint4"]], tie_word_embeddings=False)
    params["lm_head.weight"] = KINDS["uint4"](np.random.default_rng(1), 32, 32)
    plain = "model.layers.0.mlp.down_proj.weight"
    check(params | {plain: values_of(params[plain])}, config, tmp_path)


def test_a_model_with_whole_and_partial_groups_can_be_widened_as_it_is_opened(tmp_path):
    params, config = random_llama([KINDS["uint4"]], width=192, hidden=256)
    save(params, tmp_path, config=config, progress=False)
    widened = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, quantization_config=widened
    ).state_dict()
    for name, weight in params.items():
        np.testing.assert_array_equal(theirs[name], values_of(weight))


@pytest.mark.parametrize("architecture", ["experts", "vision"])
def test_models_whose_modules_transformers_renames(architecture, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 32, "num_hidden_layers": 1, "num_key_value_heads": 2}
    if architecture == "experts":
        auto, config = transformers.AutoModelForCausalLM, transformers.Qwen3MoeConfig
        config = config(**text, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=32)
    else:
        auto, config = transformers.AutoModelForImageTextToText, transformers.LlavaConfig
        config = config(text_config=text, vision_config=sizes | {"num_hidden_layers": 2})
    auto.from_config(config).save_pretrained(tmp_path / "original")
    params, rng = load(tmp_path / "original", progress=False), np.random.default_rng(0)
    for name in [name for name in params if name.endswith("proj.weight")]:
        params[name] = KINDS["int4" if "experts" in name else "fp8_rows"](rng, *params[name].shape)

    def logits_of(params, folder):
        save(params, folder, config=config.to_dict(), progress=False)
        model, report = auto.from_pretrained(folder, output_loading_info=True)
        assert not any(report.values()), report
        return model(torch.tensor(TOKENS)).logits.detach().numpy()

    want = logits_of({name: values_of(x) for name, x in params.items()}, tmp_path / "plain")
    error = logits_of(params, tmp_path / "small") - want
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(
        want
    )  # Experts widen to their scales' type.


def test_no_quantised_weight(tmp_path):
    params, config = random_llama([KINDS["int4"]])
    check({name: values_of(x) for name, x in params.items()}, config, tmp_path)


def test_the_weights_without_config_json_are_no_checkpoint(tmp_path):
    """A save that is killed between its last two steps leaves this."""
    params, config = random_llama([KINDS["fp8_rows"]])
    save(params, tmp_path, config=config, progress=False)
    (tmp_path / "config.json").unlink()
    with pytest.raises((OSError, ValueError), match=r"config\.json"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
