"""The formats in which every `quantize_weights` stores a weight."""

from typing import Any

import jax

from jax_ltgemm._core.checks import check_quantizable
from jax_ltgemm._core.dtypes import I8
from jax_ltgemm._fp8.recipe import Recipe, quantize_weight, require_recipe
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.pack import pack
from jax_ltgemm._quantize.quantized import quantize_tiles
from jax_ltgemm._quantize.reference import Copy

Format = Recipe | str  # Once parsed, the only strings are "int4" and "int8".


def parse_format(name: str, value: Any) -> Format:
    if value in ("int4", "int8"):
        return value
    try:
        return require_recipe(value)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f'{name} is {value!r}. Pass "fp8_tensor", "fp8_row", "fp8_block", a jax_ltgemm.Recipe, '
            '"int8" or "int4".'
        ) from None


def recipe_of(format: Format) -> Recipe | None:
    """The recipe whose scales the format has."""
    return format if isinstance(format, Recipe) else None


def freeze(w: jax.Array, format: Format) -> Frozen:
    """Stores `w[..., K, N]` in the format."""
    if isinstance(format, Recipe):
        return quantize_weight(w, format)
    check_quantizable("The kernel", w)
    return pack(w) if format == "int4" else quantize_tiles(w, Copy(I8, (-1, 1), transposed=True))
