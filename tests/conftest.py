"""Runs each test that takes `way` or `gemm` three ways: in plain JAX, emulated, and on a GPU."""

import collections
import contextlib
import functools
import os
from unittest import mock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest
from jax.extend.backend import backends
from jax.interpreters import mlir

import jax_ltgemm as lt
from jax_ltgemm._backends import devices, select
from jax_ltgemm._backends import spread as spread_call
from jax_ltgemm._backends.grouped import call as grouped_call
from jax_ltgemm._backends.weight_only import call as weight_only_call
from jax_ltgemm._gemm.lowering import lower_elsewhere, lower_for_cuda
from jax_ltgemm._gemm.primitive import gemm_p
from jax_ltgemm._quantize import call as quantizer_call
from jax_ltgemm._quantize.lowering import lower as lower_quantizer
from jax_ltgemm._quantize.primitive import quantize_p
from jax_ltgemm._ragged import lowering as ragged_lowering
from jax_ltgemm._ragged.permute import lower_spread, spread_p
from jax_ltgemm._ragged.primitive import ragged_p
from tests.support import (
    emulated_cublaslt,
    emulated_grouped,
    emulated_quantizer,
    emulated_weight_only,
)

if jax.__version_info__ < (0, 11):
    # XLA's older code generator compiles these tests in two thirds of the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false")
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Compiling takes most of the tests' time. On a GPU, XLA runs as it does for users.
jax.config.update("jax_disable_most_optimizations", "cuda" not in backends())

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--problems",
        type=int,
        default=60,
        help="how many random products to run; the other random tests take a share of this",
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and "cuda" not in backends():
        pytest.skip("needs an NVIDIA GPU")


def pytest_terminal_summary(terminalreporter):
    """Says how many random products passed on the GPU, for each route and pair of types."""
    passed = terminalreporter.stats.get("passed", [])
    routes = (value for test in passed for name, value in test.user_properties if name == "route")
    counts = collections.Counter(route for route in routes if route.startswith("cublaslt: "))
    if counts:
        terminalreporter.section(f"{counts.total()} random products passed on the GPU")
    for route, count in sorted(counts.items()):
        terminalreporter.line(f"{count:6} {route.removeprefix('cublaslt: ')}")


def _lower_on_the_cpu(as_for_cuda):
    product = lower_for_cuda if as_for_cuda else lower_elsewhere
    mlir.register_lowering(gemm_p, product, "cpu")
    mlir.register_lowering(quantize_p, functools.partial(lower_quantizer, as_for_cuda), "cpu")
    grouped = ragged_lowering.lower_for_cuda if as_for_cuda else ragged_lowering.lower_elsewhere
    mlir.register_lowering(ragged_p, grouped, "cpu")
    mlir.register_lowering(spread_p, functools.partial(lower_spread, as_for_cuda), "cpu")
    jax.clear_caches()


@contextlib.contextmanager
def planner_on_the_cpu(launch=emulated_cublaslt.launch):
    """Lowers for the CPU as for an H100, with emulators in place of cuBLASLt and our kernels."""
    _lower_on_the_cpu(as_for_cuda=True)
    try:
        with (
            mock.patch.object(
                select, "BACKENDS", (*select.BACKENDS[:-1], emulated_cublaslt.backend(launch))
            ),
            mock.patch.object(quantizer_call, "launch", emulated_quantizer.launch),
            mock.patch.object(grouped_call, "launch", emulated_grouped.launch),
            mock.patch.object(spread_call, "launch", emulated_grouped.spread),
            mock.patch.object(weight_only_call, "launch", emulated_weight_only.launch),
            mock.patch.object(devices, "current_device", lambda: devices.ASSUMED_H100),
        ):
            yield
    finally:
        _lower_on_the_cpu(as_for_cuda=False)


@pytest.fixture(params=["plain", "emulated", pytest.param("cublaslt", marks=pytest.mark.gpu)])
def way(request):
    device = jax.devices("cuda" if request.param == "cublaslt" else "cpu")[0]
    rules = planner_on_the_cpu if request.param == "emulated" else contextlib.nullcontext
    with jax.default_device(device), rules():
        yield request.param


@pytest.fixture(params=["plain", "emulated"])
def on_host_devices(request):
    """The two ways that can use a mesh of CPU devices."""
    with jax.default_device(jax.devices("cpu")[0]):
        if request.param == "plain":
            yield
        else:
            with planner_on_the_cpu(emulated_cublaslt.launch_traced):
                yield


@pytest.fixture
def gemm(way):
    """`lt.gemm`, which must not fall back to plain JAX unless that is the way being tested."""
    return functools.partial(lt.gemm, implementation=None if way == "plain" else "cublaslt")


@pytest.fixture
def linear(way):
    return functools.partial(lt.linear, implementation=None if way == "plain" else "cublaslt")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
