"""Chooses how a product runs on a GPU: in the first back end that takes it, or else in XLA."""

import dataclasses
import functools
from typing import Any

import jax

from jax_ltgemm._backends import devices, int8
from jax_ltgemm._backends.backend import Backend, NoKernel
from jax_ltgemm._backends.cublaslt import CUBLASLT
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.grouped.dense import GROUPED_BACKEND
from jax_ltgemm._backends.known_faults import INT8
from jax_ltgemm._backends.record import Report, describe_fallback
from jax_ltgemm._backends.weight_only import widening
from jax_ltgemm._backends.weight_only.kernel import WEIGHT_ONLY_BACKEND
from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import flat_size
from jax_ltgemm._core.dtypes import SIXTEEN_BIT
from jax_ltgemm._core.problem import Operands, Problem, contracted, sizes_of

# In order of preference.
BACKENDS: tuple[Backend[Any], ...] = (WEIGHT_ONLY_BACKEND, GROUPED_BACKEND, CUBLASLT)
# XLA has no matrix kernel for a single row, so that is faster in cuBLASLt.
_DECODING_ROWS, _DECODING_WEIGHT = range(2, 17), 2**22


def choose(problem: Problem, operands: Operands, device: Device) -> tuple[Backend[Any], Any]:
    """The first back end that takes one device's product, and its plan. Raises `NoKernel`."""
    if reason := why_only_xla(problem, operands):
        raise NoKernel(reason)
    # With mixed GPU models and an explicit `implementation`, we also try each model alone.
    targets = [device, *device.models] if problem.implementation and device.others else [device]
    reasons: dict[Backend[Any], str] = {}
    for target in targets:
        for backend in _allowed(problem, operands):
            try:
                if reason := backend.declines(problem, operands):
                    raise NoKernel(reason)
                return backend, backend.plan(problem, operands, target)
            except NoKernel as refusal:
                reasons.setdefault(backend, str(refusal))
    raise NoKernel("; ".join(reasons.values()))


def why_only_xla(problem: Problem, operands: Operands) -> str | None:
    """A reason to use no back end that holds for any device and any shard, or `None`."""
    if problem.implementation == "xla":
        return 'implementation="xla" asks for it'
    if _is_empty(operands):
        return "the product is empty"
    if not problem.insists_on_a_kernel and not contracted(operands, problem.out_axes):
        return "it is an outer product, which XLA can fuse into its neighbours"
    if not problem.insists_on_a_kernel and _is_plain_decoding(problem, operands):
        return "it has few rows and nothing to fuse, and a model of such products is faster in XLA"
    reasons = [backend.declines(problem, operands) for backend in _allowed(problem, operands)]
    return "; ".join(filter(None, reasons)) if all(reasons) else None


def run(
    report: Report | None, problem: Problem, operands: Operands, note: str = ""
) -> list[jax.Array]:
    """Emits one device's product, and reports how it runs. `note` is added to that record."""
    device = devices.current_device()
    try:
        backend, plan = choose(problem, operands, device)
    except NoKernel as reason:
        if "b_gate" in operands:
            multiply = functools.partial(run, report, note=f"XLA applies the gate: {reason}")
            return reference.with_gate_unfused(multiply, problem, operands)
        if widening.may_round(problem, operands):
            note = f"XLA widens the weight into a temporary: {reason}"
            return run(report, *widening.widen(problem, operands), note=note)
        if int8.needs_int8_kernel(problem, operands) and device.has_fault(INT8):
            note = f"int8 is multiplied exactly in bfloat16: {device} {INT8.effect}"
            multiply = functools.partial(run, report, note=note)
            return int8.through_bfloat16(multiply, problem, operands)
        return run_in_xla(report, problem, operands, str(reason), on_gpu=True)
    results = backend.execute(plan)
    if report is None:
        return results
    record = backend.describe(plan)
    reasons = filter(None, [note, record.reason])
    return report(dataclasses.replace(record, reason="; ".join(reasons)), results)


def run_in_xla(
    report: Report | None,
    problem: Problem,
    operands: Operands,
    reason: str,
    *,
    on_gpu: bool = False,
    out_sharding: Any = None,
) -> list[jax.Array]:
    """Emits the product in plain JAX, or raises if `implementation` rules that out."""
    if problem.implementation not in (None, "xla") and not _is_empty(operands):
        raise ValueError(
            f'implementation="{problem.implementation}" cannot be met: {reason}. Pass '
            "implementation=None to run this product in plain JAX."
        )
    if "b_gate" in operands:
        multiply = functools.partial(
            run_in_xla, report, reason=reason, on_gpu=on_gpu, out_sharding=out_sharding
        )
        return reference.with_gate_unfused(multiply, problem, operands)
    if on_gpu and int8.needs_int8_kernel(problem, operands):
        results = int8.through_bfloat16(reference.gemm, problem, operands)
        reason += "; it is computed exactly in bfloat16, as XLA's int8 kernel can sum wrongly"
    else:
        results = reference.gemm(problem, operands, out_sharding)
    return report(describe_fallback(problem, operands, reason), results) if report else results


def _allowed(problem: Problem, operands: Operands) -> list[Backend[Any]]:
    # `Tuning.algorithm` is an index into cuBLASLt's candidates, which no other back end has.
    picks_algorithm = problem.tuning is not None and problem.tuning.algorithm is not None
    wanted = "cublaslt" if picks_algorithm else problem.implementation
    backends = (each for each in BACKENDS if wanted in (None, *each.implementations))
    return [each for each in backends if each.applies(problem, operands)]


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
