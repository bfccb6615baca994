"""Checkpointing, dead code, export, the compilation cache and donation."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import checkpoint_policies as policies

import jax_ltgemm as lt
from jax_ltgemm._backends.cublaslt import call as cublaslt_call
from tests.backends.test_runtime import run_python
from tests.support import emulated_cublaslt
from tests.support.derivatives import assert_same_function, plain, with_gradients
from tests.support.emulation import planner_on_the_cpu
from tests.support.lowered import lower, spec
from tests.support.oracle import BF16, E4M3, F32, I8, assert_right, bias_of, integers, normal

POLICIES = [
    policies.dots_saveable,
    policies.dots_with_no_batch_dims_saveable,
    policies.everything_saveable,
    policies.nothing_saveable,
    None,
]


def count_products(function, *args):
    lowered = lower(function, *args)
    return lowered.products + lowered.text.count("stablehlo.dot_general")


def two_layers(gemm, activation, policy):
    def apply(x, w1, w2, bias):
        hidden = gemm(x, w1, bias=bias, activation=activation, precision="highest")
        return jnp.sin(gemm(hidden, w2, precision="highest"))

    return with_gradients(jax.checkpoint(apply, policy=policy))


@pytest.mark.parametrize("policy", range(len(POLICIES)))
@pytest.mark.parametrize("activation", ["gelu", "relu", jnp.tanh])
@pytest.mark.parametrize("stack", [(), (3,)], ids=["shared", "stacked"])
def test_checkpoint_recomputes_what_it_would_with_plain_dots(policy, activation, stack):
    shapes = (3, 8, 16), (*stack, 16, 32), (*stack, 32, 24), (32,)
    args = [spec(shape, BF16) for shape in shapes]
    with jax.numpy_rank_promotion("allow"):
        ours, theirs = (
            count_products(two_layers(gemm, activation, POLICIES[policy]), *args)
            for gemm in (lt.gemm, plain)
        )
    assert ours == theirs >= 6


def test_saved_products_give_the_right_gradients(gemm):
    args = [normal(shape) / 2 for shape in ((8, 16), (16, 32), (32, 24), (32,))]
    ours, theirs = (two_layers(each, "gelu", policies.dots_saveable) for each in (gemm, plain))
    assert_same_function(ours, theirs, *args, roundings=16)


def test_a_result_that_nobody_uses_costs_nothing():
    x, w = spec((64, 128), BF16), spec((128, 32), BF16)
    assert not lower(lambda x, w: (lt.gemm(x, w), x)[1], x, w).calls
    # Neither the loss nor the gradient of x is wanted.
    assert lower(jax.grad(lambda w, x: lt.gemm(x, w).sum()), w, x).products == 1

    def forward_only(x, w):
        return jax.vjp(functools.partial(lt.gemm, activation="gelu"), x, w)[0]

    assert lower(forward_only, x, w).call.epilogue == "gelu"
    assert not lower(lambda x, w: lt.gemm(x, w, return_amax=True)[0], x, w).ops


def test_eval_shape():
    function = with_gradients(lambda x, w: lt.gemm(x, w, activation="gelu"))
    x, w = spec((5, 64, 128), BF16), spec((128, 32), BF16)
    assert jax.eval_shape(function, x, w) == (spec((5, 64, 32), BF16), (x, w))


def export_layer(platforms):
    (m,) = jax.export.symbolic_shape("m")
    function = jax.jit(lambda x, w: lt.linear(x, w, bias_of(40), activation="gelu"))
    checks = [jax.export.DisabledSafetyCheck.custom_call(cublaslt_call.TARGET)]
    exporter = jax.export.export(function, platforms=platforms, disabled_checks=checks)
    return exporter(spec((m, 64), BF16), spec((64, 40), BF16))


def check_export(serialised):
    call = jax.export.deserialize(serialised).call
    for m in (1, 5, 200):
        x, w = integers((m, 64), BF16), integers((64, 40), BF16)
        assert_right(call(x, w), a=x, b=w, bias=bias_of(40), activation="gelu")
    theirs = functools.partial(plain, bias=bias_of(40), activation="gelu")
    assert_same_function(with_gradients(call), with_gradients(theirs), x, w)


def test_an_export_keeps_the_calls_of_the_product_and_its_gradients():
    exported = export_layer(["cuda", "cpu"])
    assert exported.mlir_module().count(f"@{cublaslt_call.TARGET}") == 1
    assert exported.vjp().mlir_module().count(f"@{cublaslt_call.TARGET}") == 3


def exported_targets(function, *arguments):
    targets = "matmul", "quantize", "kernel_grouped", "kernel_weight_only"
    checks = [jax.export.DisabledSafetyCheck.custom_call(f"ltgemm_{x}_v1") for x in targets]
    exporter = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
    return set(re.findall(r"@ltgemm_(\w+)_v1", exporter(*arguments).mlir_module()))


def scaled(a, b, scale, **options):
    return lt.gemm(a, b, a_scale=scale, b_scale=scale.mT, **options)


FROZEN = lt.Quantized(spec((256, 256), E4M3), spec((256, 1), F32), transposed=True)
WITH_A_KERNEL = {
    "frozen": (lt.linear, spec((4, 256), BF16), FROZEN),
    "recipe": (functools.partial(lt.linear, recipe="fp8_row"), spec((4, 256), BF16), FROZEN),
    "gate": (lt.gated_mlp, *[spec((8192, 8192), BF16)] * 4),
    "int8": (scaled, *[spec((4096, 4096), I8)] * 2, spec((4096, 1), F32)),
    "batch": (scaled, *[spec((16, 256, 256), E4M3)] * 2, spec((16, 256, 1), F32)),
}


@pytest.mark.parametrize("case", WITH_A_KERNEL)
def test_an_export_has_our_kernels_only_if_it_asks_for_them(case):
    function, *arguments = WITH_A_KERNEL[case]
    assert "@ltgemm_kernel" in lower(function, *arguments).text
    assert exported_targets(function, *arguments) <= {"matmul", "quantize"}
    insisting = exported_targets(functools.partial(function, implementation="cuda"), *arguments)
    assert insisting & {"kernel_grouped", "kernel_weight_only"}


def test_an_export_with_a_packed_weight_has_its_kernel():
    packed = jax.eval_shape(lt.pack, spec((256, 256), BF16))
    assert exported_targets(lt.linear, spec((4, 256), BF16), packed) == {"kernel_weight_only"}


def test_the_plans_for_a_symbolic_m_are_right():
    with (
        planner_on_the_cpu(emulated_cublaslt.launch_traced),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        check_export(export_layer(["cpu"]).serialize(vjp_order=1))


@pytest.mark.gpu
def test_an_export_runs_in_a_process_that_only_imports_the_library(tmp_path):
    (tmp_path / "layer").write_bytes(export_layer(["cuda"]).serialize(vjp_order=1))
    code = f"from {__name__} import check_export; check_export(open(sys.argv[1], 'rb').read())"
    result = run_python("-c", f"import sys; {code}", tmp_path / "layer")
    assert result.returncode == 0, result.stderr


CACHED = """
import jax, jax_ltgemm as lt
from tests.support.oracle import BF16, bias_of, check, operands
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.monitoring.register_event_listener(lambda event, **_: print(event))
for activation in (None, "relu", "gelu"):
    check(lt.gemm, **operands(16, 24, 32, BF16), bias=bias_of(24), activation=activation)
"""


@pytest.mark.parametrize("platform", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_persistent_cache_hits_and_tells_activations_apart(tmp_path, platform):
    for event in ("cache_misses", "cache_hits"):
        settings = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PLATFORMS": platform}
        result = run_python("-c", CACHED, **settings)
        assert result.returncode == 0, result.stderr
        assert re.findall(r"cache_(?:misses|hits)", result.stdout) == [event] * 3


@pytest.mark.parametrize("dtype", [BF16, E4M3], ids=str)
def test_donated_buffers(gemm, dtype):
    arrays = {"a": integers((32, 32), dtype), "b": integers((32, 32), dtype, seed=1)}
    arrays["c"] = integers((32, 32), BF16, seed=2)
    a, b, c = map(jnp.array, arrays.values())
    assert_right(jax.jit(gemm, donate_argnums=2)(a, b, c), **arrays)
    assert c.is_deleted()
    out = jax.jit(functools.partial(gemm, out_dtype=dtype), donate_argnums=0)(a, b)
    assert_right(out, a=arrays["a"], b=arrays["b"])
    assert a.is_deleted() and np.array_equal(b, arrays["b"])
