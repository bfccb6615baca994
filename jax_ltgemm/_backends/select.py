"""Chooses how one device runs a product, dense or grouped.

The first of `KERNELS` that takes the product runs it. If none does, the first of `REWRITES` that
applies turns it into simpler products, which start again at the top. XLA runs what is left.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_ltgemm._backends import as_groups, devices, int8, weight_only, widening
from jax_ltgemm._backends.cublaslt import CUBLASLT
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.grouped import GROUPED
from jax_ltgemm._backends.kernel import Emitted, Kernel, NoKernel
from jax_ltgemm._backends.known_faults import INT8
from jax_ltgemm._backends.portable import PORTABLE
from jax_ltgemm._backends.record import Record, Report, describe_fallback
from jax_ltgemm._core import grouped, reference
from jax_ltgemm._core.axes import flat_size
from jax_ltgemm._core.dtypes import SIXTEEN_BIT
from jax_ltgemm._core.joint import Joint, has_few_rows, stays_in_16_bits
from jax_ltgemm._core.precision import FP8_PRESETS
from jax_ltgemm._core.problem import (
    Evaluate,
    Operands,
    Problem,
    contracted,
    group_count,
    sizes_of,
    subset,
    without,
)

# In order of preference.
KERNELS = (weight_only.WEIGHT_ONLY, GROUPED, PORTABLE, CUBLASLT)

# XLA has no matrix kernel for a single row, so that is faster in cuBLASLt.
_DECODING_ROWS, _DECODING_WEIGHT = range(2, 17), 2**22
_IN_16_BITS = "the recipe leaves so few rows in 16 bits"


class Rewrite(NamedTuple):
    """A way to compute a product from simpler ones.

    Attributes:
        note: What `explain` says of it.
        applies: It gets the device whose kernels refused, or `None` if only XLA may be used.
        apply: Computes the results, given a function that computes the simpler products.
    """

    note: str
    applies: Callable[[Problem, Operands, Device | None], bool]
    apply: Callable[[Evaluate, Problem, Operands], Sequence[jax.Array]]


def _split_gate(multiply: Evaluate, problem: Problem, operands: Operands) -> list[jax.Array]:
    unfused = grouped.unfused if "bounds" in operands else reference.with_gate_unfused
    return unfused(multiply, problem, operands)


def _should_widen(problem: Problem, operands: Operands, device: Device | None) -> bool:
    if device is None or not widening.may_round(problem, operands):
        return False
    if "bounds" not in operands:
        return True
    # The loop over tiles widens only the matrices that have rows. So a whole stack is not widened
    # for the few rows that `convert` gives to a layer of a scan.
    if has_few_rows(operands["a"].length("m"), group_count(operands)):
        return False
    plain = dataclasses.replace(problem, weight_only=False), subset(operands, "a", "b", "bounds")
    offered = _offered(*plain, device)
    return any(kernel.repays_widening and not kernel.refusal(*plain, device) for kernel in offered)


def _meets_int8_fault(problem: Problem, operands: Operands, device: Device | None) -> bool:
    return bool(device and device.has_fault(INT8) and int8.needs_int8_kernel(problem, operands))


REWRITES = (
    Rewrite("XLA applies the gate", lambda _, operands, __: "b_gate" in operands, _split_gate),
    Rewrite("XLA widens the weight into a temporary", _should_widen, widening.widened),
    Rewrite(
        "a loop multiplies one tile of a group at a time",
        lambda _, operands, __: "bounds" in operands,
        grouped.as_a_loop,
    ),
    Rewrite(
        "a loop adds up chunks of k",
        lambda problem, operands, _: reference.int32_may_overflow(problem, operands),
        int8.beyond_int32,
    ),
    Rewrite("int8 is multiplied exactly in bfloat16", _meets_int8_fault, int8.through_bfloat16),
)


@dataclasses.dataclass(frozen=True)
class Route:
    """Where a product is being lowered, and what has been done to it on the way.

    Attributes:
        report: Receives each record, under `explain`.
        only_xla: Why the platform or the mesh rules every kernel out, if it does.
        notes: They come first in each record's reason.
    """

    report: Report | None
    on_gpu: bool = False
    only_xla: str | None = None
    notes: tuple[str, ...] = ()

    def noting(self, note: str) -> "Route":
        return dataclasses.replace(self, notes=(*self.notes, note))

    def finish(self, results: list[jax.Array], describe: Callable[[], Record]) -> list[jax.Array]:
        if self.report is None:
            return results
        record = describe()
        # A rewritten product can be refused for the same reason that led to the rewrite.
        so_far = "; ".join(self.notes)
        new = [clause for clause in record.reason.split("; ") if clause not in so_far]
        reason = "; ".join([*self.notes, *new])
        return self.report(dataclasses.replace(record, reason=reason), results)


def run(route: Route, problem: Problem, operands: Operands) -> list[jax.Array]:
    """Emits one device's product, and reports how it runs."""
    if _skips_quantizing(route, problem, operands):
        return run(route.noting(_IN_16_BITS), *_with_source_as_input(problem, operands))
    operands = reference.apply_input_derivative(problem, without(operands, "a_source"))
    device, reason = None, route.only_xla or why_only_xla(problem, operands)
    if not reason:
        device = devices.current_device()
        try:
            return route.finish(*_in_first_kernel(problem, operands, device))
        except NoKernel as refusals:
            reason = str(refusals)
    for rewrite in REWRITES:
        if rewrite.applies(problem, operands, device):
            onward = route.noting(f"{rewrite.note}: {reason}" if device else rewrite.note)
            return list(rewrite.apply(functools.partial(run, onward), problem, operands))
    return run_in_xla(route, problem, operands, reason)


