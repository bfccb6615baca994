"""Rounding a frozen weight's values to the activations' 16-bit type, in a kernel or beforehand."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.dtypes import E4M3, F16, F32, SIXTEEN_BIT
from jax_ltgemm._core.problem import Evaluate, Operands, Problem, Purpose
from jax_ltgemm._core.weight import CodedWeight, weight_of


def has_16_bit_activations(problem: Problem) -> bool:
    arithmetic = problem.arithmetic
    return (
        problem.weight_only and arithmetic.compute == "32F" and arithmetic.dtypes[0] in SIXTEEN_BIT
    )


def may_round(problem: Problem, operands: Operands) -> bool:
    """A caller can keep a `Quantized` weight's values exact by asking for a float32 result."""
    wants_float32 = problem.out_dtype == F32 and problem.purpose is Purpose.AS_CALLED
    exact = problem.precision is lax.Precision.HIGHEST or (
        wants_float32 and not operands["b"].packing
    )
    return has_16_bit_activations(problem) and not exact


def pin_precision(problem: Problem, operands: Operands) -> Problem:
    """Keeps a weight that must be exact so, whatever type the result is given from here on."""
    if has_16_bit_activations(problem) and not may_round(problem, operands):
        return dataclasses.replace(problem, precision=lax.Precision.HIGHEST)
    return problem


def within_range(weight: CodedWeight, dtype: np.dtype) -> CodedWeight:
    """Moves a power of two from the scales to the factor, if `dtype` might lack their range."""
    if dtype != F16 or not weight.scale or weight.scale.dtype in (F16, E4M3):
        return weight
    values = weight.scale.array.astype(F32)
    largest = jnp.max(abs(values), initial=0, where=jnp.isfinite(values))
    power = jnp.ldexp(jnp.ones((), F32), jnp.clip(jnp.frexp(largest)[1], -126, 126))
    factor = weight.factor or Labelled(jnp.ones((), F32), "")
    scale = weight.scale.with_array(values / power)
    return weight._replace(scale=scale, factor=factor.with_array(factor.array * power))


def widened(multiply: Evaluate, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
    """Computes the problem's results with a temporary 16-bit weight."""
    dtype = problem.arithmetic.dtypes[0]
    weight = within_range(weight_of(operands), dtype)
    # Tied to `a`, the temporary is not shared with the backward pass, or hoisted out of a loop.
    a, codes = lax.optimization_barrier((operands["a"], weight.codes))
    # float16 may lack the factor's range, so there it scales the sums.
    inside, outside = (None, weight.factor) if dtype == F16 else (weight.factor, None)
    wide = reference.widen(weight._replace(codes=codes, factor=inside), dtype)
    problem = dataclasses.replace(problem, weight_only=False)
    return multiply(problem, wide._replace(scale=outside).put_in({**operands, "a": a}))
