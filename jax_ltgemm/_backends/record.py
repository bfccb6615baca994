"""What lowering tells `explain` about each product, and how that travels in the program."""

import contextvars
import dataclasses
import json
from collections.abc import Callable, Iterable
from typing import Any, Literal

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from jax_ltgemm._backends.cublaslt.plan import Plan
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.layout import Layout, choose_layout
from jax_ltgemm._core.axes import Size, extent
from jax_ltgemm._core.dtypes import EIGHT_BIT, FP8
from jax_ltgemm._core.precision import PRESETS
from jax_ltgemm._core.problem import Operands, Problem, sizes_of

ATTRIBUTE = "ltgemm_record"

# The order of the formula, and the names that differ from those of the operands.
_STEPS = (
    "a_scale",
    "b_scale",
    "alpha",
    "c",
    "bias",
    "out_gelu",
    "relu",
    "gelu",
    "out_scale",
    "amax",
)
_SPELLING = {"out_gelu": "dgelu"}


@dataclasses.dataclass(frozen=True)
class Record:
    """One product, as each device runs it.

    Attributes:
        m: The rows of the result, before padding.
        n: Its columns.
        k: The contracted length.
        batch: How many such matrices.
        dtypes: Those of the two operands as they are multiplied, and of the result.
        implementation: `"cublaslt"` or `"xla"`.
        fused: What cuBLASLt does in the same call, such as `("bias", "gelu")`.
        padded: Which of `"m"`, `"n"` and `"k"` are lengthened with zeros, which takes a copy.
        transposed: Which of `"a"`, `"b"` and `"out"` are copied into another order.
        reason: Why, for whatever runs in XLA, is padded or is transposed.
        scope: JAX's name stack, which shows the layer and whether this is a gradient. It is empty
            on an automatic mesh.
    """

    m: int
    n: int
    k: int
    batch: int
    dtypes: tuple[str, ...]
    implementation: Literal["cublaslt", "xla"]
    fused: tuple[str, ...] = ()
    padded: tuple[str, ...] = ()
    transposed: tuple[str, ...] = ()
    reason: str = ""
    scope: str = ""


# Takes a product's record and its results, and returns the results to go on with.
Report = Callable[[Record, list[jax.Array]], list[jax.Array]]
reporter: contextvars.ContextVar[Report | None] = contextvars.ContextVar("reporter", default=None)


def attach(record: Record, results: list[jax.Array]) -> list[jax.Array]:
    """Writes the record on the operation that gives the first result."""
    text = json.dumps(dataclasses.astuple(record), default=str)
    return [set_xla_metadata(results[0], **{ATTRIBUTE: text}), *results[1:]]


def read(text: str) -> Record:
    fields: list[Any] = [tuple(x) if isinstance(x, list) else x for x in json.loads(text)]
    return Record(*fields)


def of_fallback(problem: Problem, operands: Operands, reason: str) -> Record:
    layout = choose_layout(operands, problem.out_axes, k_last=False)
    dtypes = *(operands[name].array.dtype for name in "ab"), problem.out_dtype
    return Record(*_sizes(layout, operands), tuple(map(str, dtypes)), "xla", reason=reason)


def of_plan(plan: Plan, given: Operands, operands: Operands, device: Device) -> Record:
    """`operands` are the plan's, which differ from those `given` if they were dequantised."""
    problem, fusion = plan.problem, plan.fusion
    m, n, k, batch = _sizes(plan.layout, operands)
    steps = _steps(problem, operands)
    fused = [step for step in steps if fusion.complete or step in fusion.applied]
    lengths = zip("mnk", (m, n, k), plan.call.shape, strict=True)
    padded = {name: full for name, length, full in lengths if full != length}
    transposed = _transposed(plan, operands)

    eight_bit = problem.arithmetic.dtypes[0] in EIGHT_BIT
    reasons = [problem.remark] if problem.remark else []
    if before := sorted(given.keys() - operands.keys()):
        why = "no kernel takes such scales along k"
        if all(given[name].array.dtype in FP8 for name in "ab") and problem.precision in PRESETS:
            why = f"precision={problem.precision} rules out the FP8 kernels"
        reasons.append(f"XLA applies {', '.join(before)} first: {why}")
    if not fusion.complete:
        after = _spell(step for step in steps if step not in fused) or ("the cast",)
        reasons.append(f"XLA applies {', '.join(after)} afterwards: {fusion.reason}")
    if eight_bit and device.has_fp8 and "a_scale" in given and (why := device.why_no_kernels()):
        reasons.append(f"XLA does any quantising: {why}")
    if padded:
        targets = " and ".join(f"{name} to {full}" for name, full in padded.items())
        why = "8-bit kernels need that" if eight_bit else "that saves more than the copy costs"
        reasons.append(f"pads {targets}: {why}")
    if transposed:
        k_last = eight_bit and transposed != ("out",)
        why = "8-bit kernels need k last" if k_last else "the axes do not form a matrix in memory"
        reasons.append(f"transposes {', '.join(transposed)}: {why}")

    dtypes = tuple(map(str, (*problem.arithmetic.dtypes, problem.out_dtype)))
    details = _spell(fused), tuple(padded), transposed, "; ".join(reasons)
    return Record(m, n, k, batch, dtypes, "cublaslt", *details)


def _sizes(layout: Layout, operands: Operands) -> tuple[Size, Size, Size, Size]:
    sizes = sizes_of(operands)
    m, n, k = (extent(group, sizes) for group in (layout.rows, layout.columns, layout.depth))
    return m, n, k, extent("".join(layout.batch), sizes)


def _steps(problem: Problem, operands: Operands) -> list[str]:
    """What the problem does besides multiplying."""
    present = {*operands, problem.activation}
    present |= {name for name in ("alpha", "out_scale") if getattr(problem, name) != 1}
    present |= set(problem.results)
    return [step for step in _STEPS if step in present]


def _spell(steps: Iterable[str]) -> tuple[str, ...]:
    return tuple(_SPELLING.get(step, step) for step in steps)


def _transposed(plan: Plan, operands: Operands) -> tuple[str, ...]:
    layout = plan.layout
    x = layout.depth + layout.rows if layout.x_transposed else layout.rows + layout.depth
    w = layout.columns + layout.depth if layout.w_transposed else layout.depth + layout.columns
    batch = "".join(layout.batch)
    orders = {
        layout.x: (operands[layout.x].long_axes, batch + x),
        layout.w: (operands[layout.w].long_axes, batch + w),
        "out": (layout.result_axes, plan.problem.out_axes),
    }
    return tuple(
        name
        for name, (stored, wanted) in sorted(orders.items())
        if stored != "".join(label for label in wanted if label in stored)
    )