def run_joint(route: Route, joint: Joint) -> list[jax.Array]:
    """Emits one launch, and reports it. Raises `NoKernel` if its products are to run apart."""
    route = route.noting(_IN_16_BITS) if joint.has_recipe else route
    return route.finish(*weight_only.run_joint(joint, devices.current_device()))


def why_only_xla(problem: Problem, operands: Operands) -> str | None:
    """A reason to use no kernel that holds on any GPU, and so is known before partitioning."""
    if problem.implementation == "xla":
        return 'implementation="xla" asks for it'
    if _is_empty(operands):
        return "the product is empty"
    if not problem.insists_on_a_kernel and not contracted(operands, problem.out_axes):
        return "it is an outer product, which XLA can fuse into its neighbours"
    if not problem.insists_on_a_kernel and _is_plain_decoding(problem, operands):
        return "it has few rows and nothing to fuse, and a model of such products is faster in XLA"
    if "a_source" in operands:
        return None  # A shard may have few rows.
    h100 = devices.ASSUMED_H100
    if _offered(problem, operands, h100) == [CUBLASLT] and not widening.may_round(
        problem, operands
    ):
        return CUBLASLT.refusal(problem, operands, h100)
    return None


def run_in_xla(
    route: Route, problem: Problem, operands: Operands, reason: str, out_sharding: Any = None
) -> list[jax.Array]:
    """Emits a dense product in plain JAX, or raises if `implementation` rules that out."""
    if problem.implementation not in (None, "xla") and not _is_empty(operands):
        raise ValueError(
            f'implementation="{problem.implementation}" cannot be met: {reason}. Pass '
            "implementation=None to run this product in plain JAX."
        )
    if route.on_gpu and int8.needs_int8_kernel(problem, operands):
        results = int8.through_bfloat16(reference.gemm, problem, operands)
        reason += "; it is computed exactly in bfloat16, as XLA's int8 kernel can sum wrongly"
    else:
        results = reference.gemm(problem, operands, out_sharding)
    return route.finish(results, lambda: describe_fallback(problem, operands, reason))


