"""Checks `gemm`'s arguments once, and turns them into a `Problem` and its operands."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._core.dtypes import (
    BF16,
    C128,
    COMPLEX,
    EIGHT_BIT,
    F32,
    F64,
    FP8,
    I8,
    I32,
    OPERAND_TYPES,
    RESULT_TYPES,
    SIXTEEN_BIT,
    widen,
)
from jax_ltgemm._core.precision import (
    FP8_PRESETS,
    Precision,
    for_scaled_operands,
    parse_precision,
    under_recipe,
)
from jax_ltgemm._core.problem import Problem
from jax_ltgemm._core.reference import ACTIVATIONS
from jax_ltgemm._core.shapes import LabelAxes
from jax_ltgemm._core.tuning import Tuning

_SCALARS = ("alpha", "beta", "out_scale", "a_scale", "b_scale")

Activation = str | Callable[[jax.Array], jax.Array] | None
# A problem, its operands, and the activation if it is one that cannot be fused.
Description = tuple[Problem, list[jax.Array], Callable[[jax.Array], jax.Array] | None]


def describe(
    values: Mapping[str, Any],
    label_axes: LabelAxes,
    *,
    activation: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    return_amax: bool = False,
    implementation: Any = None,
    tuning: Any = None,
    quantizes: bool = False,
) -> Description:
    """`values` holds the arguments that are arrays or numbers.

    `quantizes` says that a recipe will turn the operands into FP8.
    """
    check_steering(implementation, tuning)
    fused, custom = parse_activation(activation)
    host, arrays = _split_host_numbers(values)
    shapes = {name: array.shape for name, array in arrays.items()}
    axes, out_axes = label_axes(shapes)

    dtypes = _promote(arrays["a"], arrays["b"])
    if dtypes[0] not in COMPLEX:
        _check_real(host, arrays, dtypes[0])
    if host.get("beta") == 0 or "c" not in arrays:
        for name in ("c", "beta"):
            host.pop(name, None)
            arrays.pop(name, None)

    extras = len(arrays) > 2 or any(number != 1 for number in host.values())
    bare = not (extras or host.keys() - {"alpha", "beta"} or activation or return_amax)
    weak_type = False
    if out_dtype is None and all(jax.typeof(arrays[name]).weak_type for name in "ab"):
        out_dtype, weak_type = _type_of_weak_product(arrays)
    out_dtype = _result_dtype(out_dtype, dtypes[0], bare)
    if out_dtype in (F64, C128) and dtypes[0] != I8 and not quantizes:
        dtypes = (widen(*dtypes, F64),) * 2  # As in `lax.dot_general`, the sums are 64-bit too.
    keeps_integers = fused != "gelu" and not custom

    precision = parse_precision(precision)
    if quantizes:
        precision = under_recipe(precision)
    else:
        _check_precision(precision, arrays["a"], arrays["b"])
        has_scales = (host.keys() | arrays.keys()) & {"a_scale", "b_scale"}
        if has_scales or any(arrays[name].dtype in EIGHT_BIT for name in "ab"):
            precision = for_scaled_operands(precision, dtypes)

    problem = Problem(
        operand_axes=tuple((name, axes[name]) for name in arrays),
        out_axes=out_axes,
        amax_axes="" if return_amax else None,
        alpha=host.get("alpha", 1.0) * host.get("a_scale", 1.0) * host.get("b_scale", 1.0),
        beta=host.get("beta", 1.0),
        out_scale=host.get("out_scale", 1.0),
        activation=fused,
        dtypes=dtypes,
        epilogue_dtype=_epilogue_dtype(dtypes, out_dtype, keeps_integers, host, arrays),
        out_dtype=out_dtype,
        precision=precision,
        implementation=implementation,
        tuning=tuning,
        weak_type=weak_type,
    )
    return problem, list(arrays.values()), custom


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(
                f"{name} is {flag!r}, but must be True or False. Under jax.jit, make it static."
            )


def check_steering(implementation: object, tuning: object) -> None:
    if implementation not in (None, "cublaslt", "xla"):
        raise ValueError(f'implementation is {implementation!r}. Pass None, "cublaslt" or "xla".')
    if not isinstance(tuning, Tuning | None):
        raise TypeError(f"tuning is {tuning!r}. Pass a jax_ltgemm.Tuning, or None.")


def parse_activation(activation: Any) -> tuple[Any, Callable[[jax.Array], jax.Array] | None]:
    for name, function in ACTIVATIONS.items():
        if activation is function or (isinstance(activation, str) and activation == name):
            return name, None
    if activation is None or callable(activation):
        return None, activation
    raise (ValueError if isinstance(activation, str) else TypeError)(
        f'activation is {activation!r}. Pass None, "relu", "gelu", or an elementwise function '
        "such as jax.nn.silu."
    )


def _split_host_numbers(
    values: Mapping[str, Any],
) -> tuple[dict[str, complex], dict[str, jax.Array]]:
    host: dict[str, complex] = {}
    arrays = {}
    for name, value in values.items():
        if value is None and name not in ("a", "b", "alpha", "beta"):
            continue
        if name in _SCALARS and isinstance(value, int | float | complex | np.number):
            host[name] = complex(value) if np.iscomplexobj(value) else float(value.real)
        else:
            arrays[name] = (as_operand if name in ("a", "b") else as_array)(name, value)
    return host, arrays


def as_array(name: str, value: Any) -> jax.Array:
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, but JAX has no masks. Pass {name}.filled(0).")
    if not isinstance(value, jax.Array):
        given = f"of type {type(value).__name__}"
        if isinstance(value, np.ndarray):
            given = f"an array of {value.dtype}"
        wanted = "a number or an array" if name in _SCALARS else "an array"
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


def _names(dtypes: tuple[np.dtype, ...]) -> str:
    return ", ".join(dtype.name for dtype in dtypes)


def as_operand(name: str, value: Any) -> jax.Array:
    operand = as_array(name, value)
    if operand.dtype not in OPERAND_TYPES:
        raise TypeError(
            f"{name} has type {operand.dtype}, but must be one of {_names(OPERAND_TYPES)}. "
            "Convert it with astype."
        )
    return operand


def check_quantizable(name: str, array: jax.Array) -> None:
    if array.dtype not in (F64, F32, *SIXTEEN_BIT):
        raise TypeError(
            f"{name} has type {array.dtype}, but to be quantised it must be one of "
            f"{_names((F64, F32, *SIXTEEN_BIT))}. Convert it with astype."
        )


def _promote(a: jax.Array, b: jax.Array) -> tuple[np.dtype, np.dtype]:
    if a.dtype == b.dtype or (a.dtype in FP8 and b.dtype in FP8):
        return a.dtype, b.dtype
    # bfloat16 holds both FP8 and int8.
    wide = [operand for operand in (a, b) if operand.dtype not in EIGHT_BIT]
    dtype = jnp.result_type(*wide) if wide else BF16
    return dtype, dtype


def _check_real(
    host: Mapping[str, complex], arrays: Mapping[str, jax.Array], dtype: np.dtype
) -> None:
    for name, value in {**host, **arrays}.items():
        if isinstance(value, complex) or getattr(value, "dtype", F32) in COMPLEX:
            raise TypeError(
                f"{name} is complex, but the product is {dtype}, and {name} cannot widen it. "
                "Convert a or b to a complex type."
            )


def _result_dtype(requested: Any, operand: np.dtype, bare: bool) -> np.dtype:
    if requested is None:
        return BF16 if operand in FP8 else operand if operand != I8 else I32 if bare else F32
    allowed = COMPLEX if operand in COMPLEX else RESULT_TYPES
    try:
        dtype = jax.dtypes.canonicalize_dtype(requested)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in allowed:
        raise TypeError(
            f"out_dtype is {requested!r}, but for {operand} operands must be one of "
            f"{_names(allowed)}. For another type, convert the result."
        )
    if np.dtype(requested) != dtype and requested not in (int, float, complex):
        raise TypeError(
            f"out_dtype is {np.dtype(requested)}, but JAX's 64-bit types are off. Set "
            f"jax_enable_x64, or ask for {dtype}."
        )
    return np.dtype(dtype)


def _type_of_weak_product(arrays: Mapping[str, jax.Array]) -> tuple[np.dtype, bool]:
    """The result's type, and whether it is weak. As in `a @ b + c`, the other arrays decide."""
    floating = [x for x in arrays.values() if x.dtype in OPERAND_TYPES and x.dtype not in EIGHT_BIT]
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*floating), all(jax.typeof(x).weak_type for x in floating)


