"""Picks the scans whose backward pass recomputes cheap work, and says which work is cheap.

A scan pays three times for each array that it saves: it zeroes a stack, copies in and copies out.
So it is faster to save only what products, attention and the quantiser make, and to run the norms,
activations and casts between them again. Unrolled layers make no such copies, and gain nothing.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxprs_in_params

from jax_ltgemm._convert import constructs, moves
from jax_ltgemm._convert.equations import Equation
from jax_ltgemm._convert.graph import Node, Value, search_upstream
from jax_ltgemm._convert.sites import Site
from jax_ltgemm._core.dtypes import FP8

# Cheap work whose derivative needs no large operand.
_LINEAR = {
    *("add", "add_any", "sub", "neg", "select_n", "reduce_sum", "reduce_precision"),
    *("iota", "broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile", "pad"),
    *("slice", "dynamic_slice", "gather", "split", "unstack", "concatenate", "stack"),
    *("real", "imag", "complex", "conj", "and", "or", "not", *moves.IN_PLACE),
}
# Comparisons are left out, as their results are small and dropout's would need its random bits.
# So are sines and cosines, which JAX then computes once for all layers of a rotary embedding.
_CHEAP = {
    *("mul", "div", "rem", "abs", "sign", "max", "min", "clamp", "floor", "ceil", "round"),
    *("square", "integer_pow", "pow", "sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log1p"),
    *("logistic", "tanh", "one_minus_square", "erf", "erfc", "is_finite", *_LINEAR),
}
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min")


def choose_scans(sites: list[Site]) -> set[Node]:
    """`sites` are the bare products that `where` has not refused."""
    if jax.config.jax_remat3:  # type: ignore[attr-defined]
        return set()  # That checkpoint takes only JAX's own policies, and would repeat products.
    scans = {node for site in sites for node in site.nodes[0].enclosing() if node.name == "scan"}
    return {scan for scan in scans if _may_recompute(scan) and _pays(scan)}


def saving_costly_results(body: Callable[..., Any]) -> Callable[..., Any]:
    """The policy of a checkpoint around this one takes precedence, as JAX asks the outermost."""
    return jax.checkpoint(body, prevent_cse=False, policy=_is_costly)


def _is_costly(primitive: Primitive, *types: Any, **params: Any) -> bool:
    if primitive.name in _REDUCTIONS:
        # A norm or a softmax needs its input anyway. Other sums may be far smaller than theirs.
        return tuple(params["axes"]) != (types[0].ndim - 1,)
    if primitive.name in ("custom_jvp_call", "jit"):
        return any(_costs(eqn) for jaxpr in jaxprs_in_params(params) for eqn in jaxpr.eqns)
    return primitive.name not in _CHEAP


def _costs(eqn: Equation) -> bool:
    return _is_costly(eqn.primitive, *(x.aval for x in eqn.invars), **eqn.params)


def _may_recompute(scan: Node) -> bool:
    length, unroll = (scan.eqn.params[name] for name in ("length", "unroll"))
    is_unrolled = unroll == 0 or (isinstance(length, int) and length <= unroll)
    # JAX lists the mesh axes that a collective names among its effects.
    has_effects = any(type(effect).__name__ != "NamedAxisEffect" for effect in scan.eqn.effects)
    is_checkpointed = any(node.name == "remat2" for node in scan.enclosing())
    if is_unrolled or has_effects or is_checkpointed:
        return False
    return not any(map(_is_obstacle, scan.bodies[0].walk()))


def _is_obstacle(node: Node) -> bool:
    if node.name in ("remat2", "name"):
        return True  # The user has decided what to save.
    dtypes = [x.aval.dtype for x in node.results if hasattr(x.aval, "dtype")]
    if node.name in ("scan", "while"):
        # A checkpoint would run the loop twice. One that only searches for indices is short.
        return any(jnp.issubdtype(dtype, jnp.inexact) for dtype in dtypes)
    # A checkpoint rounds what it saves as IEEE would, which turns e4m3's largest numbers into NaN.
    return any(dtype in FP8 for dtype in dtypes) and _costs(node.eqn)


def _pays(scan: Node) -> bool:
    """Compares estimates of the bytes that a step moves for its backward pass, with and without."""
    body, (constant, carried, _) = scan.bodies[0], constructs.scan_parts(scan.eqn)
    inputs, varying, needed = set(body.inputs), set(body.inputs[constant.stop :]), set[Value]()
    for node in body.walk():
        if not varying.isdisjoint(node.operands):
            varying.update(node.results, *(each.inputs for each in node.bodies))
        is_scaling = node.name in ("mul", "div") and node.operands[1].literal is not None
        if not (node.bodies or node.name in _LINEAR or is_scaling):
            needed.update(_outside_calls(x, inputs) for x in node.operands)

    def is_recomputed(value: Value) -> bool:
        is_cheap = value.sources or (value.producer and not _costs(value.producer.eqn))
        return bool(is_cheap) and value not in inputs

    kept = {x for x in search_upstream(needed, is_recomputed) if not is_recomputed(x)}
    stacked = varying.difference(body.inputs[carried.stop :])
    # JAX moves what all steps share out of the loop, such as the cast of a recurrent layer's
    # weight. Under a checkpoint, each backward step makes it again.
    repeated = filter(is_recomputed, needed - varying)
    return _count_bytes(needed & stacked) > _count_bytes([*(kept & stacked), *repeated])


def _outside_calls(value: Value, inputs: set[Value]) -> Value:
    """The same array, where it was made."""
    while len(value.sources) == 1 and value not in inputs:
        (value,) = value.sources
    return value


def _count_bytes(values: Iterable[Value]) -> int:
    """A symbolic length is taken to be that of a large batch."""
    types = [x.aval for x in values if hasattr(x.aval, "dtype")]
    shapes = ([length if isinstance(length, int) else 1024 for length in x.shape] for x in types)
    return sum(math.prod(shape) * x.dtype.itemsize for shape, x in zip(shapes, types, strict=True))
