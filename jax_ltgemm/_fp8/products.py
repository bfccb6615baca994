"""`Scaled`: a labelled 8-bit operand, and the products that a recipe makes of such."""

import dataclasses
from collections.abc import Iterable, Sequence

import jax
import numpy as np
from jax import lax

from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import BLOCK, Labelled, Size, measure
from jax_ltgemm._core.dtypes import widen
from jax_ltgemm._core.problem import Operands, Problem
from jax_ltgemm._fp8.recipe import Recipe, Role, block_of, dtype_of
from jax_ltgemm._gemm.primitive import bind
from jax_ltgemm._quantize.gating import count_outputs
from jax_ltgemm._quantize.primitive import quantize_p
from jax_ltgemm._quantize.reference import Copy
from jax_ltgemm._sharding import meshes


@dataclasses.dataclass(frozen=True)
class Scaled:
    """`data * scale`. The data's last axis may end in padding."""

    data: Labelled
    scale: Labelled | None = None

    def as_operands(self, name: str) -> Operands:
        return {name: self.data} | ({f"{name}_scale": self.scale} if self.scale else {})

    @staticmethod
    def from_operands(operands: Operands, name: str) -> "Scaled":
        return Scaled(operands[name], operands.get(f"{name}_scale"))

    def widen(self, dtype: np.dtype, depth: str = "", length: Size = None) -> Labelled:
        """The values. If the axis `depth` is padded, it is cut back to `length`."""
        data = self.data
        if depth and data.length(depth) != length:
            data = Labelled(lax.slice_in_dim(data.array, 0, length, axis=-1), data.axes)
        if self.scale:
            sizes = measure([(data.axes, data.array.shape)])
            scale = meshes.shard_like(self.scale, data)
            data = reference.times(data, scale, widen(dtype), sizes)
        return Labelled(data.array.astype(dtype), data.axes)


def quantize_along(
    inputs: Sequence[Labelled],
    depths: Iterable[str],
    recipe: Recipe,
    role: Role,
    problem: Problem,
    *,
    padded: Iterable[str],
) -> list[dict[str, Scaled]]:
    """For each label in `depths`, the copy that a product which contracts it wants.

    That is for one input, or for each of `gating.outputs` of several.
    """
    axes = inputs[0].axes

    def copy_for(depth: str) -> Copy:
        transposed = depth != axes[-1]
        outer, inner = block_of(recipe, role)
        block = (inner, outer) if transposed else (outer, inner)
        return Copy(dtype_of(recipe, role), block, transposed, depth in padded)

    copies = {depth: copy_for(depth) for depth in depths}
    results = quantize_p.bind(
        *meshes.vary_alike([x.array for x in inputs]),
        activation=problem.gating if len(inputs) > 1 else None,
        copies=tuple(copies.values()),
        implementation=problem.implementation,
    )
    arrays = iter(results)

    def take(copy: Copy) -> Scaled:
        return Scaled(*(Labelled(next(arrays), labels) for labels in copy.labels(axes)))

    return [
        {depth: take(copy) for depth, copy in copies.items()} for _ in range(count_outputs(inputs))
    ]


def is_long(length: Size) -> bool:
    """Whether padding an axis to a multiple of 128 would at most double it."""
    return not isinstance(length, int) or length >= BLOCK


def multiply(
    problem: Problem, a: Scaled, b: Scaled, depth: str, addends: Operands
) -> Sequence[jax.Array]:
    """The problem's results, with these operands. The primitive wants `depth` to be called `k`."""
    swap = str.maketrans(f"{depth}k{depth.upper()}K", f"k{depth}K{depth.upper()}")
    operands = {**a.as_operands("a"), **b.as_operands("b"), **addends}
    problem = dataclasses.replace(
        problem,
        out_axes=problem.out_axes.translate(swap),
        out_cuts=tuple((label.translate(swap), names) for label, names in problem.out_cuts),
        dtypes=(a.data.array.dtype, b.data.array.dtype),
    )
    swapped = {name: Labelled(x.array, x.axes.translate(swap)) for name, x in operands.items()}
    return bind(problem, swapped)
