"""`Joint`: up to three products of one input, and what surrounds them, as one launch runs them.

In decoding, a product has few rows, and a launch takes as long as reading several megabytes. A
layer is then fastest as four launches, each of which computes one of these:

    z[i] = rms_norm(x) @ weight[i] + bias[i]
    out[i] = activation(z[i] + residual)
    out = z[0] * activation(z[1]) * row_factor          if it is gated

Every term but the product is optional, and only a single result can have a residual.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
from jax import lax

from jax_ltgemm._core.axes import Labelled, Size
from jax_ltgemm._core.problem import Operands, Problem
from jax_ltgemm._core.weight import CodedWeight

MOST_MEMBERS = 3
# Up to this many rows in all, or this many for each group, reading the weights takes all the time.
FEW_ROWS, FEW_ROWS_FOR_EACH = 64, 16
# Up to this many rows, one matrix is fastest in the kernel for few rows, whatever else could run.
FEWEST_ROWS = 32

_STATIC: dict[str, Any] = {"static": True}


def has_few_rows(rows: Size, groups: Size = 1) -> bool:
    return isinstance(rows * groups, int) and rows <= max(FEW_ROWS, FEW_ROWS_FOR_EACH * groups)


def stays_in_16_bits(rows: Size, groups: Size = 1) -> bool:
    """Whether a recipe leaves the input of a frozen weight as it is, which is then faster."""
    return has_few_rows(rows, groups) and (groups > 1 or rows <= FEWEST_ROWS)


class Vector(NamedTuple):
    """A bias or a gain, as a row of the stack that it lies in.

    Attributes:
        place: Its index, a scalar. Without one, the stack has a row for each group.
    """

    stack: jax.Array
    place: jax.Array | None = None

    def row(self) -> jax.Array:
        index = 0 if self.place is None else self.place
        return lax.dynamic_index_in_dim(self.stack, index, keepdims=False)


class Member(NamedTuple):
    """One of the products. Its weight is a stack `ekn` or `enk`, and `place` is as for `Vector`."""

    weight: CodedWeight
    place: jax.Array | None = None
    bias: Vector | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """Stands for `x * rsqrt(mean(x**2) + epsilon) * (gain + offset)`, along the rows of `x`."""

    x: jax.Array
    gain: Vector | None
    epsilon: float = dataclasses.field(metadata=_STATIC)
    offset: float = dataclasses.field(default=0.0, metadata=_STATIC)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Joint:
    """The operands of one launch.

    Attributes:
        problem: That of each member in the grouped form. Its activation is the gate's, if gated.
        x: The products' input `[M, K]`.
        norm: How `x` is made. A kernel that does this for itself leaves `x` as dead code.
        residual, row_factor: `[M, N]` and `[M]`.
        bounds: Those of a grouped product.
        has_recipe: The members are under a recipe, so with many rows `x` is to be quantised.
    """

    problem: Problem = dataclasses.field(metadata=_STATIC)
    x: jax.Array
    members: tuple[Member, ...]
    norm: Norm | None = None
    residual: jax.Array | None = None
    row_factor: jax.Array | None = None
    bounds: jax.Array | None = None
    is_gated: bool = dataclasses.field(default=False, metadata=_STATIC)
    has_recipe: bool = dataclasses.field(default=False, metadata=_STATIC)

    @property
    def labels(self) -> tuple[str, str]:
        """The contracted label and that of the columns. In a gradient they are swapped."""
        return ("k", "n") if "n" in self.problem.out_axes else ("n", "k")

    def operands(self, member: Member) -> Operands:
        """The factors of one member, as a kernel gets those of any product."""
        bounds = {} if self.bounds is None else {"bounds": Labelled(self.bounds, "g")}
        return member.weight.put_in({"a": Labelled(self.x, "m" + self.labels[0]), **bounds})
