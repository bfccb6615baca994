"""Loading, failures, threads and CUDA graphs."""

import concurrent.futures
import dataclasses
import gc
import os
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jax_ltgemm as lt
from jax_ltgemm import _call, _device
from tests.lowered import lower_gemm, spec
from tests.oracle import BF16, E4M3, E5M2, assert_right, bias_of, check, integers, operands

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the extension is Linux-only")


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
    )


def fake_gpu(cuda_version):
    client = types.SimpleNamespace(platform_version=f"PJRT C API\ncuda {cuda_version}")
    return mock.Mock(device_kind="Some GPU", client=client, compute_capability="8.9")


def test_importing_starts_no_backend_and_no_framework():
    code = "import sys, jax_ltgemm; assert not {'flax', 'equinox'} & sys.modules.keys()"
    result = run_python("-c", code, JAX_PLATFORMS="one_that_cannot_start")
    assert result.returncode == 0, result.stderr


def test_the_self_check_passes():
    result = run_python("-m", "jax_ltgemm")
    assert result.returncode == 0, result.stderr
    assert f"jax {jax.__version__}" in result.stdout and "matches jnp.dot" in result.stdout
    assert ("microseconds" in result.stdout) == (jax.default_backend() == "gpu")


def test_the_self_check_fails_on_a_wrong_result():
    from jax_ltgemm import __main__ as self_check

    wrong = mock.patch.object(self_check, "gemm", lambda a, b, **_: jnp.dot(a, b))
    with wrong, pytest.raises(SystemExit, match=r"differs from jnp.dot"):
        self_check.main()


@on_linux
def test_this_jaxlib_accepts_the_handler():
    from jax_ltgemm import _extension

    jax.devices("cpu")
    jax.ffi.register_ffi_target("ltgemm_registration_test", _extension.handler(), platform="cpu")
    call = jax.ffi.ffi_call("ltgemm_registration_test", spec((1,), BF16))
    # It gets as far as asking for a CUDA stream.
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match=r"(?i)stream"):
        call().block_until_ready()


def test_a_gpu_without_the_extension_is_a_loud_error():
    missing = mock.patch.dict(sys.modules, {"jax_ltgemm._extension": None})
    with missing, pytest.raises(RuntimeError, match=r"Some GPU but cannot import.*pip install"):
        _device._open(fake_gpu(13000))


@on_linux
def test_a_gpu_without_the_library_is_a_loud_error():
    # In a process of its own, because one opens a single cuBLASLt for life.
    code = "from tests.test_runtime import _device, fake_gpu; _device._open(fake_gpu(99000))"
    assert "cannot load cuBLASLt: libcublasLt.so.99" in run_python("-c", code).stderr


def test_the_library_follows_the_plugin_and_must_be_recent():
    extension = mock.Mock(**{"cublas_version.return_value": 120103})
    old = mock.patch.dict(sys.modules, {"jax_ltgemm._extension": extension})
    unregistered = mock.patch.object(jax.ffi, "register_ffi_target")
    with old, unregistered, pytest.raises(RuntimeError, match=r"12\.8\.4 or.*12\.1\.3.*cuda12"):
        _device._open(fake_gpu(12090))
    extension.select_cuda.assert_called_once_with(12)


def test_eight_threads(gemm):
    device = jax.config.jax_default_device

    def work(index):
        # Pairs of threads share a problem, each with its own bias.
        arguments = operands(72, 40 + 8 * (index // 2), 88, BF16)
        with jax.default_device(device):
            for repeat in range(20):
                bias = bias_of(arguments["b"].shape[1], dtype=BF16) * BF16.type(index + repeat)
                assert_right(gemm(**arguments, bias=bias), **arguments, bias=bias)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_a_call_that_recurs_sees_new_values_and_its_own_alpha(gemm):
    b = jnp.array(integers((48, 32), E4M3))
    options = {"out_dtype": E4M3, "return_amax": True}
    functions = {
        alpha: jax.jit(lambda a, alpha=alpha: gemm(a, b, alpha=alpha, **options))
        for alpha in (1, 2)
    }
    # The allocator hands out the same few addresses, so most of these are replays.
    for seed in range(200):
        a, alpha = integers((16, 48), E4M3, seed), 1 + seed % 2
        assert_right(functions[alpha](a), a=a, b=b, alpha=alpha, **options)


def test_a_chain_replays_after_another_executable_is_dropped(gemm):
    def compile_chain():
        return jax.jit(lambda layers: [gemm(**layer, activation="relu") for layer in layers])

    def replay(chain, seed):
        layers = [
            {"a": integers((32, 48), BF16, seed + i), "b": integers((48, 40), BF16, i)}
            | {"bias": bias_of(12, 40)[i], "alpha": jnp.float32(seed + i)}
            for i in range(12)
        ]
        for out, layer in zip(chain(layers), layers, strict=True):
            assert_right(out, **layer, activation="relu")

    kept, dropped = compile_chain(), compile_chain()
    for seed in range(3):
        replay(kept, seed)
        replay(dropped, seed)
    del dropped
    gc.collect()
    for seed in range(3, 6):
        replay(kept, seed)


@pytest.mark.gpu
def test_the_first_call_may_come_during_capture():
    flags = (
        "--xla_gpu_enable_command_buffer=+CUSTOM_CALL,+CONDITIONAL --xla_gpu_graph_min_graph_size=1"
    )
    result = run_python("-m", "tests.first_call_in_capture", XLA_FLAGS=flags)
    assert result.returncode == 0, result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("w", "message"),
    [
        (spec((32, 64), E5M2), r"CUBLAS_STATUS_\w+ while looking for an algorithm"),
        (spec((32, 48), E4M3), "the shapes do not agree"),
    ],
)
def test_a_failure_is_an_exception_and_the_next_call_works(w, message):
    good = operands(16, 32, 64, E5M2, (False, True), E4M3) | {"activation": "relu"}
    call = lower_gemm(**good).call
    call = dataclasses.replace(call, operands={**call.operands, "w": w})
    buffers = {name: jnp.ones(s.shape, s.dtype) for name, s in call.operands.items()}
    details = r".*x=float8_e5m2\[16,64\].*d=bfloat16\[16,32\].*epilogue=relu.*cuBLASLt 1\d\.\d"
    with pytest.raises(Exception, match=message + details):
        jax.block_until_ready(jax.jit(lambda buffers: _call.launch(call, buffers))(buffers))
    check(lt.gemm, **good)
