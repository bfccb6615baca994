"""What 10,000 distinct shapes cost in memory, and whether they slow a call down."""

import functools
import gc
import mmap
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt
from benchmarks.data import normal
from jax_ltgemm._api.linear import Layer, layer_product
from jax_ltgemm._api.options import check_options
from jax_ltgemm._backends import devices
from jax_ltgemm._backends.cublaslt.call import TARGET
from jax_ltgemm._backends.cublaslt.plan import plan as plan_for_cublaslt

_ROUNDS, _SHAPES = 10, 1000  # In each round.
_RUNS = 18  # Enough for each call to be kept as a graph.


def report() -> Iterator[str]:
    """The lines of a table. It raises if a choice of algorithm is lost or changed."""
    x = normal((256, 256), jnp.bfloat16, 0)
    chain = _without_xla_graphs(lambda x: functools.reduce(lt.gemm, [x] * 100), x)
    extension, earlier = devices.open_extension(devices.gpus()[0]), set()
    yield "| Shapes | Device memory in use (MiB) | Host memory (MiB) | A call (us) |"
    yield "|--:|--:|--:|--:|"
    for done in range(0, (_ROUNDS + 1) * _SHAPES, _SHAPES):
        if done:
            _run_shapes(range(done - _SHAPES, done))
        call = statistics.median(_seconds(chain, x) for _ in range(50)) / 99 * 1e6
        choices = {hash(str(choice)) for choice in extension.choices()}
        if not choices >= earlier or len(choices) < done:
            raise AssertionError(f"a choice was lost or changed within {done} shapes")
        earlier = choices
        yield f"| {done} | {_device_mib():.0f} | {_host_mib():.0f} | {call:.1f} |"


def _run_shapes(indices: range) -> None:
    """XLA would take an hour to compile that many programs, so one program makes all the calls.

    Their operands are results too, which nothing has to fill. One in twenty is timed.
    """

    def calls() -> None:
        for index in indices:
            m, n = 1 + index % 200, 8 * (1 + index // 200)
            a, b = (jnp.zeros(shape, jnp.bfloat16) for shape in ((m, 64), (64, n)))
            product = layer_product(a, Layer(b), check_options())
            plan = plan_for_cublaslt(product.problem, product.operands, devices.current_device())
            buffers = {**plan.call.operands, **plan.call.results}
            attributes = plan.call.attributes() | {"may_time": np.int64(index % 20 == 0)}
            jax.ffi.ffi_call(TARGET, list(buffers.values()), has_side_effect=True)(**attributes)

    program = _without_xla_graphs(calls)
    for _ in range(_RUNS):
        program()
    jax.effects_barrier()
    del program
    jax.clear_caches()
    gc.collect()


def _without_xla_graphs(function: Callable[..., Any], *arguments: jax.Array) -> Callable[..., Any]:
    """Every call then goes through our handler and its caches."""
    return jax.jit(function).lower(*arguments).compile({"xla_gpu_enable_command_buffer": ""})


def _seconds(function: Callable[..., jax.Array], x: jax.Array) -> float:
    start = time.perf_counter()
    function(x).block_until_ready()
    return time.perf_counter() - start


def _device_mib() -> float:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--id=0"]
    return float(subprocess.check_output(query))


def _host_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20
