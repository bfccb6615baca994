"""`CodedWeight`: a product's second factor as one value, whichever frozen format it came from.

It stays in its few bits until lowering, also in derivatives, so no widened weight is ever saved.
"""

from typing import NamedTuple

from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.problem import Operands, without

# A primitive takes flat arrays, so the fields travel through it as operands with these names.
_NAMES = ("b", "b_scale", "b_zero", "b_factor")


class CodedWeight(NamedTuple):
    """Stands for `(codes - zero) * scale * factor`. A plain array has only `codes`.

    Attributes:
        codes: Bytes, or words if it has a `packing`.
        zero: It has the labels of `scale`.
        factor: One value for each matrix.
    """

    codes: Labelled
    scale: Labelled | None = None
    zero: Labelled | None = None
    factor: Labelled | None = None

    def as_operands(self) -> Operands:
        return {name: part for name, part in zip(_NAMES, self, strict=True) if part}

    def put_in(self, operands: Operands) -> dict[str, Labelled]:
        """The operands, with this weight in place of theirs."""
        return {**without(operands, *_NAMES), **self.as_operands()}


def weight_of(operands: Operands) -> CodedWeight:
    return CodedWeight(operands["b"], *map(operands.get, _NAMES[1:]))


def weight_and(operands: Operands, *names: str) -> Operands:
    """Those of the named operands that are present, and all of the weight."""
    return {name: operands[name] for name in (*names, *_NAMES) if name in operands}
