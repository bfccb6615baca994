"""`ragged_dot`, the grouped product."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._api.deferred import deferrable
from jax_ltgemm._api.dot_general import as_gemm_operands, lax_result, plain_dot, refuse_to_insist
from jax_ltgemm._api.options import Options, check_options
from jax_ltgemm._api.product import Product, make_product
from jax_ltgemm._api.run import run
from jax_ltgemm._core import grouped
from jax_ltgemm._core.activations import ActivationLike
from jax_ltgemm._core.axes import Labelled, check_lengths
from jax_ltgemm._core.checks import as_array, as_operand, check_flags
from jax_ltgemm._core.dtypes import COMPLEX, as_weakly_typed, at_least_f32
from jax_ltgemm._core.problem import Implementation, Operands, Problem
from jax_ltgemm._fp8.recipe import RecipeLike, check_weight
from jax_ltgemm._quantize.array_like import compute_sharded
from jax_ltgemm._quantize.frozen import Frozen, Weight, as_weight, with_weight
from jax_ltgemm._quantize.packed import Packed, reorder
from jax_ltgemm._quantize.quantized import Quantized, as_scaled
from jax_ltgemm._ragged import groups
from jax_ltgemm._sharding import meshes


@deferrable("rhs")
def ragged_dot(
    lhs: ArrayLike | Quantized,
    rhs: ArrayLike | Frozen,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    *,
    bias: ArrayLike | None = None,
    activation: ActivationLike = None,
    transpose_rhs: bool = False,
    recipe: RecipeLike = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`jax.lax.ragged_dot`: multiplies each group of consecutive rows by its own matrix.

    The rows of group `e` give `activation(rows @ rhs[e] + bias[e])`. A row in no group is zero in
    the result and in the gradient of `lhs`, and what it holds, even NaN, reaches nothing.

    Args:
        lhs: `[M, K]`. It may be `Quantized` if `rhs` is, and the result then defaults to bfloat16.
        rhs: `[E, K, N]`, or `[E, N, K]` with `transpose_rhs`. It may be a frozen stack.
        group_sizes: Integers, which may be traced. The groups follow each other from row 0. A
            negative size counts as 0, and the groups end at row M.
        group_offset: An integer, which may be traced. `group_sizes` then covers all groups, and
            `rhs` holds E of them from this index on. The other groups' rows are in no group here.
        bias: `[E, N]`.
        recipe: As for `linear` on each group, except that `"fp8_tensor"` has one scale for all of
            `lhs`, and that the gradient of `rhs` is computed in FP8 only where that is faster,
            which `explain` shows. Elsewhere it is computed in bfloat16 if `lhs` has that type,
            and otherwise as without a recipe.

    The other arguments and the errors are those of `gemm` and `dot_general`.
    """
    options = check_options(activation, recipe, None, precision, out_sharding, implementation)
    check_flags(transpose_rhs=transpose_rhs)
    lhs = lhs._checked("lhs") if isinstance(lhs, Quantized) else as_array("lhs", lhs)
    rhs = as_weight("rhs", rhs) if isinstance(rhs, Frozen) else as_array("rhs", rhs)
    if isinstance(rhs, Frozen) and transpose_rhs and rhs.ndim == 3:
        rhs, transpose_rhs = rhs.mT, False
    rhs_axes = "enk" if transpose_rhs else "ekn"
    if len(lhs.shape) != 2 or len(rhs.shape) != 3 or lhs.shape[1] != rhs.shape[rhs_axes.index("k")]:
        raise ValueError(
            f"lhs has shape {lhs.shape} and rhs has shape {rhs.shape}, but they need shapes (M, K) "
            f"and ({', '.join(rhs_axes.upper())}). For more axes, reshape or use jax.vmap."
        )
    if isinstance(lhs, Quantized) and not isinstance(rhs, Quantized):
        raise TypeError("lhs is Quantized, so rhs must be too. Quantise rhs, or dequantize lhs.")
    if options.recipe:
        check_weight("rhs", rhs, options.recipe)
        check_weight("lhs", lhs, options.recipe, "activation")
    check_lengths(lhs.shape)
    count, columns = rhs.shape[0], rhs.shape[rhs_axes.index("n")]
    sizes = as_integers("group_sizes", group_sizes)
    bounds = _bounds(sizes, group_offset, lhs.shape[0], count)
    bias = None if bias is None else as_array("bias", bias)
    if bias is not None and bias.shape != (count, columns):
        raise ValueError(
            f"bias has shape {bias.shape}, but needs shape {(count, columns)}: a row for each "
            "matrix of rhs."
        )

    if isinstance(lhs, Quantized) or isinstance(rhs, Frozen):
        lhs = lhs if isinstance(lhs, Quantized) else as_operand("lhs", lhs)
        default = jnp.bfloat16 if isinstance(lhs, Quantized) else None
        dtype = default if preferred_element_type is None else preferred_element_type
        options = dataclasses.replace(options, out_dtype=dtype)
        return run_ragged(ragged_product(lhs, rhs, bounds, options, bias=bias))

    dimensions = ((1,), (rhs_axes.index("k"),)), ((), ())
    result = lax_result(lhs, rhs, dimensions, preferred_element_type)
    if converted := as_gemm_operands(lhs, rhs, result.dtype, options):
        lhs, rhs, options = converted
        product = ragged_product(lhs, rhs, bounds, options, rhs_axes, bias)
        out = run_ragged(product.with_problem(all_groups=sizes.size))
    else:
        refuse_to_insist(options, lhs, rhs, result.dtype)
        is_sharded = any(any(jax.typeof(x).sharding.spec) for x in (lhs, rhs))
        if is_sharded or any(x is not None for x in (bias, activation, out_sharding)):
            raise TypeError(
                f"A {lhs.dtype} x {rhs.dtype} = {result.dtype} product takes no bias, activation "
                "or explicit sharding. Convert the operands to a floating type."
            )
        out = _with_other_types(lhs, Labelled(rhs, rhs_axes), bounds, result.dtype, options)
    out = out.astype(result.dtype)
    return as_weakly_typed(out) if result.weak_type else out


