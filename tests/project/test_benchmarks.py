"""The benchmarks import, their command line works, and tiny models race on the CPU."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltgemm as lt
from benchmarks import calibration, kernels, models, steps, training, whole_steps
from benchmarks.__main__ import PARTS, main
from benchmarks.language_models import Gpt2, Llama


def test_the_help_lists_every_part(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["benchmarks", "--help"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert ",".join(PARTS) in capsys.readouterr().out


def test_a_name_that_matches_nothing_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(
        "sys.argv", ["benchmarks", "--only", "races", "steps", "--match=unheard of"]
    )
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "no model, race or step to be run has 'unheard of'" in capsys.readouterr().err


@pytest.fixture
def on_the_cpu(monkeypatch):
    """These models are too small for cuDNN's attention."""
    monkeypatch.setattr("jax.default_backend", lambda: "cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.filterwarnings("ignore:jax_ltgemm.convert converted no product")
def test_whole_steps_are_checked_timed_and_profiled(on_the_cpu, tmp_path):
    case = whole_steps.Case("Tiny", Gpt2(2, 16, 2, 50), (2, 8), (1000,), memory=0.01)
    lines = list(whole_steps.report([case], True, tmp_path))
    rows = [line.split(" | ") for line in lines if line.startswith("| Tiny")]
    assert [row[1] for row in rows] == 2 * ["XLA", "XLA, best policy", *whole_steps.RECIPES]
    assert rows[2][3].endswith("(1000, **missed**)") and rows[2][5].endswith("(0.01, **missed**)")
    assert (tmp_path / "model_kernels.md").exists()


def test_a_wrong_step_is_an_error(on_the_cpu, monkeypatch, tmp_path):
    model = Llama(layers=1, width=8, hidden=8, query_heads=1, key_heads=1, head=8, vocabulary=9)
    losses = {"XLA": model.loss, "fp8_row": lambda *args: 1.2 * model.loss(*args)}
    monkeypatch.setattr(whole_steps, "losses", lambda model: losses)
    with pytest.raises(AssertionError, match="fp8_row at Tiny"):
        list(whole_steps.report([whole_steps.Case("Tiny", model, (1, 4), ())], False, tmp_path))


@pytest.mark.fp8_routes
@pytest.mark.parametrize("case", whole_steps.CASES, ids=lambda case: case.name)
def test_each_model_lowers_for_cuda_at_its_full_width(case):
    model = dataclasses.replace(case.model, layers=2)
    tokens = jax.ShapeDtypeStruct((case.tokens[0], case.tokens[1] + 1), "int32")
    params = jax.eval_shape(model.init, jax.random.key(0), tokens)
    records = lt.explain(jax.grad(whole_steps.losses(model)["fp8_tensor"]), params, tokens)
    in_fp8 = [x.implementation for x in records if x.dtypes[0].startswith("float8")]
    assert len(in_fp8) >= 12 and set(in_fp8) == {"cublaslt"}


def test_a_layer_races_flax_once_its_scales_have_settled(on_the_cpu, monkeypatch):
    """The operands are so large that FP8 would clip them under Flax's first scales."""
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        training, "normal", lambda shape, dtype, _: jnp.asarray(rng.normal(0, 2e3, shape), dtype)
    )
    xla, ours = (functools.partial(models.linear, f) for f in (jnp.dot, lt.linear))
    entries, flax = {"ours": steps.Entry(ours, {})}, steps._FlaxFp8(models.linear)
    step = steps.Step("Tiny", [(32, 16), (16, 48)], xla, entries, flax, tolerance=0.1)
    result = training.run(step, rounds=1, seconds=0, profile=False)
    assert result.errors["ours"] < 0.01 < result.errors[steps.FLAX]
    assert result.peak_bytes["ours"] >= 4 * (32 * 16 + 16 * 48 + 32 * 48)


def test_calibration_is_timed_and_checked(on_the_cpu):
    model = Llama(layers=1, width=32, hidden=32, query_heads=1, key_heads=1, head=32, vocabulary=9)
    cells = calibration.row(2, 3, 64, model).strip("| ").split(" | ")
    assert cells[:2] == ["2", "3 x 64"] and 0 < float(cells[-1]) < 0.9


def test_kernels_are_added_up_by_kind():
    names = {
        "cudnn_generated_fort_native_sdpa_sm90_flash_bprop_wgmma_f16": "Attention",
        "nvjet_tst_128x256_64x4_2x1_v_bz_coopA_NNT": "Products",
        "gemm_fusion_dot_3": "Products",
        "ltgemm_grouped": "Products",
        "ltgemm_cast": "Quantising",
        "loop_dynamic_update_slice_fusion_2": "Stacks and copies",
        "input_reduce_fusion": "Reductions",
        "loop_reduce_precision_fusion": "Other",
    }
    assert {name: kernels.kind_of(name) for name in names} == names
    assert list(kernels.by_kind(dict.fromkeys(names, 1.0)).values()) == [1, 3, 1, 1, 1, 1]
