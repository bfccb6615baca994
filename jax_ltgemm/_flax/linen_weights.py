"""Finds the kernels in linen's parameters, which do not say what layer reads them."""

import collections
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jax_ltgemm._flax import layers
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._quantize.quantized import Quantized

Path = tuple[str, ...]

_ATTENTION = {"query": (1, 2), "key": (1, 2), "value": (1, 2), "out": (2, 1)}


def quantize_kernels(
    params: Mapping[str, Any], recipe: Recipe, where: Callable[[Path, Any], bool] | None
) -> Any:
    """The same tree, with a `Quantized` for each kernel that is picked and understood."""
    pairs, tree = jax.tree.flatten_with_path(params, is_leaf=lambda x: isinstance(x, Quantized))
    leaves = {tuple(jax.tree_util.keystr((k,), simple=True) for k in keys): x for keys, x in pairs}
    uses = collections.defaultdict(set)  # Tied layers share an array: each one's ranks, or None.
    for path, leaf in leaves.items():
        layer = path[1:-1] if path[0] == "params" else path[:-1]
        picked = path[-1] == "kernel" and (where is None or where(layer, leaf))
        uses[id(leaf)].add(_ranks(path[:-1], leaves) if picked else None)

    done = {}
    for leaf in leaves.values():
        ranks, *others = uses[id(leaf)]
        if ranks and not others and id(leaf) not in done:
            done[id(leaf)] = layers.quantize_kernel(leaf, *ranks, recipe)
    if not done:
        warnings.warn("quantize_weights picked no kernel. Check `where`.", stacklevel=3)
    return jax.tree.unflatten(tree, [done.get(id(leaf), leaf) for leaf in leaves.values()])


def _ranks(layer: Path, leaves: Mapping[Path, Any]) -> tuple[int, int] | None:
    """How many of the kernel's last axes are contracted, and how many after those are features."""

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
        "axes it contracts. Reshape it to a matrix first, or leave it out with `where`.",
        stacklevel=4,
    )
    return None
