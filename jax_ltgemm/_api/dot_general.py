"""`dot_general`, and the same product with a bias and an activation for the layers."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._api.deferred import deferrable
from jax_ltgemm._api.options import Options, check_options
from jax_ltgemm._api.product import make_product
from jax_ltgemm._api.run import run
from jax_ltgemm._core.axes import Labelled, check_lengths, unused_labels
from jax_ltgemm._core.checks import as_array, as_operand, check_quantizable
from jax_ltgemm._core.dtypes import (
    COMPLEX,
    EIGHT_BIT,
    F32,
    I8,
    I32,
    OPERAND_TYPES,
    as_weakly_typed,
    at_least_f32,
    saturating_cast,
)
from jax_ltgemm._core.problem import Implementation, sizes_of
from jax_ltgemm._core.shapes import broadcast_labels
from jax_ltgemm._core.tuning import Tuning
from jax_ltgemm._fp8.recipe import Recipe, RecipeLike, check_weight
from jax_ltgemm._quantize.frozen import Frozen, Weight, as_weight, with_weight
from jax_ltgemm._quantize.quantized import Quantized

Dimensions = Sequence[Sequence[Sequence[int]]]
Axes = tuple[str, str, str]  # The labels of both operands and of the result.


@deferrable("rhs")
def dot_general(
    lhs: ArrayLike,
    rhs: ArrayLike | Frozen,
    dimension_numbers: Dimensions,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    recipe: RecipeLike = None,
    implementation: Implementation | None = None,
    tuning: Tuning | None = None,
) -> jax.Array:
    """`lax.dot_general`, in cuBLASLt on NVIDIA GPUs.

    It takes the same arguments and gives the same type, so it serves as Flax's `dot_general=`.
    Types that `gemm` lacks go to `lax.dot_general` itself. `implementation` and `tuning` are as for
    `gemm`. `recipe` is as for `linear`, with `lhs` as the activations and `rhs` as the weights.
    `jnp.einsum` may swap those two, so call `einsum` and do not use that function's hook.

    `rhs` may be frozen, as for `linear`. It then gets no gradient, and by default the result
    has the type of `lhs`. Under a recipe, one of its last two axes must be contracted, and the
    other must be neither contracted nor a batch axis.
    """
    options = check_options(
        recipe=recipe,
        precision=precision,
        out_sharding=out_sharding,
        implementation=implementation,
        tuning=tuning,
    )
    if isinstance(lhs, Frozen):
        raise TypeError(f"lhs is a {type(lhs).__name__}, but only rhs can be. Swap the operands.")
    dimensions = _as_tuples(dimension_numbers)
    if isinstance(rhs, Frozen):
        options = dataclasses.replace(options, out_dtype=preferred_element_type)
        return _over_stack(*_check(lhs, rhs, dimensions, options), options)
    lhs, rhs = (x if isinstance(x, jax.Array) else jnp.asarray(x) for x in (lhs, rhs))
    result = lax_result(lhs, rhs, dimensions, preferred_element_type)
    if converted := as_gemm_operands(lhs, rhs, result.dtype, options):
        lhs, rhs, options = converted
        out = contract(lhs, rhs, dimensions, None, options).astype(result.dtype)
        return as_weakly_typed(out) if result.weak_type else out
    refuse_to_insist(options, lhs, rhs, result.dtype)
    return plain_dot(lhs, rhs, dimensions, precision, preferred_element_type, out_sharding)


def as_gemm_operands(
    lhs: jax.Array, rhs: jax.Array, dtype: np.dtype, options: Options
) -> tuple[jax.Array, jax.Array, Options] | None:
    """What gives lax's product after a cast to `dtype`, or `None` if `gemm` lacks these types."""
    # We treat bool and 4-bit integers as int8, or lax could give them to XLA's faulty int8 kernel.
    int8 = all(_fits_int8(x.dtype) for x in (lhs, rhs)) and dtype not in ("int64", "uint64")
    if int8:
        lhs, rhs = lhs.astype(I8), rhs.astype(I8)
    known = lhs.dtype in OPERAND_TYPES and rhs.dtype in OPERAND_TYPES
    drops_imaginary = dtype not in COMPLEX and (lhs.dtype in COMPLEX or rhs.dtype in COMPLEX)
    if not (int8 or options.recipe or (known and not drops_imaginary and dtype in OPERAND_TYPES)):
        return None
    # lax's 8-bit results overflow where gemm's would saturate, so that cast comes afterwards.
    if dtype not in OPERAND_TYPES or dtype in EIGHT_BIT:
        dtype = I32 if int8 else F32
    # Unlike `jnp.matmul`, lax does not round a weakly typed operand to the other's type.
    lhs, rhs = (lax.convert_element_type(x, x.dtype) for x in (lhs, rhs))
    return lhs, rhs, dataclasses.replace(options, out_dtype=dtype)


