"""alpha * a @ b + beta * c, for every type, layout and precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.oracle import (
    BF16,
    C64,
    C128,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I32,
    TRANSPOSES,
    assert_right,
    check,
    integers,
    jitted,
    normal,
    operands,
    wide,
)

WIDE_TYPES = [F64, F32, BF16, F16, C64, C128]
Preset = lax.DotAlgorithmPreset


def relative_error(got, want):
    return np.linalg.norm(wide(got) - want) / np.linalg.norm(want)


@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("dtype", WIDE_TYPES, ids=str)
def test_every_type_in_every_layout(gemm, x64, dtype, transposes):
    c = integers((24, 40), dtype, seed=3)
    out = check(gemm, **operands(24, 40, 56, dtype, transposes), c=c, alpha=0.5, beta=-2)
    assert out.dtype == dtype


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_agrees_with_jnp_dot_on_random_data(gemm, dtype):
    a, b = normal((64, 96), dtype), normal((96, 80), dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        want = wide(jnp.dot(a, b))
    out = gemm(a, b, precision="highest")
    assert out.dtype == dtype
    assert relative_error(out, want) < (1e-6 if dtype == F32 else 1e-3)


def test_column_major_operands_and_result(gemm):
    a, b = np.asfortranarray(integers((24, 56))), np.asfortranarray(integers((56, 40)))
    # The memory of a column-major matrix is that of its transpose in row-major order.
    a_memory, b_memory = a.ravel("K").reshape(56, 24), b.ravel("K").reshape(40, 56)
    row_major = gemm(a_memory, b_memory, transpose_a=True, transpose_b=True)
    np.testing.assert_array_equal(row_major, a @ b)
    column_major = gemm(b_memory, a_memory)
    np.testing.assert_array_equal(np.ravel(column_major), (a @ b).ravel("F"))


@pytest.mark.parametrize("traced", [("alpha",), ("beta",), ("alpha", "beta")])
@pytest.mark.parametrize("dtype", [*WIDE_TYPES, E4M3], ids=str)
def test_scalars_on_the_device(gemm, x64, dtype, traced):
    scalars = {"alpha": 0.1 - 2j, "beta": 3 + 0.7j}
    scalars = {name: z if dtype in (C64, C128) else z.real for name, z in scalars.items()}
    scalars |= {name: np.asarray(scalars[name]) for name in traced}
    c = integers((24, 40), BF16 if dtype == E4M3 else dtype)
    check(gemm, **operands(24, 40, 64, dtype), c=c, **scalars)


def test_a_new_scalar_neither_recompiles_nor_reaches_the_host(gemm):
    arguments = jax.device_put({"a": integers((16, 32)), "b": integers((32, 24))})
    function = jax.jit(lambda arguments, alpha: gemm(**arguments, alpha=alpha))
    compiled = function.lower(arguments, jnp.float32(1)).compile()
    for alpha in map(jnp.float32, (2, -0.25, 3)):
        assert_right(compiled(arguments, alpha), **arguments, alpha=alpha)


@pytest.mark.parametrize("dtype", WIDE_TYPES, ids=str)
def test_a_traced_alpha_without_c_ignores_what_the_result_buffer_held(gemm, x64, dtype):
    arguments = operands(128, 128, 64, dtype) | {"alpha": np.asarray(0.5)}
    arrays = {name: arguments[name] for name in ("a", "b", "alpha")}
    # The donated buffer becomes the result's.
    function = jax.jit(lambda _, kw: gemm(**kw), donate_argnums=0, keep_unused=True)
    assert_right(function(jnp.full((128, 128), np.nan, dtype), arrays), **arguments)


def test_alpha_reaches_the_product_only(gemm):
    bias = 100 + np.arange(15, dtype=F32) / 7
    check(gemm, **operands(100, 15, 32), alpha=0.1, bias=bias)


@pytest.mark.parametrize("beta", [0, np.zeros((), F32)], ids=["host", "device"])
def test_a_beta_of_zero_hides_nan_in_c(gemm, beta):
    arguments = operands(16, 24, 32)
    assert_right(gemm(**arguments, c=np.full((16, 24), np.nan, F32), beta=beta), **arguments)


@pytest.mark.parametrize("shape", [(), (40,), (24, 1), (24, 40), (3, 1, 40), (3, 24, 40)])
def test_c_broadcasts(gemm, shape):
    a, b = integers((3, 24, 32), BF16), integers((3, 32, 40), BF16)
    check(gemm, a=a, b=b, c=integers(shape, BF16) + BF16.type(3), beta=0.5)


def test_a_wide_c_is_not_rounded_first_and_does_not_widen_the_result(gemm):
    arguments = operands(24, 40, 512, BF16)
    c = (normal((24, 40)) / 100 - wide(arguments["a"]) @ wide(arguments["b"])).astype(F32)
    assert check(gemm, **arguments, c=c).dtype == BF16


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_a_broadcast_c_is_added_once(gemm, dtype):
    # It is tuned here, and in float32 runs in place.
    check(gemm, **operands(264, 144, 72, dtype), c=integers((264, 1), dtype))


def test_a_donated_c_is_added_once(gemm):
    arguments = operands(264, 136, 72, BF16)  # No other test has this shape, so it is tuned here.
    c = integers((264, 136), BF16)
    function = jax.jit(lambda c: gemm(**arguments, c=c), donate_argnums=0)
    assert_right(function(jnp.array(c)), **arguments, c=c)


@pytest.mark.parametrize(
    ("a", "b", "want"),
    [(BF16, F32, F32), (F16, BF16, F32), (F32, C64, C64), (F64, C64, C128), (F16, F64, F64)],
    ids=str,
)
def test_mixed_types_promote_as_in_matmul(gemm, x64, a, b, want):
    assert check(gemm, **operands(8, 24, 16, a, b_dtype=b)).dtype == want


def test_a_weakly_typed_operand_yields(gemm):
    assert gemm(jnp.full((4, 8), 2.0), integers((8, 4), BF16)).dtype == BF16


@pytest.mark.parametrize("out_dtype", [F64, F32, BF16, F16, C64, E4M3, E5M2, I8, I32], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16, E4M3, I8], ids=str)
def test_every_result_type(gemm, x64, dtype, out_dtype):
    out = check(gemm, **operands(24, 48, 64, dtype), alpha=4.25, out_dtype=out_dtype)
    assert out.dtype == out_dtype


# The least and the most relative error that each request may have on float32 operands.
@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [
        (None, 0, 5e-4),
        ("highest", 0, 5e-7),
        ("float32", 0, 5e-7),
        (("default", "highest"), 0, 5e-7),
        (lax.Precision.HIGH, 0, 5e-4),
        (Preset.DEFAULT, 0, 5e-4),
        ("F32_F32_F32", 0, 5e-7),
        (Preset.F64_F64_F64, 0, 4e-8),
        (Preset.TF32_TF32_F32, 0, 5e-4),
        (Preset.TF32_TF32_F32_X3, 0, 5e-7),
        (Preset.F16_F16_F16, 3.2e-4, 3e-3),
        (Preset.F16_F16_F32, 1e-4, 5e-4),
        (Preset.BF16_BF16_F32, 1e-4, 4e-3),
        (Preset.BF16_BF16_BF16, 1e-4, 4e-3),
        (Preset.BF16_BF16_F32_X3, 0, 5e-7),
        (Preset.BF16_BF16_F32_X6, 0, 5e-7),
        (Preset.BF16_BF16_F32_X9, 0, 5e-7),
        (lax.DotAlgorithm(BF16, BF16, F32), 1e-4, 4e-3),
    ],
    ids=str,
)
def test_precision(gemm, precision, least, most):
    a, b = normal((256, 256)), normal((256, 256), seed=1)
    out = gemm(a, b, precision=precision)
    assert out.dtype == F32
    assert least <= relative_error(out, wide(a) @ wide(b)) < most


def test_the_default_precision_is_honoured(gemm):
    a, b = normal((256, 256)), normal((256, 256), seed=1)
    function, want = jax.jit(gemm), wide(a) @ wide(b)
    with jax.default_matmul_precision("BF16_BF16_F32"):
        assert relative_error(function(a, b), want) > 1e-4
        assert relative_error(gemm(a, b, precision="highest"), want) < 5e-7
    with jax.default_matmul_precision("highest"):
        assert relative_error(function(a, b), want) < 5e-7


@pytest.mark.parametrize("dtype", [F64, BF16, F16, C64, E4M3, I8], ids=str)
@pytest.mark.parametrize(
    "precision", ["F16_F16_F16", "F16_F16_F32", "BF16_BF16_F32", "TF32_TF32_F32", "F64_F64_F64"]
)
def test_presets_take_every_type(gemm, x64, dtype, precision):
    arguments = operands(16, 24, 32, dtype)
    assert check(gemm, **arguments, precision=precision).dtype == gemm(**arguments).dtype


@pytest.mark.parametrize("alpha", [0.5, 1e-8, 0.1, np.asarray(0.1, F32)], ids=repr)
def test_float16_accumulation_does_not_round_alpha(gemm, alpha):
    arguments = operands(24, 40, 64, F16) | {"c": integers((24, 40), F16), "beta": alpha}
    check(gemm, **arguments, alpha=alpha, precision="F16_F16_F16")


def test_float16_partial_sums_may_pass_the_largest_float16(gemm):
    a, b = np.full((16, 16384), 16, F16), np.full((16384, 16), 16, F16)
    b[8192:] = -16
    b[0] = 17
    np.testing.assert_array_equal(gemm(a, b), np.full((16, 16), 16))


@pytest.mark.one_plain_case
@pytest.mark.parametrize("k", [8193, 16385, 24577])
@pytest.mark.parametrize(("m", "n"), [(128, 256), (16, 4096)])
def test_a_weight_gradient_over_an_odd_number_of_tokens_is_exact(gemm, m, n, k):
    arguments = operands(m, n, k, BF16, (True, False))
    want = arguments["a"].astype(F32).T @ arguments["b"].astype(F32)
    np.testing.assert_array_equal(jitted(gemm, **arguments), want.astype(BF16))
