"""Arrays whose axes carry one-letter labels, as in an einsum.

Every product is described by such labels, so transposes, batch axes and `vmap` move no data:

- A label that the operands have and the result lacks is contracted.
- `_` is an axis of length 1 that broadcasts.
- An upper-case label counts blocks of the lower-case axis. With blocks of 128, a scale labelled
  `mK` has one value for each row and each 128 elements of `k`.

The letters themselves mean nothing, but by convention a matrix product is `mk,kn->mn`.
"""

import dataclasses
import itertools
import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._core.packing import Packing

BLOCK = 128  # The block size of cuBLASLt's scales, and so of the public functions.
UNIT = "_"
MAX_LENGTH = 2**31 - 1

Size = Any  # An int, or a symbolic dimension under jax.export.
Sizes = Mapping[str, Size]  # The length of each label's axis.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Labelled:
    """An array with a label for each axis.

    Attributes:
        block: How many elements each index of an upper-case axis stands for.
        packing: If there is one, the array holds words, and stands for the codes in them.
    """

    array: jax.Array
    axes: str = dataclasses.field(metadata={"static": True})
    block: int = dataclasses.field(default=BLOCK, metadata={"static": True})
    packing: Packing | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def shape(self) -> tuple[Size, ...]:
        packing, sizes = self.packing, zip(self.axes, self.array.shape, strict=True)
        return tuple(packing.length(n) if packing and x == packing.label else n for x, n in sizes)

    @property
    def dtype(self) -> np.dtype:
        return self.packing.dtype if self.packing else self.array.dtype

    @property
    def labels(self) -> str:
        """The axes without those that broadcast."""
        return self.axes.replace(UNIT, "")

    @property
    def non_unit_axes(self) -> str:
        """The labels of the axes whose length is not 1."""
        return "".join(a for a, size in zip(self.axes, self.shape, strict=True) if size != 1)

    @property
    def varies(self) -> set[str]:
        """The lower-case labels along which values can differ, by element or by block."""
        return set(self.non_unit_axes.lower())

    def length(self, label: str) -> Size:
        return self.shape[self.axes.index(label)]

    def with_array(self, array: jax.Array) -> "Labelled":
        return dataclasses.replace(self, array=array)

    def arrange(self, target: str, sizes: Sizes) -> jax.Array:
        """Transposes the array to the axes of `target`, adding those that it lacks with length 1.

        Blocks are repeated to full length unless `target` has their upper-case label. Axes that
        `target` lacks are dropped, and must have length 1. Words are unpacked.
        """
        array, axes = self.array, list(self.axes)
        if self.packing:
            array = self.packing.unpack(array, axes.index(self.packing.label))
        for index, label in enumerate(self.axes):
            if label.isupper() and label.lower() in target:
                axes[index] = label.lower()
                repeated = jnp.repeat(array, self.block, index)
                array = jax.lax.slice_in_dim(repeated, 0, sizes[label.lower()], axis=index)
        array = array.squeeze([i for i, label in enumerate(axes) if label not in target])
        axes = [label for label in axes if label in target]
        array = array.transpose([axes.index(label) for label in target if label in axes])
        return jnp.expand_dims(array, [i for i, label in enumerate(target) if label not in axes])

    def merge_axes(self, groups: Sequence[str], sizes: Sizes) -> jax.Array:
        """Makes one axis of each group of labels, of length 1 if the array does not vary there."""
        varying = [group if self.varies & set(group.lower()) else "" for group in groups]
        target = "".join(varying)
        array = jnp.broadcast_to(self.arrange(target, sizes), [sizes[label] for label in target])
        return array.reshape([flat_size(group, sizes) for group in varying])


def unused_labels(used: str = "") -> Iterator[str]:
    """Yields every label but `m`, `n`, `k` and those in `used`."""
    characters = map(chr, itertools.count())
    letters = (x for x in characters if x.upper() != x and x.upper().lower() == x)
    return (label for label in letters if label not in "mnk" + used)


def batch_labels(count: int) -> str:
    return "".join(itertools.islice(unused_labels(), count))


def label_sizes(
    arrays: Iterable[tuple[str, Sequence[Size]]], block: int = BLOCK
) -> dict[str, Size]:
    """The length of each axis, in elements and in blocks, given each array's labels and shape."""
    sizes = {
        label: size
        for axes, shape in arrays
        for label, size in zip(axes, shape, strict=True)
        if label.islower()
    }
    return sizes | {label.upper(): ceil_div(size, block) for label, size in sizes.items()}


def flat_size(labels: Iterable[str], sizes: Sizes) -> Size:
    """The length of these axes when they are flattened into one."""
    return math.prod(sizes[label] for label in labels)


def ceil_div(size: Size, divisor: int) -> Size:
    return (size + divisor - 1) // divisor


def round_up(size: Size, multiple: int) -> Size:
    return ceil_div(size, multiple) * multiple


def pad_axis(array: jax.Array, axis: int, length: Size) -> jax.Array:
    """Appends zeros until the axis has this length."""
    if array.shape[axis] == length:
        return array
    widths = [(0, 0)] * array.ndim
    widths[axis] = (0, length - array.shape[axis])
    return jnp.pad(array, widths)


def check_lengths(shape: Sequence[Size], exempt: Container[int] = ()) -> None:
    """Refuses a shape with an axis that is too long, unless that axis's index is exempt."""
    for axis, size in enumerate(shape):
        if isinstance(size, int) and size > MAX_LENGTH and axis not in exempt:
            raise ValueError(
                f"An array has shape {tuple(shape)}, which exceeds the limit of 2**31 - 1 for the "
                "length of an axis. Split the array along that axis."
            )
