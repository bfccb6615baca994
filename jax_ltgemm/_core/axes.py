"""Arrays whose axes carry one-letter labels, as in an einsum.

A label that the result lacks is contracted, and `_` is an axis of length 1 that broadcasts. With
scales, the matrix axes are `m`, `n` and `k`; `M`, `N` and `K` are the same in blocks of 128.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

BLOCK = 128
UNIT = "_"
MAX_LENGTH = 2**31 - 1

Size = Any  # An int, or a symbolic dimension under jax.export.
Sizes = Mapping[str, Size]


def fresh_labels(used: str = "") -> Iterator[str]:
    """Labels that are not in `used`, nor among those of a matrix."""
    letters = filter(str.islower, map(chr, itertools.count()))
    return (label for label in letters if label not in "mnk" + used)


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def extent(labels: Iterable[str], sizes: Sizes) -> Size:
    """The length of these axes when they are flattened into one."""
    return math.prod(sizes[label] for label in labels)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Labelled:
    array: jax.Array
    axes: str = dataclasses.field(metadata={"static": True})

    @property
    def labels(self) -> str:
        return self.axes.replace(UNIT, "")

    @property
    def long_axes(self) -> str:
        """The labels of the axes whose length is not 1."""
        return "".join(a for a, size in zip(self.axes, self.array.shape, strict=True) if size != 1)

    @property
    def varies(self) -> set[str]:
        """The labels along which values can differ, by element or by block."""
        return set(self.long_axes.lower())

    def length(self, label: str) -> Size:
        return self.array.shape[self.axes.index(label)]

    def spread(self, target: str, sizes: Sizes) -> jax.Array:
        """The array with the axes of `target`, of length 1 where it has no such axis.

        Blocks are repeated to full length unless `target` names them. Axes that `target` lacks
        must have length 1.
        """
        array, axes = self.array, list(self.axes)
        for index, label in enumerate(self.axes):
            if label.isupper() and label.lower() in target:
                axes[index] = label.lower()
                array = _repeat_blocks(array, index, sizes[label.lower()])
        array = array.squeeze([i for i, label in enumerate(axes) if label not in target])
        axes = [label for label in axes if label in target]
        array = array.transpose([axes.index(label) for label in target if label in axes])
        return jnp.expand_dims(array, [i for i, label in enumerate(target) if label not in axes])

    def fold(self, groups: Sequence[str], sizes: Sizes) -> jax.Array:
        """The array with one axis for each group of labels, of length 1 where it does not vary."""
        varying = [group if self.varies & set(group.lower()) else "" for group in groups]
        target = "".join(varying)
        array = jnp.broadcast_to(self.spread(target, sizes), [sizes[label] for label in target])
        return array.reshape([extent(group, sizes) for group in varying])


def _repeat_blocks(array: jax.Array, axis: int, length: Size) -> jax.Array:
    return jax.lax.slice_in_dim(jnp.repeat(array, BLOCK, axis), 0, length, axis=axis)


def measure(operands: Iterable[tuple[str, Sequence[Size]]]) -> dict[str, Size]:
    """The length of each label, from pairs of labels and shape."""
    sizes = {
        label: size
        for axes, shape in operands
        for label, size in zip(axes, shape, strict=True)
        if label.islower()
    }
    return sizes | {label.upper(): ceil_div(sizes.get(label, 1), BLOCK) for label in "mnk"}


def pad_axis(array: jax.Array, axis: int, length: Size) -> jax.Array:
    """Appends zeros until the axis has this length."""
    if array.shape[axis] == length:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, length - array.shape[axis])
    return jnp.pad(array, widths)


def check_lengths(*shapes: Sequence[Size]) -> None:
    for shape in shapes:
        if any(isinstance(size, int) and size > MAX_LENGTH for size in shape):
            raise ValueError(
                f"An array has shape {tuple(shape)}, which exceeds the limit of 2**31 - 1 for the "
                "length of an axis. Split the array along that axis."
            )
