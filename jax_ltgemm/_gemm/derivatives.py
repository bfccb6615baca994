"""The primitive's JVP and transpose. They take `bind`, with which they make further products.

A bare product is bilinear, and transposing it only moves labels. For everything around it, JAX
differentiates the plain definition.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad

from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import Labelled, measure
from jax_ltgemm._core.dtypes import BF16, COMPLEX, EIGHT_BIT, FP8, I32, widen
from jax_ltgemm._core.precision import FP8_PRESETS
from jax_ltgemm._core.problem import FACTORS, Evaluate, Operands, Problem, select
from jax_ltgemm._sharding import meshes

Arrays = Sequence[jax.Array]

NOT_LINEAR = (
    "jax.linear_transpose needs a linear function, but this product is not linear in its input: "
    "a recipe or quantize makes scales from the input, or the input is used twice. Use jax.vjp, "
    "or leave the recipe out."
)


def jvp(
    bind: Evaluate, primals: Arrays, tangents: Sequence[Any], *, problem: Problem
) -> tuple[Arrays, list[Any]]:
    pairs = zip(primals, tangents, strict=True)
    live = [t if _is_inexact(p.dtype) and not isinstance(t, ad.Zero) else None for p, t in pairs]
    results, live = _jvp(bind, problem, list(primals), live)
    pairs = zip(results, live, strict=True)
    return results, [ad.Zero(jax.typeof(r).to_tangent_aval()) if t is None else t for r, t in pairs]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def _jvp(
    bind: Evaluate, problem: Problem, primals: Arrays, tangents: Sequence[Any]
) -> tuple[Arrays, list[Any]]:
    """Tangents that are known to be zero are `None`."""
    operands, dtype = problem.label(primals), problem.out_dtype
    if all(tangent is None for tangent in tangents) or not _is_inexact(dtype):
        return bind(problem, operands), [None] * len(problem.results)
    if _is_bare(problem, operands):
        live = {name: t for name, t in problem.label(tangents).items() if t.array is not None}
        first, *rest = (bind(problem, {**operands, name: t})[0] for name, t in live.items())
        return bind(problem, operands), [sum(rest, first)]

    def differentiate(problem: Problem, product_dtype: np.dtype) -> tuple[Arrays, list[Any]]:
        def unfused(*arrays: jax.Array) -> Arrays:
            return _unfused(bind, problem, problem.label(arrays), product_dtype)

        results, slopes = partial_jvp(unfused, primals, tangents)
        pairs = zip(problem.results, slopes, strict=True)
        return results, [None if name == "amax" else slope for name, slope in pairs]

    rescaled = "out_scale" in operands or problem.out_scale != 1
    if dtype in FP8 or (problem.activation and (rescaled or problem.amax_axes is not None)):
        # The result does not tell the slope here.
        remark = "XLA applies the epilogue, since its derivative needs the bare product"
        remarked = dataclasses.replace(problem, remark=remark)
        results, slopes = differentiate(remarked, problem.epilogue_dtype)
        # The fused call rounds these cases differently, and `grad` must not change a value.
        differs = dtype in FP8 or reference.scaled_along_k(operands)
        return bind(problem, operands) if differs else results, slopes

    # The tangents of the affine part; its unfused primal is dead code unless a factor has one.
    affine = dataclasses.replace(problem, activation=None, aux=False)
    _, slopes = differentiate(affine, _product_dtype(problem, operands))
    if problem.activation is None:
        return bind(problem, operands), slopes
    if problem.activation == "relu":
        (out,) = bind(problem, operands)
        return [out], [through_relu(out, *slopes)]
    out, z = bind(dataclasses.replace(problem, aux=True), operands)
    count = len(problem.results)
    return [out, z][:count], [through_gelu(z, *slopes), *slopes][:count]


def partial_jvp(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp` that leaves alone the arguments whose tangent is `None`."""
    live = [i for i, tangent in enumerate(tangents) if tangent is not None]

    def of_live(*arrays: jax.Array) -> Any:
        moved = dict(zip(live, arrays, strict=True))
        return function(*(moved.get(i, primal) for i, primal in enumerate(primals)))

    return jax.jvp(of_live, [primals[i] for i in live], [tangents[i] for i in live])


