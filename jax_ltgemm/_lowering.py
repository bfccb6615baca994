"""Decides, for each platform, between cuBLASLt and plain JAX."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jax_ltgemm import _cublaslt, _device, _reference
from jax_ltgemm._dtypes import I8
from jax_ltgemm._plan import NoKernel
from jax_ltgemm._precision import Preset
from jax_ltgemm._problem import Operands, Problem, sizes_of

Evaluate = Callable[[Problem, Operands], list[jax.Array]]

ON_A_MESH = "products on a mesh run in plain JAX"


def lower_for_cuda(ctx: mlir.LoweringRuleContext, *args: Any, problem: Problem) -> Sequence[Any]:
    def evaluate(problem: Problem, operands: Operands) -> list[jax.Array]:
        if problem.implementation == "xla" or _is_empty(operands) or _xla_wins(problem, operands):
            return _reference.evaluate(problem, operands)
        if getattr(ctx.module_context.axis_context, "num_devices", 1) > 1:
            return fall_back(problem, operands, ON_A_MESH)
        try:
            return _cublaslt.evaluate(problem, operands, _device.current_device())
        except NoKernel as reason:
            return fall_back(problem, operands, str(reason))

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


def _is_empty(operands: Operands) -> bool:
    return 0 in sizes_of(operands).values()


def _xla_wins(problem: Problem, operands: Operands) -> bool:
    """XLA fuses scales into its int8 kernels, which cuBLASLt cannot; it is up to twice as fast."""
    scaled = "a_scale" in operands or "b_scale" in operands
    return problem.implementation is None and problem.dtypes[0] == I8 and scaled


def _lower(
    evaluate: Evaluate, ctx: mlir.LoweringRuleContext, args: Sequence[Any], problem: Problem
) -> Sequence[Any]:
    def function(*arrays: jax.Array) -> list[jax.Array]:
        # As in lax.dot_general, the F64_F64_F64 preset works with 64-bit types switched off.
        needs_x64 = problem.precision is Preset.F64_F64_F64
        with jax.enable_x64(True) if needs_x64 else contextlib.nullcontext():
            return evaluate(problem, problem.label(arrays))

    return mlir.lower_fun(function, multiple_results=True)(ctx, *args)
