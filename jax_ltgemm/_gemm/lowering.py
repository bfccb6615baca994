"""Decides, for each platform, between cuBLASLt and plain JAX."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_ltgemm._backends import devices, int8
from jax_ltgemm._backends import record as _records
from jax_ltgemm._backends.cublaslt import execute as _cublaslt
from jax_ltgemm._backends.cublaslt.fusion import is_many_small_products
from jax_ltgemm._backends.cublaslt.plan import NoKernel, missing_kernel
from jax_ltgemm._backends.known_faults import INT8
from jax_ltgemm._backends.layout import choose_layout
from jax_ltgemm._backends.record import Report
from jax_ltgemm._core import reference
from jax_ltgemm._core.dtypes import I8
from jax_ltgemm._core.precision import types_for
from jax_ltgemm._core.problem import Evaluate, Operands, Problem, contracted, sizes_of
from jax_ltgemm._sharding import automatic, explicit, meshes
from jax_ltgemm._sharding.product import Product


def lower_for_cuda(ctx: mlir.LoweringRuleContext, *args: Any, problem: Problem) -> Sequence[Any]:
    partitioned = automatic.is_needed(ctx)
    obstacle = automatic.obstacle(ctx) if partitioned else None
    # Fetched now, because the partitioner calls back later and perhaps on another thread.
    report = _records.reporter.get()

    def evaluate(problem: Problem, operands: Operands) -> Sequence[jax.Array]:
        dtypes = (operands[name].array.dtype for name in "ab")
        if reason := _why_xla_is_better(problem, operands) or obstacle or missing_kernel(*dtypes):
            return fall_back(report, problem, operands, reason, on_gpu=True)
        operands = reference.apply_a_gelu(operands)
        if partitioned:
            multiply = functools.partial(_on_one_device, report)
            product = Product(multiply, problem.with_operands(operands))
            return automatic.partitioned(product, *(x.array for x in operands.values()))
        return _on_one_device(report, problem, operands)

    if partitioned and not obstacle:
        ctx = automatic.with_mesh(ctx)
    return _lower(evaluate, ctx, args, problem)


def lower_elsewhere(ctx: mlir.LoweringRuleContext, *args: Any, problem: Problem) -> Sequence[Any]:
    platforms = " and ".join(ctx.platforms or ctx.module_context.platforms)
    reason = f"cuBLASLt needs an NVIDIA GPU, and the platform is {platforms}"
    evaluate = functools.partial(fall_back, _records.reporter.get(), reason=reason)
    return _lower(evaluate, ctx, args, problem)


def fall_back(
    report: Report | None,
    problem: Problem,
    operands: Operands,
    reason: str,
    out_sharding: Any = None,
    *,
    on_gpu: bool = False,
) -> list[jax.Array]:
    """Evaluates in plain JAX, unless the caller insisted on cuBLASLt."""
    if problem.implementation == "cublaslt" and not _is_empty(operands):
        raise ValueError(
            f'implementation="cublaslt" cannot be met: {reason}. Pass implementation=None to run '
            "this product in plain JAX."
        )
    if on_gpu and int8.needs_int8_kernel(problem, operands):
        results = int8.through_bfloat16(reference.evaluate, problem, operands)
        reason += "; it is made exactly in bfloat16, as XLA's int8 kernel can give wrong sums"
    else:
        results = reference.evaluate(problem, operands, out_sharding)
    return report(_records.of_fallback(problem, operands, reason), results) if report else results


def _on_one_device(report: Report | None, problem: Problem, operands: Operands) -> list[jax.Array]:
    device = devices.current_device()
    if int8.needs_int8_kernel(problem, operands) and device.has_fault(INT8):
        remark = f"int8 is multiplied exactly in bfloat16: {device} {INT8.effect}"
        multiply = functools.partial(_on_one_device, report)
        return int8.through_bfloat16(
            multiply, dataclasses.replace(problem, remark=remark), operands
        )
    # A caller who insists may know that the program will run on only one of unlike GPUs.
    reasons = []
    for each in (device, *device.models) if problem.implementation and device.others else [device]:
        try:
            plan, prepared = _cublaslt.prepare(problem, operands, each)
        except NoKernel as reason:
            reasons.append(str(reason))
            continue
        results = _cublaslt.evaluate(plan, prepared)
        return (
            report(_records.of_plan(plan, operands, prepared, each), results) if report else results
        )
    return fall_back(report, problem, operands, reasons[0], on_gpu=True)


def _is_empty(operands: Operands) -> bool:
    return 0 in sizes_of(operands).values()


def _why_xla_is_better(problem: Problem, operands: Operands) -> str | None:
    if problem.implementation == "xla":
        return 'implementation="xla" asks for it'
    if _is_empty(operands):
        return "the product is empty"
    if problem.implementation or (problem.tuning and problem.tuning.algorithm is not None):
        return None
    layout = choose_layout(operands, problem.out_axes, k_last=True)
    if problem.dtypes[0] == I8 and is_many_small_products(operands, layout):
        return "cuBLASLt would take a launch for each of these small int8 products"
    if not contracted(operands, problem.out_axes):
        return "there is nothing to sum, and XLA can fuse that into its neighbours"
    return None


def _lower(
    evaluate: Evaluate, ctx: mlir.LoweringRuleContext, args: Sequence[Any], problem: Problem
) -> Sequence[Any]:
    def whole(*arrays: jax.Array) -> Sequence[jax.Array]:
        return evaluate(problem, problem.label(arrays))

    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        with types_for(problem.precision):
            if meshes.explicit_mesh(ctx.avals_in):
                product = Product(evaluate, problem)
                return explicit.evaluate(product, whole, arrays, ctx.avals_out)
            return whole(*arrays)

    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)
