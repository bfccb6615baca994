"""`quantize_weights(calibration=...)`: better weights of the same structure, and its errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from jax_ltgemm._convert.calibration import calibrate
from jax_ltgemm._quantize import gptq
from tests.support.converted import everything, normal, spec
from tests.support.meshes import EXPLICIT, mesh_of, put
from tests.support.oracle import wide

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

K = 136  # It has a partial group, and more than two of the solver's blocks.
W = normal(K, 8)
quantize = functools.partial(lt.quantize_weights, format="int4", where=everything, progress=False)


def correlated(rows, seed=0):
    """Inputs that vary mostly in a few directions, as a model's do."""
    return normal(rows, 12, seed=seed) @ normal(12, K) + normal(rows, K, deviation=0.3, seed=seed)


def layer(w, x):
    return x @ w


def errors(x, w, frozen):
    """Of each output."""
    return np.linalg.norm(wide(x) @ (wide(frozen.dequantize()) - wide(w)), axis=-2)


def types(tree):
    return jax.tree.structure(tree), [(x.shape, x.dtype) for x in jax.tree.leaves(tree)]


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.mark.parametrize(
    ("format", "group_size", "dtype"),
    [
        ("int4", None, np.float32),
        ("int8", 32, jnp.bfloat16),
        ("int8", None, np.float16),
        ("mxfp4", None, np.float32),
        ("nvfp4", None, jnp.bfloat16),
        ("fp8_block", None, np.float32),
    ],
)
def test_each_format_keeps_its_structure_and_gains_on_other_inputs(format, group_size, dtype):
    w, x, options = W.astype(dtype), correlated(1024), {"format": format, "group_size": group_size}
    nearest = quantize(layer, w, x, **options)
    calibrated = quantize(layer, w, x, calibration=[(x,)], **options)
    assert types(calibrated) == types(nearest)
    unseen = correlated(256, seed=1)
    assert (errors(unseen, w, calibrated) < 0.7 * errors(unseen, w, nearest)).all()


def test_a_sample_that_contracts_another_axis_is_refused():
    def model(w, x, is_transposed):
        return x @ (w.T if is_transposed else w)

    w, x = jnp.ones((32, 32)), jnp.ones((4, 32))
    with pytest.raises(ValueError, match=r"contracts other axes of \[0\] than example_args"):
        quantize(model, w, x, False, format="int4", calibration=[(x, True)])


@pytest.mark.parametrize("x64", [False, True])
def test_strict_promotion_changes_nothing(x64):
    x = correlated(64)
    with jax.enable_x64(x64):
        with jax.numpy_dtype_promotion("strict"):
            strict = quantize(layer, W, x, format="nvfp4", calibration=[(x,)])
        assert_same(strict, quantize(layer, W, x, format="nvfp4", calibration=[(x,)]))


