"""What the linen and NNX layers share: their product, and which of them can be taken over."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_ltgemm._dot_general import contract

Activation = str | Callable[[jax.Array], jax.Array] | None
Where = Callable[[tuple[Any, ...], Any], bool]


def as_tuple(sizes: Any) -> tuple[int, ...]:
    return tuple(sizes) if jnp.iterable(sizes) else (sizes,)


def input_axes(axis: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """The axes of the input that meet the kernel's, which Flax takes in ascending order."""
    axes = as_tuple(axis)
    if not all(-rank <= each < rank for each in axes):
        raise ValueError(f"The layer contracts axis {axis}, but its input has {rank} axes.")
    return tuple(sorted(each % rank for each in axes))


def project(
    inputs: jax.Array,
    kernel: jax.Array,
    bias: jax.Array | None,
    *,
    axis: int | Sequence[int] = -1,
    batch_rank: int = 0,
    product_dtype: DTypeLike | None = None,
    **options: Any,
) -> jax.Array:
    """`inputs` times `kernel[*batch, *axis, *features]` plus `bias[*batch, *features]`."""
    axes = input_axes(axis, inputs.ndim)
    batch = tuple(range(batch_rank))
    kernel_axes = tuple(range(batch_rank, batch_rank + len(axes)))
    dtype = jnp.result_type(inputs, kernel) if product_dtype is None else product_dtype
    # Flax adds the bias afterwards, so there it can widen the result.
    dtype = jnp.result_type(dtype) if bias is None else jnp.result_type(dtype, bias)
    if bias is not None and batch:
        bias = jnp.expand_dims(bias, tuple(range(batch_rank, inputs.ndim - len(axes))))
    dimensions = (axes, kernel_axes), (batch, batch)
    return contract(inputs, kernel, dimensions, bias=bias, out_dtype=dtype, **options)


def own_product(get: Callable[[str], Any]) -> str | None:
    """The argument with which a layer replaces `lax.dot_general`, if `get` finds one."""
    given = (name for name in ("dot_general", "dot_general_cls") if get(name) is not None)
    return next((name for name in given if get(name) is not lax.dot_general), None)


def refuse_own_product(get: Callable[[str], Any]) -> None:
    if name := own_product(get):
        raise ValueError(
            f"{name} is {get(name)!r}, but this layer makes its product with jax_ltgemm. Leave "
            f"{name} out, or use Flax's own layer."
        )


def check_where(where: object) -> None:
    if where is not None and not callable(where):
        raise TypeError(f"where is {where!r}. Pass a function of (path, module), or None.")


def picks(where: Where | None, path: tuple[Any, ...], layer: Any) -> bool:
    """Whether to take the layer over. Warns of one that is wanted but has its own product."""
    if where is not None and not where(path, layer):
        return False
    if name := own_product(lambda name: getattr(layer, name, None)):
        warnings.warn(
            f"jax_ltgemm skips the {type(layer).__name__} at {path}, which has its own {name}. "
            f"Remove that, or leave the layer out with `where`.",
            stacklevel=3,
        )
    return name is None
