"""The formats in which `quantize_weights` stores a kernel."""

import jax.numpy as jnp
from jax import lax

from jax_ltgemm._core.checks import check_quantizable
from jax_ltgemm._core.dtypes import I8
from jax_ltgemm._fp8.recipe import Recipe, check_weight, quantize_weight, require_recipe
from jax_ltgemm._quantize.frozen import Frozen, Weight
from jax_ltgemm._quantize.pack import pack
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._quantize.quantized import quantize_tiles
from jax_ltgemm._quantize.reference import Copy

Format = Recipe | str  # Once parsed, the only strings are "int4" and "int8".


def parse_format(format: Format) -> Format:
    if format in ("int4", "int8"):
        return format
    try:
        return require_recipe(format)
    except (TypeError, ValueError) as error:
        raise type(error)(f'{error} quantize_weights also takes "int4" and "int8".') from None


def quantize_kernel(kernel: Weight, fan_in_rank: int, feature_rank: int, format: Format) -> Frozen:
    """Quantises `kernel[..., *fan_in, *features]` as matrices `[..., K, N]`, for `project`."""
    if isinstance(kernel, Frozen):
        return _check_format(kernel, format)
    stack_rank = jnp.ndim(kernel) - fan_in_rank - feature_rank
    matrices = lax.collapse(jnp.asarray(kernel), stack_rank + fan_in_rank)
    matrices = lax.collapse(matrices, stack_rank, stack_rank + fan_in_rank)
    if isinstance(format, Recipe):
        return quantize_weight(matrices, format)
    check_quantizable("The kernel", matrices)
    if format == "int4":
        return pack(matrices)
    return quantize_tiles(matrices, Copy(I8, (-1, 1), transposed=True))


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
