"""A weight, frozen or not, as the operands of a product."""

from typing import Any

import jax

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.checks import as_operand
from jax_ltgemm._core.problem import Operands
from jax_ltgemm._quantize.array_like import Frozen
from jax_ltgemm._quantize.tiled import Tiled

__all__ = ["Frozen", "Weight", "as_weight", "with_weight"]

Weight = jax.Array | Frozen


def as_weight(name: str, value: Any) -> Weight:
    """Checks an array or a frozen weight.

    The latter becomes a `Quantized` or a `Packed`, with no partitioning boxes and no gradient.
    """
    return value._checked(name) if isinstance(value, Frozen) else as_operand(name, value)


def with_weight(a: Labelled, weight: Weight, axes: str) -> Operands:
    """The operands of `a` times a checked weight, given the labels of the array it stands for."""
    if isinstance(weight, Tiled):
        return weight._times(a, axes)
    return {"a": a, "b": Labelled(weight, axes)}  # type: ignore[arg-type]
