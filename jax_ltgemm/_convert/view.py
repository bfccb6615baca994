"""`View`: a frozen weight in a traced program, whose reshapes and slices are still pending."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_ltgemm._convert import cut
from jax_ltgemm._convert.layout import Factor, Layout, NoLayout, in_source_order, join, merge, size
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.packed import Packed


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """Stands for the array that `layout` takes from `weight[..., K, N]`.

    Every leaf of the weight has the weight's rank and leading axes.
    """

    weight: Frozen
    layout: Layout

    def moved(self, layout: Layout) -> "View":
        """A place in the stack is kept as data, so that layers under `jit` share one trace."""
        rank, shifts = self.weight.ndim - 2, dict(layout.shifts)
        for axis, start in enumerate(layout.starts[:rank]):
            if start or size(_along(layout, axis)) < self.weight.shape[axis]:
                shifts[axis] = shifts.get(axis, 0) + start
        starts = (0,) * rank + layout.starts[rank:]
        return View(self.weight, dataclasses.replace(layout, starts=starts, shifts=shifts))

    def selection(self, axis: int, gathered: Mapping[Factor, jax.Array] = {}) -> cut.Selection:
        """What is in view along an axis of the weight. `gathered` has indices for some factors."""
        start = self.layout.starts[axis] + self.layout.shifts.get(axis, 0)
        factors = _along(self.layout, axis)
        if all(x.stride == 1 for x in merge(factors)) and not gathered.keys() & factors:
            return cut.Selection(start, range(size(factors)))
        steps = [gathered.get(x, np.arange(x.length)) * x.stride for x in factors]
        return cut.Selection(start, functools.reduce(_outer_sum, steps))

    def compact(self) -> "View":
        """The same view of a weight that holds nothing else. Raises `NoLayout`."""
        weight, strides = self.weight, dict[Factor, int]()
        for axis in range(weight.ndim):
            weight = cut.cut(weight, axis, self.selection(axis))
            factors = _along(self.layout, axis)
            strides |= {x: size(factors[index + 1 :]) for index, x in enumerate(factors)}
        packed = tuple(x._replace(stride=strides[x]) for x in _factors(self.layout))
        return View(weight, Layout(self.layout.shape, packed, (0,) * weight.ndim))

    def widen(self, dtype: np.dtype, gathered: Mapping[Factor, jax.Array] = {}) -> jax.Array:
        """Dequantises what is in view, and gives it an axis for each factor."""
        weight, rows = self.weight, None
        for axis in range(weight.ndim):
            selection = self.selection(axis, gathered)
            try:
                weight = cut.cut(weight, axis, selection)
            except NoLayout:
                rows = selection.indices()
        if isinstance(weight, Packed) and rows is not None:
            values = cut.widen_packed_rows(weight, rows, dtype)
        else:
            values = weight.dequantize(dtype)
        factors = _factors(self.layout)
        stored = in_source_order(factors)
        values = values.reshape([gathered[x].size if x in gathered else x.length for x in stored])
        return values.transpose([stored.index(x) for x in factors])

    def split(self, spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> tuple[Any, Layout]:
        """The specs that shard a compact view's leaves as `spec` would, and a shard's layout."""
        weight, layout = self.weight, self.layout
        specs = [[None] * weight.ndim for _ in jax.tree.leaves(weight)]
        for axis, (factors, names) in enumerate(zip(layout.axes(), spec, strict=False)):
            count = math.prod(mesh.shape[name] for name in mesh_axes(names))
            if count == 1:
                continue
            outer = factors[0]
            length = weight.shape[outer.axis]
            if outer.stride * outer.length != length or outer.length % count:
                raise NoLayout
            if cut.is_packed_along(weight, outer.axis) and cut.has_order(weight):
                raise NoLayout
            for leaf, tile in zip(
                specs, jax.tree.leaves(cut.tiles(weight, outer.axis)), strict=True
            ):
                if tile and length // count % tile:
                    raise NoLayout
                leaf[cut.leaf_axis(weight, outer.axis)] = names if tile else None
            layout = layout.slice(axis, 0, layout.shape[axis] // count)
        return jax.tree.unflatten(
            jax.tree.structure(weight), [PartitionSpec(*x) for x in specs]
        ), layout

    def spec(self) -> PartitionSpec:
        """The explicit sharding of the array that a compact view stands for."""
        stored = jax.typeof(jax.tree.leaves(self.weight)[0]).sharding.spec
        if not any(stored):
            return PartitionSpec(*[None] * len(self.layout.shape))

        def names(factors: Sequence[Factor]) -> tuple[str, ...] | None:
            outer = (x for x in factors if x.stride * x.length == self.weight.shape[x.axis])
            entries = (stored[cut.leaf_axis(self.weight, x.axis)] for x in outer)
            return tuple(name for entry in entries for name in mesh_axes(entry)) or None

        return PartitionSpec(*map(names, self.layout.axes()))


def _factors(layout: Layout) -> Sequence[Factor]:
    """The factors of the view's axes, or if these cannot be told apart, of the whole view."""
    try:
        return join(layout.axes())
    except NoLayout:
        return merge(layout.factors)


def _along(layout: Layout, axis: int) -> list[Factor]:
    return in_source_order(factor for factor in _factors(layout) if factor.axis == axis)


def _outer_sum(slow: Any, fast: Any) -> Any:
    return (slow[:, None] + fast[None, :]).ravel()


def mesh_axes(entry: Any) -> tuple[str, ...]:
    """The names in one entry of a `PartitionSpec`."""
    return entry if isinstance(entry, tuple) else (entry,) if isinstance(entry, str) else ()
