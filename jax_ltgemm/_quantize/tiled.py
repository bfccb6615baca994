"""`Tiled`: what `Quantized` and `Packed` share, which are codes with a scale for each tile."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, Self

import jax

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.problem import Operands
from jax_ltgemm._core.shapes import Shape
from jax_ltgemm._core.weight import CodedWeight
from jax_ltgemm._quantize.array_like import Frozen


class Tiled(Frozen):
    """A frozen weight whose leaves have its own axes, but perhaps the last two swapped."""

    scale: Any
    transposed: bool
    code_type: str
    # The layout that it had before `shard_map` cut or joined it inside its tiles, if that happened.
    _cut_from: "_Fragile | None" = None

    @property
    def shape(self) -> Shape:
        """The shape of the array that it stands for, even if it is stored transposed."""
        shape = self._stored_shape()
        return (*shape[:-2], *shape[:-3:-1]) if self.transposed else shape

    def _stored_shape(self) -> Shape:
        raise NotImplementedError

    def _stored_axis(self, axis: int) -> int:
        """The axis of the leaves that holds this axis of the array, and the reverse."""
        return 2 * self.ndim - 3 - axis if self.transposed and axis >= self.ndim - 2 else axis

    def _tiles(self, axis: int) -> Any:
        """For each leaf, how many elements along the axis share an entry, or 0 if all do."""
        raise NotImplementedError

    def _units(self) -> tuple[int, ...]:
        """For the last two stored axes, what a shard must be a multiple of, or 0 for none."""
        raise NotImplementedError

    def _unit(self, axis: int) -> int:
        return self._units()[self._stored_axis(axis) - self.ndim] if axis >= self.ndim - 2 else 1

    def _labelled(self, axes: str) -> CodedWeight:
        """Labels a checked weight, given the labels of the array that it stands for."""
        raise NotImplementedError

    def _times(self, a: Labelled, axes: str) -> Operands:
        """The operands of `a` times a checked weight."""
        return {"a": a, **self._labelled(axes).as_operands()}

    def _full_rank(self) -> Self:
        """Gives each leaf of a checked weight the weight's rank and leading axes."""
        return self

    def _transpose(self) -> Self:
        return self._replace(transposed=not self.transposed)

    def _take(self, index: Any) -> Self:
        return self._checked("this weight")._full_rank()._map(lambda leaf: leaf[index])

    def _map(self, function: Callable[..., Any], *others: "Tiled") -> Self:
        """Like `jax.tree.map`, but takes the leaves out of any partitioning boxes."""
        names = (name for name in self._fields[: self._children] if getattr(self, name) is not None)
        return self._replace(
            **{x: function(*(unbox(getattr(w, x)) for w in (self, *others))) for x in names}
        )

    # `shard_map` cuts each leaf evenly. If the last group is partial, the shards then look like
    # valid weights, but have each other's scales. Only the pytree's static data can tell.

    def _static(self) -> Any:
        static, lengths = self._stored_static(), self._lengths()
        if self._cut_from:
            return dataclasses.replace(self._cut_from, static=static, is_cut=True)
        if not lengths:
            return _Fragile(static, is_cut=None)
        units = self._units()
        if all(unit and length % unit == 0 for length, unit in zip(lengths, units, strict=True)):
            return static
        return _Fragile(static, False, lengths, units, self._manual_axes())

    def _stored_static(self) -> Any:
        return super()._static()

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        if not isinstance(static, _Fragile):
            return cls._from_parts(static, children)
        weight = cls._from_parts(static.static, children)
        if (static.is_cut or weight._manual_axes() != static.manual_axes) and static.breaks(weight):
            weight._cut_from = static
        return weight

    @classmethod
    def _from_parts(cls, static: Any, children: Any) -> Self:
        return cls(*children, *static)

    def _replace(self, **changes: Any) -> Self:
        weight = super()._replace(**changes)
        if self._cut_from and self._cut_from.breaks(weight):
            weight._cut_from = self._cut_from
        return weight

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), self._cut_from and {"_cut_from": self._cut_from}

    def _lengths(self) -> Shape:
        """Of the last two stored axes. There are none if the leaves are specs or the like."""
        codes, scale = (getattr(unbox(x), "shape", None) for x in self._values()[:2])
        if not (isinstance(codes, tuple) and isinstance(scale, tuple) and len(codes) > 1):
            return ()
        return self._stored_shape()[-2:] if all(isinstance(x, int) for x in codes[-2:]) else ()

    def _manual_axes(self) -> tuple[str, ...]:
        codes = unbox(self._values()[0])
        is_traced = isinstance(codes, jax.core.Tracer)
        return jax.typeof(codes).sharding.mesh.manual_axes if is_traced else ()

    def _check_not_cut(self, name: str) -> None:
        if was := self._cut_from:
            raise ValueError(
                f"shard_map has made matrices of shape {self._lengths()} from those of {name}, "
                f"which are stored as {was.lengths}. That breaks their groups or blocks of scales, "
                "or the order of their rows (desc_act). Shard another axis, or quantise with a "
                "group_size that divides each shard."
            )


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Fragile:
    """The static data of a weight that even shards can break, with what it takes to see that.

    It equals `static`, so the weight has the same tree structure as a weight of any other shape. A
    broken one differs from a sound one, so that they never share a trace. Specs match both.

    Attributes:
        is_cut: Whether the weight is broken, or `None` if its leaves have no shapes.
        lengths, units, manual_axes: What `Tiled`'s methods gave for the sound weight.
    """

    static: Any
    is_cut: bool | None = False
    lengths: Shape = ()
    units: tuple[int, ...] = ()
    manual_axes: tuple[str, ...] = ()

    def breaks(self, weight: Tiled) -> bool:
        """Whether the weight can be neither a shard of the sound one, nor several of it."""
        return any(
            old != new and (not unit or (min(old, new) % unit and max(old, new) > unit))
            for old, new, unit in zip(self.lengths, weight._lengths(), self.units, strict=False)
        )

    def __eq__(self, other: object) -> bool:
        that = other if isinstance(other, _Fragile) else _Fragile(other)
        return self.static == that.static and {self.is_cut, that.is_cut} != {True, False}

    def __hash__(self) -> int:
        return hash(self.static)

    def __repr__(self) -> str:
        return repr(self.static)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.static)


def unbox(child: Any) -> Any:
    """The array in a partitioning box, which is any pytree with one leaf."""
    if isinstance(child, jax.Array | list | tuple):
        return child
    leaves = jax.tree.leaves(child)
    return leaves[0] if len(leaves) == 1 else child
