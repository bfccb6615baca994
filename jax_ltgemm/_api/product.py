"""`Product`: one call, with its types decided and its `Problem` built, ready to be run."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._api.options import Options
from jax_ltgemm._core.activations import Activation, Elementwise
from jax_ltgemm._core.checks import list_types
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
    at_least_f32,
)
from jax_ltgemm._core.precision import FP8_PRESETS, Precision, for_scaled_operands, under_recipe
from jax_ltgemm._core.problem import FACTORS, Operands, Problem, Purpose

Arrays = Mapping[str, jax.Array]
# The factors that were given as Python numbers, by name. They are compiled into the program.
Numbers = Mapping[str, complex]


@dataclasses.dataclass(frozen=True)
class Product:
    """What the primitive gets, with the options that are applied around it."""

    problem: Problem
    operands: Operands
    options: Options
    weak_type: bool  # Whether the result is weakly typed.

    @property
    def custom_activation(self) -> Elementwise | None:
        """The activation, if it is a function that has no row in the table."""
        return None if self.problem.activation else self.options.activation

    def with_problem(self, **changes: Any) -> "Product":
        return dataclasses.replace(self, problem=dataclasses.replace(self.problem, **changes))

    def with_operands_like(self, like: str, **arrays: jax.Array) -> "Product":
        """Adds operands that have the labels of the one named `like`."""
        more = {name: self.operands[like].with_array(array) for name, array in arrays.items()}
        return dataclasses.replace(self, operands={**self.operands, **more})

    def before_activation(self) -> "Product":
        """The product that gives the argument of `custom_activation`."""
        operands = {name: x for name, x in self.operands.items() if name != "out_scale"}
        inner = Product(self.problem, operands, self.options.without_activation(), weak_type=False)
        return inner.with_problem(
            amax_axes=None,
            out_scale=1.0,
            out_dtype=self.problem.epilogue_dtype,
            purpose=Purpose.BEFORE_FUNCTION,
        )


def make_product(
    operands: Operands, out_axes: str, options: Options, numbers: Numbers | None = None
) -> Product:
    """Decides every type in the formula, for operands whose shapes are already checked.

    Only `gemm` passes `numbers`. In the other products, a `b` with a scale is a frozen weight.
    """
    a, b = operands["a"], operands["b"]
    is_frozen = numbers is None and "b_scale" in operands
    weight_only = is_frozen and not options.recipe and a.dtype not in (*EIGHT_BIT, *COMPLEX)
    numbers = numbers or {}
    dtypes = (a.dtype, a.dtype) if b.packing else _promote(a.array, b.array)
    if dtypes[0] not in COMPLEX:
        _check_real({**numbers, **{name: x.array for name, x in operands.items()}}, dtypes[0])
    if numbers.get("beta") == 0 or "c" not in operands:
        operands = {name: x for name, x in operands.items() if name not in ("c", "beta")}
        numbers = {name: x for name, x in numbers.items() if name != "beta"}
    arrays = {name: operand.array for name, operand in operands.items()}
    has_scales = bool((numbers.keys() | arrays.keys()) & {"a_scale", "b_scale"})

    out_dtype, weak_type = _result_type(dtypes[0], arrays, numbers, options)
    if out_dtype in (F64, C128) and dtypes[0] != I8 and not options.recipe:
        dtypes = (at_least_f32(*dtypes, F64),) * 2  # As in `lax.dot_general`, sums are 64-bit too.
    if out_dtype != I32:
        epilogue_dtype = at_least_f32(*dtypes, out_dtype)
    elif not has_scales and _stays_in_int32(arrays, numbers, options):
        epilogue_dtype = I32
    else:
        # float32 cannot hold every int32, so we use float64 where JAX has it.
        epilogue_dtype = at_least_f32(*dtypes, jax.dtypes.canonicalize_dtype(F64))

    precision: Precision = options.precision
    if options.recipe:
        precision = under_recipe(precision)
    else:
        _check_precision(precision, arrays["a"], arrays["b"])
        if has_scales or any(arrays[name].dtype in EIGHT_BIT for name in "ab"):
            precision = for_scaled_operands(precision, dtypes)

    problem = Problem(
        out_axes=out_axes,
        dtypes=dtypes,
        epilogue_dtype=epilogue_dtype,
        out_dtype=out_dtype,
        precision=precision,
        implementation=options.implementation,
        tuning=options.tuning,
        alpha=_joint_factor(numbers, epilogue_dtype),
        beta=numbers.get("beta", 1.0),
        out_scale=numbers.get("out_scale", 1.0),
        activation=options.activation if isinstance(options.activation, Activation) else None,
        amax_axes="" if options.return_amax else None,
        weight_only=weight_only,
    )
    return Product(problem, operands, options, weak_type)


def _joint_factor(numbers: Numbers, dtype: np.dtype) -> complex:
    """The one number that stands for `alpha` and the scales that are Python numbers."""
    factors = {name: numbers[name] for name in FACTORS if numbers.get(name, 1) != 1}
    joint = math.prod(factors.values(), start=1.0)
    limits = np.finfo(at_least_f32(dtype))
    are_ordinary = all(0 < abs(factor) < math.inf for factor in factors.values())
    if (
        len(factors) > 1
        and are_ordinary
        and not float(limits.tiny) <= abs(joint) <= float(limits.max)
    ):
        raise ValueError(
            f"{' * '.join(factors)} is {joint}, which is outside the range of {limits.dtype}. "
            "Multiply one of them into its operand, or into the result."
        )
    return joint


def _promote(a: jax.Array, b: jax.Array) -> tuple[np.dtype, np.dtype]:
    if a.dtype == b.dtype or (a.dtype in FP8 and b.dtype in FP8):
        return a.dtype, b.dtype
    # An 8-bit operand takes the other's type. bfloat16 holds both FP8 and int8.
    others = [operand for operand in (a, b) if operand.dtype not in EIGHT_BIT]
    dtype = jnp.result_type(*others) if others else BF16
    return dtype, dtype


def _result_type(
    operand_dtype: np.dtype, arrays: Arrays, numbers: Numbers, options: Options
) -> tuple[np.dtype, bool]:
    """The result's type, and whether it is weak."""
    if options.out_dtype is not None:
        return _check_out_dtype(options.out_dtype, operand_dtype), False
    if all(jax.typeof(arrays[name]).weak_type for name in "ab"):
        # As in `a @ b + c`, the other arrays then decide.
        floating = [x for x in arrays.values() if x.dtype in OPERAND_TYPES]
        floating = [x for x in floating if x.dtype not in EIGHT_BIT]
        with jax.numpy_dtype_promotion("standard"):
            dtype = _check_out_dtype(jnp.result_type(*floating), operand_dtype)
        return dtype, all(jax.typeof(x).weak_type for x in floating)
    if operand_dtype == I8:
        scales = any(
            number != 1 or name not in ("alpha", "beta") for name, number in numbers.items()
        )
        has_epilogue = len(arrays) > 2 or scales or options.activation or options.return_amax
        return F32 if has_epilogue else I32, False
    return BF16 if operand_dtype in FP8 else operand_dtype, False


