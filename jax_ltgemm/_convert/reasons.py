"""Why `convert` treated a product as it did. A reason travels to `explain` as a name scope."""

import contextlib
import enum
import math
import re
from typing import Any

import jax
from jax.interpreters import mlir

from jax_ltgemm._backends.record import Record
from jax_ltgemm._core.dtypes import RESULT_TYPES


class Reason(enum.Enum):
    NO_WEIGHT = "neither operand is a weight"
    TWO_WEIGHTS = "both operands are weights"
    NOT_PICKED = "`where` did not pick it"
    SMALL = "the recipe spares products with n or k below 512"
    OUTPUT_HEAD = "the recipe spares the output head"
    ROUTER = "the recipe spares products that feed a softmax or a choice, as a router does"
    ADAPTER = "the recipe spares low-rank adapters"
    CACHE = "the recipe spares attention's cached values"
    COTANGENT = "its input is a cotangent, so each row gets a scale of its own"
    OTHER_FORMAT = (
        "it runs without the recipe, as the weight is not stored with the recipe's scales"
    )
    CUT_GROUPS = "it runs without the recipe, as its weight is frozen and had to be dequantised"
    AS_FAST = "with no recipe XLA is as fast, and can fuse its neighbours"
    OPTIONS = "this library has no product of these types, axes or precision"
    OWN_RULE = "it is in the function's own derivative rule"
    NOT_ENTERED = "it is inside a construct that convert cannot enter"
    LOGITS_NEEDED = "its loss is not fused, as the logits are also used elsewhere"
    LOSS_ELSEWHERE = (
        "no loss is fused, as the logits leave or enter a loop, branch, checkpoint or call"
    )
    LOSS_HAS_A_RULE = "its loss is not fused, as that has a derivative rule of its own"
    GRADIENT_INSIDE = "its loss is not fused, as it is differentiated already: convert it first"
    OTHER_LOGITS = (
        "its softmax is not fused, as it is not over the last axis, or the logits get more than a "
        "scale, a bias and then a soft cap"
    )
    UNKNOWN_LOSS = "its softmax is not fused, as it is no cross-entropy with a label for each token"
    SMOOTHED_CAP = "its loss is not fused, as smoothing under a soft cap would be slower"
    HEAD_HAS_A_RECIPE = "its loss is not fused, as `where` gave it the recipe"
    HEAD_AS_FAST = (
        "its loss is not fused, as XLA is as fast for a head of this size and type on this GPU"
    )


_NAMES = "|".join(reason.name.lower() for reason in Reason)
_LEFT, _NOTED = re.compile(rf"/?left_in_xla_({_NAMES})(\.T)?"), re.compile(rf"/?noted_({_NAMES})")
# The lowered products, and the attribute of each that lists its axes.
_DIMENSIONS = {
    "stablehlo.dot_general": "dot_dimension_numbers",
    "chlo.ragged_dot": "ragged_dot_dimension_numbers",
}


def left_alone(reason: Reason, weight_is_lhs: bool = False) -> Any:
    """The scope around products that stay in XLA."""
    return jax.named_scope(f"left_in_xla_{reason.name.lower()}{'.T' if weight_is_lhs else ''}")


def noted(*reasons: Reason | None) -> Any:
    """The scope around a product that does not get the recipe as given, or is not fused."""
    names = "/".join(f"noted_{reason.name.lower()}" for reason in reasons if reason)
    return jax.named_scope(names) if names else contextlib.nullcontext()


def notes_in(name_stack: str) -> list[str]:
    return [Reason[name.upper()].value for name in dict.fromkeys(_NOTED.findall(name_stack))]


def within_left_alone(name_stack: str) -> str:
    """The names after the innermost `left_alone`."""
    return _LEFT.split(name_stack)[-1]


def without_scopes(name_stack: str) -> str:
    return _NOTED.sub("", _LEFT.sub("", name_stack))


def describe(op: Any, name_stack: str) -> Record | None:
    """The record of a lowered operation, if it is a product that was `left_alone`."""
    attribute, scopes = _DIMENSIONS.get(op.operation.name), _LEFT.findall(name_stack)
    if not (attribute and scopes):
        return None
    name, weight_is_lhs = scopes[-1]
    axes = dict(re.findall(r"(\w+)_dimensions = \[(.*?)\]", str(op.attributes[attribute])))
    lhs, rhs = (x.type for x in op.operands[:2])

    def size(operand: Any, kind: str) -> int:
        return math.prod(operand.shape[int(x)] for x in re.findall(r"\d+", axes.get(kind, "")))

    batch, k = size(lhs, "lhs_batching"), size(lhs, "lhs_contracting")
    m = math.prod(lhs.shape) // max(batch * k, 1)
    n = math.prod(rhs.shape) // max(batch * k * size(rhs, "rhs_group"), 1)
    if weight_is_lhs:
        m, n, lhs, rhs = n, m, rhs, lhs
    dtypes = tuple(_type_name(x.element_type) for x in (lhs, rhs, op.result.type))
    notes = f"left alone: {Reason[name.upper()].value}", *notes_in(name_stack)
    return Record(m, n, k, batch, dtypes, "xla", reason="; ".join(notes))


def _type_name(element_type: Any) -> str:
    """NumPy's name for one of MLIR's types."""
    names = (x.name for x in RESULT_TYPES if mlir.dtype_to_ir_type(x) == element_type)
    return next(names, str(element_type))
