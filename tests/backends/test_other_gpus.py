"""The routes of GPUs other than Hopper, as JAX_LTGEMM_AS_GPU selects them with no GPU at all."""

import functools
import re

import jax
import numpy as np
import pytest

import jax_ltgemm as lt
from jax_ltgemm._backends import devices
from tests.support import fp8_oracle
from tests.support import grouped_oracle as oracle
from tests.support.choices import run_python
from tests.support.grouped_training import problem, step
from tests.support.lowered import lower, spec
from tests.support.oracle import BF16, E4M3, F32, I32, wide

each_gpu = pytest.mark.parametrize("gpu", devices.OTHER_GPUS, indirect=True)
emulated = pytest.mark.parametrize("way", ["emulated"], indirect=True)


@pytest.fixture
def gpu(request, monkeypatch):
    monkeypatch.setenv("JAX_LTGEMM_AS_GPU", request.param)
    monkeypatch.setattr(devices, "current_device", devices.assumed_device)
    jax.clear_caches()
    yield request.param
    jax.clear_caches()


def grouped(rows, **options):
    """A step of `ragged_dot` with 8 groups, and its arguments."""

    def both_passes(g, x, w, sizes):
        return step(functools.partial(lt.ragged_dot, group_sizes=sizes, **options), g, x, w)

    shapes = (rows, 4096), (rows, 4096), (8, 4096, 4096)
    return both_passes, *(spec(shape, BF16) for shape in shapes), spec((8,), I32)


def tilings(function, *args):
    found = re.findall(r"tiling = dense<\[(.*?)\]", lower(function, *args).text)
    return [tuple(map(int, each.split(","))) for each in found]


@each_gpu
@pytest.mark.parametrize("transpose_rhs", [False, True])
def test_both_passes_are_three_kernels_and_no_copy(gpu, transpose_rhs):
    program = grouped(4096, transpose_rhs=transpose_rhs)
    assert len(tilings(*program)) == 3 and not lower(*program).ops & {"transpose", "while"}
    assert all("the portable kernel" in record.reason for record in lt.explain(*program))


@pytest.mark.parametrize(
    ("gpu", "rows", "forward"),
    [
        ("sm_89", 4096, (128, 256, 64, 4)),
        ("sm_80", 4096, (128, 256, 128, 3)),
        ("sm_120", 8 * 16, (32, 128, 128, 3)),
        ("sm_120", 8 * 17, (128, 256, 64, 4)),
    ],
    indirect=["gpu"],
)
def test_the_tile_follows_the_shared_memory_and_the_mean_group(gpu, rows, forward):
    assert tilings(*grouped(rows))[0] == forward


@each_gpu
@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row", "fp8_block"])
def test_experts_run_in_fp8_where_the_gpu_has_it(gpu, recipe):
    forward, *_ = lt.explain(*grouped(16384, recipe=recipe))
    if gpu in ("sm_80", "sm_86"):
        assert forward.reason.startswith("a loop")
        assert forward.reason.count("compute capability 8.9") == 1
    else:
        assert (forward.implementation, forward.dtypes[0]) == ("kernel", "float8_e4m3fn")


@pytest.mark.parametrize("gpu", ["sm_89", "sm_100", "sm_120"], indirect=True)
@pytest.mark.parametrize("recipe", ["fp8_row", "fp8_block"])
def test_a_converted_layer_has_its_scales_bias_and_residual_fused(gpu, recipe):
    def loss(w, bias, x):
        return (x + (x @ w + bias[None, None])).astype(F32).var()

    arrays = spec((512, 512), BF16), spec((512,), BF16), spec((2, 256, 512), BF16)
    records = lt.explain(jax.grad(lt.convert(loss, recipe), (0, 2)), *arrays)
    assert [record.dtypes[0] for record in records] == ["float8_e4m3fn"] * 3
    if (gpu, recipe) == ("sm_100", "fp8_row"):
        assert {record.implementation for record in records} == {"cublaslt"}
    else:
        assert set(records[0].fused) == {"a_scale", "b_scale", "bias", "c"}
        assert all({"a_scale", "b_scale"} <= set(record.fused) for record in records)


FROZEN = {
    "int4": (lt.pack, None),
    "int8": (lambda w: lt.quantize(w, dtype="int8", block=(-1, 1)), None),
    "fp8_tensor": (lambda w: lt.quantize(w.mT).mT, "fp8_tensor"),
    "fp8_row": (lambda w: lt.quantize(w.mT, block=(1, -1)).mT, "fp8_row"),
    "fp8_block": (lambda w: lt.quantize(w.mT, block=(128, 128)).mT, "fp8_block"),
}


