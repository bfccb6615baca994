"""Which products the grouped kernel for GPUs other than Hopper takes. It runs as Hopper's does."""

from jax_ltgemm._backends import grouped
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.kernel import Kernel
from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._core.dtypes import EIGHT_BIT, FP8
from jax_ltgemm._core.problem import Operands, Problem, group_count, sizes_of

_TILE = 128  # The rows and the columns of a tile with precise FP8 sums.
_LONG_K = 8192  # With less, one tile takes little longer than XLA's pass that scales the result.


def applies(problem: Problem, operands: Operands) -> bool:
    """On these GPUs cuBLASLt has no groups, and only one scale for each FP8 operand.

    It keeps dense gates and int8, as we could not show on those GPUs that fusing them pays.
    """
    if "bounds" in operands:
        return not _would_widen_weights(problem, operands)
    is_fp8 = problem.arithmetic.dtypes[0] in FP8
    return is_fp8 and "b_gate" not in operands and bool(grouped.scale_axes(operands))


def _would_widen_weights(problem: Problem, operands: Operands) -> bool:
    """The kernel would need a temporary with every group's weights, and the loop with only one."""
    has_codes = "e" in operands["b"].axes and operands["b"].array.dtype in EIGHT_BIT
    return problem.weight_only or (has_codes and problem.arithmetic.dtypes[1] not in EIGHT_BIT)


def obstacle(problem: Problem, operands: Operands, device: Device) -> str | None:
    if not device.is_at_least((8, 0)):
        return f"the grouped kernel needs compute capability 8.0, and this is {device}"
    if problem.arithmetic.dtypes[0] in FP8 and not device.has_fp8:
        return f"FP8 products need compute capability 8.9, and this is {device}"
    return grouped.obstacle(problem, operands, device)


def why_slower(problem: Problem, operands: Operands, device: Device) -> str | None:
    if not problem.from_dense:
        return None
    sizes = sizes_of(operands)
    if not all(isinstance(size, int) for size in sizes.values()):
        return "the grouped kernel takes dense products only of known sizes"
    count = group_count(operands)
    if reference.scaled_along_k(problem, operands) or count >= grouped.MANY_MATRICES:
        return None
    # cuBLASLt multiplies the rest in FP8 too, and XLA scales the result.
    if device.widens_fp8_in_mma_sync:
        return "on this GPU, the portable kernel would multiply FP8 at the speed of float16"
    tiles = count * ceil_div(sizes["m"] // count, _TILE) * ceil_div(sizes["n"], _TILE)
    if sizes["k"] >= _LONG_K and 4 * tiles <= device.multiprocessors:
        return "the portable kernel cannot split k, and would leave most of the GPU idle"
    return None


PORTABLE = Kernel(
    is_for=lambda device: not device.is_hopper,
    applies=applies,
    obstacle=obstacle,
    why_slower=why_slower,
    run=grouped.run,
    adds_c=True,
)
