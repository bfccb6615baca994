"""The primitive's JVP and transpose rules. They make further products with the `bind` they get.

A bare product, which has no epilogue, is bilinear, and transposing it only moves labels. For
everything around it, JAX differentiates the definition in `reference`.

`mlp` gives GELU's argument to its second product as an operand, so that the transpose of that
product becomes cuBLASLt's DGELU epilogue. The epilogues for a bias's gradient are not used, because
they measured slower than a sum in XLA.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad

from jax_ltgemm._core import reference
from jax_ltgemm._core.activations import Activation
from jax_ltgemm._core.axes import Labelled, label_sizes
from jax_ltgemm._core.dtypes import BF16, COMPLEX, EIGHT_BIT, FP8, I32, at_least_f32
from jax_ltgemm._core.precision import FP8_PRESETS
from jax_ltgemm._core.problem import (
    FACTORS,
    Evaluate,
    Operands,
    Problem,
    Purpose,
    Structure,
    has_out_scale,
    subset,
)
from jax_ltgemm._core.weight import weight_and
from jax_ltgemm._sharding import meshes

Arrays = Sequence[jax.Array]
# The name and the abstract value of each operand whose gradient is wanted.
Wanted = tuple[tuple[str, Any], ...]
# Takes the problem, `Wanted`, the cotangent and the operands, in which the wanted arrays are None.
Gradients = Callable[[Problem, Wanted, jax.Array, Operands], Mapping[str, jax.Array]]

NOT_LINEAR = (
    "jax.linear_transpose needs a linear function, but this product is not linear in its input: "
    "it has an activation, a recipe or quantize makes scales from the input, or the input is used "
    "twice. Use jax.vjp instead."
)


def jvp(
    rule: Callable[[Problem, Operands, Operands], tuple[Arrays, Sequence[Any]]],
    primals: Arrays,
    tangents: Sequence[Any],
    *,
    problem: Problem,
    structure: Structure,
) -> tuple[Arrays, list[Any]]:
    """Adapts a function that works with named operands to JAX's form of a JVP rule."""
    operands = structure.unflatten(primals)
    nonzero = {
        name: tangent
        for name, tangent in structure.unflatten(tangents).items()
        if _is_inexact(operands[name].array.dtype) and not isinstance(tangent.array, ad.Zero)
    }
    results, found = rule(problem, operands, nonzero)
    pairs = zip(results, found, strict=True)
    return results, [ad.Zero(jax.typeof(r).to_tangent_aval()) if t is None else t for r, t in pairs]


@functools.partial(jax.jit, static_argnums=(0, 1), inline=True)
def tangents_of(
    bind: Evaluate, problem: Problem, operands: Operands, tangents: Operands
) -> tuple[Arrays, list[Any]]:
    """`tangents` holds those that are not zero. A result's tangent that is zero is `None`."""
    if not tangents or not _is_inexact(problem.out_dtype):
        return bind(problem, operands), [None] * len(problem.results)
    if "b_gate" in operands:
        # The backward pass needs both projections, so the gate cannot be fused.
        def gated(varied: Operands) -> list[jax.Array]:
            return reference.with_gate_unfused(bind, problem, {**operands, **varied})

        return jax.jvp(gated, [subset(operands, *tangents)], [tangents])
    if _is_bare(problem, operands):
        first, *rest = (bind(problem, {**operands, name: t})[0] for name, t in tangents.items())
        return bind(problem, operands), [sum(rest, first)]

    def unfused_jvp(problem: Problem, product_dtype: np.dtype) -> tuple[Arrays, list[Any]]:
        def unfused(varied: Operands) -> Arrays:
            return _unfused(bind, problem, {**operands, **varied}, product_dtype)

        results, found = jax.jvp(unfused, [subset(operands, *tangents)], [tangents])
        pairs = zip(problem.results, found, strict=True)
        return results, [None if name == "amax" else tangent for name, tangent in pairs]

    follows_activation = has_out_scale(problem, operands) or problem.amax_axes is not None
    if problem.out_dtype in FP8 or (problem.activation and follows_activation):
        # The fused call cannot give what the derivative needs, so we differentiate the definition.
        unfused = dataclasses.replace(problem, purpose=Purpose.BEFORE_EPILOGUE)
        results, found = unfused_jvp(unfused, problem.epilogue_dtype)
        # The fused call rounds these cases differently, and `grad` must not change a value.
        differs = problem.out_dtype in FP8 or reference.scaled_along_k(problem, operands)
        return bind(problem, operands) if differs else results, found

    # Only the tangent is used here. The unfused product is dead code unless a factor has a tangent.
    affine = dataclasses.replace(problem, activation=None, returns_preactivation=False)
    _, found = unfused_jvp(affine, _product_dtype(problem, operands))
    if problem.activation is None:
        return bind(problem, operands), found
    return activation_jvp(lambda problem: bind(problem, operands), problem, found[0])


