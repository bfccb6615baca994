"""Multiplies by the matrices that a view picks from a frozen weight's stack."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltgemm._api.linear import Layer, apply_layer
from jax_ltgemm._api.options import Options
from jax_ltgemm._api.product import Product
from jax_ltgemm._api.ragged_dot import ragged_product, run_ragged
from jax_ltgemm._convert import reasons
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.dtypes import I32
from jax_ltgemm._core.joint import has_few_rows
from jax_ltgemm._fp8.recipe import check_weight
from jax_ltgemm._quantize.frozen import Frozen, Weight
from jax_ltgemm._ragged.groups import bounds_of
from jax_ltgemm._sharding import meshes


def multiply(
    x: jax.Array,
    view: View,
    sizes: jax.Array | None,
    bias: jax.Array | None,
    is_transposed: bool,
    options: Options,
) -> jax.Array:
    """Multiplies `x[G, ..., K]`, or groups of `sizes` rows of `x[0]`, by the view's G matrices.

    With `is_transposed`, K is the weight's last axis. A bias needs G to be 1. The result's axes
    before N may be joined. Raises `NoLayout` if the view cuts groups.
    """
    in_place = _stays_in_place(x, view)
    view = view if in_place else view.compact()
    fits = _fits_recipe(view.weight.mT if is_transposed else view.weight, options)
    options = options if fits else dataclasses.replace(options, recipe=None)
    with reasons.noted(None if fits else reasons.Reason.OTHER_FORMAT):
        return (_in_place if in_place else _on_a_copy)(is_transposed, options, x, bias, view, sizes)


def group_product(
    rows: jax.Array, w: Weight, sizes: jax.Array, options: Options, labels: str = "ekn"
) -> Product:
    sizes = meshes.gather(Labelled(sizes, "g"), "g").array
    bounds = bounds_of(sizes, rows.shape[0], None, w.shape[0])
    return ragged_product(rows, w, bounds, options, labels)


def may_be_sharded(*trees: Any) -> bool:
    leaves = enumerate(jax.tree.leaves(trees))
    return meshes.may_be_sharded({str(index): Labelled(x, "") for index, x in leaves})


def _fits_recipe(weight: Frozen, options: Options) -> bool:
    try:
        if options.recipe:
            check_weight("The weight", weight, options.recipe)
    except ValueError:
        return False
    return True


def _stays_in_place(x: jax.Array, view: View) -> bool:
    """Whether the view is some whole matrices of the stack, and has few rows to multiply.

    XLA copies a slice before any custom call reads it. With few rows that would cost more than the
    product, so the grouped kernel gets the whole stack, in which the other groups are empty.
    """
    shape, rows = view.weight.shape, math.prod(x.shape[:-1])
    lengths = tuple(len(view.selection(axis).offsets) for axis in range(len(shape)))
    if lengths == shape or lengths[-2:] != shape[-2:]:
        return False
    if len(shape) > 3 and may_be_sharded(x, view.weight):
        return False  # Joining the stack's axes would gather any that is sharded.
    return has_few_rows(rows, math.prod(lengths[:-2]))


def _on_a_copy(
    is_transposed: bool, options: Options, x: jax.Array, bias: Any, view: View, sizes: Any
) -> jax.Array:
    """Multiplies by a view that is all of its weight."""
    weight = as_matrices(view.weight, is_transposed)

    def dense(x: jax.Array, matrix: Frozen) -> jax.Array:
        return apply_layer(x, Layer(matrix, bias), options)

    if sizes is None and len(x) == 1:
        return dense(x[0], jax.tree.map(lambda leaf: leaf.squeeze(0), weight))
    if sizes is None and may_be_sharded(x, weight):
        return jax.vmap(dense)(x, weight)  # A grouped product cannot shard its stack.
    return run_ragged(group_product(_as_rows(x), weight, _sizes(x, sizes), options))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _in_place(
    is_transposed: bool, options: Options, x: jax.Array, bias: Any, view: View, sizes: Any
) -> jax.Array:
    weight, rows, sizes = as_matrices(view.weight, is_transposed), _as_rows(x), _sizes(x, sizes)
    bounds = bounds_of(sizes, len(rows), None, len(sizes))[_count_before(view)]
    biases = None if bias is None else jax.lax.broadcast(bias, weight.shape[:1])
    return run_ragged(ragged_product(rows, weight, bounds, options, bias=biases))


@_in_place.defjvp
def _in_place_jvp(
    is_transposed: bool, options: Options, primals: Sequence[Any], tangents: Sequence[Any]
) -> Any:
    """The input's gradient widens its weight, which must not be the whole stack."""
    view, sizes = primals[2].compact(), primals[3]

    def on_a_copy(x: jax.Array, bias: Any) -> jax.Array:
        return _as_rows(_on_a_copy(is_transposed, options, x, bias, view, sizes))

    return jax.jvp(on_a_copy, primals[:2], tangents[:2])


def _count_before(view: View) -> jax.Array:
    """For each matrix of the stack, and for its end, how many of those in view come before it."""
    stack, places = view.weight.shape[:-2], jnp.zeros(1, I32)
    for axis, length in enumerate(stack):
        indices = jnp.asarray(view.selection(axis).indices(), I32)
        places = (places[:, None] * length + indices[None, :]).ravel()
    return (places[None, :] < jnp.arange(math.prod(stack) + 1, dtype=I32)[:, None]).sum(1)


def as_matrices(weight: Frozen, is_transposed: bool) -> Frozen:
    """The weight as `[G, K, N]`."""
    count = math.prod(weight.shape[:-2])
    weight = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[-2:]), weight)
    return weight.mT if is_transposed else weight


def _as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _sizes(x: jax.Array, given: jax.Array | None) -> jax.Array:
    return jnp.full(len(x), math.prod(x.shape[1:-1])) if given is None else given
