"""What the linen and NNX layers share: their product, and which of them can be taken over."""

import dataclasses
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jax_ltgemm._api.dot_general import contract, select_axes
from jax_ltgemm._api.einsum import einsum, parse
from jax_ltgemm._api.options import Options
from jax_ltgemm._convert.layout import NoLayout
from jax_ltgemm._convert.stored import StoredWeight, view_of
from jax_ltgemm._convert.view import View
from jax_ltgemm._flax.spared import Matrix
from jax_ltgemm._quantize.frozen import Frozen, Weight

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
    kernel: Weight,
    bias: jax.Array | None,
    options: Options,
    *,
    promote: Callable[..., Any],
    features: tuple[int, ...],
    axis: int | Sequence[int] = -1,
    batch_rank: int = 0,
    product_dtype: DTypeLike | None = None,
) -> jax.Array:
    """`inputs` times `kernel[*batch, *axis, *features]` plus `bias[*batch, *features]`.

    `promote` is the layer's own function for promoting the types of the three arrays. It never sees
    a frozen kernel. The kernel may also be `[*batch, K, N]`, as `quantize_weights` stores it, and
    as the array that `convert` puts in a frozen kernel's place is too.
    """
    frozen = kernel if isinstance(kernel, Frozen) else None
    inputs, kernel, bias = promote(inputs, None if frozen else kernel, bias)
    axes = input_axes(axis, inputs.ndim)
    if product_dtype is None:
        product_dtype = jnp.result_type(inputs, inputs if frozen else kernel)
    # Flax adds the bias afterwards, so there it can widen the result.
    dtype = jnp.result_type(product_dtype, product_dtype if bias is None else bias)
    options = dataclasses.replace(options, out_dtype=dtype)
    fan_in = tuple(inputs.shape[each] for each in axes)
    flat = (math.prod(fan_in), math.prod(features))
    if isinstance(frozen, StoredWeight) and frozen.shape[batch_rank:] == fan_in + features:
        frozen = _flattened(frozen, frozen.shape[:batch_rank] + flat)
    is_flattened = kernel is not None and kernel.shape[batch_rank:] == flat != fan_in + features
    if is_flattened or (frozen is not None and frozen.ndim == batch_rank + 2):
        rows = jnp.moveaxis(inputs, axes, range(-len(axes), 0))
        rows = lax.collapse(rows, inputs.ndim - len(axes))
        return _project_flat(rows, kernel if frozen is None else frozen, bias, features, options)

    if frozen:
        warnings.warn(
            f"A {type(frozen).__name__} kernel of shape {frozen.shape} is dequantised on each "
            "call, because its scales lie along other axes than the layer's. Make it a matrix "
            "before quantising, or pass `axes` to quantize_weights.",
            stacklevel=1,
        )
    kernel = frozen.dequantize(inputs.dtype) if frozen else jnp.asarray(kernel)
    batch = tuple(range(batch_rank))
    kernel_axes = tuple(range(batch_rank, batch_rank + len(axes)))
    if bias is not None and batch:
        bias = jnp.expand_dims(bias, tuple(range(batch_rank, inputs.ndim - len(axes))))
    dimensions = (axes, kernel_axes), (batch, batch)
    return contract(inputs, kernel, dimensions, bias, options)


def _flattened(kernel: StoredWeight, shape: tuple[int, ...]) -> Frozen:
    """The kernel in this shape, unless it is stored in another order."""
    view = view_of("The kernel", kernel)
    try:
        return View(view.weight, view.layout.reshape(shape)).plain()
    except NoLayout:
        return kernel


