"""Bias, activations, out_scale, amax and the final cast."""

import functools
import math

import jax
import numpy as np
import pytest

from tests.support.oracle import (
    BF16,
    C64,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    assert_right,
    bias_of,
    check,
    distinct,
    gelu,
    integers,
    jitted,
    operands,
    wide,
)


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("activation", [None, "relu", "gelu", "silu"])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"),
    [
        *[(dtype, dtype) for dtype in (F64, F32, BF16, F16)],
        *[(BF16, F32), (I8, F32), (E4M3, BF16), (E4M3, F32), (E4M3, E4M3)],
    ],
    ids=str,
)
def test_bias_and_activation(gemm, x64, dtype, out_dtype, activation, with_bias):
    bias = bias_of(48, dtype=BF16) if with_bias else None
    arguments = operands(24, 48, 64, dtype) | {"c": integers((24, 48), I8), "alpha": 0.125}
    check(gemm, **arguments, bias=bias, activation=activation, out_dtype=out_dtype)


def test_complex_bias_and_amax(gemm):
    check(gemm, **operands(8, 24, 16, C64), bias=integers((24,), C64), return_amax=True)


@pytest.mark.parametrize("dtype", [F32, BF16, F16, E4M3], ids=str)
@pytest.mark.parametrize("activation", ["gelu", jax.nn.gelu, "erf"])
def test_gelu_has_the_tanh_form_and_an_erf_function_keeps_its_own(gemm, dtype, activation):
    x = np.linspace(-6, 6, 64 * 64).reshape(64, 64).astype(dtype)
    want = gelu(wide(x))
    if activation == "erf":
        activation = functools.partial(jax.nn.gelu, approximate=False)
        want = wide(x) / 2 * (1 + np.vectorize(math.erf)(wide(x) / math.sqrt(2)))
    identity = np.eye(64).astype(dtype)
    out = gemm(x, identity, activation=activation, out_dtype=F32, precision="highest")
    np.testing.assert_allclose(out, want, rtol=0, atol=2e-5)  # The forms differ by 4.7e-4.


def test_a_function_runs_before_out_scale_and_may_close_over_traced_values(gemm):
    arguments = operands(24, 40, 32, BF16) | {"bias": bias_of(40), "return_amax": True}

    @jax.jit
    def layer(shift, out_scale):
        return gemm(**arguments, activation=lambda z: z * z + shift, out_scale=out_scale)

    out, amax = layer(3.0, 0.25)
    assert out.dtype == BF16
    assert_right((out, amax), **arguments, activation=lambda z: z * z + 3, out_scale=0.25)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
@pytest.mark.parametrize("dtype", [F64, F32, BF16, E4M3], ids=str)
def test_nan_passes_through_activations(gemm, x64, dtype, activation):
    arguments = operands(16, 32, 32, dtype)
    arguments["a"][3, 5] = np.nan
    is_nan = np.isnan(wide(gemm(**arguments, activation=activation)))
    assert is_nan[3].all() and is_nan.sum() == 32


@pytest.mark.parametrize("number", [float, lambda x: np.asarray(x, F32)], ids=["host", "device"])
@pytest.mark.parametrize("extra", ["none", "c", "bias"])
@pytest.mark.parametrize(
    ("dtype", "out_dtype"), [(E4M3, E4M3), (E4M3, BF16), (BF16, BF16)], ids=str
)
def test_an_out_scale_of_a_half_gives_exactly_half(gemm, dtype, out_dtype, extra, number):
    extras = {"c": integers((24, 48), BF16), "bias": bias_of(48)}
    arguments = operands(24, 48, 64, dtype) | {k: v for k, v in extras.items() if k == extra}
    whole = check(gemm, **arguments, out_dtype=out_dtype, out_scale=number(1))
    half = check(gemm, **arguments, out_dtype=out_dtype, out_scale=number(0.5))
    np.testing.assert_array_equal(wide(half), wide(whole) / 2)


@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "k"),
    [(BF16, BF16, 64), (E4M3, BF16, 64), (E4M3, E4M3, 64), (E4M3, E4M3, 32768)],
    ids=str,
)
def test_amax_is_taken_before_out_scale_and_rounding(gemm, dtype, out_dtype, k, activation):
    scales = {"a_scale": distinct(()), "alpha": distinct(()) * np.ones(1, F32), "out_scale": 0.25}
    arguments = operands(17, 33, k, dtype) | scales | {"bias": bias_of(33)}
    check(gemm, **arguments, activation=activation, out_dtype=out_dtype, return_amax=True)