def activation_jvp(
    forward: Callable[[Problem], Arrays], problem: Problem, z_tangent: jax.Array
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The results of `forward(problem)` and their tangents, from the preactivation's tangent."""
    activation = problem.activation
    assert activation is not None
    if activation.saves_result and not problem.returns_preactivation:
        (out,) = forward(problem)
        return [out], [_activation_tangent(activation, z_tangent, out)]
    out, z = forward(dataclasses.replace(problem, returns_preactivation=True))
    count = len(problem.results)
    return [out, z][:count], [_activation_tangent(activation, z_tangent, z), z_tangent][:count]


# The checkpoint makes the backward pass save `saved` itself, and not float32 values made from it.
@functools.partial(jax.jit, static_argnums=0)
@functools.partial(jax.checkpoint, static_argnums=0, prevent_cse=False)
def _activation_tangent(activation: Activation, tangent: jax.Array, saved: jax.Array) -> jax.Array:
    return activation.times_derivative(tangent, saved)


def is_zero(tangents: Any) -> bool:
    return all(isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangents))


def jvp_of_nonzero(
    function: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """`jax.jvp` that treats the leaves whose tangent is a symbolic zero as constants."""
    leaves, tree = jax.tree.flatten(primals)
    nonzero = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not is_zero(t)}

    def of_varied(varied: dict[int, jax.Array]) -> Any:
        return function(*jax.tree.unflatten(tree, (varied.get(i, x) for i, x in enumerate(leaves))))

    return jax.jvp(of_varied, [{i: leaves[i] for i in nonzero}], [nonzero])


def transpose(
    gradients: Gradients,
    cotangents: Sequence[Any],
    *arguments: Any,
    problem: Problem,
    structure: Structure,
) -> list[Any]:
    """Adapts a function that works with named operands to JAX's form of a transpose rule."""
    if isinstance(cotangents[0], ad.Zero):
        return [None] * len(arguments)
    named = structure.unflatten(arguments)
    wanted = [(name, x.array.aval) for name, x in named.items() if ad.is_undefined_primal(x.array)]
    known = structure.unflatten([None if ad.is_undefined_primal(x) else x for x in arguments])
    found = gradients(problem, tuple(wanted), cotangents[0], known)
    return [found.get(name) for name in named]


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def gradients(
    bind: Evaluate, problem: Problem, wanted: Wanted, cotangent: jax.Array, operands: Operands
) -> dict[str, jax.Array]:
    avals = dict(wanted)
    if len(avals.keys() & {"a", "b", *FACTORS}) > 1 or problem.activation or "b_gate" in operands:
        raise TypeError(NOT_LINEAR)
    others, z = dict(operands), operands.get("a_preactivation")
    if z and "a" in avals and set(z.labels) <= set(operands["a"].labels):
        del others["a_preactivation"]  # `bare_gradient` turns it into `out_preactivation`.
    if len(avals) == 1 and _is_bare(problem, others):
        ((name, aval),) = wanted
        return {name: bare_gradient(bind, problem, operands, name, aval, cotangent)}

    def unfused(arrays: dict[str, jax.Array]) -> jax.Array:
        given = {name: operands[name].with_array(array) for name, array in arrays.items()}
        return _unfused(bind, problem, {**operands, **given}, _product_dtype(problem, operands))[0]

    return jax.linear_transpose(unfused, avals)(cotangent)[0]


