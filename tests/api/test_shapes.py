"""Every shape that jnp.matmul takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltgemm as lt
from tests.support.oracle import (
    BF16,
    E4M3,
    F32,
    I8,
    TRANSPOSES,
    assert_right,
    bias_of,
    check,
    integers,
    jitted,
    operands,
)


@pytest.mark.parametrize("dtype", [BF16, E4M3, I8], ids=str)
@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((9,), (9,)),
        ((9,), (9, 5)),
        ((7, 9), (9,)),
        ((9,), (3, 9, 5)),
        ((3, 7, 9), (9,)),
        ((1, 1), (1, 1)),
        ((7, 1), (1, 5)),
        ((3, 7, 9), (9, 5)),
        ((7, 9), (3, 9, 5)),
        ((3, 1, 9), (3, 9, 1)),
        ((1, 7, 9), (3, 9, 5)),
        ((2, 1, 7, 9), (3, 9, 5)),
        ((2, 3, 7, 9), (3, 9, 5)),
        ((2, 3, 7, 9), (2, 1, 9, 5)),
        ((2, 1, 4, 7, 9), (1, 3, 4, 9, 5)),
    ],
    ids=str,
)
def test_vectors_batches_and_broadcasting(gemm, a, b, dtype):
    bias = bias_of(b[-1] if len(b) > 1 else 1)
    check(gemm, a=integers(a, dtype, seed=1), b=integers(b, dtype), bias=bias, activation="relu")


@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize(("a_batch", "b_batch"), [((3,), ()), ((), (3,)), ((2, 3), (3,))])
def test_batches_in_every_layout(gemm, a_batch, b_batch, transposes):
    arguments = operands(8, 24, 16, BF16, transposes)
    for name, batch in (("a", a_batch), ("b", b_batch)):
        arguments[name] = integers(batch + arguments[name].shape, BF16)
    check(gemm, **arguments, bias=bias_of(24))


@pytest.mark.one_plain_case
@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_misaligned_sizes_that_are_worth_padding(gemm, dtype, transposes):
    arguments = operands(1531, 1533, 1535, dtype, transposes)
    check(gemm, **arguments, bias=bias_of(1533), c=integers((1531, 1533), dtype))


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
@pytest.mark.parametrize(
    ("a", "b"), [((0, 8), (8, 5)), ((4, 8), (8, 0)), ((4, 0), (0, 5)), ((0, 4, 8), (1, 8, 5))]
)
def test_empty_axes(gemm, a, b, dtype):
    arguments = {"a": integers(a, dtype), "b": integers(b, dtype), "bias": bias_of(b[-1]) + 8}
    check(gemm, **arguments, activation="relu", return_amax=True, implementation="cublaslt")


def test_a_batch_of_65536(gemm):
    a, b = integers((65536, 225, 4)), integers((65536, 4, 1))
    np.testing.assert_array_equal(jitted(gemm, a=a, b=b), a @ b)


def test_a_bias_sliced_from_offset_one(gemm):
    arguments, bias = operands(16, 32, 32, BF16), bias_of(33, dtype=BF16)
    out = jax.jit(lambda bias: gemm(**arguments, bias=bias[1:]))(bias)
    assert_right(out, **arguments, bias=bias[1:])


def test_a_scan_over_stacked_layers_of_width_33(gemm):
    x, weights = integers((7, 33), BF16), integers((5, 33, 33), BF16)
    biases = bias_of(5, 33, dtype=BF16)
    _, outs = jax.lax.scan(lambda x, wb: (x, gemm(x, wb[0], bias=wb[1])), x, (weights, biases))
    for out, w, bias in zip(np.asarray(outs), weights, biases, strict=True):
        assert_right(out, a=x, b=w, bias=bias)


@pytest.mark.gpu
def test_a_result_of_more_than_2_to_the_31_elements():
    a, b, bias = integers((65544, 16), BF16), integers((16, 32776), BF16), bias_of(32776)
    out = lt.gemm(a, b, bias=bias, implementation="cublaslt")
    assert out.size > 2**31
    ends = jax.jit(lambda out: jnp.concatenate([out[:4], out[-4:]]))(out)
    assert_right(ends, a=np.concatenate([a[:4], a[-4:]]), b=b, bias=bias)


@pytest.mark.gpu
def test_more_rows_than_int32_holds():
    pattern, b, repeats = integers((1021, 2), BF16), integers((2, 2), BF16) + BF16.type(3), 2103400
    assert 1021 * repeats > 2**31
    out = lt.gemm(jnp.tile(pattern, (repeats, 1)), b, implementation="cublaslt")
    ends = jax.jit(lambda out: jnp.stack([out[:1021], out[-1021:]]))(out)
    assert_right(ends, a=np.stack([pattern, pattern]), b=b)
