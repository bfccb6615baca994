"""gemm under JAX's stricter settings, and on meshes."""

import jax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from tests.support.oracle import (
    BF16,
    E4M3,
    F16,
    F32,
    I8,
    assert_right,
    bias_of,
    check,
    distinct,
    integers,
    operands,
)


@pytest.mark.parametrize("dtype", [BF16, E4M3, I8], ids=str)
@pytest.mark.parametrize("activation", ["relu", abs])
def test_strict_promotion_and_internal_checks(gemm, dtype, activation):
    arguments = operands(8, 24, 16, dtype) | {"a_scale": distinct((8, 1)), "bias": bias_of(24)}
    with jax.numpy_dtype_promotion("strict"), jax.enable_checks(True):
        check(gemm, **arguments, c=integers((24,), I8), activation=activation, out_scale=0.5)


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(BF16, None), (E4M3, None), (F32, "TF32_TF32_F32"), (F16, "F16_F16_F16")],
    ids=str,
)
def test_plain_jax_on_the_default_device(dtype, precision):
    arguments = operands(64, 48, 128, dtype) | {"bias": bias_of(48), "precision": precision}
    check(lt.gemm, **arguments, alpha=0.25, out_scale=0.5, out_dtype=F32, implementation="xla")


def test_with_jit_disabled(gemm):
    with jax.disable_jit():
        check(gemm, **operands(8, 24, 16, BF16), bias=bias_of(24))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_a_mesh_of_one_device(gemm, axis_type):
    mesh = jax.make_mesh((1,), ("x",), (axis_type,), devices=[jax.config.jax_default_device])
    a, b = integers((8, 16), BF16), integers((16, 24), BF16)
    with jax.set_mesh(mesh):
        check(gemm, a=jax.device_put(a, P("x", None)), b=b, bias=bias_of(24), activation="relu")
        sharded = jax.shard_map(gemm, in_specs=(P("x", None), P()), out_specs=P("x"))
        assert_right(jax.jit(sharded)(jax.device_put(a, P("x", None)), b), a=a, b=b)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_plain_jax_on_a_mesh(axis_type):
    arguments = operands(8, 24, 16, BF16) | {"bias": bias_of(24), "return_amax": True}
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu")[:4])
    with jax.set_mesh(mesh):
        a, b = jax.device_put((arguments["a"], arguments["b"]), (P("x", None), P(None, "y")))
        out, _ = check(lt.gemm, **arguments | {"a": a, "b": b}, activation="relu")
    assert out.sharding.spec == P("x", "y")
