"""Why a product stays in XLA. The reason travels to `explain` as a name scope around it."""

import enum
import re
from typing import Any

import jax


class Reason(enum.Enum):
    NO_WEIGHT = "neither operand is a weight"
    TWO_WEIGHTS = "both operands are weights"
    NOT_PICKED = "`where` did not pick it"
    SMALL = "the recipe spares products with n or k below 512"
    OUTPUT_HEAD = "the recipe spares the output head"
    AS_FAST = "with no recipe XLA is as fast, and can fuse its neighbours"
    OPTIONS = "this library has no product of these types, axes or precision"
    OWN_RULE = "it is in the function's own derivative rule"
    NOT_ENTERED = "it is inside a construct that convert cannot enter"


_SCOPE = re.compile(r"/?left_in_xla_([a-z_]+)(\.T)?")


def scope(reason: Reason, weight_is_lhs: bool = False) -> Any:
    return jax.named_scope(f"left_in_xla_{reason.name.lower()}{'.T' if weight_is_lhs else ''}")


def read(name_stack: str) -> tuple[Reason, bool, str] | None:
    """The arguments of the innermost `scope` in a name stack, and the stack without any."""
    if not (found := _SCOPE.findall(name_stack)):
        return None
    name, suffix = found[-1]
    return Reason[name.upper()], bool(suffix), _SCOPE.sub("", name_stack)
