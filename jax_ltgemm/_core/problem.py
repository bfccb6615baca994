"""`Problem` and `Operands`: a product's static options, and its named and labelled arrays."""

import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np

from jax_ltgemm._core.activations import Activation
from jax_ltgemm._core.axes import BLOCK, Labelled, Size, label_sizes
from jax_ltgemm._core.dtypes import F32, I32, at_least_f32
from jax_ltgemm._core.precision import Arithmetic, Precision, choose_arithmetic
from jax_ltgemm._core.tuning import Tuning

Implementation = Literal["cuda", "cublaslt", "xla"]
Operands = Mapping[str, Labelled]

# Every name that an operand may have. Below, f is `Problem.hidden_activation`.
OPERAND_NAMES = {
    # `gemm`'s arguments. Only `a` and `b` are always present.
    *("a", "b", "c", "bias", "alpha", "beta", "a_scale", "b_scale", "out_scale"),
    # With `b` and `b_scale`, the parts of a frozen weight. Read them as one value, by `weight_of`.
    *("b_zero", "b_factor"),
    # Under a recipe with a frozen weight: the array that `a` and `a_scale` were made from. With few
    # rows it is multiplied in their place, which leaves those two as dead code.
    "a_source",
    # In the derivatives of `mlp`: `a`, or the result, is multiplied by f' at this array.
    *("a_preactivation", "out_preactivation"),
    # In a gated MLP: the result is `(a @ b) * f(a @ b_gate) * out_scale`.
    "b_gate",
    # In its second product under a recipe, which quantises `a_up * f(a_gate)` in place of `a`.
    *("a_up", "a_gate"),
    # In the tangent of a product under a recipe: what the forward pass saved of each operand and,
    # for the first product of `gated_mlp`, its two projections.
    *("saved_a", "saved_b", "saved_b_gate", "out_gate", "out_up"),
    *("saved_a_scale", "saved_b_scale", "saved_b_gate_scale"),
    # In a grouped product: the row at which each group starts. `e` labels the groups.
    "bounds",
}

# The operands that multiply the product of `a` and `b`.
FACTORS = ("a_scale", "b_scale", "alpha")


class Purpose(enum.Enum):
    """Where a problem comes from, which `explain` uses to say why it is not what was asked for."""

    AS_CALLED = enum.auto()
    BEFORE_FUNCTION = enum.auto()  # It gives the argument of a caller's own activation.
    BEFORE_EPILOGUE = enum.auto()  # It gives the bare product, which a derivative needs.
    GRADIENT = enum.auto()  # It is the transpose of another product.
    PARTIAL_SUM = enum.auto()  # It is one device's share of a sharded contraction.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Everything about a product that is known while tracing and is not in its operands.

    Attributes:
        out_axes: The labels of the result.
        dtypes: The types of `a` and `b` after promotion.
        epilogue_dtype: The type of all arithmetic after the product.
        alpha, beta, out_scale: Factors that are Python numbers. An operand of the same name
            multiplies them further.
        amax_axes: amax's labels: none, plus one for each enclosing `vmap`. `None` without an amax.
        returns_preactivation: The activation's argument is a further result, for its derivative.
        hidden_activation: The activation of the MLP that this product is part of. See
            `OPERAND_NAMES`.
        weight_only: `b` is a frozen weight in few bits, and `a` is not quantised. The weight's
            parts then stay together, in derivatives too, so that no widened weight is saved.
        out_partition: The explicit mesh axes that shard each of the result's labels.
        all_groups: How many groups share the rows. `bounds` may have only some of them.
        from_dense: It is a dense product that was put in the grouped form for a kernel.
    """

    out_axes: str
    dtypes: tuple[np.dtype, np.dtype]
    epilogue_dtype: np.dtype
    out_dtype: np.dtype
    precision: Precision
    implementation: Implementation | None
    tuning: Tuning | None
    alpha: complex = 1.0
    beta: complex = 1.0
    out_scale: complex = 1.0
    activation: Activation | None = None
    amax_axes: str | None = None
    returns_preactivation: bool = False
    hidden_activation: Activation | None = None
    weight_only: bool = False
    out_partition: tuple[tuple[str, tuple[str, ...]], ...] = ()
    purpose: Purpose = Purpose.AS_CALLED
    all_groups: Size | None = None
    from_dense: bool = False

    @property
    def arithmetic(self) -> Arithmetic:
        return choose_arithmetic(self.precision, self.dtypes)

    @property
    def insists_on_a_kernel(self) -> bool:
        """Whether the caller wants a kernel even where XLA would be faster."""
        picks_algorithm = self.tuning is not None and self.tuning.algorithm is not None
        return self.implementation in ("cuda", "cublaslt") or picks_algorithm

    @property
    def results(self) -> dict[str, tuple[str, np.dtype]]:
        """The labels and the type of each result, in the order in which they are returned."""
        results = {"out": (self.out_axes, self.out_dtype)}
        if self.amax_axes is not None:
            results["amax"] = self.amax_axes, F32
        if self.returns_preactivation:
            results["preactivation"] = results["out"]
        return results

    def bare(self, operands: Operands, out_dtype: np.dtype) -> "Problem":
        """The problem of multiplying these operands, with no epilogue except a Python `alpha`."""
        labels = "".join(operand.axes for operand in operands.values())
        return dataclasses.replace(
            self,
            out_axes="".join(label for label in self.out_axes if label in labels),
            amax_axes=None,
            beta=1.0,
            out_scale=1.0,
            activation=None,
            epilogue_dtype=I32 if out_dtype == I32 else at_least_f32(*self.dtypes, out_dtype),
            out_dtype=out_dtype,
            returns_preactivation=False,
        )


# A function that computes a problem's results.
Evaluate = Callable[[Problem, Operands], Sequence[jax.Array]]

# The names and labels of some operands, without their arrays. JAX's primitives take flat lists of
# arrays, and `structure.unflatten(arrays)` makes `Operands` of such a list again.
Structure = Any  # A `jax.tree_util.PyTreeDef`.


def flatten_operands(operands: Operands) -> tuple[list[jax.Array], Structure]:
    assert operands.keys() <= OPERAND_NAMES, operands.keys() - OPERAND_NAMES
    return jax.tree.flatten(dict(operands))


def subset(operands: Operands, *names: str) -> Operands:
    """Those of the named operands that are present."""
    return {name: operands[name] for name in names if name in operands}


def contracted(operands: Operands, out_axes: str) -> str:
    return "".join(label for label in operands["a"].labels if label not in out_axes)


def without(operands: Operands, *names: str) -> Operands:
    return {name: x for name, x in operands.items() if name not in names}


def has_ragged_k(problem: Problem) -> bool:
    """Whether a grouped product sums over each group's rows, as the weights' gradient does."""
    return "e" in problem.out_axes


def group_count(operands: Operands) -> Size:
    return operands["bounds"].array.shape[0] - 1 if "bounds" in operands else 1


def has_out_scale(problem: Problem, operands: Operands) -> bool:
    return "out_scale" in operands or problem.out_scale != 1


def block_size(operands: Operands) -> int:
    """The block size of the scales that have blocks. Those of one product share it."""
    (size,) = {x.block for x in operands.values() if x.axes != x.axes.lower()} or {BLOCK}
    return size


def sizes_of(operands: Operands) -> dict[str, Size]:
    return label_sizes(((x.axes, x.shape) for x in operands.values()), block_size(operands))
