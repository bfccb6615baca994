"""Sorts a problem's labels into batch, rows, columns and depth so that no operand has to move."""

import dataclasses
import itertools

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.problem import Operands, contracted


@dataclasses.dataclass(frozen=True)
class Layout:
    """The product as `x[*batch, rows, depth] @ w[*batch, depth, columns]`.

    Each string is a group of labels that is flattened into one axis. Axes of length 1 are left out.

    Attributes:
        x, w: Which of `a` and `b` takes each part.
    """

    x: str
    w: str
    batch: tuple[str, ...]
    rows: str
    columns: str
    depth: str
    x_transposed: bool
    w_transposed: bool

    @property
    def result_axes(self) -> str:
        return "".join(self.batch) + self.rows + self.columns


def choose_layout(operands: Operands, out_axes: str, *, k_last: bool) -> Layout:
    """With `k_last`, both operands get the depth as their last axis, even if that takes a copy."""
    a, b = operands["a"], operands["b"]
    axes = "".join(label for label in out_axes if label in a.varies | b.varies)
    # Columns are contiguous in the result, so `w` is the operand that owns its last axis.
    x_name, w_name = "ba" if axes[-1:] in a.varies - b.varies else "ab"
    x, w = operands[x_name], operands[w_name]

    depth = _depth(x, w, contracted(operands, out_axes))
    rows, x_k_last = _matrix_axes(x, w, depth, axes, k_last)
    columns, w_k_last = _matrix_axes(w, x, depth, axes, k_last)
    if rows and w_k_last and columns[-1:] == axes[-1:]:
        # A stack of weights stays a batch: as further columns it would come out transposed.
        while not axes.endswith(columns):
            columns = columns[1:]

    # The batch keeps the order of an operand that has all its axes. The result can then move.
    batch_labels = set(axes) - set(rows + columns)
    order = next(o for o in (w.long_axes, x.long_axes, axes) if batch_labels.issubset(o))
    # Neighbouring batch axes share a stride if they belong to the same operands.
    rest = (label for label in order if label in batch_labels)
    groups = itertools.groupby(rest, lambda label: (label in x.varies, label in w.varies))
    batch = tuple("".join(group) for _, group in groups)
    return Layout(x_name, w_name, batch, rows, columns, depth, not x_k_last, w_k_last)


def _depth(x: Labelled, w: Labelled, labels: str) -> str:
    """The contracted labels, in the order of an operand that keeps them together if one does."""
    in_x, in_w = ("".join(label for label in each.long_axes if label in labels) for each in (x, w))
    return in_x if in_x in x.long_axes else in_w


def _matrix_axes(
    operand: Labelled, other: Labelled, depth: str, order: str, k_last: bool
) -> tuple[str, bool]:
    """The operand's own labels that lie beside the depth in memory, and whether that comes last."""
    own, axes = operand.varies - other.varies, operand.long_axes
    if depth in axes:
        before, after = axes.split(depth) if depth else (axes, "")
        if after and own.issuperset(after) and not k_last:
            return after, False
        beside = before[len(before.rstrip("".join(own))) :]
        if beside and not after:
            return beside, True
    # There are none, or the operand must be copied anyway and can take any order.
    return "".join(label for label in order if label in own), True
