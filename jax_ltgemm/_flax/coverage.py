"""The warning that most of a model's weights are in layers that cannot be taken over."""

import math
from collections.abc import Mapping
from typing import Any

import jax

from jax_ltgemm._flax.spared import Path
from jax_ltgemm._quantize.frozen import Frozen


def count_weights(tree: Any) -> int:
    """The number of elements that the tree's matrices and stacks stand for."""
    leaves = jax.tree.leaves(tree, is_leaf=lambda leaf: isinstance(leaf, Frozen))
    shapes = (getattr(leaf, "shape", ()) for leaf in leaves)
    sizes = (math.prod(shape) for shape in shapes if len(shape) > 1)
    return sum(size for size in sizes if isinstance(size, int))  # An export's may be symbolic.


def complaint(function: str, missed: Mapping[Path, int], total: int) -> str | None:
    """What to warn of, given how many of all the weights each parameter that is missed holds."""
    if 2 * sum(missed.values()) <= total:
        return None
    return (
        f"Most of the model's weights ({sum(missed.values()) / total:.0%}) are in layers that "
        f"{function} does not run. The largest is {max(missed, key=missed.__getitem__)}. Use "
        "jax_ltgemm.convert, which finds products however they are written."
    )
