"""What is known of the values that a loss takes besides logits: constants and one-hot labels."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._convert import constructs
from jax_ltgemm._convert.equations import PRODUCTS
from jax_ltgemm._convert.graph import Node, Value, before_broadcasts
from jax_ltgemm._convert.loss.forms import ByToken, Labels

# These change no value, but for a rounding.
IDENTITIES = ("convert_element_type", "copy", "sharding_constraint", "reshard", "pvary")
RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")

_MOST_STEPS, _MOST_ELEMENTS = 24, 2**22
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys((*IDENTITIES, "stop_gradient"), np.asarray),
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide},
    **{"neg": np.negative, "sqrt": np.sqrt, "max": np.maximum, "min": np.minimum},
    **{"lt": np.less, "gt": np.greater, "eq": np.equal, "ne": np.not_equal},
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}


class OneHot(NamedTuple):
    """An array with one value at each token's label, and another at the other classes."""

    labels: Labels
    on: np.ndarray
    off: np.ndarray


def is_transparent(node: Node) -> bool:
    """Whether the node means no more than its body, which has no work for the other passes."""
    if not node.bodies or node.eqn.effects:
        return False
    if any(x.is_ours or x.name in PRODUCTS for x in node.bodies[0].walk()):
        return False
    if node.name == "jit":
        return constructs.is_plain_jit(node.eqn)
    # The rule of optax's `safe_softmax_cross_entropy` is the true derivative. Others may not be.
    author = constructs.opened(node.bodies[0].program)[0].debug_info.func_src_info
    is_from_optax = author.startswith("weighted_logsoftmax at ") and "optax" in author
    return node.name == "custom_jvp_call" and is_from_optax


def reshapes(node: Node) -> bool:
    """Whether the node keeps its operand's elements in their order."""
    is_plain = node.name in RESHAPES and node.eqn.params.get("dimensions", ()) in (None, ())
    same_size = node.name in RESHAPES and node.operands[0].aval.size == node.results[0].aval.size
    return same_size and (is_plain or node.name == "squeeze")


class Inputs:
    """Reads the values of one program as if its transparent calls were inlined."""

    def __init__(self) -> None:
        self._given: dict[Value, Value] = {}  # For the input of a body, the call's operand.
        self._known: dict[Value, np.ndarray | OneHot | None] = {}
        self.is_transparent = functools.cache(is_transparent)

    def enter(self, call: Node) -> None:
        self._given.update(zip(call.bodies[0].inputs, call.operands, strict=True))

    def outside(self, value: Value) -> Value:
        """The same value, before it was passed into any calls."""
        while value in self._given:
            value = self._given[value]
        return value

    def made(self, value: Value) -> Value:
        """The same value, where it was made."""
        while (node := (value := self.outside(value)).producer) and self.is_transparent(node):
            self.enter(node)
            (value,) = value.sources
        return value

    def number(self, value: Value) -> float | None:
        """Its value, if that is the same constant everywhere."""
        known = self.known(value)
        return float(known.item()) if isinstance(known, np.ndarray) and known.size == 1 else None

    def known(self, value: Value, steps: int = _MOST_STEPS) -> np.ndarray | OneHot | None:
        """A constant has a length of 1 along the axes over which it was broadcast."""
        value = self.made(value)
        if value not in self._known and steps:
            self._known[value] = self._evaluate(value, steps - 1)
        return self._known.get(value)

    def by_token(self, value: Value, shape: tuple[int, ...]) -> ByToken | None:
        """The value, if it is the same for all classes when it is broadcast to this shape."""
        _, axes = before_broadcasts(self.made(value))
        is_by_class = value.aval.ndim - 1 in axes
        return None if is_by_class or not value.aval.ndim else ByToken(self.outside(value), shape)

    def of_tokens(
        self, value: Value, shape: tuple[int, ...], by_class: bool = True
    ) -> Value | None:
        """What the value repeats for all classes, if that has an entry for each token, in order.

        With `by_class` the shape ends with the classes. Two copies of a mask give the same value.
        """
        if by_class and not self.by_token(value, shape):
            return None
        while node := (value := self.made(value)).producer:
            keeps_all = node.name == "reduce_or" and node.operands[0].aval.size == value.aval.size
            if not (keeps_all or reshapes(node) or node.name in ("broadcast_in_dim", "pvary")):
                break
            value = node.operands[0]
        return value if value.aval.size == math.prod(shape[:-1] if by_class else shape) else None

    def _evaluate(self, value: Value, steps: int) -> np.ndarray | OneHot | None:
        node, shape = value.producer, getattr(value.aval, "shape", None)
        if shape is None or not all(isinstance(length, int) for length in shape):
            return None
        if not node:
            is_readable = value.written is not None
            is_plain = not jnp.issubdtype(value.aval.dtype, jax.dtypes.extended)
            is_small = value.aval.size <= _MOST_ELEMENTS
            return np.asarray(value.written) if is_readable and is_plain and is_small else None
        if node.name == "iota":
            axis = node.eqn.params["dimension"]
            lengths = [length if i == axis else 1 for i, length in enumerate(shape)]
            return np.arange(shape[axis]).astype(value.aval.dtype).reshape(lengths)
        if node.name not in (*_ELEMENTWISE, *RESHAPES):
            return None
        operands = [self.known(x, steps) for x in node.operands]
        if node.name == "eq" and (one_hot := self._one_hot(node, operands)):
            return one_hot
        if any(x is None for x in operands):
            return None
        return _moved(node, operands[0]) if node.name in RESHAPES else _combined(node, operands)

    def _one_hot(self, equals: Node, operands: list[Any]) -> OneHot | None:
        shape = equals.results[0].aval.shape
        for classes, labels in zip(operands, equals.operands[::-1], strict=True):
            is_a_row = isinstance(classes, np.ndarray) and shape and classes.size == shape[-1] > 1
            counts_up = is_a_row and classes.shape[-1] > 1 and (classes == range(shape[-1])).all()
            if counts_up and (array := self.by_token(labels, shape)):
                return OneHot(Labels(array), np.asarray(True), np.asarray(False))
        return None


def _moved(node: Node, known: Any) -> np.ndarray | OneHot | None:
    before, after = node.operands[0].aval.shape, node.results[0].aval.shape
    if isinstance(known, OneHot):
        return known if reshapes(node) and before[-1:] == after[-1:] else None
    if known.size == 1:
        return known.reshape(())
    if node.name == "broadcast_in_dim":
        lengths = dict(zip(node.eqn.params["broadcast_dimensions"], known.shape, strict=True))
        return known.reshape([lengths.get(axis, 1) for axis in range(len(after))])
    return known.reshape(after) if known.shape == before and reshapes(node) else None


def _combined(node: Node, operands: list[Any]) -> np.ndarray | OneHot | None:
    result = node.results[0].aval

    def apply(*arrays: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(_ELEMENTWISE[node.name](*arrays)).astype(result.dtype)

    constants = [x for x in operands if not isinstance(x, OneHot)]
    size = np.prod(np.broadcast_shapes(*(x.shape for x in constants)))
    pairs = [(x, y) for x, y in zip(operands, node.operands, strict=True) if isinstance(x, OneHot)]
    if not pairs:
        return apply(*operands) if size <= _MOST_ELEMENTS else None
    labels = pairs[0][0].labels
    if size != 1 or any(x.labels != labels or y.aval.shape != result.shape for x, y in pairs):
        return None
    sides = ([getattr(x, side, x).reshape(()) for x in operands] for side in ("on", "off"))
    return OneHot(labels, *(apply(*arrays) for arrays in sides))