def test_amax_does_not_remember_an_earlier_call(gemm):
    arguments = operands(32, 32, 32, E4M3) | {"out_dtype": E4M3, "return_amax": True}
    function = jax.jit(lambda scale: gemm(**arguments, a_scale=scale))
    for scale in (8.0, 4.0, 2.0, 1.0):
        assert_right(function(scale), **arguments, a_scale=scale)


@pytest.mark.parametrize("out_dtype", [BF16, E4M3], ids=str)
def test_amax_shows_a_nan(gemm, out_dtype):
    arguments = operands(144, 160, 32, E4M3)
    arguments["a"][3, 5] = np.nan
    assert np.isnan(gemm(**arguments, out_dtype=out_dtype, return_amax=True)[1])


@pytest.mark.parametrize("out_dtype", [F32, BF16], ids=str)
def test_a_float32_bias_is_rounded_no_further_than_to_the_result_type(gemm, out_dtype):
    a, b, bias = np.zeros((16, 32), E4M3), integers((32, 48), E4M3), distinct((48,))
    out = gemm(a, b, bias=bias, out_dtype=out_dtype)
    np.testing.assert_array_equal(out, np.tile(bias.astype(out_dtype), (16, 1)))


def test_a_float16_c_does_not_narrow_the_bias_of_an_fp8_result(gemm):
    arguments = operands(16, 32, 32, E4M3) | {"c": integers((16, 32), F16), "out_scale": 2**-10}
    check(gemm, **arguments, bias=bias_of(32) * 2**15, out_dtype=E4M3, return_amax=True)


@pytest.mark.parametrize("dtype", [F32, E4M3], ids=str)
@pytest.mark.parametrize(
    ("out_dtype", "values", "want"),
    [
        (E4M3, [448, 464, 1000, 3e10, -1000, np.nan], [448, 448, 448, 448, -448, np.nan]),
        (E4M3, [17, 19, 17.001, 2**-10, 1.001 * 2**-10], [16, 20, 18, 0, 2**-9]),
        (E5M2, [57344, 61440, 3e10, -np.inf, np.nan], [57344, 57344, 57344, -57344, np.nan]),
        (I8, [0.5, 1.5, 2.5, -2.5, 127.5, 3e10, -128.6], [0, 2, 2, -2, 127, 127, -128]),
    ],
)
def test_narrow_casts_round_to_even_and_saturate(gemm, dtype, out_dtype, values, want):
    a = np.eye(16).astype(dtype)
    b = np.eye(16).astype(E5M2 if (dtype, out_dtype) == (E4M3, E5M2) else dtype)
    function = jax.jit(lambda scale: gemm(a, b, a_scale=scale, out_dtype=out_dtype))
    np.testing.assert_array_equal([wide(function(F32.type(v)))[0, 0] for v in values], want)


@pytest.mark.parametrize("activation", ["relu", "gelu"])
def test_a_row_of_zeros_gives_the_activation_of_the_bias(gemm, activation):
    arguments = operands(16, 32, 32, E4M3) | {"a_scale": distinct((16, 1)), "bias": bias_of(32)}
    arguments["a"][2], arguments["a_scale"][5] = 0, 0
    out = jitted(gemm, **arguments, activation=activation)
    assert_right(out, **arguments, activation=activation)
    np.testing.assert_array_equal(wide(out)[2], wide(out)[5])


@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_misaligned_rows_are_rounded_once(gemm, dtype, activation):
    arguments = operands(47, 29, 1027, dtype) | {"c": integers((47, 29), dtype), "alpha": 0.375}
    arguments["a"] = np.stack([arguments["a"], -arguments["a"]])
    check(gemm, **arguments, bias=bias_of(29, dtype=dtype), activation=activation)


@pytest.mark.parametrize("m", [1, 19, 128])
@pytest.mark.parametrize("activation", [None, "relu", "gelu"])
def test_the_amax_may_be_smaller_than_the_bias(gemm, m, activation):
    """cuBLASLt's own amax also counts the rows of a tile past the result, which hold the bias."""
    a, b, bias = np.ones((m, 16), E4M3), -np.ones((16, 16), E4M3), np.full(16, 20, BF16)
    check(gemm, a=a, b=b, bias=bias, activation=activation, out_dtype=E4M3, return_amax=True)
