"""Two primitives that move rows between their own order and that of their groups.

`spread` copies each row to its places in the sorted matrix, and `collect` sums the rows at those
places. Each is the other's transpose. The transpose of a plain gather would be a scatter-add, which
is slow and not deterministic.

`order` and `inverse` are mutually inverse permutations `[..., rows * copies]`, as in `Sorting`.
Copy `j` of row `r` has the number `r * copies + j`.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_ltgemm._backends import devices
from jax_ltgemm._backends import spread as kernel
from jax_ltgemm._core.axes import Size
from jax_ltgemm._core.dtypes import at_least_f32
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._sharding import meshes
from jax_ltgemm._sharding.lowering import is_sharded

spread_p, collect_p = Primitive("ltgemm_spread"), Primitive("ltgemm_collect")

Fan = tuple[Size, Size]  # The number of rows, and of copies of each.


def permute(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`x[order]`, for `x[..., rows, columns]`."""
    return spread(x, order, inverse, (x.shape[-2], 1), None)


def spread(
    x: jax.Array,
    order: jax.Array,
    inverse: jax.Array,
    fan: Fan,
    implementation: Implementation | None,
) -> jax.Array:
    """From `x[..., rows, columns]`, gives the sorted `[..., rows * copies, columns]`."""
    return _bind(spread_p, x, order, inverse, fan=fan, implementation=implementation)


def collect(
    x: jax.Array,
    order: jax.Array,
    inverse: jax.Array,
    fan: Fan,
    implementation: Implementation | None,
) -> jax.Array:
    """Sums each row's copies in the sorted `x`, in at least float32."""
    return _bind(collect_p, x, order, inverse, fan=fan, implementation=implementation)


def batch_first(x: jax.Array, dim: int | None, size: int) -> jax.Array:
    """Moves the axis that `vmap` maps to the front, or broadcasts `x` along it."""
    return jnp.broadcast_to(x, (size, *x.shape)) if dim is None else jnp.moveaxis(x, dim, 0)


def lower_spread(
    cuda: bool,
    ctx: mlir.LoweringRuleContext,
    *args: Any,
    fan: Fan,
    implementation: Implementation | None,
) -> Sequence[Any]:
    may_use_kernel = cuda and implementation in (None, "cuda") and not is_sharded(ctx)

    def function(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
        if may_use_kernel and kernel.is_faster(x, fan[1], devices.current_device()):
            return kernel.launch(x, inverse.reshape(fan))
        return _take_rows(x, order // fan[1])

    return mlir.lower_fun(function, multiple_results=False)(ctx, *args)


def _sum_copies(
    x: jax.Array, order: jax.Array, inverse: jax.Array, *, fan: Fan, implementation: Any
) -> jax.Array:
    copies = _take_rows(x, inverse).reshape(*x.shape[:-2], *fan, x.shape[-1])
    return copies.astype(at_least_f32(x.dtype)).sum(-2).astype(x.dtype)


def _take_rows(x: jax.Array, indices: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, indices[..., None], -2, mode="promise_in_bounds")


def _bind(primitive: Primitive, *arrays: jax.Array, **params: Any) -> jax.Array:
    return primitive.bind(*meshes.vary_alike(arrays), **params)


def _define_rules(primitive: Primitive, transposed: Primitive) -> None:
    def result_type(x: Any, order: Any, inverse: Any, *, fan: Fan, implementation: Any) -> Any:
        rows = order.shape[-1] if primitive is spread_p else fan[0]
        return x.update(shape=(*x.shape[:-2], rows, x.shape[-1]))

    def jvp(tangent: jax.Array, x: jax.Array, *permutations: jax.Array, **params: Any) -> jax.Array:
        return _bind(primitive, tangent, *permutations, **params)

    def transpose(cotangent: Any, x: Any, *permutations: jax.Array, **params: Any) -> list[Any]:
        if isinstance(cotangent, ad.Zero):
            return [None, None, None]
        return [_bind(transposed, cotangent, *permutations, **params), None, None]

    def batch(arrays: Sequence[jax.Array], dims: Sequence[int | None], **params: Any) -> Any:
        pairs = list(zip(arrays, dims, strict=True))
        size = next(x.shape[dim] for x, dim in pairs if dim is not None)
        return _bind(primitive, *(batch_first(x, dim, size) for x, dim in pairs), **params), 0

    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(result_type)
    ad.defjvp(primitive, jvp, None, None)
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch


_define_rules(spread_p, transposed=collect_p)
_define_rules(collect_p, transposed=spread_p)
mlir.register_lowering(spread_p, functools.partial(lower_spread, False))
mlir.register_lowering(spread_p, functools.partial(lower_spread, True), platform="cuda")
mlir.register_lowering(collect_p, mlir.lower_fun(_sum_copies, multiple_results=False))
