"""`Recipe`: how the three products of a layer's training step are quantised."""

import dataclasses
from typing import Literal

import numpy as np

from jax_ltgemm._core.axes import BLOCK
from jax_ltgemm._core.checks import check_flags
from jax_ltgemm._core.dtypes import E4M3, E5M2
from jax_ltgemm._quantize.reference import Block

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
        scaling: What shares a scale. `"tensor"`: everything, and gradients are e5m2. `"row"`: all
            along the contracted axis. `"block"`: 128 along it, and 128 x 128 in weights.
        fast_forward: The forward product may accumulate fast, which cuBLASLt cannot with blocks.
            Gradients never do.
        wide_weight_gradient: The weight's gradient is computed in the input's type, so the
            backward pass keeps the input itself.
    """

    scaling: Literal["tensor", "row", "block"]
    fast_forward: bool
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
    "fp8_tensor": Recipe(scaling="tensor", fast_forward=True),
    "fp8_row": Recipe(scaling="row", fast_forward=True),
    "fp8_block": Recipe(scaling="block", fast_forward=False),
}

RecipeLike = Recipe | str | None


def parse_recipe(recipe: RecipeLike) -> Recipe | None:
    return None if recipe is None else require_recipe(recipe)


def require_recipe(recipe: Recipe | str) -> Recipe:
    return recipe if isinstance(recipe, Recipe) else Recipe.named(recipe)


def block_of(recipe: Recipe, role: Role) -> Block:
    """With the contracted axis last."""
    return _BLOCKS[recipe.scaling][role == "weight"]


def dtype_of(recipe: Recipe, role: Role) -> np.dtype:
    # Under one scale, gradients need e5m2's range.
    return E5M2 if role == "gradient" and recipe.scaling == "tensor" else E4M3
