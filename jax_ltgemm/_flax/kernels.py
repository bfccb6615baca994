"""Freezes one kernel of a Flax layer."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._api.formats import Format, freeze
from jax_ltgemm._convert.stored import tiled_part
from jax_ltgemm._fp8.recipe import Recipe, check_weight
from jax_ltgemm._quantize.frozen import Frozen, Weight
from jax_ltgemm._quantize.quantized import Quantized
from jax_ltgemm._quantize.tiled import unbox

Ranks = tuple[int, int]  # How many of a kernel's last axes are contracted, and then features.


def quantize_kernel(kernel: Weight, fan_in_rank: int, feature_rank: int, format: Format) -> Frozen:
    """Quantises `kernel[..., *fan_in, *features]` as matrices `[..., K, N]`, for `project`."""
    if isinstance(kernel, Frozen):
        return _check_format(kernel, format)
    stack_rank = jnp.ndim(kernel) - fan_in_rank - feature_rank
    matrices = lax.collapse(jnp.asarray(kernel), stack_rank + fan_in_rank)
    return freeze(lax.collapse(matrices, stack_rank, stack_rank + fan_in_rank), format)


def _check_format(kernel: Frozen, format: Format) -> Frozen:
    name = "A kernel that is already quantised"
    weight = tiled_part(kernel)
    if isinstance(format, Recipe):
        check_weight(name, weight, format)
        return kernel
    # An integer kernel keeps its own groups, as a loaded one must.
    stored, wanted = weight.code_type, format.dtype.name.removeprefix("u")
    if format.scale_type:
        stored += f" with {unbox(weight.scale).dtype} scales"
        wanted += f" with {format.scale_type} scales"
    if stored.removeprefix("u") != wanted:
        raise ValueError(
            f"{name} holds {stored}, not {wanted}. Start from the unquantised weights, or leave it "
            "out with `where`."
        )
    return kernel


def joined_names(names: Sequence[Any], frozen: Frozen, ranks: Ranks) -> tuple[Any, ...]:
    """Given the names of a kernel's axes, those of `[..., K, N]`. K and N take their first."""
    stack = frozen.ndim - 2
    given = [*names, *[None] * (stack + sum(ranks) - len(names))]
    joined = given[stack : stack + ranks[0]], given[stack + ranks[0] :]
    return *given[:stack], *(next(filter(None, group), None) for group in joined)


def stored_names(names: Sequence[Any], frozen: Frozen, ranks: Ranks) -> list[tuple[Any, ...]]:
    """Given the names of a kernel's axes, those of each leaf, whose lengths and order differ."""
    stack, given = frozen.ndim - 2, joined_names(names, frozen, ranks)
    matrix = list(given[stack:])
    leaves = jax.tree.leaves(frozen)
    if isinstance(frozen, Quantized) and frozen.transposed:
        matrix.reverse()

    def of_leaf(leaf: Any) -> tuple[Any, ...]:
        # A mesh that divides an axis of the kernel need not divide its number of scales.
        sizes = zip(matrix, leaf.shape[stack:], leaves[0].shape[stack:], strict=True)
        return *given[:stack], *(name if size == full > 1 else None for name, size, full in sizes)

    return list(map(of_leaf, leaves))
