"""Lowers a grouped product: to our kernel, or to a loop of dense products, on each device."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_ltgemm._backends import devices, record, select
from jax_ltgemm._backends.grouped.kernel import GROUPED
from jax_ltgemm._backends.record import Record, Report
from jax_ltgemm._backends.weight_only import kernel as weight_only
from jax_ltgemm._core.problem import (
    Evaluate,
    Operands,
    Problem,
    flatten_operands,
    has_ragged_k,
    without,
)
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._gemm.lowering import lower_product, why_not_on
from jax_ltgemm._ragged import reference, weight_gradient
from jax_ltgemm._ragged.sharded import ShardedRaggedProduct
from jax_ltgemm._sharding import automatic


def lower_for_cuda(
    ctx: mlir.LoweringRuleContext, *args: Any, recipe: Recipe | None, **params: Any
) -> Sequence[Any]:
    # Fetched now, because the partitioner calls back later and perhaps on another thread.
    report = record.reporter.get()
    on_one_device = functools.partial(_on_one_device, report, recipe)

    def partitioned(problem: Problem, operands: Operands) -> Sequence[jax.Array]:
        arrays, structure = flatten_operands(operands)
        return automatic.partitioned(
            ShardedRaggedProduct(on_one_device, problem, structure), *arrays
        )

    multiply: Evaluate = on_one_device
    if automatic.is_needed(ctx) and (obstacle := automatic.obstacle(ctx)):
        in_xla = functools.partial(select.run_in_xla, report, reason=obstacle, on_gpu=True)
        multiply = functools.partial(_as_a_loop, in_xla)
    elif automatic.is_needed(ctx):
        multiply, ctx = partitioned, automatic.with_mesh(ctx)
    return lower_product(multiply, ShardedRaggedProduct, ctx, args, **params)


def lower_elsewhere(
    ctx: mlir.LoweringRuleContext, *args: Any, recipe: Recipe | None, **params: Any
) -> Sequence[Any]:
    in_xla = functools.partial(select.run_in_xla, record.reporter.get(), reason=why_not_on(ctx))
    multiply = functools.partial(_as_a_loop, in_xla)
    return lower_product(multiply, ShardedRaggedProduct, ctx, args, **params)


def _on_one_device(
    report: Report | None, recipe: Recipe | None, problem: Problem, operands: Operands
) -> list[jax.Array]:
    if recipe is None or not has_ragged_k(problem):
        return _multiply(report, problem, operands)
    device = devices.current_device()
    if weight_gradient.obstacle(problem, operands, device):
        return _multiply(report, problem, operands)  # It runs into the same, and reports that.
    if reason := weight_gradient.why_not_in_fp8(recipe, problem, operands):
        return _multiply(_adding(f"not in FP8: {reason}", report), problem, operands)
    results, description = weight_gradient.run(recipe, problem, operands)
    return report(description, results) if report else results


def _multiply(report: Report | None, problem: Problem, operands: Operands) -> list[jax.Array]:
    device, kernel = devices.current_device(), weight_only.WEIGHT_ONLY
    if not weight_only.applies(problem, operands) or kernel.obstacle(problem, operands, device):
        kernel, operands = GROUPED, without(operands, "a_source")
    obstacle = kernel.obstacle(problem, operands, device)
    if obstacle is None:
        results, description = kernel.run(problem, operands, device)
        return report(description, results) if report else results
    report = _adding(f"a loop multiplies one tile of a group at a time: {obstacle}", report)
    return _as_a_loop(functools.partial(select.run, report), problem, operands)


def _adding(reason: str, report: Report | None) -> Report | None:
    """Reports each record with this reason before its own."""

    def extended(description: Record) -> Record:
        reasons = "; ".join(filter(None, [reason, description.reason]))
        return dataclasses.replace(description, reason=reasons)

    return report and (lambda description, results: report(extended(description), results))


def _as_a_loop(dense: Evaluate, problem: Problem, operands: Operands) -> list[jax.Array]:
    return reference.unfused(functools.partial(reference.by_tiles, dense), problem, operands)
