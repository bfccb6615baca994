"""Decides, for each platform, between cuBLASLt and plain JAX."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_ltgemm import _cublaslt, _device, _explicit_axes, _meshes, _partitioner, _reference
from jax_ltgemm._dtypes import I8
from jax_ltgemm._plan import NoKernel, missing_kernel
from jax_ltgemm._precision import Preset
from jax_ltgemm._problem import Evaluate, Operands, Problem, contracted, sizes_of
from jax_ltgemm._sharded_product import Product


def lower_for_cuda(ctx: mlir.LoweringRuleContext, *args: Any, problem: Problem) -> Sequence[Any]:
    partitioned = _partitioner.is_needed(ctx)
    obstacle = _partitioner.obstacle(ctx) if partitioned else None

    def evaluate(problem: Problem, operands: Operands) -> Sequence[jax.Array]:
        if problem.implementation == "xla" or _is_empty(operands) or _xla_wins(problem, operands):
            return _reference.evaluate(problem, operands)
        if reason := obstacle or missing_kernel(*(operands[name].array.dtype for name in "ab")):
            return fall_back(problem, operands, reason)
        operands = _reference.apply_a_gelu(operands)
        if partitioned:
            product = Product(_on_one_device, problem.with_operands(operands))
            return _partitioner.partitioned(product, *(x.array for x in operands.values()))
        return _on_one_device(problem, operands)

    if partitioned and not obstacle:
        ctx = _partitioner.with_mesh(ctx)
    return _lower(evaluate, ctx, args, problem)


def lower_elsewhere(ctx: mlir.LoweringRuleContext, *args: Any, problem: Problem) -> Sequence[Any]:
    platforms = " and ".join(ctx.platforms or ctx.module_context.platforms)
    reason = f"cuBLASLt needs an NVIDIA GPU, and the platform is {platforms}"
    return _lower(functools.partial(fall_back, reason=reason), ctx, args, problem)


def fall_back(
    problem: Problem, operands: Operands, reason: str, out_sharding: Any = None
) -> list[jax.Array]:
    """Evaluates in plain JAX, unless the caller insisted on cuBLASLt."""
    if problem.implementation == "cublaslt" and not _is_empty(operands):
        raise ValueError(
            f'implementation="cublaslt" cannot be met: {reason}. Pass implementation=None to run '
            "this product in plain JAX."
        )
    return _reference.evaluate(problem, operands, out_sharding)


def _on_one_device(problem: Problem, operands: Operands) -> list[jax.Array]:
    try:
        return _cublaslt.evaluate(problem, operands, _device.current_device())
    except NoKernel as reason:
        return fall_back(problem, operands, str(reason))


def _is_empty(operands: Operands) -> bool:
    return 0 in sizes_of(operands).values()


def _xla_wins(problem: Problem, operands: Operands) -> bool:
    # XLA fuses scales into its int8 kernels, which cuBLASLt cannot; it is up to twice as fast.
    scaled_int8 = problem.dtypes[0] == I8 and ("a_scale" in operands or "b_scale" in operands)
    # With nothing to sum, it is an elementwise product that XLA can fuse into its neighbours.
    elementwise = not contracted(operands, problem.out_axes)
    return problem.implementation is None and (scaled_int8 or elementwise)


def _lower(
    evaluate: Evaluate, ctx: mlir.LoweringRuleContext, args: Sequence[Any], problem: Problem
) -> Sequence[Any]:
    def whole(*arrays: jax.Array) -> Sequence[jax.Array]:
        return evaluate(problem, problem.label(arrays))

    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        # As in lax.dot_general, the F64_F64_F64 preset works with 64-bit types switched off.
        needs_x64 = problem.precision is Preset.F64_F64_F64
        with jax.enable_x64(True) if needs_x64 else contextlib.nullcontext():
            if _meshes.explicit_mesh(ctx.avals_in):
                product = Product(evaluate, problem)
                return _explicit_axes.evaluate(product, whole, arrays, ctx.avals_out)
            return whole(*arrays)

    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)
