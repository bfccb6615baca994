"""Works out the form of each value that follows an output head, one node at a time."""

import enum
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax

from jax_ltgemm._convert.equations import FLOATS
from jax_ltgemm._convert.graph import Node, Value, before_broadcasts
from jax_ltgemm._convert.loss.forms import ByToken, Form, Labels, Logits, Term
from jax_ltgemm._convert.loss.inputs import IDENTITIES, RESHAPES, Inputs, OneHot, reshapes
from jax_ltgemm._core.dtypes import F64

# What a log-sum-exp does to the largest logit before it subtracts that.
_ON_SHIFTS = ("max", "is_finite", "select_n", "stop_gradient")
_ON_WEIGHTED = ("mul", "div", "neg", "reduce_sum", *RESHAPES)


class Formless(enum.Enum):
    FROM_FORMS = enum.auto()  # It can be computed from the fused head's results.
    FROM_LOGITS = enum.auto()  # It needs the logits.


Meaning = Form | Formless


class Reader:
    """A value that does not depend on the head has no meaning."""

    def __init__(self, product: Value, axis: int) -> None:
        self.inputs, self._dtype = Inputs(), product.aval.dtype
        self._classes = product.aval.shape[axis]
        self.meanings: dict[Value, Meaning] = {product: Form(Logits(axis), {Term.LOGITS: 1}, True)}

    def meaning(self, value: Value) -> Meaning | None:
        return self.meanings.get(self.inputs.outside(value))

    def needs_logits(self, value: Value) -> bool:
        meaning = self.meaning(value)
        is_form = isinstance(meaning, Form)
        return not meaning.is_computable if is_form else meaning is Formless.FROM_LOGITS  # type: ignore[union-attr]

    def read(self, node: Node) -> None:
        """Gives the node's results their meanings. Nodes must come in the program's order."""
        if not any(map(self.meaning, node.operands)):
            return
        if self.inputs.is_transparent(node):
            self.inputs.enter(node)
            for inner in node.bodies[0].nodes:
                self.read(inner)
            found = {x: self.meaning(x.sources[0]) for x in node.results}
            self.meanings |= {x: meaning for x, meaning in found.items() if meaning}
            return
        needs_logits = any(map(self.needs_logits, node.operands))
        formless = Formless.FROM_LOGITS if needs_logits else Formless.FROM_FORMS
        self.meanings |= dict.fromkeys(node.results, self._form(node) or formless)

    def _form(self, node: Node) -> Form | None:
        meanings = list(map(self.meaning, node.operands))
        forms = [x for x in meanings if isinstance(x, Form) and not x.summed]
        if len(node.results) != 1 or len(forms) != len(list(filter(None, meanings))):
            return None
        form, result = forms[0], node.results[0]
        operand = node.operands[meanings.index(form)]
        if not all(isinstance(length, int) for length in (*operand.aval.shape, *result.aval.shape)):
            return None
        if node.name in IDENTITIES:
            is_real = result.aval.dtype in FLOATS and (
                result.aval.dtype != F64 or self._dtype == F64
            )
            return form if is_real else None
        if any(x.weights for x in forms) and node.name not in _ON_WEIGHTED:
            return None
        if form.is_logits and (logits := self._other_logits(node, form, operand)):
            return logits
        if form.logits.axis != -1:
            return None
        if reshapes(node):
            keeps_classes = result.aval.shape[-1:] == operand.aval.shape[-1:]
            return form if keeps_classes or not form.by_class else None
        if node.name == "slice":
            return _sliced(node, form)
        if node.name in ("reduce_max", "reduce_sum"):
            return _reduced(node, form)
        if node.name == "gather":
            return self._gathered(node, form) if operand is node.operands[0] else None
        pairs = ((x, y) for x, y in zip(meanings, node.operands, strict=True) if x)
        if not all(_fits(x, y, result, any(z.by_class for z in forms)) for x, y in pairs):
            return None
        if node.name in _ON_SHIFTS and all(x.is_shift for x in forms):
            return form.shift(result)
        if selected := self._selected(node, meanings):
            return selected
        if any(x.is_exponential for x in forms):
            return _of_exponentials(node, meanings)
        return self._arithmetic(node, form, meanings)

    def _other_logits(self, node: Node, form: Form, operand: Value) -> Form | None:
        """The node's result, if it is the logits of a head with another scale, bias or cap."""
        logits, others = form.logits, [x for x in node.operands if not self.meaning(x)]
        if logits.mask or node.results[0].aval.size > operand.aval.size:
            return None
        if node.name == "transpose":
            order = node.eqn.params["permutation"]
            axis = order.index(len(order) + logits.axis) - len(order)
            return form.with_logits(moves=(*logits.moves, node), axis=axis)
        if node.name == "slice":
            return (
                form.with_logits(moves=(*logits.moves, node)) if node.results[0].aval.size else None
            )
        if node.name == "tanh":
            return None if logits.cap else form.with_logits(cap=1.0)
        if node.name == "select_n" and len(others) == 2 and operand is node.operands[2]:
            mask = self.inputs.of_tokens(others[0], operand.aval.shape)
            is_masked = mask and logits.axis == -1 and self.inputs.number(others[1]) == 0
            return form.with_logits(mask=mask) if is_masked else None
        is_first = operand is node.operands[0]
        is_affine = node.name in ("mul", "add") or (node.name == "div" and is_first)
        if not is_affine or len(others) != 1:
            return None
        number = self.inputs.number(others[0])
        if logits.cap:
            is_cap = node.name == "mul" and number and 0 < number < math.inf
            return form.with_logits(cap=logits.cap * number) if is_cap else None  # type: ignore[operator]
        source, axes = before_broadcasts(self.inputs.outside(others[0]))
        is_whole = operand.aval.shape[logits.axis] == self._classes
        is_bias = node.name == "add" and axes == [operand.aval.ndim + logits.axis] and is_whole
        if axes and not is_bias:
            return None
        step = node.name, self.inputs.outside(source) if number is None else number
        return form.with_logits(steps=(*logits.steps, step))

    def _selected(self, node: Node, meanings: Sequence[Any]) -> Form | None:
        """The form of `where(mask, form, other)` for a mask of tokens, as in optax's `where=`."""
        match node.name, *meanings:
            case "select_n", None, None, Form(is_computable=False) as form:
                condition, other, operand = node.operands
            case _:
                return None
        mask = self.inputs.of_tokens(condition, operand.aval.shape, form.by_class)
        partial = form.only_where(mask) if mask and condition.aval.dtype == bool else None
        if partial and self.inputs.number(other) == 0 and not form.is_exponential:
            return partial.but(weights=(mask,), is_partial=False)
        return partial

    def _times(self, node: Node, form: Form, factor: Value) -> Form | None:
        """Multiplies by one-hot labels, by a weight for each token, or by a product of those."""
        if isinstance(targets := self.inputs.known(factor), OneHot):
            return _at_labels(node, form, targets)
        if weights := self.inputs.of_tokens(factor, node.results[0].aval.shape):
            return form.but(weights=(*form.weights, weights))
        product = self.inputs.made(factor).producer
        if not product or product.name != "mul" or factor.aval.shape != node.results[0].aval.shape:
            return None
        first = self._times(product, form, product.operands[0])
        return first and self._times(product, first, product.operands[1])

    def _arithmetic(self, node: Node, form: Form, meanings: Sequence[Any]) -> Form | None:
        """`form` is the first among the meanings."""
        known = [
            None if x else self.inputs.known(y)
            for x, y in zip(meanings, node.operands, strict=True)
        ]
        match node.name, *(x or y for x, y in zip(meanings, map(_as_factor, known), strict=True)):
            case "exp", Form(by_class=True):
                return form.but(is_exponential=True)
            case "neg", _:
                return form.times(-1)
            case "add" | "sub", Form(), Form() as other:
                return form.plus(other.times(1 if node.name == "add" else -1))
            case ("mul", Form(), float(factor)) | ("mul", float(factor), Form()):
                return form.times(factor)
            case "div", Form(), float(divisor) if divisor:
                return form.times(1 / divisor)
            case "mul", _, _ if form.by_class and None in meanings:
                return self._times(node, form, node.operands[meanings.index(None)])
            case "select_n", OneHot() as targets, 0.0, Form():
                return _at_labels(node, form, targets)
        return None

    def _gathered(self, node: Node, form: Form) -> Form | None:
        operand, indices = node.operands
        params, size = node.eqn.params, node.results[0].aval.size
        if not form.by_class:  # This is how `take` removes an axis of length 1.
            takes_all = size == operand.aval.size == math.prod(params["slice_sizes"])
            return form if takes_all and self.inputs.number(indices) == 0 else None
        if (
            self.meaning(indices)
            or set(params["slice_sizes"]) != {1}
            or not self._picks_one_each(node)
        ):
            return None
        labels = Labels(ByToken(self.inputs.outside(indices), indices.aval.shape), params["mode"])
        fill = (
            float(params["fill_value"])
            if labels.mode == lax.GatherScatterMode.FILL_OR_DROP
            else None
        )
        is_certain = fill is None or math.isnan(fill)
        picked = form.at_label(labels, keeps_shifts=is_certain)
        if not picked or (form.is_exponential and not is_certain):
            return None
        terms = {**picked.terms, Term.NO_LABEL: fill} if fill else picked.terms
        return picked.but(terms=terms, by_class=False)

    def _picks_one_each(self, gather: Node) -> bool:
        """Whether its indices end with a class, and go through all the tokens in their order."""
        numbers, (operand, indices) = gather.eqn.params["dimension_numbers"], gather.operands
        (*tokens, _), (*indexed, last) = operand.aval.shape, numbers.start_index_map or [None]
        places = indices.aval.shape[:-1]
        if last != len(tokens) or math.prod(places) != math.prod(tokens):
            return False
        grid, batched = np.indices(places, sparse=True), numbers.start_indices_batching_dims
        along = {x: grid[y] for x, y in zip(numbers.operand_batching_dims, batched, strict=True)}
        if indexed:
            joined = self.inputs.made(indices).producer
            if (
                not joined
                or joined.name != "concatenate"
                or len(joined.operands) != len(indexed) + 1
            ):
                return False
            for axis, column in zip(indexed, joined.operands, strict=False):
                known = self.inputs.known(column)
                if not isinstance(known, np.ndarray) or column.aval.shape != (*places, 1):
                    return False
                along[axis] = np.broadcast_to(known, column.aval.shape)[..., 0]
        wanted = [x.reshape(places) for x in np.indices(tokens)]
        return all((along.get(axis, 0) == x).all() for axis, x in enumerate(wanted))


