"""The tangent of an FP8 product, `da @ b + a @ db`, whose transpose is the backward pass.

It is a primitive and not a `custom_vjp`, so that it learns of `vmap`. The gradient of a weight that
all examples share is then one product, and not a stack of gradients to be summed.

Its operands `a` and `b` are the tangents, of which one may be absent. `kept_a` and `kept_b`, with
their scales, are what the forward pass kept of the primals. With `gate` and `up`, it is the tangent
of a gated MLP's hidden array: `b` is then for the weight that makes `up`, and `b2` and `kept_b2`
are for the one that makes `gate`.
"""

import dataclasses
import functools
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_ltgemm._core.axes import BLOCK, Labelled, Size, ceil_div, measure, pad_axis
from jax_ltgemm._core.dtypes import BF16, F32, widen
from jax_ltgemm._core.problem import Operands, Problem, select
from jax_ltgemm._core.reference import expose_to_checkify
from jax_ltgemm._fp8.products import Scaled, is_long, multiply, quantize_along
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._gemm import derivatives
from jax_ltgemm._gemm import primitive as _primitive
from jax_ltgemm._quantize import gating
from jax_ltgemm._quantize.primitive import refuse_derivative
from jax_ltgemm._sharding import meshes

tangent_p = Primitive("ltgemm_fp8_tangent")
tangent_p.multiple_results = True


class _Term(NamedTuple):
    """A tangent times a kept operand."""

    tangent: str
    kept: str
    depth: str  # The label that its gradient contracts.
    side: int  # Which of `gating.outputs` it goes through.


_TERMS = (
    _Term("a", "kept_b", "n", 0),
    _Term("b", "kept_a", "m", 0),
    _Term("a", "kept_b2", "n", 1),
    _Term("b2", "kept_a", "m", 1),
)

# The result's, which padding hides in the operands.
Lengths = tuple[tuple[str, Size], ...]


def bind(problem: Problem, operands: Operands, **params: Any) -> Sequence[jax.Array]:
    """The parameters are `recipe` and `lengths`."""
    return _primitive.bind_labelled(tangent_p, problem, operands, **params)


def _tangent_abstract_eval(*avals: Any, problem: Problem, lengths: Lengths, **_: Any) -> Any:
    return _primitive.result_types(avals, problem, dict(lengths))


def _with_gates(x: jax.Array, problem: Problem, operands: Operands) -> list[jax.Array]:
    """The inputs of `gating.outputs`, for an array like the result."""
    sizes = measure([(problem.out_axes, x.shape)])
    gates = (
        each.spread(problem.out_axes, sizes) for each in select(operands, "gate", "up").values()
    )
    return list(jnp.broadcast_arrays(x, *gates))


def _terms(tangents: Container[str], operands: Operands) -> dict[_Term, Scaled]:
    """Those of these tangents, each with its kept operand."""
    present = (term for term in _TERMS if term.tangent in tangents and term.kept in operands)
    return {term: Scaled.from_operands(operands, term.kept) for term in present}


def _tangent(*arrays: jax.Array, problem: Problem, lengths: Lengths, **_: Any) -> list[jax.Array]:
    """Forward mode, in the wide type."""
    operands, sizes = problem.label(arrays), dict(lengths)
    summands = []
    with meshes.mesh_context(operands):
        for (name, _kept, depth, side), kept in _terms(operands, operands).items():
            pair = operands[name], kept.widen(problem.dtypes[0], depth, sizes[depth])
            factors = dict(zip("ab" if name == "a" else "ba", pair, strict=True))
            bare = problem.bare(factors, problem.out_dtype)
            product = Labelled(_primitive.bind(bare, factors)[0], bare.out_axes)
            inputs = _with_gates(product.spread(problem.out_axes, sizes), problem, operands)
            summands.append(gating.outputs(problem.gating, inputs)[side])
        return [sum(summands[1:], summands[0])]


def _tangent_transpose(
    cotangents: Sequence[Any], *arguments: Any, problem: Problem, recipe: Recipe, **_: Any
) -> list[Any]:
    rule = functools.partial(_gradients, recipe)
    return derivatives.transpose(rule, cotangents, *arguments, problem=problem)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _gradients(
    recipe: Recipe,
    problem: Problem,
    linear: tuple[tuple[str, Any], ...],
    cotangent: jax.Array,
    known: Sequence[Any],
) -> dict[str, jax.Array]:
    operands, avals = problem.label(known), dict(linear)
    terms = _terms(avals, operands)
    inputs = [Labelled(x, problem.out_axes) for x in _with_gates(cotangent, problem, operands)]
    partners = {term.depth: kept.data for term, kept in terms.items()}
    padded = [depth for depth, x in partners.items() if x.length(depth) != inputs[0].length(depth)]
    quantize = functools.partial(
        quantize_along, recipe=recipe, role="gradient", problem=problem, padded=padded
    )
    # One pass makes all the copies, and an orientation that goes unused is dropped.
    copies = quantize(inputs, partners)
    # Dead code, unless `_prepare` has work to do on them.
    sides = gating.outputs(problem.gating, [x.array for x in inputs])

    gradients: dict[str, jax.Array] = {}
    for (name, _, depth, side), kept in terms.items():
        g, target = Labelled(sides[side], problem.out_axes), operands[name]
        own, other = _prepare(g, kept, target, depth)
        if kept.scale is None:
            factor = Scaled(own)
        else:
            factor = (copies[side] if own is g else quantize([own], depth)[0])[depth]
        earlier = {"c": Labelled(gradients[name], target.labels)} if name in gradients else {}
        gradients[name] = _contract(
            problem, factor, other, earlier, target, avals[name], depth, g.length(depth)
        )
    return gradients


