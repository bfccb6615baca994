"""Checkpointing, dead code, export, the compilation cache and donation."""

import functools
import re
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import checkpoint_policies as policies

import jax_ltgemm as lt
from jax_ltgemm._backends import devices
from jax_ltgemm._backends.cublaslt import call as cublaslt_call
from tests.backends.test_runtime import run_python
from tests.support import emulated_cublaslt
from tests.support.derivatives import assert_same_function, plain, with_gradients
from tests.support.emulation import planner_on_the_cpu
from tests.support.lowered import lower, spec
from tests.support.oracle import BF16, E4M3, F32, I8, I32, assert_right, bias_of, integers, normal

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


@pytest.mark.parametrize("size", [1, 1e6])
def test_a_policy_saves_gelus_argument_and_not_its_result_too(size):
    def derivative(gemm):
        def apply(x, w1, w2):
            with jax.default_matmul_precision("highest"):
                return gemm(gemm(x, w1, activation="gelu"), w2)

        return jax.vjp(jax.checkpoint(apply, policy=policies.dots_saveable), *args)[1]

    args = size * normal((8, 16)), normal((16, 32)), normal((32, 24))
    ours, theirs = map(derivative, (lt.gemm, plain))
    assert [x.shape for x in jax.tree.leaves(ours)].count((8, 32)) == 1
    for found, want in zip(ours(normal((8, 24))), theirs(normal((8, 24))), strict=True):
        np.testing.assert_allclose(found, want, atol=1e-5 * abs(want).max())


@pytest.mark.parametrize("policy", range(len(POLICIES)))
@pytest.mark.parametrize("recipe", [None, "fp8_row"])
def test_checkpoint_treats_a_grouped_product_as_a_batch_of_dots(policy, recipe):
    def grouped(x, w):
        return lt.ragged_dot(x.reshape(64, 32), w, jnp.full(4, 16), recipe=recipe)

    def gradient(multiply):
        layer = jax.checkpoint(lambda x, w: jnp.sin(multiply(x, w)).sum(), policy=POLICIES[policy])
        return jax.value_and_grad(layer, (0, 1))

    args = spec((4, 16, 32), BF16), spec((4, 32, 48), BF16)
    assert len(lt.explain(gradient(grouped), *args)) == count_products(gradient(jnp.matmul), *args)


def test_a_policy_can_offload_products_to_the_host():
    policy = policies.offload_dot_with_no_batch_dims("device", "pinned_host")
    args = [normal(shape) / 2 for shape in ((8, 16), (16, 32), (32, 24), (32,))]
    ours, theirs = (two_layers(gemm, "gelu", policy) for gemm in (lt.gemm, plain))
    with jax.numpy_rank_promotion("allow"):
        assert count_products(ours, *args) == count_products(theirs, *args) == 6
    assert "f32<host>[8,32]" in str(jax.make_jaxpr(ours)(*args))
    assert_same_function(jax.jit(ours), two_layers(plain, "gelu", None), *args, roundings=16)


def test_a_grouped_product_writes_no_preactivation_that_nobody_uses():
    def forward_only(x, w):
        layer = functools.partial(lt.ragged_dot, group_sizes=jnp.full(4, 16), activation="gelu")
        return jax.vjp(layer, x, w)[0]

    text = lower(forward_only, spec((64, 32), BF16), spec((4, 32, 48), BF16)).text
    assert re.findall(r'buffers = "(.*?)"', text) == ["a b bounds out"]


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
    checks = [jax.export.DisabledSafetyCheck.custom_call(name) for name in lt.FFI_TARGETS]
    exporter = jax.export.export(jax.jit(function), platforms=["cuda"], disabled_checks=checks)
    return set(re.findall(r"@ltgemm_(\w+)_v1", exporter(*arguments).mlir_module()))


def scaled(a, b, scale, **options):
    return lt.gemm(a, b, a_scale=scale, b_scale=scale.mT, **options)


def experts(x, chosen, w):
    return lt.moe(x, chosen, jnp.ones(chosen.shape), w, w, w)


def products_to_export(m):
    """Each kind of product, with `m` rows where the kernel allows many, and few otherwise."""
    few = 4 if isinstance(m, int) else m
    frozen = lt.Quantized(spec((256, 256), E4M3), spec((256, 1), F32), transposed=True)
    packed = jax.eval_shape(lt.pack, spec((256, 256), BF16))
    in_fp8 = functools.partial(lt.linear, recipe="fp8_row")
    return {
        "trained": (
            jax.grad(lambda x, w: in_fp8(x, w).sum()),
            spec((m, 256), BF16),
            spec((256, 256), BF16),
        ),
        "frozen": (lt.linear, spec((few, 256), BF16), frozen),
        "packed": (lt.linear, spec((few, 256), BF16), packed),
        "recipe": (in_fp8, spec((few, 256), BF16), frozen),
        "gate": (lt.gated_mlp, spec((m, 8192), BF16), *[spec((8192, 8192), BF16)] * 3),
        "int8": (scaled, spec((m, m), I8), spec((m, m), I8), spec((m, 1), F32)),
        "batch": (scaled, *[spec((few * 4, 256, 256), E4M3)] * 2, spec((few * 4, 256, 1), F32)),
        "moe": (experts, spec((m, 2048), BF16), spec((m, 2), I32), spec((4, 2048, 2048), BF16)),
    }


@pytest.mark.parametrize(
    ("case", "with_known_sizes", "with_symbolic_sizes"),
    [
        ("trained", {"quantize", "matmul"}, {"quantize", "matmul"}),
        ("frozen", {"kernel_weight_only"}, {"matmul"}),
        ("packed", {"kernel_weight_only"}, {"matmul"}),
        ("recipe", {"kernel_weight_only"}, {"quantize", "matmul"}),
        ("gate", {"kernel_grouped", "matmul"}, {"matmul"}),
        ("int8", {"kernel_grouped"}, {"matmul"}),
        ("batch", {"kernel_grouped"}, {"matmul"}),
        ("moe", {"kernel_grouped", "kernel_spread"}, {"kernel_grouped"}),
    ],
)
def test_an_export_that_lists_the_targets_keeps_our_kernels(
    case, with_known_sizes, with_symbolic_sizes
):
    with mock.patch.object(devices, "current_device", lambda: devices.ASSUMED_H100):
        assert exported_targets(*products_to_export(8192)[case]) == with_known_sizes
        (m,) = jax.export.symbolic_shape("m")
        assert exported_targets(*products_to_export(m)[case]) == with_symbolic_sizes


def test_the_public_targets_are_the_extensions_handlers():
    extension = pytest.importorskip("jax_ltgemm._extension")
    assert isinstance(lt.FFI_TARGETS, tuple)
    assert sorted(lt.FFI_TARGETS) == sorted(extension.handlers())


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
