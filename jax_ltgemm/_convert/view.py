"""`View`: a frozen weight in a traced program, whose reshapes and slices are still pending."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from jax_ltgemm._backends.record import Record, attach
from jax_ltgemm._convert import cut
from jax_ltgemm._convert.layout import Factor, Layout, NoLayout, in_source_order, join, merge, size
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._quantize.tiled import Tiled


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """Stands for the array that `layout` takes from `weight[..., K, N]`.

    Every leaf of the weight has the weight's rank and leading axes.
    """

    weight: Tiled
    layout: Layout

    def moved(self, layout: Layout) -> "View":
        """A place in the stack is kept as data, so that layers under `jit` share one trace."""
        rank, shifts = self.weight.ndim - 2, dict(layout.shifts)
        for axis, start in enumerate(layout.starts[:rank]):
            if start or size(_along(layout, axis)) < self.weight.shape[axis]:
                shifts[axis] = shifts.get(axis, 0) + start
        starts = (0,) * rank + layout.starts[rank:]
        layout = dataclasses.replace(layout, starts=starts, shifts=shifts)
        return dataclasses.replace(self, layout=layout)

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

    def plain(self) -> Tiled:
        """The `Quantized` or `Packed` that stands for the same array, with the view's shape.

        Raises `NoLayout` if the view cuts groups or blocks, or has them outside its last two axes.
        """
        if self.layout.is_all_of(self.weight.shape) and not self.layout.shifts:
            return self.weight
        view = self.compact()
        weight, axes = view.weight, view.layout.axes()
        if len(axes) < 2:
            raise NoLayout
        along = [in_source_order(x for x in join(axes) if x.axis == i) for i in range(weight.ndim)]
        first, last = (along[weight._stored_axis(weight.ndim + i)] for i in (-2, -1))
        # The leaves keep their orientation, which for a `Packed` has K before N.
        transposed = bool(first) and first[-1] in axes[-1]
        if not isinstance(weight, Packed) and last and last[-1] in axes[-2] + axes[-1]:
            transposed = last[-1] in axes[-2]
        axes = [*axes[:-2], *axes[:-3:-1]] if transposed else axes
        if isinstance(weight, Packed):
            is_whole = axes[-2] == first
            if not first or first[-1:] != axes[-2][-1:] or not (is_whole or weight._units()[0]):
                raise NoLayout
        stored = join(along[weight._stored_axis(axis)] for axis in range(weight.ndim))

        def rearrange(leaf: jax.Array, *tiles: int) -> jax.Array:
            lengths = {x: x.length if tiles[x.axis] else 1 for x in stored}
            for factors, tile in zip(along, tiles, strict=True):
                if tile > 1 and factors:
                    inner = factors[-1]
                    homes = [each for each in axes[-2:] if each[-1:] == [inner]]
                    if not homes or (inner.length % tile and not homes[0] == factors == [inner]):
                        raise NoLayout
                    lengths[inner] = ceil_div(inner.length, tile)
            if any(len({tiles[x.axis] == 0 for x in each}) > 1 for each in axes[-2:]):
                raise NoLayout  # Part of an axis would share a scale.
            leaf = leaf.reshape([lengths[x] for x in stored])
            leaf = leaf.transpose([stored.index(x) for x in join(axes)])
            lengths |= {x: x.length for x in join(axes[:-2])}
            leaf = jnp.broadcast_to(leaf, [lengths[x] for x in join(axes)])
            return leaf.reshape([math.prod(lengths[x] for x in each) for each in axes])

        tiles = map(weight._tiles, range(weight.ndim))
        return weight._map(rearrange, *tiles)._replace(transposed=transposed)

    def widen(self, dtype: np.dtype, gathered: Mapping[Factor, jax.Array] = {}) -> jax.Array:
        """Dequantises what is in view, and gives it an axis for each factor."""
        factors = _factors(self.layout)
        stored, values = in_source_order(factors), self._selected(dtype, gathered)
        values = values.reshape([gathered[x].size if x in gathered else x.length for x in stored])
        return values.transpose([stored.index(x) for x in factors])

    def _selected(self, dtype: np.dtype, gathered: Mapping[Factor, jax.Array]) -> jax.Array:
        """What is in view, with the weight's own axes."""
        weight, rows = self.weight, None
        for axis in range(weight.ndim):
            selection = self.selection(axis, gathered)
            try:
                weight = cut.cut(weight, axis, selection)
            except NoLayout:
                rows = selection.indices()
        if isinstance(weight, Packed) and rows is not None:
            return cut.widen_packed_rows(weight, rows, dtype)
        return weight.dequantize(dtype)

    def with_note(self, array: jax.Array, dtype: np.dtype, reason: str) -> jax.Array:
        """The array, with a record for `explain` about this view, which stands for `dtype`."""
        weight = self.weight
        dtypes = weight.code_type, str(weight.scale.dtype), str(dtype)
        record = Record(0, weight.shape[-1], weight.shape[-2], 1, dtypes, "xla", reason=reason)
        return attach(record, [array])[0]

    def split(self, spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> tuple[Any, Layout]:
        """The specs that shard a compact view's leaves as `spec` would, and a shard's layout."""
        weight, layout = self.weight, self.layout
        sharded = {}
        for axis, (factors, names) in enumerate(zip(layout.axes(), spec, strict=False)):
            count = math.prod(mesh.shape[name] for name in mesh_axes(names))
            if count == 1:
                continue
            if not factors or factors[0].length % count:
                raise NoLayout(f"axis {axis} cannot be divided evenly into {count} shards")
            outer = factors[0]
            length, unit = weight.shape[outer.axis], weight._unit(outer.axis)
            if outer.stride * outer.length != length:
                raise NoLayout(f"axis {axis} is stored within another, as it was not sharded then")
            if not unit:
                raise NoLayout(f"axis {axis} is reordered (desc_act), or ends inside a word")
            if length // count % unit:
                raise NoLayout(f"shards of {length // count} would cut groups or blocks of {unit}")
            sharded[outer.axis] = names
            layout = layout.slice(axis, 0, layout.shape[axis] // count)

        def leaf_spec(leaf: Any, *tiles: int) -> PartitionSpec:
            axes = map(weight._stored_axis, range(np.ndim(leaf)))
            return PartitionSpec(*(sharded.get(axis) if tiles[axis] else None for axis in axes))

        return weight._map(leaf_spec, *map(weight._tiles, range(weight.ndim))), layout

    def spec(self) -> PartitionSpec:
        """The explicit sharding of the array that a compact view stands for."""
        stored = jax.typeof(jax.tree.leaves(self.weight)[0]).sharding.spec
        if not any(stored):
            return PartitionSpec(*[None] * len(self.layout.shape))

        def names(factors: Sequence[Factor]) -> tuple[str, ...] | None:
            outer = (x for x in factors if x.stride * x.length == self.weight.shape[x.axis])
            entries = (stored[self.weight._stored_axis(x.axis)] for x in outer)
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
