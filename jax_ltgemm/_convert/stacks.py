"""Multiplies by the matrices that a view picks from a frozen weight's stack."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._api.linear import linear
from jax_ltgemm._api.options import check_options
from jax_ltgemm._api.ragged_dot import ragged_dot, ragged_product, run_ragged
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.dtypes import I32
from jax_ltgemm._fp8.recipe import Recipe, check_weight
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._ragged.groups import bounds_of
from jax_ltgemm._sharding import meshes

# XLA copies a slice before any custom call reads it. With this few rows that would cost more than
# the product, so the grouped kernel gets the whole stack, in which the other groups are empty.
_FEW_ROWS, _FEW_ROWS_FOR_EACH = 64, 16


class Options(NamedTuple):
    is_transposed: bool  # The product contracts the weight's last axis.
    recipe: Recipe | None
    precision: Any
    dtype: np.dtype


def multiply(x: jax.Array, view: View, sizes: jax.Array | None, options: Options) -> jax.Array:
    """Multiplies `x[G, ..., K]`, or groups of `sizes` rows of `x[0]`, by the view's G matrices.

    The result's axes before N may be joined. Raises `NoLayout` if the view cuts groups.
    """
    product = _in_place if _stays_in_place(x, view) else _on_a_copy
    return product(x, view, sizes, options)


def may_be_sharded(*trees: Any) -> bool:
    leaves = enumerate(jax.tree.leaves(trees))
    return meshes.may_be_sharded({str(index): Labelled(x, "") for index, x in leaves})


def _stays_in_place(x: jax.Array, view: View) -> bool:
    """Whether the view is some whole matrices of the stack, and has few rows to multiply."""
    shape, rows = view.weight.shape, math.prod(x.shape[:-1])
    lengths = tuple(len(view.selection(axis).offsets) for axis in range(len(shape)))
    if lengths == shape or lengths[-2:] != shape[-2:]:
        return False
    if len(shape) > 3 and may_be_sharded(x, view.weight):
        return False  # Joining the stack's axes would gather any that is sharded.
    most = max(_FEW_ROWS, _FEW_ROWS_FOR_EACH * math.prod(lengths[:-2]))
    return isinstance(rows, int) and rows <= most


def _on_a_copy(x: jax.Array, view: View, sizes: jax.Array | None, options: Options) -> jax.Array:
    """Copies the view's part out of the weight, unless that is all of it."""
    weight, recipe = _as_matrices(view.compact().weight, options)
    precision, dtype = options.precision, options.dtype
    dense = functools.partial(linear, recipe=recipe, precision=precision, out_dtype=dtype)
    if sizes is None and len(x) == 1:
        return dense(x[0], jax.tree.map(lambda leaf: leaf.squeeze(0), weight))
    if sizes is None and may_be_sharded(x, weight):
        return jax.vmap(dense)(x, weight)  # A grouped product cannot shard its stack.
    return ragged_dot(_as_rows(x), weight, _sizes(x, sizes), precision, dtype, recipe=recipe)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3,))
def _in_place(x: jax.Array, view: View, sizes: jax.Array | None, options: Options) -> jax.Array:
    weight, recipe = _as_matrices(view.weight, options)
    rows, sizes = _as_rows(x), _sizes(x, sizes)
    bounds = bounds_of(sizes, len(rows), None, len(sizes))[_count_before(view)]
    checked = check_options(recipe=recipe, precision=options.precision, out_dtype=options.dtype)
    return run_ragged(ragged_product(rows, weight, bounds, checked))


@_in_place.defjvp
def _in_place_jvp(options: Options, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The input's gradient widens its weight, which must not be the whole stack."""
    x, view, sizes = primals
    return jax.jvp(lambda x: _as_rows(_on_a_copy(x, view, sizes, options)), [x], [tangents[0]])


def _count_before(view: View) -> jax.Array:
    """For each matrix of the stack, and for its end, how many of those in view come before it."""
    stack, places = view.weight.shape[:-2], jnp.zeros(1, I32)
    for axis, length in enumerate(stack):
        indices = jnp.asarray(view.selection(axis).indices(), I32)
        places = (places[:, None] * length + indices[None, :]).ravel()
    return (places[None, :] < jnp.arange(math.prod(stack) + 1, dtype=I32)[:, None]).sum(1)


def _as_matrices(weight: Frozen, options: Options) -> tuple[Frozen, Recipe | None]:
    """The weight as `[G, K, N]`, and the recipe if the weight has its type and scales."""
    count = math.prod(weight.shape[:-2])
    weight = jax.tree.map(lambda leaf: leaf.reshape(count, *leaf.shape[-2:]), weight)
    weight = weight.mT if options.is_transposed else weight
    try:
        if options.recipe:
            check_weight("The weight", weight, options.recipe)
    except ValueError:
        return weight, None
    return weight, options.recipe


def _as_rows(x: jax.Array) -> jax.Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _sizes(x: jax.Array, given: jax.Array | None) -> jax.Array:
    return jnp.full(len(x), math.prod(x.shape[1:-1])) if given is None else given