def _epilogue_dtype(
    dtypes: tuple[np.dtype, np.dtype],
    out_dtype: np.dtype,
    keeps_integers: bool,
    host: Mapping[str, complex],
    arrays: Mapping[str, jax.Array],
) -> np.dtype:
    """A floating type, unless the whole formula is over integers and can be exact in int32."""
    if out_dtype != I32:
        return widen(*dtypes, out_dtype)
    scaled = (host.keys() | arrays.keys()) & {"a_scale", "b_scale"}
    whole = all(x.real.is_integer() and -(2**31) <= x.real < 2**31 for x in host.values())
    with jax.numpy_dtype_promotion("standard"):
        integers = all(
            not jnp.issubdtype(x.dtype, jnp.inexact) and jnp.result_type(x, I32) == I32
            for x in arrays.values()
        )
    if keeps_integers and whole and integers and not scaled:
        return I32
    # float32 cannot hold every int32, so float64 is used where JAX has it.
    return widen(*dtypes, jax.dtypes.canonicalize_dtype(F64))


def _check_precision(precision: Precision, a: jax.Array, b: jax.Array) -> None:
    if precision in FP8_PRESETS and not (a.dtype in FP8 and b.dtype in FP8):
        raise ValueError(
            f"precision is {precision}, which needs FP8 operands, but a is {a.dtype} and b is "
            f"{b.dtype}. Convert both to FP8, or pass another precision."
        )
