"""The error for a checkpoint that holds a frozen weight where its target had an array.

`quantize_weights` once froze heads, routers and adapters by default. `flax.serialization` restores
such a weight into today's target as a dict of its fields, and so does Orbax when it has no target.
"""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jax

from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._quantize.quantized import Quantized

FLAX_STEP = "where=lambda path, _: True"
_TRACED_STEP = 'where=lambda product: True for "int4" and "int8", or one that picks what it froze'


def check_restored(tree: Any) -> None:
    """Raises if the fields of a frozen weight stand anywhere in the tree."""
    for path, value in jax.tree.leaves_with_path(tree, is_leaf=holds_fields):
        if holds_fields(value):
            refuse_fields(jax.tree_util.keystr(path), value)


def holds_fields(value: Any) -> bool:
    """Whether it is a dict that can only have been a frozen weight."""
    fields = set(Quantized._fields), set(Packed._fields)
    return isinstance(value, Mapping) and (set(value) in fields or _was_traced(value))


def refuse_fields(name: str, fields: Mapping[Any, Any]) -> NoReturn:
    raise ValueError(
        f"{name} should be an array, but the checkpoint has a quantised weight there. If it was "
        "saved when quantize_weights still froze output heads, routers and adapters by default, "
        f"make the target with {_TRACED_STEP if _was_traced(fields) else FLAX_STEP}. Otherwise, "
        "restore it into what the quantize_weights call that made it returns."
    )


def _was_traced(fields: Mapping[Any, Any]) -> bool:
    """Whether they are a `StoredWeight`'s, as `flax.serialization` or as Orbax names them."""
    if len(fields) == 1:
        return bool(re.fullmatch(r"v\d+(_\d+x\d+x\d+)+", str(*fields)))
    return set(fields) == {"frozen", "original", "version"}
