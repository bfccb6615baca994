"""Exact int8 products where one int8 kernel would be wrong. Both ways loop over chunks of K."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import Labelled, ceil_div, flat_size, pad_axis
from jax_ltgemm._core.dtypes import BF16, F32, I32
from jax_ltgemm._core.problem import Evaluate, Operands, Problem, contracted, sizes_of, subset

# float32 holds every sum of this many products of int8 values.
_BFLOAT16_CHUNK = 2**24 // 128**2
# int32 holds the sum of a chunk with room to spare, and padding K to whole chunks adds little.
_INT8_CHUNK = 2**14


def needs_int8_kernel(problem: Problem, operands: Operands) -> bool:
    """Scales that vary along K are applied first, which makes a floating-point product."""
    return problem.arithmetic.compute == "32I" and not reference.scaled_along_k(problem, operands)


def through_bfloat16(multiply: Evaluate, problem: Problem, operands: Operands) -> list[jax.Array]:
    """The results of an int8 problem, given a function that evaluates bfloat16 ones.

    XLA's int8 kernel for NVIDIA GPUs can return twice the sum (seen with JAX 0.11.2), and old
    versions of cuBLAS have a fault of their own. bfloat16 holds every int8 value.
    """
    factors = subset(operands, "a", "b")
    in_bfloat16 = dataclasses.replace(
        problem.bare(factors, F32), alpha=1.0, dtypes=(BF16, BF16), precision=lax.Precision.DEFAULT
    )

    def product(factors: Operands) -> jax.Array:
        converted = {name: x.with_array(x.array.astype(BF16)) for name, x in factors.items()}
        return multiply(in_bfloat16, converted)[0].astype(I32)

    k = flat_size(contracted(factors, problem.out_axes), sizes_of(factors))
    if isinstance(k, int) and k <= _BFLOAT16_CHUNK:
        total = product(factors)
    else:
        zeros, chunks = _split_k(in_bfloat16, factors, _BFLOAT16_CHUNK)
        total, _ = lax.scan(lambda total, chunk: (total + product(chunk), None), zeros, chunks)
    return reference.apply_epilogue(problem, Labelled(total, in_bfloat16.out_axes), operands)


def beyond_int32(multiply: Evaluate, problem: Problem, operands: Operands) -> list[jax.Array]:
    """The results of an int8 problem whose sums could overflow int32.

    JAX's 64-bit types may be off, so two int32 arrays hold the total, as `high * 2**16 + low`.
    If the whole formula is in int32, the total wraps as `jnp.dot`'s does. A kernel might saturate.
    """
    factors = subset(operands, "a", "b")
    in_int32 = dataclasses.replace(problem.bare(factors, I32), alpha=1.0)

    def add(total: list[jax.Array], chunk: Operands) -> tuple[list[jax.Array], None]:
        high, low = total
        low += multiply(in_int32, chunk)[0]
        return [high + (low >> 16), low & 0xFFFF], None

    zeros, chunks = _split_k(in_int32, factors, _INT8_CHUNK)
    halves, _ = lax.scan(add, [zeros, zeros], chunks)
    high, low = (half.astype(problem.epilogue_dtype) for half in halves)
    total = Labelled(high * 2**16 + low, in_int32.out_axes)
    return reference.apply_epilogue(problem, total, operands)


def _split_k(problem: Problem, factors: Operands, length: int) -> tuple[jax.Array, Operands]:
    """What `scan` needs: a sum of zero, and the chunks along a new first axis that has no label."""
    k_axes, sizes = contracted(factors, problem.out_axes), sizes_of(factors)
    k = flat_size(k_axes, sizes)

    def chunks(operand: Labelled) -> Labelled:
        free = "".join(label for label in operand.labels if label not in k_axes)
        shape, count = [sizes[label] for label in free], ceil_div(k, length)
        rows = operand.arrange(free + k_axes, sizes).reshape(*shape, k)
        rows = pad_axis(rows, -1, count * length).reshape(*shape, count, length)
        return Labelled(jnp.moveaxis(rows, -2, 0), free + k_axes[0])

    zeros = jnp.zeros_like(factors["a"].array, I32, [sizes[label] for label in problem.out_axes])
    return zeros, {name: chunks(operand) for name, operand in factors.items()}
