"""The grouped product in plain JAX. Its time and memory grow with the rows, not rows x groups.

`bounds` is an int32 array with one entry more than there are groups. It never decreases and lies
within [0, M]. Group `e` has the rows from `bounds[e]` up to `bounds[e + 1]`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.core import min_dim

from jax_ltgemm._core import reference
from jax_ltgemm._core.activations import Elementwise, gated
from jax_ltgemm._core.axes import Labelled, Size, ceil_div, pad_axis
from jax_ltgemm._core.dtypes import I32
from jax_ltgemm._core.problem import (
    Evaluate,
    Operands,
    Problem,
    group_count,
    has_ragged_k,
    sizes_of,
)
from jax_ltgemm._core.weight import weight_and

# What `jax.checkpoint` policies know the two projections of a gate by.
PROJECTION = "ltgemm_projection"


def as_a_loop(dense: Evaluate, problem: Problem, operands: Operands) -> list[jax.Array]:
    """Computes the problem's results, given a function that computes dense products."""
    return unfused(functools.partial(by_tiles, dense), problem, operands)


def unfused(multiply: Evaluate, problem: Problem, operands: Operands) -> list[jax.Array]:
    """Computes the results from a function that takes no bias, activation or gate."""
    factors = weight_and(operands, "a", "a_scale", "a_source", "bounds")
    bare = dataclasses.replace(
        problem, activation=None, hidden_activation=None, returns_preactivation=False
    )
    if "b_gate" in operands:
        up, gate = (multiply(bare, {**factors, "b": operands[w]})[0] for w in ("b", "b_gate"))
        hidden = weighted_gate(problem.hidden_activation, up, gate, operands["out_scale"].array)
        return [zero_outside_groups(hidden, operands["bounds"].array)]
    if problem.activation is None and "bias" not in operands:
        return list(multiply(problem, factors))

    (sums,) = multiply(dataclasses.replace(bare, out_dtype=problem.epilogue_dtype), factors)
    bounds, product = operands["bounds"].array, Labelled(sums, problem.out_axes)
    epilogue = {"a": product}  # Only its shape is used.
    if "bias" in operands and group_count(operands) != 0:
        group = group_of_each_row(bounds, sums.shape[0])
        epilogue["bias"] = product.with_array(operands["bias"].array.take(group, 0, mode="clip"))
    results = reference.apply_epilogue(problem, product, epilogue)
    return [zero_outside_groups(result, bounds) for result in results]


def weighted_gate(
    activation: Elementwise | None, up: jax.Array, gate: jax.Array, row_weights: jax.Array
) -> jax.Array:
    """Gates two projections, and names them so that a checkpoint can save just those."""
    up, gate = (checkpoint_name(each, PROJECTION) for each in (up, gate))
    return gated(activation, up, gate, row_weights)


