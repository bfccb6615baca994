"""Freezes one kernel of a Flax layer."""

import jax.numpy as jnp
from jax import lax

from jax_ltgemm._api.formats import Format, freeze
from jax_ltgemm._fp8.recipe import Recipe, check_weight
from jax_ltgemm._quantize.frozen import Frozen, Weight
from jax_ltgemm._quantize.packed import Packed


def quantize_kernel(kernel: Weight, fan_in_rank: int, feature_rank: int, format: Format) -> Frozen:
    """Quantises `kernel[..., *fan_in, *features]` as matrices `[..., K, N]`, for `project`."""
    if isinstance(kernel, Frozen):
        return _check_format(kernel, format)
    stack_rank = jnp.ndim(kernel) - fan_in_rank - feature_rank
    matrices = lax.collapse(jnp.asarray(kernel), stack_rank + fan_in_rank)
    return freeze(lax.collapse(matrices, stack_rank, stack_rank + fan_in_rank), format)


def _check_format(kernel: Frozen, format: Format) -> Frozen:
    name = "A kernel that is already quantised"
    if isinstance(format, Recipe):
        check_weight(name, kernel, format)
        return kernel
    stored = kernel.code_type if isinstance(kernel, Packed) else kernel.data.dtype.name
    if stored.removeprefix("u") != format:
        raise ValueError(
            f'{name} holds {stored}, not "{format}". Start from the unquantised weights, or leave '
            "it out with `where`."
        )
    return kernel
