"""int8 sums are exact on every route, and none of them uses XLA's int8 kernel."""

import dataclasses
import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

import jax_ltgemm as lt
from jax_ltgemm._backends import devices
from tests.support.lowered import lower, lower_gemm, spec
from tests.support.oracle import BF16, F32, I8, I32, TRANSPOSES, check, distinct, operands

MATRICES = (((1,), (0,)), ((), ()))


def extremes(*shape):
    """Mostly -128 and 127, so that the sums soon pass what float32 holds."""
    return np.random.default_rng(shape).choice(np.array([-128, -128, -128, -127, 127], I8), shape)


def dot_types(lowered):
    return set(re.findall(r"stablehlo\.dot_general.*: \(tensor<[\dx]*(\w+)>", lowered.text))


@pytest.mark.parametrize("implementation", [None, "xla"])
@pytest.mark.parametrize("k", [2, 4, 33, 35])
def test_a_short_scaled_product(way, k, implementation):
    for transposes, m, n in zip(TRANSPOSES[:2], (2, 48), (2, 259), strict=True):
        arguments = operands(m, n, k, I8, transposes) | {"implementation": implementation}
        check(lt.gemm, **arguments, a_scale=np.array(0.5, F32) if m == 2 else distinct((m, 1)))


@pytest.mark.parametrize("k", [1024, 1025, 5001])
def test_xla_sums_exactly_past_float32(way, k):
    a, b = extremes(2, 5, k), extremes(k, 7)
    a[0, 0], b[:, 0] = -128, -128
    np.testing.assert_array_equal(lt.gemm(a, b, implementation="xla"), a.astype(I32) @ b)


LONG = 140_000


def long_operands():
    """The sums are beyond int32 with either sign, small after huge partial sums, and ordinary."""
    a, b = np.full((4, LONG), 127, I8), np.full((LONG, 4), 127, I8)
    a[1], a[2, LONG // 2 + 1 :], a[3], b[:, 3] = -128, -127, extremes(LONG), -128
    return a, b, a.astype(np.int64) @ b.astype(np.int64)


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_floating_result_has_the_sum_beyond_int32(way, implementation):
    a, b, want = long_operands()
    found = lt.gemm(a, b, a_scale=np.full((4, 1), 0.5, F32), implementation=implementation)
    np.testing.assert_array_equal(found, want.astype(F32) / 2)
    wrapped = lt.gemm(a, b, implementation=implementation)
    np.testing.assert_array_equal(wrapped, want.astype(I32))


def test_the_first_k_that_could_overflow():
    a = np.full(2**17, -128, I8)
    assert lt.gemm(a, a, out_dtype=F32) == 2.0**31
    assert lt.gemm(a, a, alpha=0.25, out_dtype=I32) == 2**29
    shorter = spec((2**17 - 1,), I8)
    assert "chunks" not in lt.explain(lt.gemm, shorter, shorter, out_dtype=F32)[0].reason


def test_groups_and_gradients_have_the_sum_beyond_int32(way):
    a, b, want = long_operands()
    found = lt.ragged_dot(a, np.stack([b, b]), np.array([1, 3]), preferred_element_type=F32)
    np.testing.assert_array_equal(found, want.astype(F32))
    gradient = jax.grad(lambda scale: lt.gemm(a, b[:, :1], a_scale=scale).sum())
    np.testing.assert_array_equal(gradient(np.ones((4, 1), F32)), want[:, :1].astype(F32))


@pytest.mark.parametrize("unreduced", [set(), {"k"}], ids=["summed", "unreduced"])
def test_shards_add_up_to_a_sum_beyond_int32(on_host_devices, unreduced):
    a, b, want = long_operands()
    gemm = functools.partial(lt.gemm, out_dtype=F32, out_sharding=jax.P(unreduced=unreduced))
    with jax.set_mesh(jax.make_mesh((2,), ("k",), devices=jax.devices("cpu")[:2])):
        a, b = jax.device_put((a, b), (jax.P(None, "k"), jax.P("k")))
        found = jax.jit(lambda a, b: jax.sharding.reshard(gemm(a, b), jax.P()))(a, b)
    # Each device rounds its share to float32. An unreduced result is summed in that type too.
    np.testing.assert_allclose(found, want, atol=2**31 * (1e-4 if unreduced else 2**-23))


def test_a_symbolic_k_may_be_long():
    (k,), (a, b, want) = jax.export.symbolic_shape("k"), long_operands()
    export = jax.export.export(
        jax.jit(functools.partial(lt.gemm, out_dtype=F32)), platforms=["cpu"]
    )
    exported = export(spec((4, k), I8), spec((k, 4), I8))
    with jax.default_device(jax.devices("cpu")[0]):
        np.testing.assert_array_equal(exported.call(a, b), want.astype(F32))


def test_xla_sums_over_several_axes_and_inside_shard_map(way):
    a, b = extremes(40, 3, 50), extremes(50, 4, 40)
    dot = functools.partial(
        lt.dot_general, dimension_numbers=(((0, 2), (2, 0)), ((), ())), implementation="xla"
    )
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,), devices=[jax.config.jax_default_device])
    sharded = jax.shard_map(
        functools.partial(dot, preferred_element_type=I32),
        mesh=mesh,
        in_specs=(jax.P(None, "x"), jax.P()),
        out_specs=jax.P("x"),
    )
    want = np.einsum("imj,jni->mn", a.astype(I32), b)
    np.testing.assert_array_equal(jax.jit(sharded)(a, b), want)