def test_the_solver_gives_what_the_papers_recurrence_gives_in_float64():
    x = wide(correlated(1024))
    factors = jax.jit(gptq.factorize)(gptq.Statistics(np.float32(x.T @ x), np.float32(np.inf)))
    packed = jax.jit(gptq.round_matrix)(W, lt.pack(W), factors)

    h, order = x.T @ x, np.argsort(-np.sum(x**2, 0))
    h = h[np.ix_(order, order)] + 0.01 * h.diagonal().mean() * np.eye(K)
    rest, want, inverse = wide(W)[order], np.empty(W.shape), np.linalg.inv(h)
    for index, row in enumerate(order):
        scale, zero = (wide(leaf)[row // 128] for leaf in (packed.scale, packed.zero_point))
        want[row] = (np.clip(np.round(rest[index] / scale) + zero, 0, 15) - zero) * scale
        column = inverse[:, index] / inverse[index, index]
        rest = rest - np.outer(column, rest[index] - want[row])
        inverse = inverse - np.outer(column, inverse[index])
    np.testing.assert_allclose(packed.dequantize(), want, rtol=1e-6)


def test_degenerate_inputs_are_no_worse_than_nearest_and_none_at_all_give_nearest(monkeypatch):
    x = correlated(64)
    inputs = [0 * x, x * (np.arange(K) % 3 == 0)[None], x[:1].repeat(64, 0), x * 1e15, x * 1e-17]
    inputs, w = np.stack(inputs), np.stack([W, W, W, W * 1e-25, W * 1e25])
    monkeypatch.setattr(calibrate, "batch_size", lambda *_: 4)  # As on a GPU. Two batches overlap.
    nearest, calibrated = (quantize(layer, w, inputs, calibration=x) for x in (None, [(inputs,)]))
    assert_same(calibrated[0], nearest[0])
    ours, theirs = errors(inputs, w, calibrated), errors(inputs, w, nearest)
    assert (ours <= theirs).all() and (ours.sum(1) < theirs.sum(1))[1:].all()
    # On inputs that it never saw, such a weight is still about as good.
    ours, theirs = (errors(np.eye(K), w, each)[1:3] for each in (calibrated, nearest))
    assert (ours < 1.5 * theirs).all()


def test_damping_grows_until_the_matrix_can_be_factorised():
    indefinite = np.float32([[1, 1.5], [1.5, 1]])
    factors = gptq.factorize(gptq.Statistics(indefinite, np.float32(np.inf)))
    np.testing.assert_allclose(factors.feedback, [[0, 0], [0.75, 0]], rtol=1e-6)


def two_layers(params, x):
    def block(x, w):
        return jnp.sqrt(x @ w["up"]) @ w["down"], None

    return lax.scan(block, x, params)[0]


def test_several_passes_give_the_same_weights_and_show_their_progress(monkeypatch, capsys):
    params = {"up": abs(normal(2, 8, 8)), "down": abs(normal(2, 8, 8, seed=1))}
    samples = [(abs(normal(16, 8, seed=seed)),) for seed in range(3)]
    at_once = quantize(two_layers, params, *samples[0], calibration=samples)
    assert not any(capsys.readouterr())
    monkeypatch.setattr(calibrate, "memory_budget", lambda device: 3 * 8 * 8 * 4)
    in_passes = quantize(two_layers, params, *samples[0], calibration=iter(samples), progress=True)
    assert_same(in_passes, at_once)
    shown = capsys.readouterr()
    assert "Calibrating, pass 2 of 2: 100%" in shown.err and "Rounding" in shown.err
    assert not shown.out


def test_a_nan_is_an_error_that_names_the_first_weight_that_meets_it():
    params = {"up": np.ones((2, 4, 4), np.float32), "down": np.ones((2, 4, 4), np.float32)}
    x = np.ones((2, 4), np.float32)
    with pytest.raises(ValueError, match=r"sample 1 .* matrix 0 of \[0\]\['down'\] has a NaN"):
        quantize(two_layers, params, x, calibration=[(x,), (-x,)])


@pytest.mark.cpu
def test_a_sharded_weight_keeps_its_sharding():
    x, mesh = correlated(256), mesh_of(EXPLICIT)
    w, rows = put(mesh, [W, x], [P(None, "y"), P("x")])
    nearest, calibrated = (quantize(layer, w, rows, calibration=c) for c in (None, [(rows,)]))
    for ours, theirs in zip(*map(jax.tree.leaves, (calibrated, nearest)), strict=True):
        assert ours.sharding == theirs.sharding and not ours.is_fully_replicated
    assert (errors(x, W, calibrated) < 0.7 * errors(x, W, nearest)).all()


def test_the_same_call_with_abstract_weights_gives_a_tree_to_restore_into():
    x = correlated(4)
    target = quantize(layer, spec(K, 8, dtype=np.float32), x, calibration=[(x,)])
    assert types(target) == types(quantize(layer, W, x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": 3}, TypeError, "Pass an iterable of tuples"),
        ({"calibration": []}, ValueError, "no samples"),
        ({"calibration": [W.T]}, TypeError, "Sample 0 .* must be a tuple"),
        ({"calibration": [(W.T, W.T)]}, TypeError, "has length 2"),
        ({"calibration": [(spec(8, K),)]}, TypeError, "Pass real arrays"),
        ({"progress": "yes"}, TypeError, "progress"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        quantize(layer, W, W.T, **options)


def test_calibration_under_jit_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda w: quantize(layer, w, W.T, calibration=[(W.T,)]))(W)
