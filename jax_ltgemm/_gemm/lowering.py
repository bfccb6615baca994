"""Lowers the primitive: partitions a product over its mesh, and hands each shard to `select`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_ltgemm._backends import record, select
from jax_ltgemm._core import reference
from jax_ltgemm._core.precision import x64_context
from jax_ltgemm._core.problem import Evaluate, Operands, Problem, Structure, flatten_operands
from jax_ltgemm._sharding import automatic, explicit, meshes
from jax_ltgemm._sharding.product import ShardedProduct


def lower_for_cuda(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Sequence[Any]:
    on_automatic_mesh = automatic.is_needed(ctx)
    obstacle = automatic.obstacle(ctx) if on_automatic_mesh else None
    # Fetched now, because the partitioner calls back later and perhaps on another thread.
    report = record.reporter.get()
    on_one_device = functools.partial(select.run, report)

    def multiply(problem: Problem, operands: Operands) -> Sequence[jax.Array]:
        if reason := select.why_only_xla(problem, operands) or obstacle:
            return select.run_in_xla(report, problem, operands, reason, on_gpu=True)
        operands = reference.apply_input_derivative(problem, operands)
        if on_automatic_mesh:
            arrays, structure = flatten_operands(operands)
            return automatic.partitioned(ShardedProduct(on_one_device, problem, structure), *arrays)
        return on_one_device(problem, operands)

    if on_automatic_mesh and not obstacle:
        ctx = automatic.with_mesh(ctx)
    return lower_product(multiply, ShardedProduct, ctx, args, **params)


def lower_elsewhere(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Sequence[Any]:
    multiply = functools.partial(select.run_in_xla, record.reporter.get(), reason=why_not_on(ctx))
    return lower_product(multiply, ShardedProduct, ctx, args, **params)


def why_not_on(ctx: mlir.LoweringRuleContext) -> str:
    platforms = " and ".join(ctx.platforms or ctx.module_context.platforms)
    return f"cuBLASLt needs an NVIDIA GPU, and the platform is {platforms}"


def lower_product(
    multiply: Evaluate,
    operation: type[ShardedProduct],
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    problem: Problem,
    structure: Structure,
) -> Sequence[Any]:
    """Lowers `multiply`, under `shard_map` if the operands' types have explicit mesh axes."""

    def of_arrays(*arrays: jax.Array) -> Sequence[jax.Array]:
        return multiply(problem, structure.unflatten(arrays))

    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        with x64_context(problem.precision):
            if meshes.explicit_mesh(ctx.avals_in):
                product = operation(multiply, problem, structure)
                return explicit.partitioned(product, of_arrays, arrays, ctx.avals_out)
            return of_arrays(*arrays)

    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)