def _as_factor(known: np.ndarray | OneHot | None) -> float | OneHot | None:
    if isinstance(known, np.ndarray):
        return float(known.item()) if known.size == 1 and np.isfinite(known).all() else None
    return known


def _fits(form: Any, operand: Value, result: Value, by_class: bool) -> bool:
    """Whether an elementwise node keeps the operand's tokens where they are."""
    shape = result.aval.shape
    return bool(
        operand.aval.shape == ((*shape[:-1], 1) if by_class and not form.by_class else shape)
    )


def _sliced(node: Node, form: Form) -> Form | None:
    """Some tokens' log-probabilities are those of their logits."""
    before, after = node.operands[0].aval, node.results[0].aval
    has_more_by_token = form.labels or form.logits.mask or form.has_shifts
    if not form.by_class or has_more_by_token or before.shape[-1] != after.shape[-1]:
        return None
    return form.with_logits(moves=(*form.logits.moves, node)) if after.size else None


def _reduced(node: Node, form: Form) -> Form | None:
    (*tokens, classes), axes = node.operands[0].aval.shape or [1], sorted(node.eqn.params["axes"])
    if not form.by_class or axes[-1:] != [len(tokens)]:
        return None
    if node.name == "reduce_max":
        return form.shift(node.results[0]) if len(axes) == 1 else None
    total = form.summed_over_classes(classes)
    if not total or len(axes) == 1:
        return total
    return total.but(summed=(tuple(tokens), tuple(axes[:-1]))) if total.is_computable else None


def _of_exponentials(node: Node, meanings: Sequence[Any]) -> Form | None:
    match node.name, *meanings:
        case "abs", Form() as form:
            return form
        case "log", Form() as form:
            return form.but(is_exponential=False)
        case "div", Form(is_exponential=True) as above, Form(is_exponential=True) as below:
            return above.plus(below.times(-1))
    return None


def _at_labels(node: Node, form: Form, targets: OneHot) -> Form | None:
    """Multiplies by `on` at each token's label, and by `off` at the other classes."""
    labels, on, off = targets.labels, float(targets.on), float(targets.off)
    has_all_tokens = math.prod(labels.array.shape) == node.results[0].aval.size
    if not has_all_tokens or not form.by_class or form.labels not in (None, labels):
        return None
    picked = {Term.PICKED_LOGIT, Term.PICKED_LOGSUMEXP}
    at_label = form.but(terms={x: y for x, y in form.terms.items() if x in picked})
    elsewhere = form.but(
        terms={x: y for x, y in form.terms.items() if x not in picked}, labels=None
    )
    more = elsewhere.at_label(labels, keeps_shifts=False)
    total = more and more.times(on - off).plus(elsewhere.times(off))
    return total and total.plus(at_label.times(on))
