"""`Problem`: everything about one product that is known while tracing, except its sizes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import numpy as np

from jax_ltgemm._axes import Labelled, Size, measure
from jax_ltgemm._precision import Arithmetic, Precision, choose_arithmetic
from jax_ltgemm._tuning import Tuning

Activation = Literal["relu", "gelu"]
Implementation = Literal["cublaslt", "xla"]

# By `gemm`'s argument names. Only `a` and `b` are always present.
Operands = Mapping[str, Labelled]

# The operands that multiply the product.
FACTORS = ("a_scale", "b_scale", "alpha")


@dataclasses.dataclass(frozen=True)
class Problem:
    """The one parameter of the primitive.

    Attributes:
        operand_axes: The name and the axis labels of each operand, in the primitive's order.
        out_axes: The labels of the result.
        amax_axes: The labels of amax, which has one for each `vmap`. `None` if it is not wanted.
        alpha, beta, out_scale: Factors known on the host. An operand of the same name multiplies
            them further.
        dtypes: The types of `a` and `b` after promotion.
        epilogue_dtype: The type of all arithmetic after the product.
    """

    operand_axes: tuple[tuple[str, str], ...]
    out_axes: str
    amax_axes: str | None
    alpha: complex
    beta: complex
    out_scale: complex
    activation: Activation | None
    dtypes: tuple[np.dtype, np.dtype]
    epilogue_dtype: np.dtype
    out_dtype: np.dtype
    precision: Precision
    implementation: Implementation | None
    tuning: Tuning | None

    @property
    def arithmetic(self) -> Arithmetic:
        return choose_arithmetic(self.precision, self.dtypes)

    def label(self, arrays: Sequence[jax.Array]) -> Operands:
        """Gives the primitive's operands their names and labels."""
        pairs = zip(self.operand_axes, arrays, strict=True)
        return {name: Labelled(array, axes) for (name, axes), array in pairs}


def sizes_of(operands: Operands) -> dict[str, Size]:
    return measure((operand.axes, operand.array.shape) for operand in operands.values())
