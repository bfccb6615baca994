"""Decides what becomes of one product that has a weight."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jax_ltgemm._backends.cublaslt.padding import ALIGNMENT
from jax_ltgemm._convert.left_alone import Reason
from jax_ltgemm._fp8.recipe import Recipe

_SMALL, _VOCABULARY = 512, 16384


@dataclasses.dataclass(frozen=True)
class Product:
    """What `where` is told about a product.

    Attributes:
        weight: The weight's key path in the arguments, such as `"[0]['mlp']['up']"`.
        scope: JAX's name stack.
        m: The rows of the activations. In a grouped product, those of all groups.
        n: The weight's free size.
        k: The contracted size.
        batch: The size of the axes that both operands and the result have, or the number of groups.
        dtype: The result's type.
    """

    weight: str
    scope: str
    m: Any
    n: Any
    k: Any
    batch: Any
    dtype: np.dtype


Where = Callable[[Product], bool]


class Policy(NamedTuple):
    recipe: Recipe | None
    where: Where | None

    def why_not_picked(self, product: Product, feeds_another: bool) -> Reason | None:
        if self.where is not None:
            return None if self.where(product) else Reason.NOT_PICKED
        if self.recipe is None or not _has_known_widths(product):
            return None
        if min(product.n, product.k) < _SMALL:
            return Reason.SMALL
        is_head = not feeds_another and product.n >= _VOCABULARY and product.n > 4 * product.k
        return Reason.OUTPUT_HEAD if is_head else None

    def prefers_xla(self, product: Product) -> bool:
        """Whether to leave a picked dense product with a plain weight to XLA.

        Without a recipe, we gain on such a product only by padding it, which pays if it is large.
        """
        if self.recipe or self.where:
            return False
        if not _has_known_widths(product) or min(product.n, product.k) < _SMALL:
            return True
        return all(x * product.dtype.itemsize % ALIGNMENT == 0 for x in (product.n, product.k))


def check_where(where: Any) -> Where | None:
    if where is not None and not callable(where):
        raise TypeError(f"where is {where!r}. Pass a function of one product, or None.")
    return where


def _has_known_widths(product: Product) -> bool:
    return isinstance(product.n, int) and isinstance(product.k, int)
