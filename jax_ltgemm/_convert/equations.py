"""Reads single equations: their names, and the axes of products."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax

from jax_ltgemm._core.dtypes import F32, F64, SIXTEEN_BIT
from jax_ltgemm._core.precision import parse_precision

Equation = Any  # A `JaxprEqn`, whose own annotations do not say that its operands have shapes.
PRODUCTS = ("dot_general", "ragged_dot_general")
FLOATS = (F64, F32, *SIXTEEN_BIT)

# Under options such as `jax_remat3`, one primitive stands for all these, and holds an object of
# the class on the left.
_HIGH_LEVEL = {
    "RematTraced": "remat2",
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "OptRemat": "remat_opt",
    "CheckpointName": "name",
}


def name_of(eqn: Equation) -> str:
    """The primitive's name, which does not depend on JAX's options."""
    operation = eqn.params.get("_prim")
    while type(operation).__name__ == "VmapOf":
        operation = operation.prim
    return _HIGH_LEVEL.get(type(operation).__name__, eqn.primitive.name)


def is_reference(var: Any) -> bool:
    """Whether the variable is a `Ref`."""
    return hasattr(var.aval, "inner_aval")


def bind(eqn: Equation, operands: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Applies the equation to new operands, with these changes to its parameters."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changes))
    return results if eqn.primitive.multiple_results else [results]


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
