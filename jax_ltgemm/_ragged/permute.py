"""A primitive that permutes the rows of a matrix.

The transpose of a gather is a scatter-add, which is slow and not deterministic. The transpose of
this primitive is a gather too, by the inverse permutation.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_ltgemm._sharding import meshes

permute_p = Primitive("ltgemm_permute")


def permute(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`x[order]`, for `x[..., rows, columns]` and mutually inverse permutations `[..., rows]`."""
    return permute_p.bind(*meshes.vary_alike([x, order, inverse]))


def _gather(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, order[..., None], -2, mode="promise_in_bounds")


def _permute_transpose(cotangent: Any, x: Any, order: jax.Array, inverse: jax.Array) -> list[Any]:
    is_zero = isinstance(cotangent, ad.Zero)
    return [None if is_zero else permute(cotangent, inverse, order), None, None]


def _permute_batch(arrays: Sequence[jax.Array], dims: Sequence[int | None]) -> tuple[Any, int]:
    pairs = list(zip(arrays, dims, strict=True))
    size = next(x.shape[dim] for x, dim in pairs if dim is not None)
    return permute(*(batch_first(x, dim, size) for x, dim in pairs)), 0


def batch_first(x: jax.Array, dim: int | None, size: int) -> jax.Array:
    """Moves the axis that `vmap` maps to the front, or broadcasts `x` along it."""
    return jnp.broadcast_to(x, (size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)


permute_p.def_impl(functools.partial(xla.apply_primitive, permute_p))
permute_p.def_abstract_eval(lambda x, order, inverse: x)
ad.defjvp(
    permute_p, lambda tangent, x, order, inverse: permute(tangent, order, inverse), None, None
)
ad.primitive_transposes[permute_p] = _permute_transpose
batching.primitive_batchers[permute_p] = _permute_batch
mlir.register_lowering(permute_p, mlir.lower_fun(_gather, multiple_results=False))
