"""The dense products that the grouped kernel runs faster than cuBLASLt and XLA together."""

from jax_ltgemm._backends.as_groups import dense_backend
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.grouped.kernel import GROUPED
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._core.dtypes import FP8, I8
from jax_ltgemm._core.problem import Operands, Problem, group_count, sizes_of, subset

# With this many, their launches cost more than any idle multiprocessors.
_MANY_MATRICES = 8


def _applies(problem: Problem, operands: Operands) -> bool:
    """cuBLASLt has no gate and no epilogue for int8, and takes a launch for each scaled matrix."""
    a, b = operands["a"], operands["b"]
    if "b_gate" in operands:
        return True
    if problem.dtypes[0] == I8:
        return bool(subset(operands, "a_scale", "b_scale"))
    scales = "".join(x.non_unit_axes for x in subset(operands, "a_scale", "b_scale").values())
    batch = a.varies & b.varies & set(problem.out_axes)
    return problem.dtypes[0] in FP8 and bool(batch & set(scales))


def _why_slower(problem: Problem, operands: Operands, device: Device) -> str | None:
    """cuBLASLt has tiles of many sizes, and the kernel only one."""
    sizes, count = sizes_of(operands), group_count(operands)
    columns = sizes["n"] * (2 if "b_gate" in operands else 1)
    tiles = count * ceil_div(sizes["m"] // count, 128) * ceil_div(columns, 256)
    if not isinstance(tiles * sizes["k"], int):
        return "the grouped kernel takes dense products only of known sizes"
    if sizes["k"] % 16 or sizes["n"] % 16:
        return "the grouped kernel would have to pad these operands"
    if count >= _MANY_MATRICES:
        return None
    waves = ceil_div(tiles, device.multiprocessors)
    used = sizes["m"] * columns / (waves * device.multiprocessors * 128 * 256)
    # A fused gate saves a pass over 16-bit results, and a fused int8 epilogue one over 32-bit sums.
    if used < (0.9 if "b_gate" in operands else 0.6):
        return "the grouped kernel's tiles would leave too much of the GPU idle"
    return None


GROUPED_BACKEND = dense_backend(GROUPED, _applies, _why_slower)