def as_integers(name: str, value: Any) -> jax.Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} has type {array.dtype}. Pass integers.")
    return array


def ragged_product(
    lhs: jax.Array | Quantized,
    rhs: Weight,
    bounds: jax.Array,
    options: Options,
    rhs_axes: str = "ekn",
    bias: jax.Array | None = None,
) -> Product:
    """Labels operands whose types and shapes have been checked."""
    if isinstance(lhs, Quantized):
        operands = dict(_with_rows_first(**as_scaled(lhs, "mk").as_operands("a")))
    elif isinstance(rhs, Packed) and rhs.order is not None and not rhs.transposed:
        operands = {"a": Labelled(_in_stored_order(lhs, rhs.order[..., 0], bounds), "mk")}
        rhs = rhs._replace(order=None)
    else:
        operands = {"a": Labelled(lhs, "mk")}
    operands |= {**with_weight(operands["a"], rhs, rhs_axes), "bounds": Labelled(bounds, "g")}
    if bias is not None:
        operands["bias"] = Labelled(bias, "en")
    return make_product(operands, "mn", options).with_problem(all_groups=rhs.shape[0])


def run_ragged(product: Product) -> jax.Array:
    (out,) = run(product)
    if product.custom_activation:
        return grouped.zero_outside_groups(out, product.operands["bounds"].array)
    return out


def _in_stored_order(lhs: jax.Array, orders: jax.Array, bounds: jax.Array) -> jax.Array:
    """Gives each row the order in which its own group's weight is stored."""

    def order_of_each_row(orders: jax.Array, bounds: jax.Array) -> jax.Array:
        return orders.take(grouped.group_of_each_row(bounds, len(lhs)), 0, mode="clip")

    spec = jax.typeof(lhs).sharding.spec
    return reorder(lhs, compute_sharded(spec, order_of_each_row, orders, bounds), 1)


def _with_rows_first(a: Labelled, a_scale: Labelled) -> Operands:
    """Groups may start at any row, so each row gets scales of its own."""
    sizes = dict(zip(a.axes, a.shape, strict=True))
    along_k = "".join(label for label in a_scale.labels if label in "kK")
    rows = a_scale.arrange("m" + along_k, sizes)
    rows = rows if along_k else rows[:, None]
    rows = jnp.broadcast_to(rows, (sizes["m"], rows.shape[1]))
    return {
        "a": Labelled(a.arrange("mk", sizes), "mk"),
        "a_scale": Labelled(rows, "m" + (along_k or "_")),
    }


def _bounds(sizes: jax.Array, group_offset: Any, rows: int, count: int) -> jax.Array:
    if sizes.ndim != 1 or (group_offset is None and sizes.size != count):
        raise ValueError(
            f"group_sizes has shape {sizes.shape}, but needs shape ({count},): a size for each "
            "matrix of rhs. If rhs holds only some of the groups, pass group_offset."
        )
    offset = None if group_offset is None else as_integers("group_offset", group_offset)
    if offset is not None and offset.shape not in ((), (1,)):
        raise ValueError(f"group_offset has shape {offset.shape}, but must be a single integer.")
    sizes = meshes.gather(Labelled(sizes, "g"), "g").array
    return groups.bounds_of(sizes, rows, offset, count)


def _with_other_types(
    lhs: jax.Array, rhs: Labelled, bounds: jax.Array, dtype: Any, options: Options
) -> jax.Array:
    """Multiplies types that `gemm` lacks, such as int32."""
    if jnp.issubdtype(dtype, jnp.inexact):
        # Derivatives need the primitive, so the operands take a type that it has.
        a, b = (
            x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(dtype) for x in (lhs, rhs.array)
        )
        wide = at_least_f32(a.dtype, b.dtype, dtype)
        out = run_ragged(ragged_product(a.astype(wide), b.astype(wide), bounds, options, rhs.axes))
        return out if dtype in COMPLEX else out.real

    def dot(problem: Problem, tile: Operands) -> list[jax.Array]:
        dimensions = ((1,), (tile["b"].axes.index("k"),)), ((), ())
        return [plain_dot(tile["a"].array, tile["b"].array, dimensions, options.precision, dtype)]

    lhs, array, bounds = meshes.vary_alike([lhs, rhs.array, bounds])
    operands = {
        "a": Labelled(lhs, "mk"),
        "b": rhs.with_array(array),
        "bounds": Labelled(bounds, "g"),
    }
    problem = Problem(
        out_axes="mn",
        dtypes=(lhs.dtype, array.dtype),
        epilogue_dtype=dtype,
        out_dtype=dtype,
        precision=options.precision,
        implementation=None,
        tuning=None,
    )
    return grouped.by_tiles(dot, problem, operands)[0]
