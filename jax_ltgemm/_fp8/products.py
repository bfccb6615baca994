"""Which FP8 copy of an operand each product needs, and the product of two such copies."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax

from jax_ltgemm._core.activations import count_gate_outputs
from jax_ltgemm._core.axes import BLOCK, Labelled, Size
from jax_ltgemm._core.problem import Operands, Problem
from jax_ltgemm._fp8.recipe import Recipe, Role, block_of, dtype_of
from jax_ltgemm._gemm.primitive import bind
from jax_ltgemm._quantize.primitive import quantize_p
from jax_ltgemm._quantize.reference import Copy
from jax_ltgemm._quantize.scaled import Scaled
from jax_ltgemm._sharding import meshes

# The FP8 copies of one matrix. Each product needs its contracted axis last and scaled along that
# axis, so a copy's key is the label that its product contracts.
Copies = dict[str, Scaled]


def quantize_for_products(
    inputs: Sequence[Labelled],
    contracted: Iterable[str],
    recipe: Recipe,
    role: Role,
    problem: Problem,
    *,
    padded: Iterable[str],
) -> list[Copies]:
    """Makes a copy for each label in `contracted`, in one pass. Those in `padded` get padding.

    With one input the list has one entry. With more, it has one for each output of `apply_gate`.
    """
    axes = inputs[0].axes

    def copy_for(label: str) -> Copy:
        transposed = label != axes[-1]
        outer, inner = block_of(recipe, role)
        block = (inner, outer) if transposed else (outer, inner)
        return Copy(dtype_of(recipe, role), block, transposed, label in padded)

    copies = {label: copy_for(label) for label in contracted}
    results = quantize_p.bind(
        *meshes.vary_alike([x.array for x in inputs]),
        activation=problem.hidden_activation if len(inputs) > 1 else None,
        copies=tuple(copies.values()),
        implementation=problem.implementation,
    )
    arrays = iter(results)

    def take(copy: Copy) -> Scaled:
        return Scaled(*(Labelled(next(arrays), labels) for labels in copy.labels(axes)))

    outputs = range(count_gate_outputs(len(inputs)))
    return [{label: take(copy) for label, copy in copies.items()} for _ in outputs]


def fills_a_block(length: Size) -> bool:
    """Whether the axis has at least 128 elements, so that padding to blocks at most doubles it."""
    return not isinstance(length, int) or length >= BLOCK


def multiply(problem: Problem, a: Scaled, b: Scaled, addends: Operands) -> Sequence[jax.Array]:
    """Computes the problem's results with these two as its operands."""
    problem = dataclasses.replace(problem, dtypes=(a.data.array.dtype, b.data.array.dtype))
    return bind(problem, {**a.as_operands("a"), **b.as_operands("b"), **addends})
