"""What a value that follows an output head can mean."""

import dataclasses
import enum
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from jax import lax

from jax_ltgemm._convert.graph import Node, Value


@dataclasses.dataclass(frozen=True)
class Logits:
    """How the logits come from the head's product. Reshapes and casts are not recorded.

    Attributes:
        axis: That of the classes, counted from the end.
        moves: The transposes and slices.
        steps: Each is `"mul"`, `"div"` or `"add"`, with a number, a scalar or a vector of biases.
        cap: The logits are `cap * tanh` of all that.
        mask: A condition for each token. Where it is false, all the token's logits are 0.
    """

    axis: int
    moves: tuple[Node, ...] = ()
    steps: tuple[tuple[str, Value | float], ...] = ()
    cap: float | None = None
    mask: Value | None = None


class ByToken(NamedTuple):
    """Something for each token: the last entry along the last axis of a value of this shape."""

    value: Value
    shape: tuple[int, ...]


class Labels(NamedTuple):
    """The mode says what a label out of range picks. That of one-hot labels is to fill."""

    array: ByToken
    mode: lax.GatherScatterMode = lax.GatherScatterMode.FILL_OR_DROP


class Term(enum.Enum):
    """What a form is made of. A `Value` is a term too: any shift of the logits, such as their max.

    The shifts must cancel, and so must the logits themselves.
    """

    LOGITS = enum.auto()
    LOGSUMEXP = enum.auto()
    SUM = enum.auto()  # Of a token's logits.
    PICKED_LOGIT = enum.auto()  # This and the next are 0 at other classes, and without a label.
    PICKED_LOGSUMEXP = enum.auto()
    NO_LABEL = enum.auto()  # 1 for a token whose label is out of range.


@dataclasses.dataclass(frozen=True)
class Form:
    """A sum of terms with constant coefficients, for each token or for each token and class.

    Attributes:
        is_exponential: The value is `exp` of that sum.
        summed: The sum was itself summed over some axes of the tokens: their shape, and those axes.
        weights: Factors with an entry for each token, before that sum. A condition selects.
        is_partial: It says nothing of the tokens that the logits' mask leaves out.
    """

    logits: Logits
    terms: Mapping[Term | Value, float]
    by_class: bool
    labels: Labels | None = None
    is_exponential: bool = False
    summed: tuple[tuple[int, ...], tuple[int, ...]] | None = None
    weights: tuple[Value, ...] = ()
    is_partial: bool = False

    @property
    def is_logits(self) -> bool:
        return self.terms == {Term.LOGITS: 1} and not (self.is_exponential or self.weights)

    @property
    def has_shifts(self) -> bool:
        return any(isinstance(term, Value) for term in self.terms)

    @property
    def has_logsumexp(self) -> bool:
        return bool(self.of(Term.LOGSUMEXP) or self.of(Term.PICKED_LOGSUMEXP))

    @property
    def is_shift(self) -> bool:
        return not any(isinstance(term, Term) for term in self.terms) and bool(self.terms)

    @property
    def is_computable(self) -> bool:
        """Whether the fused head can give it."""
        return not (self.by_class or self.is_exponential or self.has_shifts or self.is_partial)

    @property
    def is_a_multiple_of_the_loss(self) -> bool:
        """Whether it has `logsumexp` only as `logsumexp - picked`, unlike smoothing or a z-loss."""
        total = self.of(Term.LOGSUMEXP) + self.of(Term.PICKED_LOGSUMEXP)
        return math.isclose(total, -self.of(Term.PICKED_LOGIT), rel_tol=1e-12)

    def of(self, term: Term) -> float:
        return self.terms.get(term, 0.0)

    def but(self, **changes: Any) -> "Form":
        return dataclasses.replace(self, **changes)

    def with_logits(self, **changes: Any) -> "Form":
        return self.but(logits=dataclasses.replace(self.logits, **changes))

    def shift(self, value: Value) -> "Form":
        """The form of a value that is computed from this one, and matters only if it stays."""
        return Form(self.logits, {value: 1}, by_class=False, is_partial=self.is_partial)

    def only_where(self, mask: Value) -> "Form | None":
        """The form of a value that equals this one at the tokens that the mask keeps."""
        is_compatible = self.logits.mask in (None, mask)
        return self.with_logits(mask=mask).but(is_partial=True) if is_compatible else None

    def times(self, factor: float) -> "Form":
        return self.but(terms={term: x * factor for term, x in self.terms.items() if factor})

    def plus(self, other: "Form") -> "Form | None":
        """There is no sum if the two have other logits or labels."""
        if self.logits.mask and not other.logits.mask:
            masked = other.only_where(self.logits.mask)
            return masked and self.plus(masked)
        if self.logits != other.logits or len({self.labels, other.labels} - {None}) > 1:
            return None
        keys = self.terms.keys() | other.terms.keys()
        sums = {x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in keys}
        return self.but(
            terms={term: x for term, x in sums.items() if x != 0},
            by_class=self.by_class or other.by_class,
            labels=self.labels or other.labels,
            is_partial=self.is_partial or other.is_partial,
        )

    def at_label(self, labels: Labels, keeps_shifts: bool) -> "Form | None":
        """Makes it 0 at the other classes. A shift has no such form, unless a label is certain."""
        has_others = bool(self.labels) or Term.SUM in self.terms
        if has_others or (self.has_shifts and not keeps_shifts):
            return None
        picked: dict[Term | Value, Term] = {
            Term.LOGITS: Term.PICKED_LOGIT,
            Term.LOGSUMEXP: Term.PICKED_LOGSUMEXP,
        }
        return self.but(terms={picked.get(x, x): y for x, y in self.terms.items()}, labels=labels)

    def summed_over_classes(self, count: int) -> "Form | None":
        if self.is_exponential and (self.of(Term.LOGITS) != 1 or self.labels):
            return None
        if self.is_exponential:
            change = self.but(terms={Term.LOGITS: -1, Term.LOGSUMEXP: 1})
            total = self.plus(change)
            return total and total.but(by_class=False)
        once = Term.LOGITS, Term.PICKED_LOGIT, Term.PICKED_LOGSUMEXP
        if Term.SUM in self.terms or Term.NO_LABEL in self.terms:
            return None
        terms = {
            Term.SUM if term is Term.LOGITS else term: x if term in once else x * count
            for term, x in self.terms.items()
        }
        return self.but(terms=terms, by_class=False)