@pytest.mark.parametrize("k", [33, 3000])
def test_an_old_cublas_multiplies_bfloat16(way, k):
    a, b, bias = extremes(5, k), extremes(k, 7), np.arange(7, dtype=I32)
    old = dataclasses.replace(devices.current_device(), cublas=(12, 9, 1))
    options = {"out_dtype": I32, "implementation": None if way == "plain" else "cublaslt"}
    with mock.patch.object(devices, "current_device", lambda: old):
        got = jax.jit(lambda a, b: lt.gemm(a, b, bias=bias, **options))(a, b)
    np.testing.assert_array_equal(got, a.astype(I32) @ b + bias)


@pytest.mark.parametrize(
    "arguments",
    [
        {"implementation": "xla"},
        {"implementation": "xla", "a": spec((8, 4000), I8), "b": spec((4000, 8), I8)},
        {"a": spec((100, 8, 33), I8), "b": spec((100, 33, 8), I8)},
        {"a": spec((8, 1), I8), "b": spec((1, 8), I8), "implementation": "xla"},
    ],
    ids=["asked for", "long", "many small products", "outer"],
)
def test_what_runs_in_xla_is_bfloat16(arguments):
    lowered = lower_gemm(**{"a": spec((8, 33), I8), "b": spec((33, 8), I8)} | arguments)
    assert not lowered.calls and "bf16" in dot_types(lowered) and "i8" not in dot_types(lowered)


def test_a_library_without_an_algorithm_does_not_lead_to_xlas_kernel():
    refusing = dataclasses.replace(devices.ASSUMED_H100, query_workspaces=lambda call: [])
    assert "i8" not in dot_types(lower_gemm(refusing, a=spec((8, 33), I8), b=spec((33, 8), I8)))


def test_an_unreduced_result_does_not_use_xlas_kernel():
    mesh = jax.make_mesh((1,), ("k",), (AxisType.Explicit,))
    a, b = extremes(2, 33), extremes(33, 2)
    want = a.astype(I32) @ b
    with jax.set_mesh(mesh):
        a, b = jax.device_put((a, b), (NamedSharding(mesh, jax.P(None, "k")), jax.P("k")))
        gemm = functools.partial(lt.gemm, out_sharding=jax.P(unreduced={"k"}))
        assert dot_types(lower(gemm, a, b)) == {"i32"}
        got = jax.jit(lambda a, b: jax.sharding.reshard(gemm(a, b), jax.P()))(a, b)
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize(
    ("operand", "result"),
    [(I8, "int16"), (I8, None), (I8, BF16), (jnp.int4, I32), (jnp.uint4, "uint32"), (bool, None)],
    ids=str,
)
def test_dot_general_keeps_every_narrow_integer_from_that_kernel(operand, result):
    a, b = (np.arange(66).reshape(shape) % 7 for shape in ((2, 33), (33, 2)))
    a, b = a.astype(operand), b.astype(operand)

    def dot(a, b):
        return lt.dot_general(a, b, MATRICES, preferred_element_type=result)

    assert not dot_types(lower(dot, a, b))
    got, want = jax.jit(dot)(a, b), (a.astype(int) @ b.astype(int)).astype(result or operand)
    assert got.dtype == want.dtype and np.array_equal(got, want)


@pytest.mark.parametrize(
    ("a_type", "b_type", "result"),
    [
        (I8, I8, "int64"),
        ("uint8", I8, None),
        ("uint8", "uint8", I32),
        ("uint8", "uint8", None),
        (I8, "int16", I32),
        (I32, I8, None),
    ],
    ids=str,
)
def test_dot_general_converts_other_8_bit_integers_first(way, x64, a_type, b_type, result):
    def dot(a, b):
        return lt.dot_general(a, b, MATRICES, preferred_element_type=result)

    for k in (2, 35):
        a, b = extremes(2, k).astype(a_type), extremes(k, 3).astype(b_type)
        assert dot_types(lower(dot, a, b)) <= {"i32", "i64"}
        dtype = jax.eval_shape(lambda a, b: jax.lax.dot(a, b, preferred_element_type=result), a, b)
        got, want = jax.jit(dot)(a, b), (a.astype(int) @ b.astype(int)).astype(dtype.dtype)
        assert got.dtype == want.dtype and np.array_equal(got, want)


@pytest.mark.parametrize("addend", [2**24 + 1, np.int64(2**24 + 1), np.uint32(2**24 + 1)], ids=repr)
@pytest.mark.parametrize("enable_x64", [False, True])
def test_an_integer_addend_is_exact(gemm, enable_x64, addend):
    one = np.ones((1, 1), I8)
    with jax.enable_x64(enable_x64):
        assert gemm(one, one, addend, out_dtype="int32") == 2**24 + 2
        assert gemm(one, one, bias=np.array([addend]), out_dtype="int32") == 2**24 + 2
