"""Separates a call's arrays from what is static, on the way in and on the way out.

NNX objects are graphs, which may share variables and are updated in place. As pytrees they would
lose both properties, so NNX itself splits and merges them, as it does for `nnx.jit`.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import keystr

from jax_ltgemm._convert.statics import snapshot
from jax_ltgemm._quantize import older_checkpoints
from jax_ltgemm._quantize.frozen import Frozen

_TRACED = jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray, np.generic, Frozen
_TAG = "jax_ltgemm.convert"
_ARRAY = object()


@dataclasses.dataclass(frozen=True, eq=False)
class Structure:
    """A pytree without its arrays and frozen weights.

    Attributes:
        tree: Of the whole, with each NNX object as a leaf.
        is_node: Which of those leaves are NNX objects.
        graph: NNX's description of those objects.
        inner_tree, leaves: Of their state and the other leaves, with a marker for each array.
        paths: The key path of each array.
    """

    tree: Any
    is_node: tuple[bool, ...]
    graph: Any
    inner_tree: Any
    leaves: tuple[Any, ...]
    paths: tuple[tuple[Any, ...], ...]

    def key(self) -> Hashable:
        """It changes if anything does, even in place."""
        statics = tuple(None if x is _ARRAY else snapshot(x) for x in self.leaves)
        return self.tree, self.is_node, self.graph, self.inner_tree, statics

    @property
    def names(self) -> list[str]:
        """For `(args, kwargs)`, the name of each array, such as `[0]['mlp']['up']`."""
        return [keystr(path[1:]) for path in self.paths]

    def held_by(self, positions: frozenset[int]) -> list[bool]:
        """For `(args, kwargs)`, which arrays are in these positional arguments."""
        return [not path[0].idx and path[1].idx in positions for path in self.paths]

    def join(self, arrays: Sequence[Any], inner: bool | None = None) -> tuple[Any, list[Any]]:
        """The pytree, and its NNX objects.

        Within `tracking_updates`, `inner` is true on the way in. On the way out it is false, and
        the caller's own NNX objects are then updated.
        """
        remaining = iter(arrays)
        leaves = (next(remaining) if x is _ARRAY else x for x in self.leaves)
        state, others = self.inner_tree.unflatten(leaves)
        nodes = []
        if self.graph:
            with _nnx().merge_context(None if inner is None else _TAG, inner) as context:
                nodes = context.merge(self.graph, state)
        sources = iter(others), iter(nodes)
        return self.tree.unflatten(next(sources[is_node]) for is_node in self.is_node), nodes


def tracking_updates() -> contextlib.AbstractContextManager[Any]:
    """The context of one call, in which NNX matches the objects that leave with those that came."""
    return _nnx().update_context(_TAG) if _nnx() else contextlib.nullcontext()


def separate(
    tree: Any, *, is_tracked: bool = False, splits_frozen: bool = False
) -> tuple[list[Any], Structure]:
    """The arrays of a pytree, and the rest. A frozen weight is one array, unless it is split."""
    nnx = _nnx()
    node_types = (nnx.Pytree, nnx.Variable) if nnx else ()
    is_leaf = (lambda _: False) if splits_frozen else is_frozen
    pairs, outer = jax.tree.flatten_with_path(
        tree, lambda x: is_leaf(x) or isinstance(x, node_types)
    )
    is_node = tuple(isinstance(x, node_types) for _, x in pairs)
    nodes, others = (
        [x for x, y in zip(pairs, is_node, strict=True) if y == z] for z in (True, False)
    )
    graph = state = None
    if nodes:
        with nnx.split_context(_TAG if is_tracked else None) as context:
            graph, state = context.split([x for _, x in nodes])
    of_nodes = jax.tree.leaves_with_path(state, is_leaf)
    found = [
        ((*nodes[at[0].key][0], *map(_as_attribute, at[1:])), x) for at, x in of_nodes
    ] + others
    inner = jax.tree.structure((state, [x for _, x in others]), is_leaf)
    leaves = tuple(_ARRAY if _is_traced(x) else x for _, x in found)
    paths = tuple(path for path, x in found if _is_traced(x))
    arrays = [x for _, x in found if _is_traced(x)]
    return arrays, Structure(outer, is_node, graph, inner, leaves, paths)


def check_restored(args: Any, kwargs: Any, nodes: list[Any]) -> None:
    """Refuses an older checkpoint that was restored into the wrong tree."""
    graphs = set(map(id, nodes))  # They may have cycles.
    for tree in (args, kwargs, nodes and _nnx().state(nodes, graph=True)):
        older_checkpoints.check_restored(tree, lambda x: id(x) in graphs)


def is_frozen(value: Any) -> bool:
    return isinstance(value, Frozen)


def _as_attribute(key: Any) -> Any:
    """An NNX state has dictionary keys where the model has attributes."""
    is_name = isinstance(getattr(key, "key", None), str)
    return jax.tree_util.GetAttrKey(key.key) if is_name else key


def _is_traced(value: Any) -> bool:
    """JAX has no type for NumPy's strings, objects and dates, which a batch may carry along."""
    is_foreign = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "SUTOMm"
    return isinstance(value, _TRACED) and not is_foreign


def _nnx() -> Any:
    """Flax is optional, and no argument can be an NNX object until it has been imported."""
    return sys.modules.get("flax.nnx")