def _project_flat(
    rows: jax.Array,
    kernel: Weight,
    bias: jax.Array | None,
    features: tuple[int, ...],
    options: Options,
) -> jax.Array:
    """Multiplies `rows[*batch, ..., K]` by `kernel[*batch, K, N]`, whose N is all the features."""
    batch = tuple(range(kernel.ndim - 2))
    if kernel.shape != (*rows.shape[: len(batch)], rows.shape[-1], math.prod(features)):
        raise ValueError(
            f"The kernel has shape {kernel.shape}, but the features are {features}, and the input "
            f"has shape {rows.shape} once its contracted axes are joined."
        )
    if bias is not None:
        bias = lax.collapse(bias, len(batch))
        bias = jnp.expand_dims(bias, range(len(batch), rows.ndim - 1)) if batch else bias
    flat = select_axes(options.out_sharding, range(rows.ndim))
    dimensions = ((rows.ndim - 1,), (len(batch),)), (batch, batch)
    out = contract(rows, kernel, dimensions, bias, dataclasses.replace(options, out_sharding=flat))
    return out.reshape(*out.shape[:-1], *features, out_sharding=options.out_sharding)


def project_einsum(
    subscripts: str,
    inputs: jax.Array,
    kernel: Weight,
    bias: jax.Array | None,
    *,
    kernel_shape: Sequence[int],
    promote: Callable[..., Any],
    **options: Any,
) -> jax.Array:
    """An `Einsum` layer. `promote` is as for `project`, and `options` are those of `einsum`."""
    frozen = kernel if isinstance(kernel, Frozen) else None
    if frozen and frozen.shape != tuple(kernel_shape):
        raise ValueError(
            f"The kernel has shape {frozen.shape}, but its Einsum layer needs {kernel_shape}. "
            "Quantise it without joining axes, or use jax_ltgemm.quantize_weights."
        )
    inputs, kernel, bias = promote(inputs, None if frozen else kernel, bias)
    out = einsum(subscripts, inputs, frozen or kernel, **options)
    if bias is None:
        return out
    sizes = einsum_bias_sizes(subscripts, inputs.shape, kernel_shape)
    return out + bias.reshape([1 if size is None else size for size in sizes])


def einsum_bias_sizes(
    subscripts: str, input_shape: Sequence[int], kernel_shape: Sequence[int]
) -> list[int | None]:
    """For each axis of the result, its length in the kernel and so in the bias, or `None`."""
    _, kernel_axes, out_axes = parse(subscripts, tuple(input_shape), tuple(kernel_shape))
    return list(map(dict(zip(kernel_axes, kernel_shape, strict=True)).get, out_axes))


def einsum_matrix(subscripts: str, kernel_shape: Sequence[int]) -> Matrix:
    """How many inputs each output of an `Einsum` layer sums, and how many outputs a row has."""
    inputs, kernel, out, *_ = *re.split(",|->", subscripts.replace(" ", "")), "", ""
    sizes = dict(zip(kernel.split(".")[-1][::-1], kernel_shape[::-1], strict=False))
    k = math.prod(size for axis, size in sizes.items() if axis not in out)
    return Matrix(k, math.prod(sizes[axis] for axis in set(out) - set(inputs) if axis in sizes))


def own_product(get: Callable[[str], Any]) -> str | None:
    """The name of the argument with which a layer replaces JAX's product, if it has one."""
    stock = None, lax.dot_general, jnp.einsum
    names = "dot_general", "dot_general_cls", "einsum_op"
    return next((name for name in names if get(name) not in stock), None)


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
    try:
        if where is not None and not where(path, layer):
            return False
    except AttributeError as error:
        # A `where` that goes by a dense layer's sizes says nothing about an `Einsum`.
        if error.obj is not layer or not hasattr(layer, "einsum_str"):
            raise
        warnings.warn(
            f"jax_ltgemm skips the Einsum at {path}, because `where` reads `{error.name}`, which "
            "it lacks. Handle such layers in `where`, or pass einsum=False.",
            stacklevel=3,
        )
        return False
    if name := own_product(lambda name: getattr(layer, name, None)):
        warnings.warn(
            f"jax_ltgemm skips the {type(layer).__name__} at {path}, which has its own {name}. "
            f"Remove that, or leave the layer out with `where`.",
            stacklevel=3,
        )
    return name is None