def bare_gradient(
    bind: Evaluate, problem: Problem, operands: Operands, name: str, aval: Any, cotangent: jax.Array
) -> jax.Array:
    """The gradient of `a` or `b` in a bare product: the cotangent times the other operand."""
    target, other = operands[name], operands["b" if name == "a" else "a"]
    if problem.dtypes[0] not in COMPLEX:
        cotangent = cotangent.real
    dtype = gradient_dtype(problem, cotangent.dtype)
    if problem.dtypes[0] in EIGHT_BIT:
        other = other.with_array(other.array.astype(dtype))
    factors = {"a": Labelled(cotangent.astype(dtype), problem.out_axes), "b": other}
    if problem.weight_only:
        factors |= weight_and(operands)
    if "a_preactivation" in operands:
        # A derivative that multiplied `a` before the product multiplies its gradient afterwards.
        factors["out_preactivation"] = operands["a_preactivation"]

    # Our casts to FP8 saturate, unlike JAX's, and a complex product has no real result type.
    needs_cast = aval.dtype in FP8 or (dtype in COMPLEX and aval.dtype not in COMPLEX)
    transposed = gradient_problem(problem, target, aval, dtype, dtype if needs_cast else aval.dtype)
    gradient = reference.expose_to_checkify(*bind(transposed, factors))
    if needs_cast:
        gradient = gradient.real.astype(aval.dtype)
    sizes = label_sizes([(target.axes, aval.shape)])
    return Labelled(gradient, target.labels).arrange(target.axes, sizes)


def gradient_problem(
    problem: Problem, target: Labelled, aval: Any, dtype: np.dtype, out_dtype: np.dtype
) -> Problem:
    """The backward product that gives the gradient of `target`, from operands of type `dtype`."""
    precision, tuning = problem.precision, problem.tuning
    if tuning and tuning.algorithm is not None:
        # The index is into the forward product's candidates. The first is just as reproducible.
        tuning = dataclasses.replace(tuning, algorithm=0)
    return dataclasses.replace(
        meshes.with_out_partition(problem, meshes.partition_of(target.axes, aval)),
        out_axes=target.labels,
        dtypes=(dtype, dtype),
        epilogue_dtype=at_least_f32(dtype, out_dtype),
        out_dtype=out_dtype,
        precision=lax.Precision.DEFAULT if precision in FP8_PRESETS else precision,
        tuning=tuning,
        purpose=Purpose.GRADIENT,
    )


def gradient_dtype(problem: Problem, cotangent: np.dtype) -> np.dtype:
    """The type of a backward product's operands."""
    operand = BF16 if problem.dtypes[0] in EIGHT_BIT else problem.dtypes[0]
    # bfloat16 has the range of any cotangent, and the gradient will be rounded to it anyway.
    if operand == cotangent or (operand == BF16 and problem.precision is not lax.Precision.HIGHEST):
        return operand
    return at_least_f32(operand, cotangent)


def _unfused(
    bind: Evaluate, problem: Problem, operands: Operands, product_dtype: np.dtype
) -> list[jax.Array]:
    """Computes the results as a bare product of this type, with everything else in plain JAX."""
    operands = meshes.shard_for_epilogue(problem, operands)
    operands = reference.apply_input_derivative(problem, operands)
    if not problem.weight_only:
        problem, operands = reference.dequantize(problem, operands)
    factors = _bare_operands(problem, operands)
    bare = problem.bare(factors, product_dtype)
    product = Labelled(bind(bare, factors)[0], bare.out_axes)
    epilogue = {
        name: x for name, x in operands.items() if name in ("a", "b") or name not in factors
    }
    return reference.apply_epilogue(dataclasses.replace(problem, alpha=1.0), product, epilogue)


def _bare_operands(problem: Problem, operands: Operands) -> Operands:
    return weight_and(operands, "a") if problem.weight_only else subset(operands, "a", "b")


def _product_dtype(problem: Problem, operands: Operands) -> np.dtype:
    """The result's type, unless the bare product could overflow it before a factor is applied."""
    factors = (operands.keys() & FACTORS) - _bare_operands(problem, operands).keys()
    scaled = factors or has_out_scale(problem, operands)
    return problem.epilogue_dtype if scaled or problem.out_dtype in FP8 else problem.out_dtype


def _is_bare(problem: Problem, operands: Operands) -> bool:
    epilogue = problem.activation or problem.out_scale != 1 or problem.amax_axes is not None
    alone = len(operands) == len(_bare_operands(problem, operands))
    return alone and not epilogue and problem.out_dtype not in (*EIGHT_BIT, I32)


def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)
