"""`profile`: times each candidate algorithm for one product."""

import dataclasses
import inspect
import statistics
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ltgemm._api.gemm import gemm, gemm_product
from jax_ltgemm._api.product import Product
from jax_ltgemm._backends import devices, select
from jax_ltgemm._backends.cublaslt.execute import fill_buffers
from jax_ltgemm._backends.cublaslt.plan import Plan
from jax_ltgemm._backends.cublaslt.plan import plan as plan_for_cublaslt
from jax_ltgemm._backends.kernel import NoKernel
from jax_ltgemm._core.axes import flat_size
from jax_ltgemm._core.dtypes import COMPLEX
from jax_ltgemm._core.precision import x64_context
from jax_ltgemm._core.problem import Operands, Problem, sizes_of
from jax_ltgemm._core.tuning import Tuning
from jax_ltgemm._inspect.table import Table, tabulate


@dataclasses.dataclass(frozen=True)
class Timing:
    """One candidate algorithm.

    Attributes:
        index: Pass it as `Tuning(algorithm=index)` to run this candidate.
        configuration: cuBLASLt's algorithm ID and those of its attributes that are not 0.
        workspace_bytes: The scratch memory that it needs.
        min_us: The shortest time on the GPU for the call to cuBLASLt, in microseconds. XLA's work
            around it, such as padding, is not counted.
        mean_us: The mean time.
        max_us: The longest time.
        tflops: TFLOP/s at the mean time.
    """

    index: int
    configuration: str
    workspace_bytes: int
    min_us: float
    mean_us: float
    max_us: float
    tflops: float


def profile(a: ArrayLike, b: ArrayLike, **gemm_options: Any) -> Table[Timing]:
    """Times each of cuBLASLt's candidates for `gemm(a, b, **gemm_options)`, as autotuning would.

    It changes no choice of algorithm. Pass realistic values: a GPU multiplies zeros faster.

    Returns:
        A tuple of records, in the order that `Tuning.algorithm` indexes, that prints as a table.

    Raises:
        RuntimeError: JAX has no NVIDIA GPU.
        ValueError: The product cannot run in cuBLASLt, or an array is sharded.
        TypeError: An array is being traced. `gemm`'s own errors also apply.
    """
    product = _product_of(a, b, **gemm_options)
    problem, operands = product.problem, product.operands
    gpu, models = _find_gpu(operands), devices.current_device().models
    device = next((model for model in models if model.name == gpu.device_kind), models[0])
    with jax.default_device(gpu), x64_context(problem.precision):
        plan = _plan(problem, jax.device_put(operands, gpu), device)
        buffers = fill_buffers(plan)
        buffers |= {name: jnp.zeros(x.shape, x.dtype) for name, x in plan.call.results.items()}

    # Unlike XLA's, these addresses come without sizes that the extension could check.
    for name, wanted in {**plan.call.operands, **plan.call.results}.items():
        assert (buffers[name].shape, buffers[name].dtype) == (wanted.shape, wanted.dtype), name
    addresses = {name: x.block_until_ready().unsafe_buffer_pointer() for name, x in buffers.items()}
    call = gpu.local_hardware_id, plan.call.arrays(addresses), plan.call.attributes()
    extension, flops = devices.open_extension(gpu), _count_flops(plan)
    timings = []
    for index, (candidate, times) in enumerate(
        zip(extension.candidates(*call), extension.time_candidates(*call), strict=True)
    ):
        mean = statistics.fmean(times)
        figures = min(times), mean, max(times), flops / mean / 1e6
        timings.append(Timing(index, candidate.description, candidate.workspace_bytes, *figures))
    title = "{} x {} x {} on {}".format(*plan.call.shape, device)
    return tabulate(title, timings, dataclasses.asdict)


def _product_of(*args: Any, **kwargs: Any) -> Product:
    """What `gemm` would give the primitive for these arguments."""
    bound = inspect.signature(gemm).bind(*args, **kwargs)
    bound.apply_defaults()
    if bound.arguments["out_sharding"] is not None:
        raise ValueError("profile runs on one device. Pass a shard, and leave out_sharding out.")
    product = gemm_product(**bound.arguments)
    return product.before_activation() if product.custom_activation else product


def _find_gpu(operands: Operands) -> jax.Device:
    """The GPU that holds the arrays, or else the first GPU."""
    if not devices.gpus():
        raise RuntimeError(
            f"profile times algorithms on an NVIDIA GPU, but JAX is on {jax.default_backend()}. "
            "explain works without one."
        )
    homes: set[jax.Device] = set()
    for name, operand in operands.items():
        if isinstance(operand.array, jax.core.Tracer):
            raise TypeError(f"{name} is being traced. Call profile outside jit, vmap and grad.")
        if len(operand.array.devices()) > 1:
            raise ValueError(f"{name} is on several devices. Pass one device's shard.")
        homes |= operand.array.devices()
    return next((gpu for gpu in devices.gpus() if gpu in homes), devices.gpus()[0])


def _plan(problem: Problem, operands: Operands, device: devices.Device) -> Plan:
    """cuBLASLt's plan, with a workspace that suits every candidate."""
    problem = dataclasses.replace(
        problem,
        implementation="xla" if problem.implementation == "xla" else "cublaslt",
        tuning=dataclasses.replace(problem.tuning or Tuning(), autotune=True, algorithm=None),
    )
    try:
        if reason := select.why_only_xla(problem, operands):
            raise NoKernel(reason)
        return plan_for_cublaslt(problem, operands, device)
    except NoKernel as error:
        raise ValueError(f"There is no algorithm to profile: {error}.") from None


def _count_flops(plan: Plan) -> int:
    products = flat_size(plan.layout.result_axes + plan.layout.k_axes, sizes_of(plan.operands))
    return products * (8 if plan.problem.dtypes[0] in COMPLEX else 2)
