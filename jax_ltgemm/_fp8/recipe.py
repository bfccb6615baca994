"""`Recipe`: how the three products of a layer's training step are quantised."""

import dataclasses
from typing import Literal

import jax
import numpy as np

from jax_ltgemm._core.axes import BLOCK, ceil_div
from jax_ltgemm._core.checks import check_flags, check_quantizable
from jax_ltgemm._core.dtypes import E4M3, E5M2
from jax_ltgemm._quantize.frozen import Weight
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._quantize.quantized import Quantized, quantize_tiles
from jax_ltgemm._quantize.reference import Block, Copy

Role = Literal["activation", "weight", "gradient"]

# What shares a scale, with the contracted axis last: in activations and gradients, and in weights.
_BLOCKS: dict[str, tuple[Block, Block]] = {
    "tensor": ((-1, -1), (-1, -1)),
    "row": ((1, -1), (1, -1)),
    "block": ((1, BLOCK), (BLOCK, BLOCK)),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recipe:
    """How a layer's products run in FP8. Scales come from the current values: there is no state.

    Start from `Recipe.named`, and change fields with `dataclasses.replace`.

    Attributes:
        scaling: Which elements share a scale. `"tensor"`: the whole array, and gradients are e5m2.
            `"row"`: a whole line along the contracted axis. `"block"`: 128 elements along that
            axis, or 128 x 128 in weights.
        fast_forward: The forward product may keep its whole sum in the tensor cores, which hold
            about 14 bits. That is a few per cent faster, but long sums of terms with one sign come
            out too small: by 7% at K = 4096, and by 22% at 14336. Products with block scales, and
            all gradients, sum precisely in any case.
        wide_weight_gradient: The weight's gradient is computed in the input's type and not in
            FP8, so the backward pass saves the input itself.
    """

    __module__ = "jax_ltgemm"  # Pickles then name the public path.

    scaling: Literal["tensor", "row", "block"]
    fast_forward: bool = False
    wide_weight_gradient: bool = False

    def __post_init__(self) -> None:
        if self.scaling not in tuple(_BLOCKS):
            raise ValueError(f"scaling is {self.scaling!r}. Pass one of {list(_BLOCKS)}.")
        check_flags(fast_forward=self.fast_forward, wide_weight_gradient=self.wide_weight_gradient)

    @staticmethod
    def named(name: str) -> "Recipe":
        """The recipe behind `"fp8_tensor"`, `"fp8_row"` or `"fp8_block"`."""
        if name not in tuple(_NAMED):
            raise (ValueError if isinstance(name, str) else TypeError)(
                f"recipe is {name!r}. Pass one of {list(_NAMED)}, or a jax_ltgemm.Recipe."
            )
        return _NAMED[name]


_NAMED = {
    "fp8_tensor": Recipe(scaling="tensor"),
    "fp8_row": Recipe(scaling="row"),
    "fp8_block": Recipe(scaling="block"),
}

RecipeLike = Recipe | str | None


def parse_recipe(recipe: RecipeLike) -> Recipe | None:
    return None if recipe is None else require_recipe(recipe)


def require_recipe(recipe: Recipe | str) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)


def block_of(recipe: Recipe, role: Role) -> Block:
    """The elements that share a scale, with the contracted axis last."""
    return _BLOCKS[recipe.scaling][role == "weight"]


def dtype_of(recipe: Recipe, role: Role) -> np.dtype:
    # Under one scale, gradients need e5m2's range.
    return E5M2 if role == "gradient" and recipe.scaling == "tensor" else E4M3


def quantize_weight(w: jax.Array, recipe: Recipe) -> Quantized:
    """Quantises `w[..., K, N]` as the recipe's forward product would."""
    check_quantizable("The kernel", w)
    outer, inner = block_of(recipe, "weight")
    return quantize_tiles(w, Copy(E4M3, (inner, outer), transposed=True))


def check_weight(name: str, weight: Weight, recipe: Recipe, role: Role = "weight") -> None:
    """Raises unless the recipe can quantise the weight, or it has the recipe's type and scales."""
    if isinstance(weight, Packed):
        raise ValueError(
            f"{name} is Packed, so its product runs in the input's type, and cannot follow "
            f'recipe="fp8_{recipe.scaling}". Pass recipe=None.'
        )
    if not isinstance(weight, Quantized):
        return check_quantizable(name, weight)  # type: ignore[arg-type]
    # A weight is [K, N] and an activation is [M, K].
    tiles = block_of(recipe, role)[:: -1 if role == "weight" else 1]
    sizes = zip(weight.shape[-2:], tiles, strict=True)
    wanted = tuple(1 if tile == -1 else ceil_div(size, tile) for size, tile in sizes)
    wanted = wanted[::-1] if weight.transposed else wanted
    has_one_scale = weight.scale.size == 1 or weight.scale.ndim < weight.ndim
    given = (1, 1) if has_one_scale else weight.scale.shape[-2:]
    # Many checkpoints have one scale for a weight, and are served with a scale for each token.
    also = (1, 1) if role == "weight" and recipe.scaling == "row" else wanted
    if weight.data.dtype != E4M3 or given not in (wanted, also):
        raise ValueError(
            f"{name} has {weight.data.dtype} data of shape {weight.data.shape} and a scale of "
            f'shape {weight.scale.shape}, but recipe="fp8_{recipe.scaling}" needs {E4M3} and a '
            f"scale of shape {wanted}. Pass the recipe that it was quantised for, or None."
        )
