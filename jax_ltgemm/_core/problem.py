"""`Problem`: everything about one product that is known while tracing, except its sizes."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import jax
import numpy as np

from jax_ltgemm._core.axes import Labelled, Size, measure
from jax_ltgemm._core.dtypes import F32, I32, widen
from jax_ltgemm._core.precision import Arithmetic, Precision, choose_arithmetic
from jax_ltgemm._core.tuning import Tuning

FusedActivation = Literal["relu", "gelu"]
Implementation = Literal["cublaslt", "xla"]

# By `gemm`'s argument names. Only `a` and `b` are always present. Derivatives add two more:
# `a` is multiplied by GELU's slope at `a_gelu`, and the result by its slope at `out_gelu`.
# Recipes have more of their own, which `_fp8/gated.py` and `_fp8/tangent.py` describe.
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
        out_cuts: The explicit mesh axes that split the result's labels.
        aux: The activation's argument is a further result, for its derivative.
        is_gradient: The product comes from transposing another.
        gating: The activation of the gated MLP that the product is part of, under a recipe.
        remark: For `explain`: why this problem is less than, or other than, the caller asked for.
    """

    operand_axes: tuple[tuple[str, str], ...]
    out_axes: str
    amax_axes: str | None
    alpha: complex
    beta: complex
    out_scale: complex
    activation: FusedActivation | None
    dtypes: tuple[np.dtype, np.dtype]
    epilogue_dtype: np.dtype
    out_dtype: np.dtype
    precision: Precision
    implementation: Implementation | None
    tuning: Tuning | None
    out_cuts: tuple[tuple[str, tuple[str, ...]], ...] = ()
    aux: bool = False
    is_gradient: bool = False
    weak_type: bool = False
    gating: str | None = None
    remark: str = ""

    @property
    def arithmetic(self) -> Arithmetic:
        return choose_arithmetic(self.precision, self.dtypes)

    @property
    def results(self) -> dict[str, tuple[str, np.dtype]]:
        """The labels and the type of each result, in the primitive's order."""
        results = {"out": (self.out_axes, self.out_dtype)}
        if self.amax_axes is not None:
            results["amax"] = self.amax_axes, F32
        if self.aux:
            results["aux"] = results["out"]
        return results

    def label(self, arrays: Sequence[jax.Array]) -> Operands:
        """Gives the primitive's operands their names and labels."""
        pairs = zip(self.operand_axes, arrays, strict=True)
        return {name: Labelled(array, axes) for (name, axes), array in pairs}

    def with_operands(self, operands: Operands) -> "Problem":
        axes = tuple((name, operand.axes) for name, operand in operands.items())
        return dataclasses.replace(self, operand_axes=axes)

    def with_more(self, *names: str, like: str) -> "Problem":
        """With further operands at the end, which have the labels of an earlier one."""
        more = ((name, dict(self.operand_axes)[like]) for name in names)
        return dataclasses.replace(self, operand_axes=(*self.operand_axes, *more))

    def bare(self, operands: Operands, out_dtype: np.dtype) -> "Problem":
        """The product of these operands, with no epilogue but the host's `alpha`."""
        labels = "".join(operand.axes for operand in operands.values())
        return dataclasses.replace(
            self,
            out_axes="".join(label for label in self.out_axes if label in labels),
            amax_axes=None,
            beta=1.0,
            out_scale=1.0,
            activation=None,
            epilogue_dtype=I32 if out_dtype == I32 else widen(*self.dtypes, out_dtype),
            out_dtype=out_dtype,
            aux=False,
        )


# Gives a problem's results. It goes by the operands' own labels, not by `operand_axes`.
Evaluate = Callable[[Problem, Operands], Sequence[jax.Array]]


def select(operands: Operands, *names: str) -> Operands:
    return {name: operands[name] for name in names if name in operands}


def contracted(operands: Operands, out_axes: str) -> str:
    return "".join(label for label in operands["a"].labels if label not in out_axes)


def sizes_of(operands: Operands) -> dict[str, Size]:
    return measure((operand.axes, operand.array.shape) for operand in operands.values())
