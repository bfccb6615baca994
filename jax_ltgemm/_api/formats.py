"""The formats in which every `quantize_weights` stores a weight."""

from typing import Any

import jax

from jax_ltgemm._core.checks import check_quantizable
from jax_ltgemm._core.dtypes import I8, U4
from jax_ltgemm._fp8.recipe import Recipe, quantize_weight, require_recipe
from jax_ltgemm._quantize.pack import MXFP4, NVFP4, Scheme, pack_as
from jax_ltgemm._quantize.packed import check_group_size
from jax_ltgemm._quantize.quantized import quantize_tiles
from jax_ltgemm._quantize.reference import Copy
from jax_ltgemm._quantize.tiled import Tiled

Format = Recipe | Scheme

_SCHEMES = {"int4": Scheme(U4, 128), "int8": Scheme(I8, -1), "mxfp4": MXFP4, "nvfp4": NVFP4}


def parse_format(name: str, value: Any, group_size: Any) -> Format:
    try:
        format = _SCHEMES[value] if value in tuple(_SCHEMES) else require_recipe(value)
    except (TypeError, ValueError) as error:
        raise type(error)(
            f'{name} is {value!r}. Pass "fp8_tensor", "fp8_row", "fp8_block", a jax_ltgemm.Recipe, '
            '"int8", "int4", "mxfp4" or "nvfp4".'
        ) from None
    if group_size is None:
        return format
    if isinstance(format, Recipe) or format.scale_type:
        raise ValueError(
            f"group_size is {group_size!r}, but {value!r} fixes which elements share a scale. "
            'Leave group_size out, or use "int4" or "int8".'
        )
    return format._replace(group_size=check_group_size(group_size))


def recipe_of(format: Format) -> Recipe | None:
    """The recipe whose scales the format has."""
    return format if isinstance(format, Recipe) else None


def freeze(w: jax.Array, format: Format) -> Tiled:
    """Stores `w[..., K, N]` in the format, rounded to nearest."""
    if isinstance(format, Recipe):
        return quantize_weight(w, format)
    check_quantizable("The kernel", w)
    if format == _SCHEMES["int8"]:
        return quantize_tiles(w, Copy(I8, (-1, 1), transposed=True))
    return pack_as(w, format)
