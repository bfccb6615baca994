"""Reads the equations that matter here: products, and constructs that hold other programs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from jax_ltgemm._core.dtypes import F32, F64, SIXTEEN_BIT
from jax_ltgemm._core.precision import parse_precision

Equation = Any  # A `JaxprEqn`, whose own annotations do not say that its operands have shapes.
PRODUCTS = ("dot_general", "ragged_dot_general")
RULES = ("custom_jvp_call", "custom_vjp_call")
# These move each operand between devices or memories, to the result with the same index.
TRANSFERS = ("device_put", "all_gather", "all_gather_invariant", "all_gather_reduced")
FLOATS = (F64, F32, *SIXTEEN_BIT)


class Axes(NamedTuple):
    """The axes of one operand of a product, by what the product does with them."""

    batch: tuple[int, ...]
    summed: tuple[int, ...]
    free: tuple[int, ...]
    groups: tuple[int, ...] = ()  # Only a grouped product's right operand has these.


def axes_of(eqn: Equation, side: int) -> Axes:
    """Those of the left operand if `side` is 0, and of the right one if it is 1."""
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    summed, batch = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    groups = tuple(ragged.rhs_group_dimensions) if ragged and side else ()
    taken = (*batch[side], *summed[side], *groups)
    free = tuple(axis for axis in range(eqn.invars[side].aval.ndim) if axis not in taken)
    return Axes(tuple(batch[side]), tuple(summed[side]), free, groups)


def size_of(shape: Sequence[Any], axes: Sequence[int]) -> Any:
    return math.prod(shape[axis] for axis in axes)


def precision_of(eqn: Equation) -> Any:
    """Tracing has already applied JAX's default, which must not be read again."""
    return eqn.params["precision"] or lax.Precision.DEFAULT


def is_supported(eqn: Equation, side: int) -> bool:
    """Whether our products can stand in for this one, with that side as the weight."""
    if not all(x.aval.dtype in FLOATS for x in (*eqn.invars[:2], *eqn.outvars)):
        return False
    try:
        parse_precision(precision_of(eqn))
    except ValueError:
        return False
    if (ragged := eqn.params.get("ragged_dot_dimension_numbers")) is None:
        return bool(axes_of(eqn, side).summed)
    is_plain = axes_of(eqn, 0) == Axes((), (1,), (0,)) and eqn.params["group_offset"] is None
    has_ragged_rows = tuple(ragged.lhs_ragged_dimensions) == (0,) and eqn.invars[2].aval.ndim == 1
    return side == 1 and is_plain and has_ragged_rows and eqn.invars[1].aval.ndim == 3


def bodies_of(eqn: Equation) -> Sequence[Any]:
    """The programs inside a construct that can be rebuilt around new ones, or nothing."""
    params = eqn.params
    match eqn.primitive.name:
        case "jit" if not any((*params["in_layouts"], *params["out_layouts"])):
            return [params["jaxpr"]]
        case "scan" | "remat2" | "shard_map":
            return [params["jaxpr"]]
        case "while":
            return [params["cond_jaxpr"], params["body_jaxpr"]]
        case "cond":
            return params["branches"]
        case name if name in RULES:
            return [params["call_jaxpr"]]
    return []


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Before JAX 0.12, only some of the bodies are closed."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def scan_parts(eqn: Equation) -> tuple[slice, slice, slice]:
    """Which operands of a scan are constant, carried and scanned. Scanned ones lose an axis."""
    body, _ = opened(eqn.params["jaxpr"])

    def count_whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ((getattr(x.aval, "ndim", 0) for x in each) for each in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    whole, carried = count_whole(eqn.invars, body.invars), count_whole(eqn.outvars, body.outvars)
    return slice(whole - carried), slice(whole - carried, whole), slice(whole, None)


def while_parts(eqn: Equation) -> tuple[slice, slice, slice]:
    """Which operands of a loop are the condition's constants, the body's, and carried."""
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    return slice(first), slice(first, second), slice(second, None)


def passed_through(eqn: Equation) -> dict[int, int]:
    """The results of a construct that are one of its operands, untouched, and that operand.

    NNX's transformations return all of a model's state in this way.
    """
    if eqn.primitive.name in RULES or not (bodies := bodies_of(eqn)):
        return {}
    inner = _unchanged(bodies[-1])
    match eqn.primitive.name:
        case "scan":
            _, carried, scanned = scan_parts(eqn)
            count = carried.stop - carried.start
            return {
                i: j
                for i, j in inner.items()
                if (j == carried.start + i if i < count else j >= scanned.start)
            }
        case "while":
            for_test, for_body, carried = while_parts(eqn)
            first = for_body.stop - for_test.stop
            return {i: carried.start + i for i, j in inner.items() if j == first + i}
        case "cond":
            others = list(map(_unchanged, bodies[:-1]))
            return {i: j + 1 for i, j in inner.items() if all(x.get(i) == j for x in others)}
        case "shard_map":
            ins, outs = eqn.params["in_specs"], eqn.params["out_specs"]
            return {i: j for i, j in inner.items() if outs[i] == ins[j]}
    return inner


def _unchanged(program: Any) -> dict[int, int]:
    jaxpr, _ = opened(program)
    sources = {id(var): index for index, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        for i, j in passed_through(eqn).items():
            if id(eqn.invars[j]) in sources:
                sources[id(eqn.outvars[i])] = sources[id(eqn.invars[j])]
    return {i: sources[id(var)] for i, var in enumerate(jaxpr.outvars) if id(var) in sources}
