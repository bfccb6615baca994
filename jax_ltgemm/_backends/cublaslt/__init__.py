"""cuBLASLt as a `Kernel`. Its `obstacle` and `why_slower` hold on any GPU."""

from jax_ltgemm._backends.cublaslt import describe, execute, plan
from jax_ltgemm._backends.cublaslt.fusion import is_many_small_products
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.kernel import Emitted, Kernel
from jax_ltgemm._backends.layout import choose_layout
from jax_ltgemm._backends.record import matrix_sizes
from jax_ltgemm._core.dtypes import E5M2, EIGHT_BIT, FP8, I8
from jax_ltgemm._core.problem import Operands, Problem
from jax_ltgemm._core.reference import scaled_along_k

# XLA applies block scales by converting the operands to float32. In the time of one launch, an H100
# converts about this many elements, or does this many multiplications in true float32.
_LAUNCH_ELEMENTS, _LAUNCH_MULTIPLICATIONS = 2**20, 2**27


def _obstacle(problem: Problem, operands: Operands, device: Device) -> str | None:
    a, b = (operands[name].dtype for name in "ab")
    if operands["b"].packing:
        return f"cuBLASLt has no kernel for {a} x packed {b}"
    mixed = (a in FP8) != (b in FP8) or (a == I8) != (b == I8)
    return f"cuBLASLt has no kernel for {a} x {b}" if mixed or a == b == E5M2 else None


def _why_slower(problem: Problem, operands: Operands, device: Device) -> str | None:
    """cuBLASLt has no batched kernels for int8 or for block scales."""
    if problem.insists_on_a_kernel or problem.dtypes[0] not in EIGHT_BIT:
        return None
    layout = choose_layout(operands, problem.out_axes, k_last=True)
    if not is_many_small_products(operands, layout):
        return None
    if problem.dtypes[0] == I8:
        return "cuBLASLt would take a launch for each of these small int8 products"
    m, n, k, _ = matrix_sizes(layout, operands)
    is_tiny = (m + n) * k <= _LAUNCH_ELEMENTS and m * n * k <= _LAUNCH_MULTIPLICATIONS
    if is_tiny and scaled_along_k(problem, operands):
        return "cuBLASLt would take a launch for each of these small products with block scales"
    return None


def _run(problem: Problem, operands: Operands, device: Device) -> Emitted:
    found = plan.plan(problem, operands, device)
    return execute.execute(found), lambda: describe.describe(found)


CUBLASLT = Kernel(
    obstacle=_obstacle,
    why_slower=_why_slower,
    run=_run,
    takes_groups=False,
    implementations=("cublaslt", "cuda"),
)
