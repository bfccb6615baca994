"""Separates a call's arrays from what is static, and traces the call with stand-ins for them."""

import dataclasses
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import keystr

from jax_ltgemm._convert.stored import StoredWeight, view_of
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.dtypes import BF16
from jax_ltgemm._quantize.frozen import Frozen

AnyFrozen = Frozen
_TRACED = jax.Array, jax.Ref, jax.ShapeDtypeStruct, np.ndarray, np.generic, AnyFrozen


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static:
    """A pytree without its arrays. Each other leaf comes with its type, as 1 and True are equal."""

    tree: Any
    leaves: tuple[tuple[Any, type] | None, ...]

    def fill(self, arrays: Sequence[Any]) -> Any:
        remaining = iter(arrays)
        return self.tree.unflatten(x[0] if x else next(remaining) for x in self.leaves)


class Separated(NamedTuple):
    """The arrays and frozen weights of a pytree, and the rest. It can pass through `jax.jit`."""

    arrays: list[Any]
    static: Static

    def join(self) -> Any:
        return self.static.fill(self.arrays)


def separate(tree: Any) -> Separated:
    leaves, structure = jax.tree.flatten(tree, is_frozen)
    rest = tuple(None if _is_traced(x) else (x, type(x)) for x in leaves)
    return Separated([x for x in leaves if _is_traced(x)], Static(structure, rest))


@dataclasses.dataclass(frozen=True)
class Signature:
    """All of a call's arguments but their arrays.

    NNX objects are graphs, which may share variables and are updated in place. As pytrees they
    would lose both properties, so NNX itself splits them into `graph` and a state.

    Attributes:
        static: Of the state and the arguments' other leaves.
        tree: Of `(args, kwargs)`, with each NNX object as a leaf.
        is_node: Which of those leaves are NNX objects.
        names: The key path of each array, such as `[0]['mlp']['up']`.
        positions: The positional argument that holds each array, or `None` for a keyword.
    """

    static: Static
    tree: Any
    is_node: tuple[bool, ...]
    graph: Any
    names: tuple[str, ...] = dataclasses.field(compare=False)
    positions: tuple[int | None, ...] = dataclasses.field(compare=False)

    def rebuild(self, arrays: Sequence[Any]) -> tuple[Any, Any, list[Any]]:
        """The positional and the keyword arguments, and the NNX objects among them."""
        state, others = self.static.fill(arrays)
        nodes = _nnx().merge(self.graph, state) if self.graph else []
        sources = iter(others), iter(nodes)
        args, kwargs = self.tree.unflatten(next(sources[is_node]) for is_node in self.is_node)
        return args, kwargs, nodes


def flatten(args: Any, kwargs: Any) -> tuple[list[Any], Signature, list[Any]]:
    """A call's arrays, its signature and its NNX objects."""
    nnx = _nnx()
    node_types = (nnx.Pytree, nnx.Variable) if nnx else ()
    pairs, tree = jax.tree.flatten_with_path(
        (args, kwargs), lambda x: isinstance(x, (AnyFrozen, *node_types))
    )
    is_node = tuple(isinstance(x, node_types) for _, x in pairs)
    nodes, others = ([x for _, x in pairs if isinstance(x, node_types) == y] for y in (True, False))
    graph, state = nnx.split(nodes, graph=True) if nodes else (None, None)
    arrays, static = separate((state, others))

    node_paths = [path for path, x in pairs if isinstance(x, node_types)]
    paths = [
        (*node_paths[path[0].key], *map(_as_attribute, path[1:]))
        for path, x in jax.tree.leaves_with_path(state, is_frozen)
        if _is_traced(x)
    ]
    paths += [path for path, x in pairs if _is_traced(x) and not isinstance(x, node_types)]
    names = tuple(keystr(path[1:]) for path in paths)
    positions = tuple(None if path[0].idx else path[1].idx for path in paths)
    return arrays, Signature(static, tree, is_node, graph, names, positions), nodes


def write_back(nodes: list[Any], updates: Any) -> None:
    if updates:
        _nnx().update(nodes, updates)


class Traced(NamedTuple):
    """A traced call.

    Attributes:
        inputs: What to run the program on.
        sources: For each input, the index of the array that it is, or is a leaf of.
        results: Makes `separate(result), separate(updates)` of the program's results, where
            `updates` is a state of the NNX variables that were set.
    """

    program: Any
    inputs: list[Any]
    sources: list[int]
    results: Any


def trace(
    fn: Callable[..., Any], signature: Signature, arrays: Sequence[Any], as_is: Container[str] = ()
) -> Traced:
    """Each frozen weight that `as_is` does not name is a `View`, which `fn` sees as an array."""
    inputs, sources, types = list[Any](), list[int](), []
    for index, (name, array) in enumerate(zip(signature.names, arrays, strict=True)):
        value = _as_view(name, array) if is_frozen(array) and name not in as_is else array
        is_view = isinstance(value, View)
        leaves = [value] if is_view else jax.tree.leaves(value)
        inputs += leaves
        sources += [index] * len(leaves)
        dtype = array.dtype if isinstance(array, StoredWeight) else BF16
        types.append(_stand_in(value, dtype) if is_view else jax.tree.map(jax.typeof, value))

    def on_arrays(*arrays: Any) -> Any:
        args, kwargs, nodes = signature.rebuild(arrays)
        before = _state_of(nodes)
        result = fn(*args, **kwargs)
        after = _state_of(nodes)
        changed = [
            (path, variable)
            for path, (variable, leaves) in after.items()
            if path not in before or list(map(id, leaves)) != list(map(id, before[path][1]))
        ]
        return separate(result), separate(changed and _nnx().from_flat_state(changed))

    on_arrays.__name__ = getattr(fn, "__name__", "fn")
    program, results = jax.make_jaxpr(on_arrays, return_shape=True)(*types)
    return Traced(program, inputs, sources, jax.tree.structure(results))


def _state_of(nodes: list[Any]) -> dict[Any, tuple[Any, list[Any]]]:
    """Each NNX variable and what it now holds, by path."""
    state = _nnx().to_flat_state(_nnx().state(nodes, graph=True)) if nodes else []
    return {path: (variable, jax.tree.leaves(variable)) for path, variable in state}


def _as_view(name: str, value: AnyFrozen) -> View | jax.Array:
    return value.dequantize(BF16) if value.ndim < 2 or 0 in value.shape else view_of(name, value)


def _stand_in(value: Any, dtype: np.dtype) -> Any:
    leaf = jax.typeof(jax.tree.leaves(value.weight)[0])
    sharding = leaf.sharding.update(spec=value.spec())
    return leaf.update(shape=value.layout.shape, dtype=dtype, sharding=sharding)


def _as_attribute(key: Any) -> Any:
    """An NNX state has dictionary keys where the model has attributes."""
    is_name = isinstance(getattr(key, "key", None), str)
    return jax.tree_util.GetAttrKey(key.key) if is_name else key


def is_frozen(value: Any) -> bool:
    return isinstance(value, AnyFrozen)


def _is_traced(value: Any) -> bool:
    """JAX has no type for NumPy's strings, objects and dates, which a batch may carry along."""
    is_foreign = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "SUTOMm"
    return isinstance(value, _TRACED) and not is_foreign


def _nnx() -> Any:
    """Flax is optional, and no argument can be an NNX object until it has been imported."""
    return sys.modules.get("flax.nnx")