def _saving_its_arguments(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    """The backward pass gets these, and not the wider values that are made of them."""
    return jax.jit(jax.checkpoint(function, prevent_cse=False))


@_saving_its_arguments
def through_relu(out: jax.Array, tangent: jax.Array) -> jax.Array:
    return jnp.where(out > 0, tangent, 0)


@_saving_its_arguments
def through_gelu(z: jax.Array, tangent: jax.Array) -> jax.Array:
    wide = widen(z.dtype)
    return (tangent.astype(wide) * reference.gelu_slope(z.astype(wide))).astype(z.dtype)


def transpose(
    rule: Callable[..., dict[str, jax.Array]],
    cotangents: Sequence[Any],
    *arguments: Any,
    problem: Problem,
) -> list[Any]:
    """JAX's transpose rule, from one that is called as `gradients` is after `bind`."""
    cotangent, operands = cotangents[0], problem.label(arguments)
    if isinstance(cotangent, ad.Zero):
        return [None] * len(arguments)
    linear = {name: x.array.aval for name, x in operands.items() if ad.is_undefined_primal(x.array)}
    known = [None if ad.is_undefined_primal(x) else x for x in arguments]
    found = rule(problem, tuple(linear.items()), cotangent, known)
    return [found.get(name) for name in operands]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def gradients(
    bind: Evaluate,
    problem: Problem,
    linear: tuple[tuple[str, Any], ...],
    cotangent: jax.Array,
    known: Sequence[Any],
) -> dict[str, jax.Array]:
    """The gradients of the operands in `linear`, which are `None` in `known`."""
    operands, types = problem.label(known), dict(linear)
    if len(types.keys() & {"a", "b", *FACTORS}) > 1:
        raise TypeError(NOT_LINEAR)
    others, slope = dict(operands), operands.get("a_gelu")
    if slope and "a" in types and set(slope.labels) <= set(operands["a"].labels):
        del others["a_gelu"]  # `_gradient` moves it to the result.
    if len(types) == 1 and _is_bare(problem, others):
        ((name, aval),) = linear
        return {name: _gradient(bind, problem, operands, name, aval, cotangent)}

    def unfused(arrays: dict[str, jax.Array]) -> jax.Array:
        given = {name: Labelled(array, operands[name].axes) for name, array in arrays.items()}
        return _unfused(bind, problem, {**operands, **given}, _product_dtype(problem, operands))[0]

    return jax.linear_transpose(unfused, types)(cotangent)[0]


def _gradient(
    bind: Evaluate, problem: Problem, operands: Operands, name: str, aval: Any, cotangent: jax.Array
) -> jax.Array:
    """The cotangent times the other operand. A slope that came before now comes after."""
    target, other = operands[name], operands["b" if name == "a" else "a"]
    if problem.dtypes[0] not in COMPLEX:
        cotangent = cotangent.real
    dtype = gradient_dtype(problem, cotangent.dtype)
    if problem.dtypes[0] in EIGHT_BIT:
        other = Labelled(other.array.astype(dtype), other.axes)
    factors = {"a": Labelled(cotangent.astype(dtype), problem.out_axes), "b": other}
    if "a_gelu" in operands:
        factors["out_gelu"] = operands["a_gelu"]

    direct = aval.dtype not in FP8 and (aval.dtype in COMPLEX or dtype not in COMPLEX)
    transposed = gradient_problem(problem, target, aval, dtype, aval.dtype if direct else dtype)
    gradient = reference.expose_to_checkify(*bind(transposed, factors))
    if not direct:
        gradient = gradient.real.astype(aval.dtype)
    sizes = measure([(target.axes, aval.shape)])
    return Labelled(gradient, target.labels).spread(target.axes, sizes)


def gradient_problem(
    problem: Problem, target: Labelled, aval: Any, dtype: np.dtype, out_dtype: np.dtype
) -> Problem:
    """The backward product of operands of type `dtype` whose result is like `target`."""
    precision, tuning = problem.precision, problem.tuning
    if tuning and tuning.algorithm is not None:
        # The index is into another product's candidates. The first is as repeatable.
        tuning = dataclasses.replace(tuning, algorithm=0)
    return dataclasses.replace(
        meshes.cut_result(problem, meshes.cuts_of(target.axes, aval)),
        out_axes=target.labels,
        dtypes=(dtype, dtype),
        epilogue_dtype=widen(dtype, out_dtype),
        out_dtype=out_dtype,
        precision=lax.Precision.DEFAULT if precision in FP8_PRESETS else precision,
        tuning=tuning,
        is_gradient=True,
        remark="",
    )


def gradient_dtype(problem: Problem, cotangent: np.dtype) -> np.dtype:
    """The type of a backward product's operands."""
    operand = BF16 if problem.dtypes[0] in EIGHT_BIT else problem.dtypes[0]
    # bfloat16 has the range of any cotangent, and the gradient will be rounded to it anyway.
    if operand == cotangent or (operand == BF16 and problem.precision is not lax.Precision.HIGHEST):
        return operand
    return widen(operand, cotangent)


def _unfused(
    bind: Evaluate, problem: Problem, operands: Operands, product_dtype: np.dtype
) -> list[jax.Array]:
    """The plain definition around a bare product of this type."""
    operands = reference.apply_a_gelu(meshes.conform(problem, operands))
    problem, operands = reference.dequantize(problem, operands)
    factors = select(operands, "a", "b")
    bare = problem.bare(factors, product_dtype)
    product = Labelled(bind(bare, factors)[0], bare.out_axes)
    return reference.finish(dataclasses.replace(problem, alpha=1.0), product, operands)


def _product_dtype(problem: Problem, operands: Operands) -> np.dtype:
    """The result's own type, unless a factor may still bring the product into its range."""
    scaled = select(operands, *FACTORS, "out_scale") or problem.out_scale != 1
    return problem.epilogue_dtype if scaled or problem.out_dtype in FP8 else problem.out_dtype


def _is_bare(problem: Problem, operands: Operands) -> bool:
    epilogue = problem.activation or problem.out_scale != 1 or problem.amax_axes is not None
    return len(operands) == 2 and not epilogue and problem.out_dtype not in (*EIGHT_BIT, I32)


def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)
