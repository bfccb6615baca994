"""The errors for a checkpoint whose target was made with other defaults of `quantize_weights`.

It once froze heads, routers and adapters, and in linen removed partitioning boxes. Orbax refuses
such a checkpoint itself and lists the weights, with no hook for saying more. `flax.serialization`
would put a dict of the frozen weight's fields in an array's place, as Orbax does without a target.
"""

import functools
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from jax_ltgemm._quantize.array_like import Frozen
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._quantize.quantized import Quantized

_FLAX_STEP = "where=lambda path, _: True (and in linen, keep_metadata=False)"
_TRACED_STEP = 'where=lambda product: True for "int4" and "int8", or one that picks what it froze'

# Orbax leaves out the static fields. A `Quantized`'s other two could be any dict's keys.
_FIELDS = set(Quantized._fields), set(Packed._fields), set(Packed._fields[: Packed._children])


def check_restored(tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> None:
    """Raises if the fields of a frozen weight stand anywhere in the tree."""
    for path, value in jax.tree.leaves_with_path(tree, lambda x: _holds_fields(x) or is_leaf(x)):
        if _holds_fields(value):
            refuse_fields(jax.tree_util.keystr(path), value)


def refuse_fields(name: str, fields: Mapping[Any, Any]) -> NoReturn:
    raise ValueError(
        f"{name} should be an array, but the checkpoint has a quantised weight there. If it was "
        "saved when quantize_weights still froze output heads, routers and adapters by default, "
        f"make the target with {_TRACED_STEP if _was_traced(fields) else _FLAX_STEP}. Otherwise, "
        "restore it into what the quantize_weights call that made it returns."
    )


def _holds_fields(value: Any) -> bool:
    """Whether it is a dict that can only have been a frozen weight."""
    return isinstance(value, Mapping) and (set(value) in _FIELDS or _was_traced(value))


def _was_traced(fields: Mapping[Any, Any]) -> bool:
    """Whether they are a `StoredWeight`'s, as `flax.serialization` or as Orbax names them."""
    if len(fields) == 1:
        return bool(re.fullmatch(r"v\d+(_\d+x\d+x\d+)+", str(*fields)))
    return set(fields) == {"frozen", "original", "version"}


def watch_flax_restores() -> None:
    """From now on, `flax.serialization` raises these errors. Whatever makes a target calls this.

    Waiting for the tree's first use is not enough, as `jit` refuses the strings among the fields.
    """
    if flax := sys.modules.get("flax"):  # It is optional.
        _wrap_handlers(flax)


@functools.cache
def _wrap_handlers(flax: Any) -> None:
    """Wraps those of containers. One for arrays would make `linen.jit` recurse without end."""
    serialization = flax.serialization

    def restore_checked(restore: Callable[..., Any], target: Any, state: Any) -> Any:
        for key, child in target.items() if isinstance(target, Mapping) else enumerate(target):
            if isinstance(state, Mapping) and str(key) in state:
                name = f"{serialization.current_path()}/{key}"
                _compare(name, child, state[str(key)], flax.core.meta.Partitioned)
        return restore(target, state)

    for container in (dict, list, tuple, flax.core.FrozenDict):
        # Flax lets a handler be replaced, but has no public way to get the old one.
        save, restore = serialization._STATE_DICT_REGISTRY[container]
        checked = functools.partial(restore_checked, restore)
        serialization.register_serialization_state(container, save, checked, override=True)


def _compare(name: str, target: Any, state: Any, box: Any) -> None:
    """Checks one parameter of a target against what the checkpoint has there."""
    if isinstance(target, box):
        if not (isinstance(state, Mapping) and "value" in state):
            raise ValueError(
                f"The target has a partitioning box at {name}, but the checkpoint has none. If "
                "linen.quantize_weights made it when that still removed boxes by default, make the "
                "target with keep_metadata=False, and with where=lambda path, _: True unless it "
                "had a `where`. Otherwise, unbox the target."
            )
        _compare(name, target.value, state["value"], box)
    elif isinstance(target, Frozen):
        if not isinstance(state, Mapping):
            raise ValueError(
                f"The target has a quantised weight at {name}, but the checkpoint has an array. "
                "Make the target with a `where` that leaves this weight out, or restore the "
                "checkpoint into unquantised weights and quantise those."
            )
        for field in state.keys() & target._fields:
            _compare(name, getattr(target, field), state[field], box)
    elif isinstance(target, jax.Array | np.ndarray | jax.ShapeDtypeStruct) and _holds_fields(state):
        refuse_fields(name, state)
