"""Moves: the equations through which a weight stays a weight, and what they do to its layout."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_ltgemm._convert.equations import Equation, name_of
from jax_ltgemm._convert.layout import Layout, clamp

# These leave each element in place.
IN_PLACE = {"convert_element_type", "copy", "name", "stop_gradient"}
IN_PLACE |= {"sharding_constraint", "reshard", "pvary", "preduced", "reduced_vary_cast_p"}
_RESHAPES = {"reshape", "squeeze", "broadcast_in_dim"}
_OTHER_MOVES = {"transpose", "slice", "dynamic_slice", "split", "unstack"}
# These move each operand between devices or memories, to the result with the same index.
TRANSFERS = ("device_put", "all_gather", "all_gather_invariant", "all_gather_reduced")


def is_move(eqn: Equation) -> bool:
    """Whether the equation only casts, places, rearranges or slices its first operand."""
    name = name_of(eqn)
    if name == "broadcast_in_dim":
        return bool(eqn.invars[0].aval.size == eqn.outvars[0].aval.size)
    return name in IN_PLACE or name in _RESHAPES or name in _OTHER_MOVES


def follow(layout: Layout, eqn: Equation, indices: Sequence[Any]) -> list[Layout]:
    """The layout of each result of a move. `indices` are the operands after the first."""
    name, params, shapes = name_of(eqn), eqn.params, [x.aval.shape for x in eqn.outvars]
    if name in _RESHAPES:
        if name == "reshape" and params["dimensions"] is not None:
            layout = layout.transpose(params["dimensions"])
        if name == "broadcast_in_dim" and not _is_sorted(params["broadcast_dimensions"]):
            layout = layout.transpose(np.argsort(params["broadcast_dimensions"]).tolist())
        return [layout.reshape(shapes[0])]
    if name == "transpose":
        return [layout.transpose(params["permutation"])]
    if name == "unstack":
        return [layout.pick(params["axis"], index) for index in range(len(shapes))]
    if name == "split":
        axis, lengths = params["axis"], [int(length) for length in params["sizes"]]
        starts = itertools.accumulate(lengths, initial=0)
        return [layout.slice(axis, *pair) for pair in zip(starts, lengths, strict=False)]
    for axis, length in enumerate(shapes[0]):
        if name == "slice" and length != layout.shape[axis]:
            step = params["strides"][axis] if params["strides"] else 1
            layout = layout.slice(axis, int(params["start_indices"][axis]), length, int(step))
        elif name == "dynamic_slice" and length != layout.shape[axis]:
            layout = layout.slice(axis, clamp(indices[axis], layout.shape[axis] - length), length)
    return [layout]


def _is_sorted(axes: Sequence[int]) -> bool:
    return list(axes) == sorted(axes)
