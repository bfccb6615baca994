"""`Samples`: the `calibration` argument, checked, and made fit to be read several times."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, NamedTuple

import jax
import numpy as np


class _OnHost(NamedTuple):
    """A copy of a JAX array, with its sharding if it was committed to one."""

    values: np.ndarray
    sharding: Any

    def put_back(self) -> jax.Array:
        return jax.device_put(self.values, self.sharding)


class Samples:
    """The arguments of each call to calibrate on.

    Attributes:
    count: How many there are, once that is known.
    """

    def __init__(self, given: Any, argument_count: int) -> None:
        if not isinstance(given, Iterable) or isinstance(given, str | bytes):
            raise TypeError(
                f"calibration is of type {type(given).__name__}. Pass an iterable of tuples like "
                "example_args, such as [(x,) for x in batches]."
            )
        self._given, self._argument_count = given, argument_count
        self._kept: list[Any] = []
        self.count = len(given) if isinstance(given, Sized) else None

    def read(self, *, will_read_again: bool) -> Iterator[tuple[Any, ...]]:
        if self._kept:
            yield from map(_from_host, self._kept)
            return
        keeps, count = will_read_again and not isinstance(self._given, Sequence), 0
        for count, sample in enumerate(self._given, start=1):
            self._check(count - 1, sample)
            if keeps:
                self._kept.append(jax.tree.map(_to_host, tuple(sample)))
            yield tuple(sample)
        if not count:
            raise ValueError(
                "calibration has no samples. Pass at least one, or None to round to nearest. An "
                "iterator can be used only once."
            )
        self.count = count

    def _check(self, index: int, sample: Any) -> None:
        is_tuple = type(sample) in (tuple, list)
        if not is_tuple or len(sample) != self._argument_count:
            what = f"has length {len(sample)}" if is_tuple else f"is a {type(sample).__name__}"
            raise TypeError(
                f"Sample {index} of calibration {what}, but must be a tuple like example_args, of "
                f"length {self._argument_count}. For one argument, pass [(x,) for x in batches]."
            )
        check_concrete(f"Sample {index} of calibration", sample)


def check_concrete(name: str, tree: Any) -> None:
    if any(isinstance(x, jax.core.Tracer | jax.ShapeDtypeStruct) for x in jax.tree.leaves(tree)):
        raise TypeError(
            f"{name} has an array with no values, but calibration runs the function. Pass real "
            "arrays, and call quantize_weights outside jit and eval_shape."
        )


def _to_host(leaf: Any) -> Any:
    """It copies NumPy's arrays too, as a loader may fill the same one again."""
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    if not isinstance(leaf, jax.Array) or leaf.size <= 1 or not leaf.is_fully_addressable:
        return leaf
    if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended):  # Random keys
        return leaf
    return _OnHost(np.array(leaf), leaf.sharding if leaf.committed else None)


def _from_host(sample: Any) -> Any:
    def is_copy(x: Any) -> bool:
        return isinstance(x, _OnHost)

    return jax.tree.map(lambda x: x.put_back() if is_copy(x) else x, sample, is_leaf=is_copy)