@pytest.mark.parametrize("gpu", ["sm_80", "sm_89"], indirect=True)
@pytest.mark.parametrize("format", FROZEN)
@pytest.mark.parametrize("rows", [16, 2**17])
def test_frozen_experts_are_never_widened_together(gpu, format, rows):
    freeze, recipe = FROZEN[format]
    frozen = jax.eval_shape(freeze, spec((8, 512, 768), BF16))

    def both_passes(g, x, w, sizes):
        return step(lambda x: lt.ragged_dot(x, w, sizes, recipe=recipe), g, x)

    arrays = spec((rows, 768), BF16), spec((rows, 512), BF16), frozen, spec((8,), I32)
    if gpu == "sm_89" or not recipe:
        assert lt.explain(both_passes, *arrays)[0].implementation == "kernel"
    assert not re.search(r"8x(512x768|768x512)x(bf16|f32)", lower(both_passes, *arrays).text)


@pytest.mark.parametrize(
    ("gpu", "batch", "k", "implementation"),
    [
        ("sm_89", 1, 4096, "kernel"),
        ("sm_89", 1, 65536, "cublaslt"),
        ("sm_100", 2, 4096, "cublaslt"),
        ("sm_100", 8, 4096, "kernel"),
    ],
    indirect=["gpu"],
)
def test_row_scales_stay_in_cublaslt_where_the_kernel_would_lose(gpu, batch, k, implementation):
    def product(a, b, scale):
        return lt.gemm(a, b, a_scale=scale, transpose_a=True)

    a = spec((batch, k, 256), E4M3)
    (record,) = lt.explain(product, a, a, spec((batch, 1, 256), F32))
    assert (record.implementation, record.transposed) == (implementation, ("a", "b"))


@pytest.mark.parametrize(
    ("gpu", "dtype"), [("sm_100", "bfloat16"), ("sm_120", "float8_e4m3fn")], indirect=["gpu"]
)
def test_the_weights_gradient_is_quantised_only_if_the_kernel_then_gains(gpu, dtype):
    records = lt.explain(*grouped(65536, recipe="fp8_row"))
    assert [record.dtypes[0] for record in records if record.k == 65536] == [dtype]


@emulated
@pytest.mark.parametrize("gpu", ["sm_80"], indirect=True)
def test_the_portable_kernels_buffers_give_both_passes(way, gpu):
    (lhs, rhs, g), sizes = problem(70, 21, 13, 3), np.array([30, 0, 33])
    got = jax.jit(functools.partial(step, lambda *x: lt.ragged_dot(*x, sizes)))(g, lhs, rhs)
    want = oracle.ragged_dot(lhs, rhs, sizes), *oracle.gradients(lhs, rhs, sizes, g)[:2]
    oracle.assert_equal_once_rounded(got, want)


@emulated
@pytest.mark.parametrize("gpu", ["sm_89"], indirect=True)
@pytest.mark.parametrize("recipe", ["fp8_row", "fp8_block"])
def test_its_buffers_give_a_dense_step_with_a_residual(way, gpu, recipe):
    shapes = (150, 200), (150, 136), (136, 200), (150, 200)
    g, x, w, c = (fp8_oracle.uneven(shape, seed=i) for i, shape in enumerate(shapes))
    layer = lt.convert(lambda w, x, c: x @ w + c, recipe, where=lambda _: True)
    out, dw, dx, _ = jax.jit(functools.partial(step, layer))(g, w, x, c)
    y, *gradients = fp8_oracle.step(recipe, x, w, g)
    fp8_oracle.assert_near([out, dx, dw], [y + wide(c), *gradients])


@pytest.mark.parametrize("gpu", ["sm_90a"], indirect=True)
def test_an_unknown_gpu_is_refused(gpu):
    with pytest.raises(ValueError, match=r"JAX_LTGEMM_AS_GPU must be one of sm_80, .*'sm_90a'"):
        lt.explain(*grouped(256))


PLANNED_FOR_AN_H100 = """
import jax, jax_ltgemm as lt
from jax_ltgemm._backends import devices
devices.current_device = lambda: devices.ASSUMED_H100
jax.block_until_ready(jax.jit(lt.quantize)(jax.numpy.ones((1024, 1024), "bfloat16")))
"""


@pytest.mark.gpu
def test_an_fp8_program_from_a_newer_gpu_says_what_to_do():
    error = run_python("-c", PLANNED_FOR_AN_H100, JAX_LTGEMM_AS_GPU="sm_80").stderr
    assert "FP8 needs a newer GPU. Lower the program on this machine" in error
