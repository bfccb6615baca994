"""`Located`: an array that knows where it lies in an argument, so a kernel can read it there.

XLA copies a slice or a transpose before a custom call reads it, and also before most of its own
products. In decoding, that copy takes longer than the product.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from jax_ltgemm._convert.equations import Equation
from jax_ltgemm._convert.layout import Factor, Layout, NoLayout, join, merge
from jax_ltgemm._convert.moves import follow
from jax_ltgemm._core.shapes import Shape


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Located:
    """Stands for `array`, which is what `layout` takes from `source`.

    Derivatives and all other uses go through `array`. Without those it is dead code.
    """

    array: jax.Array
    source: jax.Array
    layout: Layout

    @staticmethod
    def whole(array: jax.Array) -> "Located":
        return Located(array, array, Layout.whole(array.shape))

    def held_constant(self) -> "Located":
        """A scan would otherwise sum a gradient of zeros for `source`."""
        return dataclasses.replace(self, source=lax.stop_gradient(self.source))

    def picked(self, array: jax.Array, index: jax.Array) -> "Located":
        """The item that a scan takes from it, given that item's array."""
        return Located(array, self.source, self.layout.pick(0, index))

    def moved(self, eqn: Equation, indices: Sequence[Any], arrays: Sequence[Any]) -> Sequence[Any]:
        """The results of a move, given their arrays. A cast leaves only those."""
        try:
            layouts = follow(self.layout, eqn, indices)
        except NoLayout:
            return arrays
        if arrays[0].dtype != self.source.dtype:
            return arrays
        pairs = zip(arrays, layouts, strict=True)
        return [Located(array, self.source, self._with_shifts(x)) for array, x in pairs]

    def _with_shifts(self, layout: Layout) -> Layout:
        """A place in a stack is kept as data, so that equal layers share one trace."""
        in_view, shifts = {factor.axis for factor in merge(layout.factors)}, dict(layout.shifts)
        starts = list(layout.starts)
        for axis, length in enumerate(self.source.shape):
            if axis not in in_view and length != 1:
                shifts[axis], starts[axis] = shifts.get(axis, 0) + starts[axis], 0
        return dataclasses.replace(layout, starts=tuple(starts), shifts=shifts)


def index_in_stack(layout: Layout, source: Shape, order: Sequence[int]) -> Any:
    """Which item the view is, if the source is a stack of such views with their axes in `order`.

    It is `None` if the view is all of the source. Raises `NoLayout` if there is no such stack.
    """
    axes, size = layout.axes(), math.prod(layout.shape)
    strides = [math.prod(source[axis + 1 :]) for axis in range(len(source))]
    factors = join(axes[axis] for axis in order)
    flat = merge(Factor(0, x.stride * strides[x.axis], x.length) for x in factors)
    if flat != merge([Factor(0, 1, size)]) or math.prod(source) % size:
        raise NoLayout
    start = sum(x * stride for x, stride in zip(layout.starts, strides, strict=True))
    if start % size or any(strides[axis] % size for axis in layout.shifts):
        raise NoLayout
    if math.prod(source) == size:
        return None
    return sum((x * (strides[axis] // size) for axis, x in layout.shifts.items()), start // size)
