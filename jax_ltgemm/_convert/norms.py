"""Recognises an RMSNorm along the last axis, however it is spelled:

    x * rsqrt(mean(x**2) + epsilon) * (gain + offset)

The factors may come in any order, with casts between them, and in a `jit` of their own.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax_ltgemm._convert import constructs
from jax_ltgemm._convert.graph import Node, Value
from jax_ltgemm._core.dtypes import F32, SIXTEEN_BIT
from jax_ltgemm._core.shapes import Shape

_POWERS = {"rsqrt": -0.5, "sqrt": 0.5, "square": 2}
_DEEPEST_PRODUCT = 2  # It has three factors.
_FLOATS = F32, *SIXTEEN_BIT


class RmsNorm(NamedTuple):
    """`x` and `gain` are values of the program that has the norm's result."""

    x: Value
    gain: Value | None
    epsilon: float
    offset: float


def find_norm(normed: Value) -> RmsNorm | None:
    """The norm that gives this value, if its input has the same type."""
    try:
        return _Reader(normed).read() if normed.producer and normed.aval.shape else None
    except _NoNorm:
        return None


class _NoNorm(Exception):
    pass


class _Reader:
    def __init__(self, normed: Value) -> None:
        assert normed.producer
        self._parent, self._dtype = normed.producer.parent, normed.aval.dtype
        self._entered = set[Value]()  # The inputs of each `jit` that has been looked into.
        self._product = self._before_reshapes(normed, lambda x: x[-1:] == normed.aval.shape[-1:])
        self._shape: Shape = self._product.aval.shape

    def read(self) -> RmsNorm:
        # `x` may be a product itself. So we first find it under the root, which says where to stop.
        levels = (self._factors(self._product, i + 1) for i in range(_DEEPEST_PRODUCT))
        root = next((x for factors in levels for x, power in factors if power == -0.5), None)
        x, epsilon = self._read_variance(root)
        factors = self._factors(self._product, _DEEPEST_PRODUCT, x)
        others = [each for each in factors if each not in ((x, 1), (root, -0.5))]
        if len(factors) - len(others) != 2 or (x, 1) not in factors or len(others) > 1:
            raise _NoNorm
        gain, offset = self._read_gain(*others[0]) if others else (None, 0.0)
        if (x.aval.shape, x.aval.dtype) != (self._shape, self._dtype):
            raise _NoNorm
        return RmsNorm(self._own(x), gain and self._own(gain), epsilon, offset)

    def _factors(
        self, value: Value, depth: int, x: Value | None = None
    ) -> list[tuple[Value, float]]:
        """Each factor of a product, with its exponent."""
        if x is self._before_widening(value):
            return [(x, 1)]
        base, power = self._as_power(value)
        node = self._producer(value)
        if power == 1 and depth and node and node.name == "mul":
            return [each for y in node.operands for each in self._factors(y, depth - 1, x)]
        if power == 1 and depth and node and node.name == "div":
            base, power = self._as_power(node.operands[1])
            return [*self._factors(node.operands[0], depth - 1, x), (base, -power)]
        return [(base, power)]

    def _as_power(self, value: Value) -> tuple[Value, float]:
        """A base and an exponent, which are exact where the base is not negative."""
        node = self._producer(self._before_reshapes(value, self._is_of_rows))
        name, operands = (node.name, node.operands) if node else ("", [])
        exponent = _POWERS.get(name)
        if node and name == "integer_pow":
            exponent = node.eqn.params["y"]
        elif name == "pow":
            exponent = self._number(operands[1])
        elif name == "div" and self._number(operands[0]) == 1:
            exponent, operands = -1, operands[1:]
        if exponent is None or exponent == 2:
            return value, 1
        base, power = self._as_power(operands[0])
        return base, power * exponent

    def _read_variance(self, value: Value | None) -> tuple[Value, float]:
        """`x` and epsilon in `mean(x**2) + epsilon`."""
        if value is None:
            raise _NoNorm
        mean, epsilon = self._with_number("add", value) or (value, 0.0)
        divided, multiplied = (self._with_number(name, mean) for name in ("div", "mul"))
        if divided and divided[1] == self._shape[-1]:
            total = divided[0]
        elif multiplied and math.isclose(multiplied[1] * self._shape[-1], 1, rel_tol=1e-6):
            total = multiplied[0]
        else:
            raise _NoNorm
        node = self._producer(self._before_reshapes(total, self._is_of_rows))
        if not node or node.name != "reduce_sum" or not epsilon >= 0:
            raise _NoNorm
        if tuple(node.eqn.params["axes"]) != (len(self._shape) - 1,):
            raise _NoNorm
        return self._read_square(self._producer(node.operands[0])), epsilon

    def _read_square(self, node: Node | None) -> Value:
        if node:
            x, *others = map(self._before_widening, node.operands)
            exponent = self._number(others[0]) if node.name == "pow" else node.eqn.params.get("y")
            is_power = node.name in ("pow", "integer_pow") and exponent == 2
            if is_power or node.name == "square" or (node.name == "mul" and others == [x]):
                return x
        raise _NoNorm

    def _read_gain(self, value: Value, power: float) -> tuple[Value, float]:
        if (
            power != 1
            or value.aval.shape[-1:] != (value.aval.size,)
            or value.aval.size != self._shape[-1]
        ):
            raise _NoNorm
        inner = self._before_reshapes(value, lambda shape: True)
        gain, offset = self._with_number("add", inner) or (inner, 0.0)
        gain = self._before_casts(self._before_reshapes(gain, lambda shape: True))
        if gain.aval.size != value.aval.size or gain.aval.dtype not in _FLOATS:
            raise _NoNorm
        return gain, offset

    def _is_of_rows(self, shape: Shape) -> bool:
        return shape in (self._shape[:-1], (*self._shape[:-1], 1))

    def _own(self, value: Value) -> Value:
        is_inner = (
            value.producer.parent is not self._parent
            if value.producer
            else value.constant is not None and self._entered
        )
        if is_inner:
            raise _NoNorm
        return value

    # ---- Steps towards the program's inputs.

    def _outside(self, value: Value) -> Value:
        return self._outside(value.sources[0]) if value in self._entered else value

    def _before_casts(self, value: Value) -> Value:
        value = self._outside(value)
        node = value.producer
        is_cast = (
            node and node.name == "convert_element_type" and value.aval.dtype in (F32, self._dtype)
        )
        if node and is_cast and node.operands[0].aval.dtype in _FLOATS:
            return self._before_casts(node.operands[0])
        return value

    def _before_widening(self, value: Value) -> Value:
        """Flax also subtracts a mean of 0."""
        value = self._outside(value)
        node = value.producer
        is_cast = node and node.name == "convert_element_type" and value.aval.dtype == F32
        if node and (is_cast or (node.name == "sub" and self._number(node.operands[1]) == 0)):
            return self._before_widening(node.operands[0])
        return value

    def _producer(self, value: Value) -> Node | None:
        """What computes the value before any casts, even within a `jit`."""
        value = self._before_casts(value)
        if value.producer and value.sources and constructs.is_plain_jit(value.producer.eqn):
            self._entered.update(value.producer.bodies[0].inputs)
            return self._producer(value.sources[0])
        return value.producer

    def _before_reshapes(self, value: Value, allows: Callable[[Shape], bool]) -> Value:
        """The same elements in the same order, for as long as their shapes are allowed."""
        node = self._producer(value)
        if (
            node
            and _only_reshapes(node)
            and allows(value.aval.shape)
            and allows(node.operands[0].aval.shape)
        ):
            return self._before_reshapes(node.operands[0], allows)
        return value

    def _with_number(self, name: str, value: Value) -> tuple[Value, float] | None:
        """The operands of the operation that makes the value, if one is a number."""
        node = self._producer(self._before_reshapes(value, self._is_of_rows))
        if node and node.name == name:
            for first, second in [node.operands, node.operands[::-1]][: 1 if name == "div" else 2]:
                if (number := self._number(second)) is not None:
                    return first, number
        return None

    def _number(self, value: Value) -> float | None:
        """The value of all its elements, if that is written in the program."""
        value = self._before_casts(value)
        node = value.producer
        if node and node.name in ("broadcast_in_dim", "reshape", "pvary"):
            return self._number(node.operands[0])
        is_real = value.aval.dtype.kind in "iu" or value.aval.dtype in _FLOATS
        return (
            float(value.literal)
            if value.literal is not None and is_real and not value.aval.shape
            else None
        )


def _only_reshapes(node: Node) -> bool:
    params = node.eqn.params
    if node.name == "broadcast_in_dim":
        axes = list(params["broadcast_dimensions"])
        return axes == sorted(axes) and node.operands[0].aval.size == node.results[0].aval.size
    return node.name in ("squeeze", "pvary") or (
        node.name == "reshape" and params["dimensions"] is None
    )