def refuse_to_insist(options: Options, lhs: jax.Array, rhs: jax.Array, dtype: np.dtype) -> None:
    """For types that `gemm` lacks, raises unless `implementation` allows plain JAX."""
    if options.implementation not in (None, "xla"):
        raise TypeError(
            f'implementation="{options.implementation}" cannot be met: cuBLASLt has no kernel for '
            f"{lhs.dtype} x {rhs.dtype} = {dtype}. Pass implementation=None to run this product "
            "in plain JAX."
        )


def plain_dot(
    lhs: jax.Array,
    rhs: jax.Array,
    dimensions: Any,
    precision: lax.PrecisionLike,
    preferred_element_type: DTypeLike | None,
    out_sharding: Any = None,
) -> jax.Array:
    """`lax.dot_general`, except that an integer product never has an operand of 8 bits or fewer."""
    for operand in (lhs, rhs):
        check_lengths(operand.shape)
    dtype = lax_result(lhs, rhs, dimensions, preferred_element_type).dtype
    integers = not any(jnp.issubdtype(x, jnp.inexact) for x in (lhs.dtype, rhs.dtype, dtype))
    if integers and min(lhs.dtype.itemsize, rhs.dtype.itemsize) == 1:
        # The barrier keeps XLA from fusing the conversions into its int8 kernel.
        preferred_element_type = dtype if dtype.itemsize >= 4 else I32
        operands = (x.astype(preferred_element_type) for x in (lhs, rhs))
        lhs, rhs = lax.optimization_barrier(tuple(operands))
    out = lax.dot_general(
        lhs, rhs, dimensions, precision, preferred_element_type, out_sharding=out_sharding
    )
    return out if out.dtype == dtype else out.astype(dtype)


@deferrable("rhs")
def contract(
    lhs: ArrayLike,
    rhs: ArrayLike | Frozen,
    dimensions: Dimensions,
    bias: ArrayLike | None,
    options: Options,
) -> jax.Array:
    """`linear` over `lax.dot_general`'s dimension numbers. `bias` broadcasts to the result.

    Under a recipe, the leading axes of a frozen `rhs` must be batch axes.
    """
    return _multiply(*_check(lhs, rhs, dimensions, options), bias, options)


def select_axes(sharding: Any, axes: Iterable[int]) -> Any:
    """The `out_sharding` for an array that has only these axes of the result, in this order."""
    if isinstance(sharding, NamedSharding):
        return sharding.update(spec=select_axes(sharding.spec, axes))
    if sharding is None:
        return None
    names = dict(enumerate(sharding.partitions))
    return sharding.update(partitions=tuple(map(names.get, axes)))


def _check(
    lhs: ArrayLike, rhs: ArrayLike | Frozen, dimensions: Dimensions, options: Options
) -> tuple[jax.Array, Weight, Axes]:
    a = as_array("lhs", lhs)
    b = as_weight("rhs", rhs) if isinstance(rhs, Frozen) else as_array("rhs", rhs)
    like_b = jax.ShapeDtypeStruct(b.shape, a.dtype) if isinstance(b, Frozen) else b
    lax_result(a, like_b, dimensions, None)
    axes = _label(a.ndim, b.ndim, dimensions)
    if options.recipe:
        check_quantizable("lhs", a)
        b, axes = _fit_to_recipe(b, axes, options.recipe)
    return as_operand("lhs", a), b if isinstance(b, Frozen) else as_operand("rhs", b), axes


def _fit_to_recipe(b: Weight, axes: Axes, recipe: Recipe) -> tuple[Weight, Axes]:
    """Checks the weight. A recipe needs a `Quantized` one's last two axes to be labelled `kn`."""
    if isinstance(b, Quantized):
        a_axes, b_axes, out_axes = axes
        if b.ndim > 1 and b_axes[-1] not in out_axes:
            b, b_axes = b.mT, b_axes[:-2] + b_axes[:-3:-1]
        if b.ndim < 2 or b_axes[-2] in out_axes or b_axes[-1] in a_axes:
            raise ValueError(
                "Under a recipe, the last two axes of a Quantized weight must be a contracted axis "
                "and an output axis that the input lacks, because its scales lie along them. "
                "Make it a matrix, or a stack of them, before quantising, or pass recipe=None."
            )
        names = str.maketrans(b_axes[-2:], "kn")
        axes = a_axes.translate(names), b_axes.translate(names), out_axes.translate(names)
    check_weight("rhs", b, recipe)
    return b, axes


