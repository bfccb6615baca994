"""Finds the kernels in linen's parameters, which do not say what layer reads them."""

import collections
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np

from jax_ltgemm._api.formats import Format
from jax_ltgemm._flax import kernels, layers
from jax_ltgemm._flax.kernels import Ranks
from jax_ltgemm._flax.spared import Judge, Matrix
from jax_ltgemm._quantize.frozen import Frozen

Path = tuple[str, ...]
Axes = Callable[[Path, Any], int | Sequence[int] | None]

_ATTENTION = {"query": (1, 2), "key": (1, 2), "value": (1, 2), "out": (2, 1)}


def quantize_kernels(
    params: Mapping[str, Any],
    format: Format,
    where: Callable[[Path, Any], bool] | None,
    axes: Axes | None,
    keep_metadata: bool,
) -> Any:
    """The same tree, with a frozen weight for each kernel that is picked and understood."""
    boxes, tree = _flatten(params)
    leaves = {path: nn.unbox(box) for path, box in boxes.items()}
    # Tied layers share an array, though perhaps not its box, and unboxing may copy it.
    ids = {path: tuple(map(id, jax.tree.leaves(box))) for path, box in boxes.items()}
    picks = where or _unless_spared(params)
    uses = collections.defaultdict(set)  # The ranks of each layer that has the array, or None.
    guessed_stacks = []
    for path, leaf in leaves.items():
        layer, ranks = _layer(path), None
        if path[-1] == "kernel" and picks(layer, leaf):
            if axes and not isinstance(leaf, Frozen) and (given := axes(layer, leaf)) is not None:
                ranks = _given_ranks(layer, leaf.shape, given)
            elif _is_dense(path, leaf.shape) and (ranks := _ranks(path, leaves)) is None:
                warnings.warn(
                    f"quantize_weights skips the kernel at {layer}: its shape {leaf.shape} does "
                    "not show which axes it contracts. Pass `axes`, or leave it out with `where`.",
                    stacklevel=3,
                )
            elif ranks == (1, 1) and _may_be_no_stack(path, leaves):
                guessed_stacks.append(path)
        uses[ids[path]].add(ranks)

    done = {}
    for path, leaf in leaves.items():
        ranks, *others = uses[ids[path]]
        if ranks and not others and ids[path] not in done:
            done[ids[path]] = kernels.quantize_kernel(leaf, *ranks, format), ranks
    if not done:
        warnings.warn("quantize_weights picked no kernel. Check `where`.", stacklevel=3)
    if guessed := [path for path in guessed_stacks if ids[path] in done]:
        warnings.warn(
            f"quantize_weights guesses that {len(guessed)} of the kernels are stacks of matrices, "
            f"such as the one at {_layer(guessed[0])}, of shape {leaves[guessed[0]].shape}. If it "
            "is a DenseGeneral's, it will be dequantised on each call. Pass `axes` to say which "
            "axes are contracted.",
            stacklevel=3,
        )

    def result(path: Path) -> Any:
        kept = boxes[path] if keep_metadata else leaves[path]
        if ids[path] not in done or isinstance(leaves[path], Frozen):
            return kept
        return _box_like(kept, *done[ids[path]])

    return jax.tree.unflatten(tree, map(result, leaves))


def judge(params: Mapping[str, Any], root: Path = ()) -> Judge:
    """Knows the kernels of the module at `root`. `substitute` and `quantize_weights` share it."""
    leaves = {path: without_boxes(box) for path, box in _flatten(params)[0].items()}
    matrices = {}
    for path, leaf in leaves.items():
        if path[-1] == "kernel" and len(shape := getattr(leaf, "shape", ())) >= 2:
            fan_in, features = _ranks(path, leaves) or (1, 1)
            k, n = shape[-fan_in - features : -features], shape[-features:]
            matrices[root + _layer(path)] = Matrix(math.prod(k), math.prod(n))
    return Judge(matrices)


def without_boxes(parameter: Any) -> Any:
    """Unlike `nn.unbox`, it adds no sharding constraints, which a leaf's lengths may not allow."""

    def unbox(x: Any) -> Any:
        return without_boxes(x.value) if isinstance(x, nn.Partitioned) else nn.unbox(x)

    return jax.tree.map(unbox, parameter, is_leaf=lambda x: isinstance(x, nn.meta.AxisMetadata))


def _unless_spared(params: Mapping[str, Any]) -> Callable[[Path, Any], bool]:
    model = judge(params)

    def picks(layer: Path, kernel: Any) -> bool:
        matrix = model.matrices.get(layer)
        return isinstance(kernel, Frozen) or matrix is None or not model.spares(layer, matrix)

    return picks


def _flatten(params: Mapping[str, Any]) -> tuple[dict[Path, Any], Any]:
    """Each parameter, in its box, by path."""
    whole = Frozen | nn.meta.AxisMetadata
    pairs, tree = jax.tree.flatten_with_path(params, is_leaf=lambda x: isinstance(x, whole))
    names = (tuple(jax.tree_util.keystr((k,), simple=True) for k in keys) for keys, _ in pairs)
    return dict(zip(names, (x for _, x in pairs), strict=True)), tree


def _layer(path: Path) -> Path:
    return path[1:-1] if path[0] == "params" else path[:-1]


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
    """Gives each leaf a box of its own. What a box without axis names says no longer holds."""
    if not hasattr(box, "names"):
        return frozen
    leaves, tree = jax.tree.flatten(frozen)
    pairs = zip(leaves, kernels.stored_names(box.names, frozen, ranks), strict=True)
    return jax.tree.unflatten(tree, (box.replace_boxed(x).replace(names=own) for x, own in pairs))


def _is_dense(path: Path, shape: tuple[int, ...]) -> bool:
    name = "".join(path[-2:-1])
    is_convolution = len(shape) > 2 and "conv" in name.lower()
    return len(shape) >= 2 and not is_convolution and not name.startswith("Einsum_")


def _ranks(path: Path, leaves: Mapping[Path, Any]) -> Ranks | None:
    """Goes by the names and shapes of the layer's parameters, and of its neighbours'."""

    def shape(*path: str) -> tuple[int, ...]:
        return tuple(leaves[path].shape) if path in leaves else ()

    name, kernel, bias = "".join(path[-2:-1]), shape(*path), shape(*path[:-1], "bias")
    value, out = (shape(*path[:-2], each, "kernel") for each in ("value", "out"))
    if name in _ATTENTION and len(value) > 2 and value[-2:] == out[-3:-1]:
        return _ATTENTION[name]
    general = name.startswith("DenseGeneral_")
    if len(kernel) == 2 or bias == kernel[:-2] + kernel[-1:] or not (bias or general):
        return 1, 1
    if general and len(bias) < len(kernel) and bias == kernel[-len(bias) :]:
        return len(kernel) - len(bias), len(bias)
    return None
