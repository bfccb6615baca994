"""`StoredWeight`: what `quantize_weights` puts in a weight's place.

Pickles name this module, and checkpoints and exports hold these fields and `_key`, so none of
them may change.
"""

import functools
import json
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey
from jax.typing import DTypeLike

from jax_ltgemm._convert.layout import Factor, Layout, NoLayout, size
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.dtypes import I8
from jax_ltgemm._core.shapes import Shape
from jax_ltgemm._quantize import array_like
from jax_ltgemm._quantize.array_like import Frozen
from jax_ltgemm._quantize.quantized import Quantized
from jax_ltgemm._quantize.tiled import Tiled

VERSION = 1


class _Fields(NamedTuple):
    frozen: Any  # A Quantized or a Packed, [..., K, N].
    original: str  # JSON: the original's shape and type, and its factors in `frozen`.
    version: int = VERSION


class StoredWeight(Frozen, _Fields):  # type: ignore[misc]
    """A weight in a few bits, with the original's `shape` and `dtype`. Its fields are private."""

    _children = 1

    @staticmethod
    def of(frozen: Any, layout: Layout, dtype: np.dtype) -> "StoredWeight":
        original = {"shape": layout.shape, "dtype": dtype.name, "factors": layout.factors}
        return StoredWeight(frozen, json.dumps(original))

    @property
    def shape(self) -> Shape:
        layout = self._current_layout()
        return layout.shape if layout else _parse(self.original)[0]

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(json.loads(self.original)["dtype"])

    def __repr__(self) -> str:
        return f"StoredWeight({self.dtype}{list(self.shape)}, as {self.frozen!r})"

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Computes the array that it stands for."""
        view = view_of("this weight", self)

        def widen(view: View) -> jax.Array:
            return view.widen(np.dtype(dtype)).reshape(view.layout.shape)

        return array_like.compute_sharded(view.spec(), widen, view)

    def _checked(self, name: str) -> Tiled:
        try:
            return view_of(name, self).plain()
        except NoLayout:
            # Its tiles do not lie along the last two axes, so each element gets its own scale.
            values = self.dequantize()
            return Quantized(jnp.ones_like(values, I8), values)

    def _transpose(self) -> "StoredWeight":
        order = *range(self.ndim - 2), self.ndim - 1, self.ndim - 2
        return self.of(self.frozen, layout_of("this weight", self).transpose(order), self.dtype)

    def _take(self, index: Any) -> "StoredWeight":
        layout = layout_of("this weight", self)
        if _shared_axes(layout):
            part = self._replace(frozen=self.frozen[index])
            return self.of(part.frozen, layout_of("this weight", part), self.dtype)
        frozen = self._checked("this weight")[index]
        return self.of(frozen, Layout.whole(frozen.shape), self.dtype)

    def _keys(self) -> list[Any]:
        """Spells out the version and the factors, since Orbax stores only leaves and their paths.

        Two layouts can have leaves of the same shapes, and neither may be restored into the other.
        """
        factors = ("x".join(map(str, each)) for each in _parse(self.original)[1])
        return [DictKey(f"v{self.version}_{'_'.join(factors)}")]

    def _current_layout(self) -> Layout | None:
        """How the array lies in `frozen`, or `None` if the leaves no longer fit.

        `scan`, `vmap`, `shard_map` and stacking change the leaves but not `original`. That is sound
        for the leading axes which the leaves share with the original, so the leaves decide those.
        """
        if not (isinstance(self.frozen, Tiled) and self.frozen._lengths()):
            return None
        (original, factors), shape = _parse(self.original), self.frozen.shape
        # K or N has no factor if its length is 1.
        rank = max((x.axis + 1 for x in factors if x.length != 1), default=0)
        rank = max(rank + (shape[-1] == 1) + (shape[-2:] == (1, 1)), 2)
        shared = _shared_axes(Layout(original, factors, (0,) * rank))
        rest = [size(x for x in factors if x.axis == axis) for axis in range(shared, rank)]
        stack = shape[: -len(rest)]
        if shape != (*stack, *rest):
            return None
        moved = (x._replace(axis=x.axis + len(shape) - rank) for x in factors[shared:])
        factors = *Layout.whole(stack).factors, *moved
        return Layout(stack + original[shared:], factors, (0,) * len(shape))


array_like.register(StoredWeight)


def view_of(name: str, weight: Frozen) -> View:
    """Checks a frozen weight of any kind, with two axes or more, and makes a view of all of it."""
    layout = layout_of(name, weight)
    return View(tiled_part(weight)._checked(name)._full_rank(), layout)


def tiled_part(weight: Any) -> Tiled:
    """The `Quantized` or `Packed` that holds a frozen weight's leaves."""
    return weight.frozen if isinstance(weight, StoredWeight) else weight


def layout_of(name: str, weight: Frozen) -> Layout:
    """How the array that a frozen weight stands for lies in its `tiled_part`."""
    if not isinstance(weight, StoredWeight):
        return Layout.whole(weight.shape)
    if weight.version != VERSION:
        raise ValueError(
            f"{name} has format version {weight.version}, but this release reads only {VERSION}. "
            "Upgrade jax_ltgemm."
        )
    if layout := weight._current_layout():
        return layout
    raise ValueError(
        f"{name} was made by quantize_weights from an array of shape {weight.shape}, but its "
        "leaves have since been sliced, stacked or replaced along an axis that it stores in "
        "another way. Index the weight itself, or slice, scan and shard it inside a converted "
        "function. Restore it into the tree that it was saved from."
    )


@functools.cache
def _parse(original: str) -> tuple[Shape, tuple[Factor, ...]]:
    fields = json.loads(original)
    return tuple(fields["shape"]), tuple(Factor(*each) for each in fields["factors"])


def _shared_axes(layout: Layout) -> int:
    """How many of the array's first axes are also the first axes of the stack that stores it."""
    count = 0
    for length, factor in zip(layout.shape, layout.factors[: len(layout.starts) - 2], strict=False):
        if [x for x in layout.factors if x.axis == count] != [factor] or factor.length != length:
            break
        count += 1
    return count