def by_tiles(multiply: Evaluate, problem: Problem, operands: Operands) -> list[jax.Array]:
    """Loops over tiles of rows that each lie in one group, and gives `multiply` a dense product."""
    sizes = {**sizes_of(operands), "e": group_count(operands)}
    rows, ragged_k = sizes["m"], has_ragged_k(problem)
    shape = [sizes[label] for label in problem.out_axes]
    if 0 in (rows, *shape, sizes["e"]):
        return [jnp.zeros_like(operands["a"].array, problem.out_dtype, shape)]

    height = _tile_height(rows, sizes["e"])
    # With this padding, a tile may start at any row up to and including `rows`.
    padded = {
        name: x.with_array(pad_axis(x.array, 0, rows + height)) if "m" in x.axes else x
        for name, x in operands.items()
        if name != "bounds"
    }
    sum_dtype = problem.epilogue_dtype if ragged_k else problem.out_dtype
    dense = dataclasses.replace(
        problem,
        out_axes=problem.out_axes.replace("e", ""),
        out_dtype=sum_dtype,
        out_partition=(),
        all_groups=None,
    )
    # On the CPU, JAX 0.10 copies a whole array to update a part of it, if the type is bfloat16 or
    # FP8. So the loop holds the bits of a narrow type as integers.
    is_narrow = not ragged_k and sum_dtype.itemsize < 4 and jnp.issubdtype(sum_dtype, jnp.floating)
    held_dtype = jnp.dtype(f"uint{8 * sum_dtype.itemsize}") if is_narrow else sum_dtype

    def step(out: jax.Array, tile: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
        group, first_row, row_count = tile

        def keep_own_rows(x: jax.Array) -> jax.Array:
            own = jnp.arange(height, dtype=I32)[:, None] < row_count
            return jnp.where(own, x, jnp.zeros((), x.dtype))

        def part(x: Labelled) -> Labelled:
            if "m" in x.axes:
                array = lax.dynamic_slice_in_dim(x.array, first_row, height)
                return x.with_array(keep_own_rows(array) if ragged_k else array)
            if x.axes.startswith("e"):
                array = lax.dynamic_index_in_dim(x.array, group, keepdims=False)
                return dataclasses.replace(x, array=array, axes=x.axes[1:])
            return x

        (product,) = multiply(dense, {name: part(x) for name, x in padded.items()})
        if ragged_k:
            total = lax.dynamic_index_in_dim(out, group, keepdims=False) + product
            return lax.dynamic_update_index_in_dim(out, total, group, 0), None
        # Tiles come in order, so the zeros past this group's end are overwritten by the next.
        own = keep_own_rows(product).view(held_dtype)
        return lax.dynamic_update_slice_in_dim(out, own, first_row, 0), None

    start = jnp.zeros_like(
        operands["a"].array, held_dtype, shape if ragged_k else [rows + height, shape[1]]
    )
    out, _ = lax.scan(step, start, list_tiles(operands["bounds"].array, rows, height))
    return [out.astype(problem.out_dtype) if ragged_k else out[:rows].view(sum_dtype)]


def _tile_height(rows: Size, count: Size) -> int:
    """About half the mean size of a group, so that partial tiles add at most half to the work."""
    if not isinstance(rows // count, int):
        return 128
    return min(max(8, 2 ** (rows // count).bit_length() // 4), 4096)


def zero_outside_groups(x: jax.Array, bounds: jax.Array) -> jax.Array:
    """Replaces the rows of a matrix that are in no group by zeros."""
    row = jnp.arange(x.shape[0], dtype=I32)[:, None]
    return jnp.where((bounds[0] <= row) & (row < bounds[-1]), x, jnp.zeros((), x.dtype))


def group_of_each_row(bounds: jax.Array, rows: Size) -> jax.Array:
    """A row in no group gets the number of groups."""
    group = count_at_most(bounds, jnp.arange(rows, dtype=I32)) - 1
    return jnp.where(group < 0, bounds.size - 1, group)


def count_at_most(ascending: jax.Array, limits: jax.Array) -> jax.Array:
    """How many of the sorted values are at most each limit, by a binary search.

    `jnp.searchsorted` would refuse a symbolic size.
    """
    size, count = ascending.size, jnp.zeros_like(limits)
    for bit in reversed(range(size.bit_length() if isinstance(size, int) else 31)):
        trial = count + 2**bit
        fits = (trial <= size) & (ascending.take(trial - 1, mode="clip") <= limits)
        count = jnp.where(fits, trial, count)
    return count


def list_tiles(bounds: jax.Array, rows: Size, height: int) -> tuple[jax.Array, ...]:
    """The group, first row and number of rows of as many tiles as any `bounds` could need."""
    counts = ceil_div(jnp.diff(bounds), height)
    ends = jnp.cumsum(counts, dtype=I32)
    index = jnp.arange(min_dim(rows, rows // height + counts.size), dtype=I32)
    group = jnp.minimum(count_at_most(ends, index), counts.size - 1)
    # Tiles that these groups do not need start past the last row, and are empty.
    first = bounds[group] + (index - (ends - counts)[group]) * height
    first = jnp.where(index < ends[-1], first, rows)
    return group, first, jnp.clip(bounds[group + 1] - first, 0, height)