def _multiply(
    a: jax.Array, b: Weight, axes: Axes, bias: ArrayLike | None, options: Options
) -> jax.Array:
    a_axes, b_axes, out_axes = axes
    operands = dict(with_weight(Labelled(a, a_axes), b, b_axes))
    if bias is not None:
        bias = as_array("bias", bias)
        operands["bias"] = Labelled(
            bias, broadcast_labels(bias.shape, out_axes, sizes_of(operands))
        )
    return run(make_product(operands, out_axes, options))[0]


def _over_stack(a: jax.Array, b: Weight, axes: Axes, options: Options) -> jax.Array:
    """Multiplies by a frozen weight, whose leading axes may be of any kind.

    A recipe would flatten those that are not batch axes into K or N, where the stored scales no
    longer fit. So we map over them, and sum over those that are contracted.
    """
    a_axes, b_axes, out_axes = axes
    label = next((x for x in b_axes[:-2] if x not in a_axes or x not in out_axes), None)
    if not (options.recipe and label and isinstance(b, Quantized)):
        return _multiply(a, b, axes, None, options)

    is_summed = label in a_axes
    kept = [i for i, x in enumerate(out_axes) if x != label]
    inner = dataclasses.replace(
        options,
        out_dtype=at_least_f32(a.dtype) if is_summed else options.out_dtype,
        out_sharding=select_axes(options.out_sharding, kept),
    )
    rest: Any = tuple(each.replace(label, "") for each in axes)
    tiles = b.scale.shape[-2:] if b.scale.ndim == b.ndim else (1, 1)
    out = jax.vmap(
        lambda a, b: _over_stack(a, b, rest, inner),
        in_axes=(a_axes.index(label) if is_summed else None, b_axes.index(label)),
        out_axes=0 if is_summed else out_axes.index(label),
    )(a, b._replace(scale=jnp.broadcast_to(b.scale, b.shape[:-2] + tiles)))
    if is_summed:
        dtype = a.dtype if options.out_dtype is None else options.out_dtype
        out = saturating_cast(out.sum(0), np.dtype(dtype))
    return out if options.out_sharding is None else jax.sharding.reshard(out, options.out_sharding)


def _as_tuples(dimension_numbers: Dimensions) -> Any:
    try:
        (a, b), (a_batch, b_batch) = (
            [tuple(map(operator.index, axes)) for axes in pair] for pair in dimension_numbers
        )
    except (TypeError, ValueError):
        raise TypeError(
            f"dimension_numbers is {dimension_numbers!r}. Pass ((lhs_contracted, rhs_contracted), "
            "(lhs_batch, rhs_batch)), each a sequence of integer axes."
        ) from None
    return (a, b), (a_batch, b_batch)


def _fits_int8(dtype: Any) -> bool:
    return dtype == "bool" or (jnp.issubdtype(dtype, jnp.integer) and jnp.iinfo(dtype).max < 128)


_lax_dot = jax.jit(lax.dot_general, static_argnums=(2, 3, 4))


def lax_result(lhs: Any, rhs: Any, dimensions: Any, dtype: Any) -> Any:
    """The shape and type that `lax.dot_general` gives. It raises if the arguments are bad."""
    specs = (
        jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=jax.typeof(x).weak_type)
        for x in (lhs, rhs)
    )
    return _lax_dot.eval_shape(*specs, dimensions, None, dtype)


def _label(a_rank: int, b_rank: int, dimensions: Dimensions) -> Axes:
    (a_summed, b_summed), (a_batch, b_batch) = dimensions
    labels = unused_labels()
    a = [next(labels) for _ in range(a_rank)]
    shared = dict(zip((*b_summed, *b_batch), (*a_summed, *a_batch), strict=True))
    b = [a[shared[i]] if i in shared else next(labels) for i in range(b_rank)]
    out = [a[i] for i in a_batch] + [x for x in a if x not in b] + [x for x in b if x not in a]
    return "".join(a), "".join(b), "".join(out)
