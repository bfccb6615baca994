"""Finds the kernels in linen's parameters, which do not say what layer reads them."""

import collections
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jax_ltgemm._api.formats import Format
from jax_ltgemm._flax import kernels, layers
from jax_ltgemm._quantize.frozen import Frozen

Path = tuple[str, ...]
Ranks = tuple[int, int]  # How many of a kernel's last axes are contracted, and then features.
Axes = Callable[[Path, Any], int | Sequence[int] | None]

_ATTENTION = {"query": (1, 2), "key": (1, 2), "value": (1, 2), "out": (2, 1)}


def quantize_kernels(
    params: Mapping[str, Any],
    format: Format,
    where: Callable[[Path, Any], bool] | None,
    axes: Axes | None,
    boxed: Mapping[str, Any] | None,
) -> Any:
    """The same tree, with a frozen weight for each kernel that is picked and understood.

    `boxed` is `params` with the partitioning boxes that the result should have, if any.
    """
    pairs, tree = jax.tree.flatten_with_path(params, is_leaf=lambda x: isinstance(x, Frozen))
    leaves = {tuple(jax.tree_util.keystr((k,), simple=True) for k in keys): x for keys, x in pairs}
    uses = collections.defaultdict(set)  # Tied layers share an array: each one's ranks, or None.
    guessed_stacks = {}
    for path, leaf in leaves.items():
        layer, ranks = path[1:-1] if path[0] == "params" else path[:-1], None
        if path[-1] == "kernel" and (where is None or where(layer, leaf)):
            if axes and not isinstance(leaf, Frozen) and (given := axes(layer, leaf)) is not None:
                ranks = _given_ranks(layer, leaf.shape, given)
            elif (ranks := _ranks(path[:-1], leaves)) == (1, 1) and _may_be_no_stack(path, leaves):
                guessed_stacks[layer] = leaf
        uses[id(leaf)].add(ranks)

    done = {}
    for leaf in leaves.values():
        ranks, *others = uses[id(leaf)]
        if ranks and not others and id(leaf) not in done:
            done[id(leaf)] = kernels.quantize_kernel(leaf, *ranks, format), ranks
    if not done:
        warnings.warn("quantize_weights picked no kernel. Check `where`.", stacklevel=3)
    if shapes := {layer: x.shape for layer, x in guessed_stacks.items() if id(x) in done}:
        layer = next(iter(shapes))
        warnings.warn(
            f"quantize_weights guesses that {len(shapes)} of the kernels are stacks of matrices, "
            f"such as the one at {layer}, of shape {shapes[layer]}. If it is a DenseGeneral's, it "
            "will be dequantised on each call. Pass `axes` to say which axes are contracted.",
            stacklevel=3,
        )

    def result(leaf: Any, box: Any) -> Any:
        if id(leaf) not in done or isinstance(leaf, Frozen):
            return box
        frozen, ranks = done[id(leaf)]
        return frozen if jax.tree_util.all_leaves([box]) else _box_like(box, frozen, ranks)

    boxes = leaves.values() if boxed is None else tree.flatten_up_to(boxed)  # type: ignore[attr-defined]
    return jax.tree.unflatten(tree, map(result, leaves.values(), boxes))


def _given_ranks(layer: Path, shape: tuple[int, ...], given: Any) -> Ranks:
    rank, axes = len(shape), layers.as_tuple(given)
    if axes and all(isinstance(axis, int | np.integer) and -rank <= axis < rank for axis in axes):
        ordered = sorted(int(axis) % rank for axis in axes)
        first, end = ordered[0], ordered[-1] + 1
        if ordered == list(range(first, end)) and end < rank:
            return end - first, rank - end
    raise ValueError(
        f"axes gave {given!r} for the kernel at {layer}, of shape {shape}. Return its contracted "
        "axes, which must be adjacent and come before the features, or None."
    )


def _may_be_no_stack(path: Path, leaves: Mapping[Path, Any]) -> bool:
    """Whether neither a stack of biases nor the name of a `Dense` confirms a stack of kernels."""
    is_confirmed = (*path[:-1], "bias") in leaves or "".join(path[-2:-1]).startswith("Dense_")
    return leaves[path].ndim > 2 and not isinstance(leaves[path], Frozen) and not is_confirmed


def _box_like(box: Any, frozen: Frozen, ranks: Ranks) -> Frozen:
    """Gives each leaf a box of its own, because their axes differ in length and order."""
    if not hasattr(box, "names"):
        raise TypeError(
            f"keep_metadata needs the axis names of a Partitioned, but a kernel is in a "
            f"{type(box).__name__}. Unbox that kernel first."
        )
    stack = frozen.ndim - 2
    given = [*box.names, *[None] * (stack + sum(ranks) - len(box.names))]
    joined = given[stack : stack + ranks[0]], given[stack + ranks[0] :]
    names = given[:stack] + [next(filter(None, group), None) for group in joined]
    if frozen.transposed:
        names[-2:] = names[:-3:-1]
    codes, *_ = jax.tree.leaves(frozen)

    def boxed(leaf: Any) -> Any:
        # A mesh that divides an axis of the kernel need not divide its number of scales.
        sizes = zip(names, leaf.shape, codes.shape, strict=True)
        own = tuple(name if size == full else None for name, size, full in sizes)
        return box.replace(value=leaf, names=own)

    return jax.tree.map(boxed, frozen)


def _ranks(layer: Path, leaves: Mapping[Path, Any]) -> Ranks | None:
    """Goes by the names and shapes of the layer's parameters, and of its neighbours'."""

    def shape(*path: str) -> tuple[int, ...]:
        return tuple(leaves[path].shape) if path in leaves else ()

    name, kernel, bias = "".join(layer[-1:]), shape(*layer, "kernel"), shape(*layer, "bias")
    is_convolution = len(kernel) > 2 and "conv" in name.lower()
    if len(kernel) < 2 or is_convolution or name.startswith("Einsum_"):
        return None
    value, out = (shape(*layer[:-1], each, "kernel") for each in ("value", "out"))
    if name in _ATTENTION and len(value) > 2 and value[-2:] == out[-3:-1]:
        return _ATTENTION[name]
    general = name.startswith("DenseGeneral_")
    if len(kernel) == 2 or bias == kernel[:-2] + kernel[-1:] or not (bias or general):
        return 1, 1
    if general and bias == kernel[-len(bias) :]:
        return len(kernel) - len(bias), len(bias)
    warnings.warn(
        f"quantize_weights skips the kernel at {layer}: its shape {kernel} does not show which "
        "axes it contracts. Pass `axes`, or leave it out with `where`.",
        stacklevel=4,
    )
    return None
