"""Computes one device's results, a chunk of tokens at a time."""

import math
from collections.abc import Callable, Collection

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim, min_dim

from jax_ltgemm._core.axes import Labelled, Size, ceil_div, round_up
from jax_ltgemm._core.dtypes import I32, at_least_f32
from jax_ltgemm._head import products
from jax_ltgemm._head.head import MOST_BYTES, Arrays, Head, is_by_token, type_of
from jax_ltgemm._head.softmax import Classes, softmax
from jax_ltgemm._sharding import meshes

_TILE_ROWS = 128
# How many logits exist at once. A GPU needs thousands of rows to be busy, and a CPU does not.
_LOGITS_ON_A_GPU, _LOGITS_ON_A_CPU = 2**29, 2**22


def rows_in_a_chunk(
    head: Head, classes: Classes, tokens: Size, wanted: Collection[str], on_gpu: bool
) -> Size:
    """The chunks are as even as whole tiles allow."""
    in_kernel, columns = classes.logits_of is None, classes.w.length("n")
    if in_kernel and "slopes" in wanted:
        return tokens
    most = _LOGITS_ON_A_GPU if on_gpu else _LOGITS_ON_A_CPU
    if in_kernel and "w_gradient" in wanted:
        # Each further chunk costs a pass over that gradient in float32.
        most = MOST_BYTES // 2
    limit = most // columns if isinstance(columns, int) else _TILE_ROWS
    if not in_kernel and isinstance(tokens * columns, int):
        # Float32 logits and slopes must together take less than all logits in 16 bits would.
        limit = min(limit, max(tokens // 4, _LOGITS_ON_A_CPU // columns))
    limit = int(min(max(limit // _TILE_ROWS, 1) * _TILE_ROWS, head.chunk_size or math.inf))
    if not isinstance(tokens, int) or tokens <= limit:
        return min_dim(tokens, limit)
    return min(round_up(ceil_div(tokens, ceil_div(tokens, limit)), _TILE_ROWS), limit)


def compute(
    head: Head, classes: Classes, operands: Arrays, wanted: Collection[str], rows: Size
) -> dict[str, jax.Array]:
    """The operands' tokens lie along one axis, and `w_tangent` is oriented like `classes.w`."""
    tokens, dtype = operands["x"].shape[0], operands["x"].dtype

    def of_chunk(start: jax.Array | None, is_new: jax.Array | None) -> Arrays:
        chunk = {
            name: lax.dynamic_slice_in_dim(x, start, rows)
            for name, x in operands.items()
            if is_by_token(name) and start is not None
        }
        return _of_chunk(head, classes, {**operands, **chunk}, wanted, is_new)

    results = of_chunk(None, None) if rows == tokens else _loop(of_chunk, operands["x"], rows)
    return {name: results[name].astype(type_of(name, dtype)) for name in wanted}


def _loop(of_chunk: Callable[..., Arrays], x: jax.Array, rows: Size) -> Arrays:
    """The last chunk overlaps the one before it, so that nothing is padded."""
    tokens = x.shape[0]

    def step(results: Arrays, index: jax.Array) -> tuple[Arrays, None]:
        start = jnp.minimum(index * rows, tokens - rows)
        found = of_chunk(start, start + lax.iota(I32, rows) >= index * rows)
        return {
            name: lax.dynamic_update_slice_in_dim(whole, found[name], start, 0)
            if is_by_token(name)
            else whole + found[name]
            for name, whole in results.items()
        }, None

    def zeros(name: str, part: jax.ShapeDtypeStruct) -> jax.Array:
        shape = (tokens, *part.shape[1:]) if is_by_token(name) else part.shape
        return meshes.vary_alike([jnp.zeros(shape, part.dtype), x])[0]

    parts = jax.eval_shape(lambda: of_chunk(jnp.zeros((), I32), jnp.ones(rows, bool)))
    first: Arrays = {name: zeros(name, part) for name, part in parts.items()}
    count = max_dim(ceil_div(tokens, rows), 1)  # JAX cannot prove this of a symbolic length.
    return lax.scan(step, first, lax.iota(I32, count))[0]


def _of_chunk(
    head: Head, classes: Classes, chunk: Arrays, wanted: Collection[str], is_new: jax.Array | None
) -> Arrays:
    """`is_new` says which tokens no other chunk has counted, or is `None` for the only chunk."""
    x, w, wide = chunk["x"], classes.w, at_least_f32(chunk["x"].dtype)
    results = softmax(head, classes, x, chunk["labels"])
    slopes = Labelled(results["slopes"], "mn")
    if "tangent" in wanted:
        arrays = {**chunk, **results, "w": w.array}
        results["tangent"] = classes.sum(products.tangent_of(head, arrays, w.axes))
    if "cotangent" in chunk:
        scale = (chunk["cotangent"] * results["factor"])[:, None]
        once = scale if is_new is None else jnp.where(is_new[:, None], scale, 0)
    if "x_gradient" in wanted:
        gradient = classes.sum(products.multiply(head, slopes, w, "mk", wide)) * scale
        results["x_gradient"] = gradient.astype(type_of("x_gradient", x.dtype))
    if "w_gradient" in wanted:
        dtype = type_of("w_gradient", x.dtype) if is_new is None else wide
        scaled = Labelled(x.astype(wide) * once, "mk")
        results["w_gradient"] = products.multiply(head, slopes, scaled, w.axes, dtype)
    if "bias_gradient" in wanted:
        results["bias_gradient"] = (slopes.array.astype(wide) * once).sum(0)
    return {name: results[name] for name in wanted}
