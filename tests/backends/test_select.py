"""The choice among back ends, with a second one that takes what cuBLASLt cannot."""

import dataclasses
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jax_ltgemm as lt
from jax_ltgemm._backends import devices, select
from jax_ltgemm._backends.backend import Backend, NoKernel
from jax_ltgemm._backends.record import describe_fallback
from jax_ltgemm._core import reference
from tests.support import emulated_cublaslt
from tests.support.emulation import planner_on_the_cpu
from tests.support.lowered import lower, spec
from tests.support.oracle import BF16, E5M2, I8, I32, check, operands

X, W, INT8_W = spec((32, 64), BF16), spec((64, 48), BF16), spec((64, 48), I8)


def declines(problem, operands):
    return None if operands["b"].array.dtype == I8 else "the toy kernel needs int8 weights"


def plan(problem, operands, device):
    if operands["a"].array.size > 10_000:
        raise NoKernel("the toy kernel takes only a few rows")
    return problem, operands


def describe(plan):
    return dataclasses.replace(describe_fallback(*plan, reason=""), implementation="kernel")


@pytest.fixture
def toy():
    """Puts the second back end first, and gives its `execute`."""
    execute = mock.Mock(side_effect=lambda plan: reference.gemm(*plan))
    with planner_on_the_cpu(emulated_cublaslt.launch_traced):
        backends = Backend(("cuda",), declines, plan, execute, describe), *select.BACKENDS
        with mock.patch.object(select, "BACKENDS", backends):
            yield execute


@pytest.mark.parametrize("implementation", [None, "cuda"])
def test_each_product_goes_to_the_first_back_end_that_takes_it(toy, implementation):
    def both(x, int8_w, w):
        return [lt.gemm(x, each, implementation=implementation) for each in (int8_w, w)]

    records = lt.explain(both, X, INT8_W, W)
    assert [record.implementation for record in records] == ["kernel", "cublaslt"]


def test_lowering_runs_the_back_end_that_explain_names(toy):
    with jax.default_device(jax.devices("cpu")[0]):
        check(lt.gemm, **operands(8, 24, 16, BF16, b_dtype=I8), activation="relu")
    assert toy.call_count == 1


def test_xla_runs_what_all_refuse_and_explain_gives_each_reason(toy):
    (record,) = lt.explain(lt.gemm, spec((1024, 64), BF16), INT8_W)
    assert record.implementation == "xla"
    assert record.reason == (
        "the toy kernel takes only a few rows; cuBLASLt has no kernel for bfloat16 x int8"
    )


def test_an_algorithms_index_rules_other_back_ends_out(toy):
    (record,) = lt.explain(lt.gemm, X, INT8_W, tuning=lt.Tuning(algorithm=0))
    assert record.implementation == "xla" and "toy" not in record.reason


def test_a_fault_of_cublas_does_not_keep_int8_from_other_back_ends(toy):
    old = dataclasses.replace(devices.ASSUMED_H100, cublas=(12, 9, 1))
    with mock.patch.object(devices, "current_device", lambda: old):
        (record,) = lt.explain(lt.gemm, spec((32, 64), I8), INT8_W)
    assert (record.implementation, record.dtypes[0]) == ("kernel", "int8")


def test_cublaslt_means_cublaslt_alone(toy):
    with pytest.raises(ValueError, match=r'"cublaslt" cannot be met: cuBLASLt has no kernel'):
        lt.explain(lt.gemm, X, INT8_W, implementation="cublaslt")


def test_cuda_lowers_as_cublaslt_does_while_that_is_the_only_back_end():
    def gradient(implementation, recipe):
        linear = functools.partial(lt.linear, recipe=recipe, implementation=implementation)
        return lower(jax.grad(lambda x, w: linear(x, w).sum(), (0, 1)), X, W).text

    for recipe in (None, "fp8_row"):
        assert gradient("cuda", recipe) == gradient("cublaslt", recipe)


def test_cuda_overrules_a_preference_for_xla():
    many_small = spec((64, 16, 32), I8), spec((64, 32, 16), I8)
    for implementation, want in ((None, "xla"), ("cuda", "cublaslt")):
        (record,) = lt.explain(lt.gemm, *many_small, implementation=implementation)
        assert record.implementation == want


def test_cuda_raises_and_says_why():
    x, w = spec((32, 64), E5M2), spec((64, 48), E5M2)
    with pytest.raises(ValueError, match=r'"cuda" cannot be met: .* float8_e5m2 x float8_e5m2'):
        lt.explain(lt.gemm, x, w, implementation="cuda")
    traced = jax.jit(functools.partial(lt.gemm, implementation="cuda")).trace(X, W)
    with pytest.raises(ValueError, match=r'"cuda" cannot be met: .* the platform is cpu'):
        traced.lower(lowering_platforms=("cpu",))
    with pytest.raises(TypeError, match=r'"cuda" cannot be met: .* int32 x int32'):
        vector = jnp.ones(4, I32)
        lt.dot_general(vector, vector, (((0,), (0,)), ((), ())), implementation="cuda")


@pytest.mark.parametrize(
    ("rows", "n", "options", "expected"),
    [
        ((2,), 1024, {}, "xla"),
        ((4, 4), 1024, {}, "xla"),
        ((1,), 1024, {}, "cublaslt"),
        ((4, 5), 1024, {}, "cublaslt"),
        ((16,), 1016, {}, "cublaslt"),
        ((16,), 1024, {"activation": "relu"}, "cublaslt"),
        ((16,), 1024, {"implementation": "cuda"}, "cublaslt"),
        ((16,), 1024, {"tuning": lt.Tuning()}, "cublaslt"),
    ],
)
def test_a_few_rows_with_nothing_to_fuse_are_left_to_xla(rows, n, options, expected):
    linear = functools.partial(lt.linear, **options)
    (record,) = lt.explain(linear, spec((*rows, 4096), BF16), spec((4096, n), BF16))
    assert record.implementation == expected
    assert ("few rows" in record.reason) == (expected == "xla")