def _stays_in_int32(arrays: Arrays, numbers: Numbers, options: Options) -> bool:
    """Whether the whole formula is over integers, so that it can be computed exactly."""
    activation = options.activation
    if activation and not (isinstance(activation, Activation) and activation.keeps_integers):
        return False
    with jax.numpy_dtype_promotion("standard"):
        integer_arrays = all(
            not jnp.issubdtype(x.dtype, jnp.inexact) and jnp.result_type(x, I32) == I32
            for x in arrays.values()
        )
    reals = (number.real for number in numbers.values())
    return integer_arrays and all(x.is_integer() and -(2**31) <= x < 2**31 for x in reals)


def _check_real(values: Mapping[str, Any], dtype: np.dtype) -> None:
    for name, value in values.items():
        if isinstance(value, complex) or getattr(value, "dtype", F32) in COMPLEX:
            raise TypeError(
                f"{name} is complex, but the product is {dtype}, and {name} cannot widen it. "
                "Convert a or b to a complex type."
            )


def _check_out_dtype(requested: Any, operand_dtype: np.dtype) -> np.dtype:
    allowed = COMPLEX if operand_dtype in COMPLEX else RESULT_TYPES
    try:
        dtype = jax.dtypes.canonicalize_dtype(requested)
    except TypeError:
        dtype = None
    if dtype is None or dtype not in allowed:
        raise TypeError(
            f"out_dtype is {requested!r}, but for {operand_dtype} operands must be one of "
            f"{list_types(allowed)}. For another type, convert the result."
        )
    if np.dtype(requested) != dtype and requested not in (int, float, complex):
        raise TypeError(
            f"out_dtype is {np.dtype(requested)}, but JAX's 64-bit types are off. Set "
            f"jax_enable_x64, or ask for {dtype}."
        )
    return np.dtype(dtype)


def _check_precision(precision: Precision, a: jax.Array, b: jax.Array) -> None:
    if precision in FP8_PRESETS and not (a.dtype in FP8 and b.dtype in FP8):
        raise ValueError(
            f"precision is {precision}, which needs FP8 operands, but a is {a.dtype} and b is "
            f"{b.dtype}. Convert both to FP8, or pass another precision."
        )
