"""Traces a call, with an array standing in for each frozen weight."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ltgemm._api.deferred import deferring
from jax_ltgemm._convert import arguments
from jax_ltgemm._convert.arguments import Structure, is_frozen
from jax_ltgemm._convert.layout import Layout
from jax_ltgemm._convert.origins import Origin
from jax_ltgemm._convert.stored import StoredWeight, view_of
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.dtypes import BF16, F16, SIXTEEN_BIT
from jax_ltgemm._quantize.frozen import Frozen


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Results:
    """How to make a call's result from its program's.

    Attributes:
        structure: Of the result and, if they have changed, the NNX objects among the arguments.
        kept: For each of its arrays, the index of the argument's array that it is, or `None` if it
            is the program's next result.
        is_tracked: Whether the arguments had NNX objects, which those in `structure` may be.
    """

    structure: Structure
    kept: tuple[int | None, ...]
    is_tracked: bool

    def join(self, computed: Sequence[jax.Array], arrays: Sequence[Any]) -> Any:
        """Gives the result, and updates the NNX objects."""
        remaining = iter(computed)
        leaves = [next(remaining) if index is None else arrays[index] for index in self.kept]
        (result, _), _ = self.structure.join(leaves, inner=False if self.is_tracked else None)
        return result


class Traced(NamedTuple):
    """A traced call.

    Attributes:
        inputs: What to run the program on: an array or a `View` for each of the call's arrays.
        weights: The origin of each input that is a weight.
    """

    program: Any
    inputs: list[Any]
    weights: list[Origin | None]
    results: Results


def trace(
    fn: Callable[..., Any],
    structure: Structure,
    arrays: Sequence[Any],
    positions: frozenset[int],
    *,
    is_tracked: bool = False,
) -> Traced:
    """The weights are the arrays in the positional arguments `positions`, and all frozen ones."""
    names, held = structure.names, structure.held_by(positions)
    inputs = [
        _as_view(*pair) if is_frozen(pair[1]) else pair[1]
        for pair in zip(names, arrays, strict=True)
    ]
    dtype = _type_of_model(arrays, held)
    types = [
        _stand_in(x, y, dtype) if is_frozen(x) else jax.typeof(x)
        for x, y in zip(arrays, inputs, strict=True)
    ]

    def on_arrays(*given: Any) -> tuple[list[jax.Array], Results]:
        (args, kwargs), nodes = structure.join(given, inner=True if is_tracked else None)
        arguments.check_restored(args, kwargs, nodes)
        before = _state_of(nodes)
        result = fn(*args, **kwargs)
        # Updating a model raises if it belongs to an outer trace, so only a changed one goes back.
        changed = nodes if _state_of(nodes) != before else []
        tracks = is_tracked and bool(nodes)
        leaves, outer = arguments.separate((result, changed), is_tracked=tracks, splits_frozen=True)
        index_of = {id(x): index for index, x in enumerate(given)}
        kept = tuple(index_of.get(id(x)) for x in leaves)
        return [x for x in leaves if id(x) not in index_of], Results(outer, kept, tracks)

    on_arrays.__name__ = getattr(fn, "__name__", "fn")
    with deferring(any(isinstance(x, View) for x in inputs)):
        program, (_, results) = jax.make_jaxpr(on_arrays, return_shape=True)(*types)
    weights = [
        Origin(name, isinstance(x, View), Layout.whole(aval.shape))
        if isinstance(x, View) or is_held
        else None
        for name, x, aval, is_held in zip(names, inputs, program.in_avals, held, strict=True)
    ]
    return Traced(program, inputs, weights, results)


def _state_of(nodes: list[Any]) -> Any:
    """It differs as soon as anything in these NNX objects is set, added or removed."""
    arrays, structure = arguments.separate(nodes)
    return structure.key(), list(map(id, arrays))  # The trace keeps the first arrays alive.


def _as_view(name: str, value: Frozen) -> View | jax.Array:
    return value.dequantize(BF16) if value.ndim < 2 or 0 in value.shape else view_of(name, value)


def _type_of_model(arrays: Sequence[Any], held: Sequence[bool]) -> np.dtype | None:
    """The 16-bit type of the model's inputs, or failing that of its other weights."""
    for among_weights in (False, True):
        group = (x for x, is_held in zip(arrays, held, strict=True) if is_held == among_weights)
        found = {getattr(x, "dtype", None) for x in group} & set(SIXTEEN_BIT)
        if found:
            return F16 if found == {F16} else BF16
    return None


def _stand_in(frozen: Frozen, view: View | jax.Array, dtype: np.dtype | None) -> Any:
    """The type of the array that a function sees in place of a frozen weight.

    A `Quantized` or `Packed` has no type of its own. Any but the model's would promote its products
    to float32. With nothing else to go by, float16 scales suggest float16, but weakly.
    """
    if not isinstance(view, View):
        return jax.typeof(view)
    dtype = frozen.dtype if isinstance(frozen, StoredWeight) else dtype
    is_a_guess = dtype is None and view.weight.scale.dtype == F16
    leaf = jax.typeof(jax.tree.leaves(view.weight)[0])
    return leaf.update(
        shape=view.layout.shape,
        dtype=F16 if is_a_guess else BF16 if dtype is None else dtype,
        weak_type=is_a_guess,
        sharding=leaf.sharding.update(spec=view.spec()),
    )
