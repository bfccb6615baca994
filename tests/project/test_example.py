"""The examples, at a size that a CPU trains in a moment."""

import re

import jax
import numpy as np
import pytest

from examples import experts, transformer
from jax_ltgemm.linen import substitute
from tests.support.lowered import lower

SMALL = ["--steps=30", "--layers=1", "--width=32", "--heads=2", "--batch=4", "--length=16"]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(
    ("recipe", "differences"), [([], (0, 1e-3)), (["--recipe=fp8_row"], (1e-3, 0.05))], ids=str
)
def test_both_models_learn_alike(capsys, tmp_path, recipe, differences):
    transformer.main([*SMALL, *recipe, f"--plot={tmp_path / 'loss.png'}"])
    printed = capsys.readouterr().out
    curves = np.array(re.findall(r"^ *\d+ +([\d.]+) +([\d.]+)$", printed, re.MULTILINE), float)
    assert curves.shape == (11, 2) and (curves[-1] < curves[0] - 0.5).all()
    assert differences[0] <= float(re.findall(r"steps: (\S+)\n", printed)[-1]) < differences[1]
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_added_line_moves_every_layer_and_its_gradients():
    tokens = transformer.make_batches(1, 4, 16)[0]
    model = transformer.Transformer(layers=1, width=32, heads=2, dtype="bfloat16")
    state = jax.eval_shape(transformer.initializer(model, 16, 30), 0)
    assert not lower(transformer.train_step, state, tokens).calls
    text = lower(substitute()(transformer.train_step), state, tokens).text
    # Seven layers and attention's two products, each with two more for its gradients.
    assert (text.count("@ltgemm_matmul"), text.count("stablehlo.dot_general")) == (21, 6)


def test_the_ratio_is_stock_time_over_ours(capsys, monkeypatch):
    clock = [0]

    def taking(seconds):
        def step(state, tokens):
            clock[0] += seconds
            return state, 0.0

        return step

    monkeypatch.setattr(transformer.time, "perf_counter", lambda: clock[0])
    transformer.compare_times({"stock": taking(3), "ours": taking(2)}, None, np.zeros((30, 1)))
    assert "stock time over ours: 1.500" in capsys.readouterr().out


def test_the_mixture_of_experts_learns_with_and_without_fp8(capsys, tmp_path):
    sizes = ["--steps=30", "--width=16", "--experts=4", "--batch=4", "--length=16"]
    experts.main([*sizes, f"--plot={tmp_path / 'loss.png'}"])
    losses = np.array(re.findall(r"from (\S+) to (\S+)", capsys.readouterr().out), float)
    assert losses.shape == (2, 2) and (losses[:, 1] < losses[:, 0] - 0.5).all()
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