def _prepare(g: Labelled, other: Scaled, target: Labelled, depth: str) -> tuple[Labelled, Scaled]:
    """Does to the cotangent what the product cannot."""
    alone = [label for label in g.axes if label not in target.axes + other.data.axes]
    if alone:
        total = g.array.sum([g.axes.index(label) for label in alone])
        g = Labelled(total, "".join(label for label in g.axes if label not in alone))
    if other.scale and depth in other.scale.axes:
        # A frozen weight's scale for each column lies along the axis that is now contracted.
        largest, relative = _split_scale(other.data, other.scale)
        dtype = BF16 if g.array.dtype == BF16 else widen(g.array.dtype)
        return Scaled(g, relative).widen(dtype), Scaled(other.data, largest)
    return g, other


def _split_scale(weight: Labelled, scale: Labelled) -> tuple[Labelled, Labelled]:
    """The largest of the columns' scales, and each over that, so that no cotangent underflows.

    A column of zeros may have any scale, which must not drown the others.
    """
    sizes = measure([(weight.axes, weight.array.shape)])
    axes = "".join(x for x in dict.fromkeys(weight.labels + scale.labels) if x not in "kn") + "n"
    used = Labelled(
        jnp.any(weight.array != 0, weight.axes.index("k")), weight.axes.replace("k", "")
    )
    scales = meshes.shard_like(scale, weight).spread(axes, sizes).astype(F32)
    scales = jnp.where(used.spread(axes, sizes), scales, 0)
    largest = jnp.abs(scales).max(-1, initial=float(jnp.finfo(F32).tiny))
    return Labelled(largest, axes[:-1]), Labelled(scales / largest[..., None], axes)


def _contract(
    problem: Problem,
    g: Scaled,
    other: Scaled,
    addends: Operands,
    target: Labelled,
    aval: Any,
    depth: str,
    length: Size,
) -> jax.Array:
    """The gradient of `target`, summed over the examples that share it."""
    examples = "".join(label for label in g.data.axes[:-2] if label not in target.axes)
    wide = derivatives.gradient_dtype(problem, problem.out_dtype)
    if g.scale is None or (examples and not is_long(length)):
        g, other = (Scaled(each.widen(wide, depth, length)) for each in (g, other))
    elif examples:
        g, other = (_join(each, examples, depth) for each in (g, other))
    transposed = derivatives.gradient_problem(problem, target, aval, wide, aval.dtype)
    return expose_to_checkify(*multiply(transposed, g, other, depth, addends))


def _join(operand: Scaled, examples: str, depth: str) -> Scaled:
    """Lays the examples end to end along the depth, where their scales become those of blocks."""
    data, blocks = operand.data, ceil_div(operand.data.length(depth), BLOCK)
    if data.length(depth) % BLOCK:
        data = meshes.gather(data, depth)
        padded = pad_axis(data.array, data.axes.index(depth), blocks * BLOCK)
        data = dataclasses.replace(data, array=padded)

    def join(array: Labelled, label: str) -> Labelled:
        others = {x: x for x in array.labels if x not in examples + label}
        return meshes.flatten(array, others | {label: examples + label})

    if operand.scale is None:
        return Scaled(join(data, depth))
    sizes = measure([(data.axes, data.array.shape)])
    own = "".join(x for x in operand.scale.labels if x not in examples + depth.upper())
    axes = own + examples + depth.upper()
    scale = jnp.broadcast_to(operand.scale.spread(axes, sizes), [sizes[x] for x in axes])
    return Scaled(join(data, depth), join(Labelled(scale, axes), depth.upper()))


tangent_p.def_impl(functools.partial(xla.apply_primitive, tangent_p))
tangent_p.def_abstract_eval(_tangent_abstract_eval)
batching.primitive_batchers[tangent_p] = functools.partial(_primitive.batch, bind)
ad.primitive_jvps[tangent_p] = refuse_derivative
ad.primitive_transposes[tangent_p] = _tangent_transpose
mlir.register_lowering(tangent_p, mlir.lower_fun(_tangent, multiple_results=True))
