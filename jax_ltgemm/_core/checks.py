"""Checks of single arguments, shared by the public functions."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._core.dtypes import F32, F64, OPERAND_TYPES, SIXTEEN_BIT


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(
                f"{name} is {flag!r}, but must be True or False. Under jax.jit, make it static."
            )


def as_array(name: str, value: Any, wanted: str = "an array") -> jax.Array:
    """Converts an argument to a JAX array of numbers. `name` and `wanted` go into any error."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, but JAX has no masks. Pass {name}.filled(0).")
    if not isinstance(value, jax.Array):
        given = f"of type {type(value).__name__}"
        if isinstance(value, np.ndarray):
            given = f"an array of {value.dtype}"
        complaint = TypeError(f"{name} is {given}. Pass {wanted} of a numeric type that JAX has.")
        if value is None or isinstance(value, list | tuple | str):
            raise complaint
        try:
            value = jnp.asarray(value)
        except (TypeError, ValueError) as error:
            raise complaint from error
    if not jnp.issubdtype(value.dtype, jnp.number) and value.dtype != bool:
        raise TypeError(f"{name} has type {value.dtype}. Pass an array of numbers.")
    return value


def as_operand(name: str, value: Any) -> jax.Array:
    """Converts an argument to an array of a type that `gemm` can multiply."""
    operand = as_array(name, value)
    if operand.dtype not in OPERAND_TYPES:
        raise TypeError(
            f"{name} has type {operand.dtype}, but must be one of {list_types(OPERAND_TYPES)}. "
            "Convert it with astype."
        )
    return operand


def check_quantizable(name: str, array: jax.Array, purpose: str = "to be quantised") -> None:
    allowed = (F64, F32, *SIXTEEN_BIT)
    if array.dtype not in allowed:
        raise TypeError(
            f"{name} has type {array.dtype}, but {purpose} it must be one of "
            f"{list_types(allowed)}. Convert it with astype."
        )


def list_types(dtypes: Iterable[np.dtype]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)
