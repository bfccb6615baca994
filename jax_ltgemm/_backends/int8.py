"""Exact int8 products that use no int8 kernel.

XLA's int8 kernel for NVIDIA GPUs can return twice the sum (seen with JAX 0.11.2), and old versions
of cuBLAS have a fault of their own. bfloat16 holds every int8 value, and float32 holds every sum of
up to 1024 of their products, so we multiply chunks of K in bfloat16 and add the results in int32.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import Labelled, ceil_div, flat_size, pad_axis
from jax_ltgemm._core.dtypes import BF16, F32, I32
from jax_ltgemm._core.problem import Evaluate, Operands, Problem, contracted, sizes_of, subset

_CHUNK = 2**24 // 128**2


def needs_int8_kernel(problem: Problem, operands: Operands) -> bool:
    """Scales that vary along K are applied first, which makes a floating-point product."""
    return problem.arithmetic.compute == "32I" and not reference.scaled_along_k(problem, operands)


def through_bfloat16(multiply: Evaluate, problem: Problem, operands: Operands) -> list[jax.Array]:
    """The results of an int8 problem, given a function that evaluates bfloat16 ones."""
    factors, sizes = subset(operands, "a", "b"), sizes_of(operands)
    in_bfloat16 = dataclasses.replace(
        problem.bare(factors, F32), alpha=1.0, dtypes=(BF16, BF16), precision=lax.Precision.DEFAULT
    )

    def product(factors: Operands) -> jax.Array:
        converted = {name: x.with_array(x.array.astype(BF16)) for name, x in factors.items()}
        return multiply(in_bfloat16, converted)[0].astype(I32)

    k_axes = contracted(operands, problem.out_axes)
    k = flat_size(k_axes, sizes)
    if isinstance(k, int) and k <= _CHUNK:
        return reference.apply_epilogue(
            problem, Labelled(product(factors), in_bfloat16.out_axes), operands
        )

    def chunks(operand: Labelled) -> Labelled:
        """Splits K into chunks along a new first axis. It has no label, as `scan` removes it."""
        free = "".join(label for label in operand.labels if label not in k_axes)
        shape, count = [sizes[label] for label in free], ceil_div(k, _CHUNK)
        rows = pad_axis(
            operand.arrange(free + k_axes, sizes).reshape(*shape, k), -1, count * _CHUNK
        )
        return Labelled(jnp.moveaxis(rows.reshape(*shape, count, _CHUNK), -2, 0), free + k_axes[0])

    shape = [sizes[label] for label in in_bfloat16.out_axes]
    total, _ = lax.scan(
        lambda total, factors: (total + product(factors), None),
        jnp.zeros_like(operands["a"].array, I32, shape),
        {name: chunks(operand) for name, operand in factors.items()},
    )
    return reference.apply_epilogue(problem, Labelled(total, in_bfloat16.out_axes), operands)
