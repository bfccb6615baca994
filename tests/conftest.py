"""Runs each test that takes `way` or `gemm` three ways: in plain JAX, emulated, and on a GPU."""

import collections
import contextlib
import functools
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import hypothesis
import jax
import pytest
from jax.extend.backend import backends

import jax_ltgemm as lt
from tests.support import (
    emulated_cublaslt,
)
from tests.support.emulation import planner_on_the_cpu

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
