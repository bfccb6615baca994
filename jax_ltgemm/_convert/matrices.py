"""`Matrices`: how a weight becomes the stack `[..., K, N]` that is stored, given its products."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_ltgemm._convert.layout import Factor, Layout, NoLayout, join, size
from jax_ltgemm._convert.sites import Site
from jax_ltgemm._convert.view import mesh_axes
from jax_ltgemm._core.shapes import Shape


class Matrices(NamedTuple):
    """A rearrangement of a weight.

    Attributes:
        factors: The weight's axes in order, cut wherever a product's view of them is.
        groups: The factors of each axis of `[..., K, N]`.
        sharding: Of that stack, if the weight is sharded.
    """

    original: Shape
    factors: tuple[Factor, ...]
    groups: tuple[tuple[Factor, ...], ...]
    sharding: NamedSharding | None

    @staticmethod
    def of(w: Any, uses: Sequence[Site]) -> "Matrices":
        """Raises `NoLayout` if no one stack suits all these products."""
        factors = _cut_at_strides(w.shape, uses)
        axes, sharding = _assign_axes(factors, uses), _named_sharding(w)
        # An axis's mesh axes go to its outermost factor, and stay in force if that leads its group.
        spec = dict(enumerate(sharding.spec if sharding else ()))
        outermost = (x for x in factors if x.stride * x.length == w.shape[x.axis])
        names = {x: mesh_axes(spec[x.axis]) for x in outermost if spec.get(x.axis)}
        groups = [[x] for x in axes.stack]
        groups += [sorted(group, key=lambda x: x not in names) for group in (axes.k, axes.n)]
        specs = (tuple(name for x in group for name in names.get(x, ())) for group in groups)
        wanted = PartitionSpec(*(x or None for x in specs))
        sharding = sharding.update(spec=wanted) if sharding and names else None
        return Matrices(tuple(w.shape), tuple(factors), tuple(map(tuple, groups)), sharding)

    @property
    def stack(self) -> tuple[Factor, ...]:
        return join(self.groups[:-2])

    @property
    def k(self) -> tuple[Factor, ...]:
        return self.groups[-2]

    def is_contracted_by(self, use: Site) -> bool:
        """Whether the product sums along `k`."""
        try:
            return set(_covered(self.factors, use, use.weight_axes.summed)) == set(self.k)
        except NoLayout:
            return False

    def arrange(self, w: jax.Array) -> jax.Array:
        """Makes the stack from the weight."""
        w = w.reshape([x.length for x in self.factors])
        w = w.transpose([*map(self.factors.index, join(self.groups))])
        return w.reshape([size(group) for group in self.groups])

    def layout(self) -> Layout:
        """Where the weight lies in the stack."""
        places = {
            x: Factor(axis, size(group[index + 1 :]), x.length)
            for axis, group in enumerate(self.groups)
            for index, x in enumerate(group)
        }
        return Layout(
            self.original, tuple(map(places.__getitem__, self.factors)), (0,) * len(self.groups)
        )

    def locate(self, view: Layout, steps: Sequence[Factor], group: Sequence[Factor]) -> Any:
        """Walks a view of the weight along `steps`, and gives each index along `group`.

        The group is `k`, or `stack`, whose axes count as one. The result is traced if the view is.
        """
        counts = np.indices([x.length for x in steps], np.int32).reshape(len(steps), size(steps))
        found = np.zeros(size(steps), np.int32)
        for factor in group:
            axis = factor.axis
            walked = sum(y * x.stride for x, y in zip(steps, counts, strict=True) if x.axis == axis)
            place = view.starts[axis] + view.shifts.get(axis, 0) + walked
            found = found * factor.length + place // factor.stride % factor.length
        return found


def covers(part: Factor, factor: Factor) -> bool:
    """Whether a factor of a product's view steps along one of `Matrices.factors`."""
    return part.axis == factor.axis and part.stride <= factor.stride < part.stride * part.length


class _Axes(NamedTuple):
    """The factors of a weight, by the axis of `[..., K, N]` that they go to."""

    stack: list[Factor]
    k: list[Factor]
    n: list[Factor]


def _named_sharding(w: Any) -> NamedSharding | None:
    """A traced array shows only the explicit axes of its mesh."""
    sharding = getattr(jax.typeof(w) if isinstance(w, jax.core.Tracer) else w, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _factors_of(use: Site, axes: Sequence[int] | None = None) -> tuple[Factor, ...]:
    if use.origin.layout is None:
        raise NoLayout
    factors = use.origin.layout.axes()
    return join(factors if axes is None else (factors[axis] for axis in axes))


def _cut_at_strides(shape: Shape, uses: Sequence[Site]) -> list[Factor]:
    """Splits the weight's axes wherever a product's view of them does."""
    factors, seen = [], join(map(_factors_of, uses))
    for axis, length in enumerate(shape):
        strides = sorted({1, length, *(x.stride for x in seen if x.axis == axis)}, reverse=True)
        for outer, stride in itertools.pairwise(strides):
            if outer % stride:
                raise NoLayout
            factors.append(Factor(axis, stride, outer // stride))
    return factors


def _covered(factors: Sequence[Factor], use: Site, axes: Sequence[int]) -> list[Factor]:
    """The factors that these axes of a product's weight step along."""
    parts = _factors_of(use, axes)
    return [x for x in factors if any(covers(y, x) for y in parts)]


def _assign_axes(factors: Sequence[Factor], uses: Sequence[Site]) -> _Axes:
    """What no product contracts or keeps as columns is stacked: layers, experts and the like."""
    k, *others = (_covered(factors, use, use.weight_axes.summed) for use in uses)
    if any(other != k for other in others):
        raise NoLayout("its products contract different axes")
    free = [_covered(factors, use, use.weight_axes.free) for use in uses]
    n = [x for x in factors if all(x in each for each in free)]
    return _Axes([x for x in factors if x not in k and x not in n], k, n)
