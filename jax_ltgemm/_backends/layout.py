"""Groups a product's labels into batch, M, N and K, if possible so that no operand is copied."""

import dataclasses
import itertools

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.problem import Operands, contracted


@dataclasses.dataclass(frozen=True)
class Layout:
    """The product as `x[*batch, rows, k_axes] @ w[*batch, k_axes, columns]`.

    Each string is a group of labels that is flattened into one axis. Axes of length 1 are left out.

    Attributes:
        x, w: Which of `a` and `b` is the left matrix, and which the right.
        x_transposed, w_transposed: That matrix is stored with its two axes swapped.
    """

    x: str
    w: str
    batch: tuple[str, ...]
    rows: str
    columns: str
    k_axes: str
    x_transposed: bool
    w_transposed: bool

    @property
    def x_matrix(self) -> tuple[str, str]:
        """The last two axes of `x`, as it is stored."""
        return (self.k_axes, self.rows) if self.x_transposed else (self.rows, self.k_axes)

    @property
    def w_matrix(self) -> tuple[str, str]:
        return (self.columns, self.k_axes) if self.w_transposed else (self.k_axes, self.columns)

    @property
    def result_axes(self) -> str:
        return "".join(self.batch) + self.rows + self.columns


def choose_layout(operands: Operands, out_axes: str, *, k_last: bool) -> Layout:
    """With `k_last`, both operands get K as their last axis, even if that takes a copy."""
    a, b = operands["a"], operands["b"]
    axes = "".join(label for label in out_axes if label in a.varies | b.varies)
    # Columns are contiguous in the result, so `w` is the operand that owns its last axis.
    x_name, w_name = "ba" if axes[-1:] in a.varies - b.varies else "ab"
    x, w = operands[x_name], operands[w_name]

    k_axes = _order_k_axes(x, w, contracted(operands, out_axes))
    rows, x_k_last = _matrix_axes(x, w, k_axes, axes, k_last)
    columns, w_k_last = _matrix_axes(w, x, k_axes, axes, k_last)
    if rows and w_k_last and columns[-1:] == axes[-1:]:
        # A stack of weights stays a batch: as further columns it would come out transposed.
        while not axes.endswith(columns):
            columns = columns[1:]

    # The batch axes keep the order of an operand that has them all, so that it needs no copy. If
    # the result wants another order, the result is transposed instead.
    batch_set = set(axes) - set(rows + columns)
    order = next(o for o in (w.non_unit_axes, x.non_unit_axes, axes) if batch_set.issubset(o))
    # Neighbouring batch axes share a stride if they belong to the same operands.
    rest = (label for label in order if label in batch_set)
    groups = itertools.groupby(rest, lambda label: (label in x.varies, label in w.varies))
    batch = tuple("".join(group) for _, group in groups)
    return Layout(x_name, w_name, batch, rows, columns, k_axes, not x_k_last, w_k_last)


def _order_k_axes(x: Labelled, w: Labelled, labels: str) -> str:
    """Orders the contracted labels as `x` does if they are adjacent there, and else as `w` does."""
    in_x, in_w = (
        "".join(label for label in each.non_unit_axes if label in labels) for each in (x, w)
    )
    return in_x if in_x in x.non_unit_axes else in_w


def _matrix_axes(
    operand: Labelled, other: Labelled, k_axes: str, order: str, k_last: bool
) -> tuple[str, bool]:
    """The labels that form a matrix with K in the operand's memory, and whether K comes last."""
    own, axes = operand.varies - other.varies, operand.non_unit_axes
    if k_axes in axes:
        before, after = axes.split(k_axes) if k_axes else (axes, "")
        if after and own.issuperset(after) and not k_last:
            return after, False
        beside = before[len(before.rstrip("".join(own))) :]
        if beside and not after:
            return beside, True
    # There are none, or the operand must be copied anyway and can take any order.
    return "".join(label for label in order if label in own), True
