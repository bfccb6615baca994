"""Decides which products get the recipe, and which are better left to XLA."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax_ltgemm._api.deferred import deferring
from jax_ltgemm._backends.cublaslt.padding import ALIGNMENT
from jax_ltgemm._convert.products import Multiply
from jax_ltgemm._convert.reasons import Reason
from jax_ltgemm._convert.sites import Product, Site
from jax_ltgemm._core.dtypes import SIXTEEN_BIT
from jax_ltgemm._core.joint import has_few_rows, stays_in_16_bits
from jax_ltgemm._fp8.recipe import Recipe

Where = Callable[[Product], bool]

_SMALL = 512
# From this many elements on, our kernel for few rows reads a 16-bit weight faster than XLA does.
_LARGE_WEIGHT = 2**20


class Policy(NamedTuple):
    """The options of `convert`."""

    recipe: Recipe | None
    where: Where | None
    fuse: bool

    def why_not_picked(self, product: Product, role: Reason | None) -> Reason | None:
        """Why the product is not to be quantised. `role` is any reason that its neighbours give."""
        if self.where is not None:
            return None if self.where(product) else Reason.NOT_PICKED
        is_small = self.recipe and product.has_known_widths and _is_small(product)
        return Reason.SMALL if is_small else role

    def with_recipe(self, site: Site, role: Reason | None) -> Site:
        """Gives a bare product the recipe, or the reason why it gets none."""
        recipe = self.recipe
        reason = self.why_not_picked(site.product, role if recipe else None)
        site = dataclasses.replace(site, role=role, is_picked=bool(self.where) and not reason)
        if reason or not recipe:
            return dataclasses.replace(site, reason=reason)
        if site.is_backward and recipe.scaling == "tensor":
            # Under one scale, e4m3 lacks the range for cotangents.
            reason, recipe = Reason.COTANGENT, dataclasses.replace(recipe, scaling="row")
        assert isinstance(site.call, Multiply)
        call = dataclasses.replace(site.call, recipe=recipe)
        return dataclasses.replace(site, call=call, reason=reason)

    def why_left_to_xla(self, site: Site) -> Reason | None:
        """A product that the recipe spares gets what it would get with no recipe."""
        if site.origin.is_frozen:
            return None
        if site.reason is Reason.NOT_PICKED:
            return site.reason
        has_recipe = self.recipe and site.reason in (None, Reason.COTANGENT)
        if has_recipe or site.is_picked or site.is_faster or site.weight_axes.groups:
            return None
        # What remains to gain is padding, which pays if the product is large.
        gains = is_misaligned(site.product) and not _is_small(site.product)
        return None if gains else site.reason or Reason.AS_FAST


def is_decoding(site: Site) -> bool:
    """Whether a bare product suits our kernel for few rows. XLA fuses a cast of a plain weight."""
    assert isinstance(site.call, Multiply)
    product, origin, call = site.product, site.origin, site.call
    if not (has_few_rows(product.m) and product.has_known_widths and origin.layout):
        return False
    x, out = site.arrays["x"].aval, call.out_type
    is_dense = not (call.w_axes.batch or call.w_axes.groups or out.sharding.mesh.explicit_axes)
    if not (is_dense and x.size and out.size and x.dtype in SIXTEEN_BIT):
        return False
    if origin.is_frozen:
        return not call.recipe or stays_in_16_bits(product.m)
    if deferring.value:
        return False  # The array may stand for a frozen weight of a `convert` around this one.
    is_as_stored = call.w_type.dtype == x.dtype and not (origin.is_cast or call.recipe)
    return is_as_stored and product.n * product.k >= _LARGE_WEIGHT


def is_misaligned(product: Product) -> bool:
    lengths = (product.n, product.k) if product.has_known_widths else ()
    return any(x * product.dtype.itemsize % ALIGNMENT for x in lengths)


def check_where(where: Any) -> Where | None:
    if where is not None and not callable(where):
        raise TypeError(f"where is {where!r}. Pass a function of one product, or None.")
    return where


def _is_small(product: Product) -> bool:
    return min(product.n, product.k) < _SMALL
