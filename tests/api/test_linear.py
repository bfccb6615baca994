"""`linear` and `mlp`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads

import jax_ltgemm as lt
from jax_ltgemm._backends import devices
from jax_ltgemm._backends.cublaslt import call as cublaslt_call
from tests.support.derivatives import (
    assert_close,
    assert_same_function,
    with_gradients,
    with_tangent,
)
from tests.support.lowered import lower, spec
from tests.support.oracle import (
    BF16,
    F16,
    F32,
    assert_right,
    bias_of,
    gelu,
    gelu_derivative,
    integers,
    normal,
    wide,
)

pytestmark = pytest.mark.one_plain_case


@pytest.fixture
def mlp(gemm):
    return functools.partial(lt.mlp, **gemm.keywords, precision="highest")


def plain_mlp(x, w1, b1, w2, b2, activation=jax.nn.gelu):
    return activation(x @ w1 + (0 if b1 is None else b1)) @ w2 + (0 if b2 is None else b2)


def weights(dtype=F32, hidden=32, rows=(2, 6), width=16):
    shapes = (*rows, width), (width, hidden), (hidden,), (hidden, 8), (8,)
    return [(normal(shape) / 3).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("rows", [(), (5,), (2, 3, 4)], ids=str)
def test_linear(gemm, rows):
    x, w, bias = integers((*rows, 16), BF16), integers((16, 24), BF16), bias_of(24)
    out = lt.linear(x, w, bias, activation="relu", out_dtype=F32, **gemm.keywords)
    assert out.dtype == F32
    assert_right(out, a=x, b=w, bias=bias, activation="relu")


@pytest.mark.parametrize("hidden", [32, 20, 33])
@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=str)
def test_mlp_and_its_gradients(mlp, dtype, hidden):
    assert_same_function(with_gradients(mlp), with_gradients(plain_mlp), *weights(dtype, hidden))


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.silu])
def test_other_activations_and_no_biases(mlp, activation):
    x, w1, _, w2, _ = weights()
    ours, theirs = (functools.partial(each, activation=activation) for each in (mlp, plain_mlp))
    assert_same_function(with_gradients(ours), with_gradients(theirs), x, w1, None, w2, None)


def loss_of(function):
    return lambda *args: jnp.sum(function(*args) ** 2)


ONLY_X = (0, None, None, None, None)
TRANSFORMS = {
    "jvp": with_tangent,
    "input only": lambda f: jax.grad(loss_of(f), 0),
    "first bias only": lambda f: jax.grad(loss_of(f), 2),
    "second layer only": lambda f: jax.grad(loss_of(f), (3, 4)),
    "hessian": lambda f: jax.hessian(loss_of(f), (2, 3)),
    "grad of grad": lambda f: with_gradients(jax.grad(loss_of(f), 1)),
    "grad of jvp": lambda f: with_gradients(lambda *args: with_tangent(f)(*args)[1]),
    "grad of vmap": lambda f: with_gradients(jax.vmap(f, ONLY_X)),
    "vmap of grad": lambda f: jax.vmap(with_gradients(f), ONLY_X),
    "mapped bias": lambda f: with_gradients(
        lambda x, w1, b1, *rest: jax.vmap(lambda b1: f(x, w1, b1, *rest))(jnp.stack([b1, -b1]))
    ),
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_mlp_under_transformations(mlp, name):
    transform = TRANSFORMS[name]
    assert_same_function(transform(mlp), transform(plain_mlp), *weights(hidden=8), roundings=8)


def test_mlp_against_finite_differences(mlp):
    check_grads(jax.jit(mlp), jax.device_put(weights(hidden=8, rows=(3,), width=4)), order=2)


@pytest.mark.parametrize("mapped", [False, True])
def test_mlp_fuses_gelu_in_both_passes(mapped):
    function = jax.vmap(lt.mlp, ONLY_X) if mapped else lt.mlp
    lowered = lower(with_gradients(function), *weights(BF16, 256, (4, 64), 128))
    epilogues = sorted(call.epilogue for call in lowered.calls)
    assert epilogues == ["bias", "default", "default", "default", "dgelu", "gelu_aux_bias"]
    assert not lowered.ops & {"tanh", "transpose"}


def test_inference_saves_nothing():
    lowered = lower(lt.mlp, *weights(BF16))
    assert [call.epilogue for call in lowered.calls] == ["gelu_bias", "bias"]


def test_the_gradient_keeps_the_precision_that_the_product_was_traced_with():
    @jax.jit
    def function(*args):
        with jax.default_matmul_precision("highest"):
            return lt.mlp(*args)

    assert {call.compute for call in lower(with_gradients(function), *weights()).calls} == {"32F"}


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(16, 64, 4096), (1000, 776, 136), (2048, 3072, 768)], ids=str)
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
def test_every_algorithm_of_the_gelu_epilogues(dtype, sizes):
    m, hidden, k = sizes
    x, w = integers((m, k), dtype), (integers((k, hidden)) / 32).astype(dtype)
    bias, preactivation = bias_of(1, hidden, dtype=dtype), normal((m, hidden), dtype)
    product = x.astype(F32) @ w.astype(F32)
    z = wide(product) + wide(bias)
    buffers = jax.device_put({"x": x, "w": w, "bias": bias, "aux": preactivation})
    wanted = {
        "gelu_aux_bias": {"d": gelu(z), "aux": z},
        "dgelu": {"d": product * gelu_derivative(wide(preactivation))},
    }

    lowered = lower(with_gradients(lt.mlp), x, w, bias[0], w.T, None)
    calls = [call for call in lowered.calls if call.epilogue in wanted]
    assert len(calls) == (1 if dtype == F32 else 2)  # In float32, the derivative is left to XLA.
    for call in calls:
        want = wanted[call.epilogue]
        arrays = buffers | {"w": buffers["w"].T if call.w_transposed else buffers["w"]}
        for index in range(len(devices.current_device().query_workspaces(call))):
            picked = dataclasses.replace(call, tuning=lt.Tuning(algorithm=index))
            got = jax.jit(functools.partial(cublaslt_call.launch, picked))(arrays)
            assert_close({name: got[name] for name in want}, want, roundings=2)


@pytest.mark.parametrize(
    ("index", "bad", "error", "message"),
    [
        (0, spec((), F32), ValueError, r"x has shape \(\) and w1 has shape \(16, 32\)"),
        (1, spec((2, 16, 32), F32), ValueError, r"w1 has shape \(2, 16, 32\).*use einsum"),
        (2, spec((1, 32), F32), ValueError, r"b1 has shape \(1, 32\), but needs shape \(32,\)"),
        (3, spec((8, 32), F32), ValueError, r"x @ w1 has shape \(2, 6, 32\) and w2 has shape"),
        (3, spec((32, 8), np.int32), TypeError, "w2 has type int32"),
    ],
)
def test_errors_name_the_argument(index, bad, error, message):
    args = weights()
    args[index] = bad
    with pytest.raises(error, match=message):
        jax.eval_shape(lt.mlp, *args)
