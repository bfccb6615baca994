"""`Layout`: where a reshaped, transposed or sliced array lies in the array that it came from."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ltgemm._core.shapes import Shape


class NoLayout(Exception):
    """Strides cannot describe the result, or a frozen weight cannot be used in that way."""


class Factor(NamedTuple):
    """An index that takes `length` steps of `stride` along one axis of the source."""

    axis: int
    stride: int
    length: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Layout:
    """A strided view, as NumPy has them, but with each stride along one axis of the source.

    Attributes:
        factors: The view's elements in order, from the slowest index to the fastest. They need not
            end where the axes of `shape` do, so a reshape changes only `shape`.
        starts: The view's first element, along each axis of the source.
        shifts: Traced amounts to add to `starts`, by axis.
    """

    shape: Shape = dataclasses.field(metadata={"static": True})
    factors: tuple[Factor, ...] = dataclasses.field(metadata={"static": True})
    starts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    shifts: dict[int, Any] = dataclasses.field(default_factory=dict)

    @staticmethod
    def whole(shape: Shape) -> "Layout":
        factors = tuple(Factor(axis, 1, length) for axis, length in enumerate(shape))
        return Layout(shape, factors, (0,) * len(shape))

    def axes(self) -> list[list[Factor]]:
        """The factors of each axis of the view. An axis of length 1 has none."""
        if not all(isinstance(length, int) and length for length in self.shape):
            raise NoLayout
        remaining, axes = merge(self.factors), []
        for length in self.shape:
            factors = []
            while length > 1:
                factor = remaining.pop(0)
                inner = factor.length // length
                if factor.length == inner * length and inner > 1:
                    remaining.insert(0, factor._replace(length=inner))
                    factor = Factor(factor.axis, factor.stride * inner, length)
                if length % factor.length:
                    raise NoLayout
                factors.append(factor)
                length //= factor.length
            axes.append(factors)
        return axes

    def is_all_of(self, shape: Shape) -> bool:
        """Whether it is a source of this shape, unchanged."""
        return self.shape == shape and merge(self.factors) == merge(Layout.whole(shape).factors)

    def reshape(self, shape: Sequence[int]) -> "Layout":
        return dataclasses.replace(self, shape=tuple(shape))

    def transpose(self, order: Sequence[int]) -> "Layout":
        axes = self.axes()
        factors = join(axes[axis] for axis in order)
        return dataclasses.replace(self, shape=tuple(self.shape[i] for i in order), factors=factors)

    def slice(self, axis: int, start: Any, length: int, step: int = 1) -> "Layout":
        """Takes `length` elements along an axis. `start` may be traced, and must be in range."""
        if length == self.shape[axis]:
            return self
        if not length:
            raise NoLayout
        before, after = self.shape[:axis], self.shape[axis + 1 :]
        if step > 1 and step * length == self.shape[axis]:
            return self.reshape((*before, length, step, *after)).pick(axis + 1, start)
        axes, is_static = self.axes(), isinstance(start, int)
        outer, *inner = axes[axis]
        unit = size(inner)
        if inner and (not is_static or step > 1 or start % unit or length % unit):
            raise NoLayout
        axes[axis] = [Factor(outer.axis, outer.stride * step, length // unit), *inner]
        starts, shifts = list(self.starts), dict(self.shifts)
        if is_static:
            starts[outer.axis] += start // unit * outer.stride
        else:
            shifts[outer.axis] = shifts.get(outer.axis, 0) + start * outer.stride
        return Layout((*before, length, *after), join(axes), tuple(starts), shifts)

    def pick(self, axis: int, index: Any) -> "Layout":
        return self.slice(axis, index, 1).reshape(self.shape[:axis] + self.shape[axis + 1 :])


def join(axes: Iterable[Iterable[Factor]]) -> tuple[Factor, ...]:
    return tuple(itertools.chain.from_iterable(axes))


def size(factors: Iterable[Factor]) -> int:
    return math.prod(factor.length for factor in factors)


def in_source_order(factors: Iterable[Factor]) -> list[Factor]:
    return sorted(factors, key=lambda factor: (factor.axis, -factor.stride))


def merge(factors: Iterable[Factor]) -> list[Factor]:
    """Joins neighbours that continue each other, and drops factors of length 1."""
    merged: list[Factor] = []
    for factor in (each for each in factors if each.length != 1):
        if merged and merged[-1][:2] == (factor.axis, factor.stride * factor.length):
            factor = factor._replace(length=merged.pop().length * factor.length)
        merged.append(factor)
    return merged


def clamp(index: Any, last: int) -> Any:
    """Brings indices of any integer type into range. A constant becomes a Python integer."""
    if not isinstance(index, jax.Array):
        return min(max(int(index), 0), last)
    return jnp.clip(index, 0, min(last, jnp.iinfo(index.dtype).max)).astype(jnp.int32)