def _in_first_kernel(problem: Problem, operands: Operands, device: Device) -> Emitted:
    """Raises `NoKernel` with each kernel's reason, if none takes the product."""
    if reference.int32_may_overflow(problem, operands):
        raise NoKernel("k may be too long for sums in int32")
    is_dense, targets = "bounds" not in operands, [device]
    if is_dense and problem.implementation and device.others:
        targets += device.models  # Rather than fail on mixed GPUs, we try each model alone.
    reasons: dict[Kernel, str] = {}
    for target in targets:
        for kernel in _offered(problem, operands, target):
            attempt = functools.partial(_attempt, kernel, target)
            try:
                if is_dense and kernel.takes_groups:
                    return as_groups.run_dense(attempt, problem, operands, kernel.adds_c)
                return attempt(problem, operands)
            except NoKernel as refusal:
                reasons.setdefault(kernel, str(refusal))
    raise NoKernel("; ".join(reasons.values()) or "cuBLASLt has no grouped product")


def _attempt(kernel: Kernel, device: Device, problem: Problem, operands: Operands) -> Emitted:
    if reason := kernel.refusal(problem, operands, device):
        raise NoKernel(reason)
    return kernel.run(problem, operands, device)


def _offered(problem: Problem, operands: Operands, device: Device) -> list[Kernel]:
    """The kernels that the caller allows, and that are meant for this GPU and kind of product."""
    return [
        kernel
        for kernel in KERNELS
        if _wanted(problem) in (None, *kernel.implementations)
        and (kernel.takes_groups or "bounds" not in operands)
        and kernel.is_for(device)
        and kernel.applies(problem, operands)
    ]


def _skips_quantizing(route: Route, problem: Problem, operands: Operands) -> bool:
    """Whether a recipe's input stays in 16 bits. That is slower only without our own kernels."""
    if "a_source" not in operands or operands["a_source"].dtype not in SIXTEEN_BIT:
        return False
    a, b, sizes = operands["a"], operands["b"], sizes_of(operands)
    rows = [label for label in a.labels if label in problem.out_axes]
    groups = group_count(operands) * flat_size(set(rows) & set(b.labels), sizes)
    if not stays_in_16_bits(flat_size(rows, sizes), groups) or _wanted(problem) == "cublaslt":
        return False
    return not (route.on_gpu and devices.current_device().why_no_kernels())


def _with_source_as_input(problem: Problem, operands: Operands) -> tuple[Problem, Operands]:
    x = operands["a_source"]
    precision = lax.Precision.DEFAULT if problem.precision in FP8_PRESETS else problem.precision
    changes: dict[str, Any] = {
        "dtypes": (x.dtype,) * 2,
        "weight_only": True,
        "precision": precision,
    }
    others = without(operands, "a_source", "a_scale")
    return dataclasses.replace(problem, **changes), {**others, "a": x}


def _wanted(problem: Problem) -> str | None:
    """`Tuning.algorithm` is an index into cuBLASLt's candidates, which no other kernel has."""
    picks_algorithm = problem.tuning is not None and problem.tuning.algorithm is not None
    return "cublaslt" if picks_algorithm else problem.implementation


def _is_plain_decoding(problem: Problem, operands: Operands) -> bool:
    """Alone, such a product ties with XLA's. In a model, XLA merges it with its neighbours."""
    a, b, sizes = operands["a"], operands["b"], sizes_of(operands)
    rows = flat_size("".join(label for label in a.labels if label not in b.labels), sizes)
    has_factors = problem.alpha != 1 or problem.out_scale != 1
    return (
        operands.keys() == {"a", "b"}
        and not (has_factors or problem.activation or problem.tuning or "amax" in problem.results)
        and problem.arithmetic.compute == "32F"
        and a.dtype == b.dtype == problem.out_dtype in SIXTEEN_BIT
        and isinstance(rows * b.array.size, int)
        and rows in _DECODING_ROWS
        and b.array.size >= _DECODING_WEIGHT
    )


def _is_empty(operands: Operands) -> bool:
    return 0 in sizes_of(operands).values()
