"""`Layer`, from which a format takes one weight's tensors, and `Format`."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

import numpy as np

from jax_ltgemm._checkpoints.files import Tensor
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._core.checks import list_types
from jax_ltgemm._core.dtypes import BF16, E4M3, E8M0, F16, F32, I32
from jax_ltgemm._quantize.frozen import Frozen

SCALE_TYPES = (F32, BF16, F16, E4M3, E8M0)
INDEX_TYPES = (I32, np.dtype("int64"))
# How many outputs and how many inputs share a scale, with -1 for all.
Block = tuple[int, int]
WHOLE: Block = (-1, -1)
ROWS: Block = (1, -1)


@dataclasses.dataclass(eq=False)
class Layer:
    """The tensors of one quantised weight, and whatever else lies beside them.

    Attributes:
        prefix: The name of a module, or of a stack of experts.
        codes: What follows the prefix in the name of the tensor that holds the codes.
        kind: The layers whose names differ from this one's only in their numbers.
        tensors: By what follows the prefix in their names.
        taken: The tensors that have been read.
    """

    prefix: str
    codes: str
    kind: "Kind"
    tensors: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    taken: set[str] = dataclasses.field(default_factory=set)

    @property
    def is_module(self) -> bool:
        return self.codes.startswith(".")

    @property
    def name(self) -> str:
        """The name of the unquantised weight."""
        return self.prefix + ".weight" * self.is_module

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def __contains__(self, suffix: str) -> bool:
        return suffix in self.tensors

    def peek(self, suffix: str) -> Tensor:
        if suffix not in self:
            raise ValueError(
                f"The checkpoint has no tensor {self.prefix}{suffix}, which the configuration's "
                f"format needs. The layer has {', '.join(x.name for x in self.tensors.values())}."
            )
        return self.tensors[suffix]

    def take(
        self, suffix: str, dtypes: Collection[np.dtype], shape: Sequence[int | None] | None = None
    ) -> np.ndarray:
        """Reads a tensor of this shape, where `None` stands for any length, or for any shape."""
        tensor = self.peek(suffix)
        shape = tensor.shape if shape is None else shape
        if tensor.dtype not in dtypes:
            self.refuse(suffix, f"has type {tensor.dtype}, but needs {list_types(dtypes)}")
        lengths = zip(tensor.shape, shape, strict=False)
        if len(tensor.shape) != len(shape) or any(want not in (None, x) for x, want in lengths):
            wanted = str(tuple(shape)).replace("None", "any")
            self.refuse(
                suffix,
                f"has shape {tensor.shape}, but the configuration and the layer's other tensors "
                f"need shape {wanted}",
            )
        if not tensor.nbytes:
            self.refuse(suffix, "is empty")
        self.taken.add(suffix)
        return tensor.read()

    def take_blocks(
        self,
        suffix: str,
        shape: Sequence[int],
        block: Block,
        dtypes: Collection[np.dtype] = SCALE_TYPES,
    ) -> np.ndarray:
        """Reads an entry for each block of a weight `[..., N, K]`, with the weight's rank."""
        stored, counts = self.peek(suffix).shape, block_counts(shape, block)
        return self.take(suffix, dtypes, None if fits(stored, counts) else counts).reshape(counts)

    def refuse(self, suffix: str, reason: str) -> NoReturn:
        raise ValueError(f"The tensor {self.prefix}{suffix} {reason}.")


@dataclasses.dataclass
class Kind:
    """Layers that users stack. If one's values need a further leaf, all must have that leaf."""

    layers: list[Layer] = dataclasses.field(default_factory=list)
    _answers: dict[Callable[[Layer], bool], bool] = dataclasses.field(default_factory=dict)

    def any(self, test: Callable[[Layer], bool]) -> bool:
        if test not in self._answers:
            self._answers[test] = any(map(test, self.layers))
        return self._answers[test]


@dataclasses.dataclass(frozen=True)
class Format:
    """How to read the quantised weights of a checkpoint.

    Attributes:
        read: Takes a layer's tensors, and makes a weight.
        transposes_conv1d: The writer stores a `Conv1D`, which is `[K, N]`, as it does a `Linear`.
    """

    read: Callable[[Layer], Frozen]
    transposes_conv1d: bool = True


def count_blocks(length: int, block: int) -> int:
    return 1 if block == -1 else ceil_div(length, block)


def block_counts(shape: Sequence[int], block: Block) -> tuple[int, ...]:
    *stack, n, k = shape
    return (*stack, count_blocks(n, block[0]), count_blocks(k, block[1]))


def fits(stored: tuple[int, ...], counts: tuple[int, ...]) -> bool:
    """Writers differ in whether they keep trailing axes of length 1."""
    return stored + (1,) * (len(counts) - len(stored)) == counts
