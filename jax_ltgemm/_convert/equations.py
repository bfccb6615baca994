"""Reads the equations that matter here: products, and constructs that hold other programs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

from jax_ltgemm._core.dtypes import F32, F64, SIXTEEN_BIT
from jax_ltgemm._core.precision import parse_precision

PRODUCTS = ("dot_general", "ragged_dot_general")
RULES = ("custom_jvp_call", "custom_vjp_call")
FLOATS = (F64, F32, *SIXTEEN_BIT)


class Axes(NamedTuple):
    """The axes of one operand of a product, by what the product does with them."""

    batch: tuple[int, ...]
    summed: tuple[int, ...]
    free: tuple[int, ...]
    groups: tuple[int, ...] = ()  # Only a grouped product's right operand has these.


def axes_of(eqn: JaxprEqn, side: int) -> Axes:
    """Those of the left operand if `side` is 0, and of the right one if it is 1."""
    ragged = eqn.params.get("ragged_dot_dimension_numbers")
    summed, batch = ragged.dot_dimension_numbers if ragged else eqn.params["dimension_numbers"]
    groups = tuple(ragged.rhs_group_dimensions) if ragged and side else ()
    taken = (*batch[side], *summed[side], *groups)
    free = tuple(axis for axis in range(eqn.invars[side].aval.ndim) if axis not in taken)
    return Axes(tuple(batch[side]), tuple(summed[side]), free, groups)


def size_of(shape: Sequence[Any], axes: Sequence[int]) -> Any:
    return math.prod(shape[axis] for axis in axes)


def precision_of(eqn: JaxprEqn) -> Any:
    """Tracing has already applied JAX's default, which must not be read again."""
    return eqn.params["precision"] or lax.Precision.DEFAULT


def is_supported(eqn: JaxprEqn, side: int) -> bool:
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


def bodies_of(eqn: JaxprEqn) -> Sequence[Any]:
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


def scan_parts(eqn: JaxprEqn) -> tuple[slice, slice, slice]:
    """Which operands of a scan are constant, carried and scanned. Scanned ones lose an axis."""
    body, _ = opened(eqn.params["jaxpr"])

    def count_whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ((getattr(x.aval, "ndim", 0) for x in each) for each in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    whole, carried = count_whole(eqn.invars, body.invars), count_whole(eqn.outvars, body.outvars)
    return slice(whole - carried), slice(whole - carried, whole), slice(whole, None)


def while_parts(eqn: JaxprEqn) -> tuple[slice, slice, slice]:
    """Which operands of a loop are the condition's constants, the body's, and carried."""
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    return slice(first), slice(first, second), slice(second, None)
