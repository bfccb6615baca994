"""`Layer`, from which a format takes one weight's tensors, and `Format`."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import NoReturn

import jax.numpy as jnp
import numpy as np

from jax_ltgemm._checkpoints.files import Tensor
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._core.checks import list_types
from jax_ltgemm._core.dtypes import BF16, E4M3, F16, F32, I32, U8
from jax_ltgemm._quantize.frozen import Frozen

E8M0 = np.dtype(jnp.float8_e8m0fnu)
SCALE_TYPES = (F32, BF16, F16, E4M3, E8M0)
INDEX_TYPES = (I32, np.dtype("int64"))
# How many outputs and how many inputs share a scale, with -1 for all.
Block = tuple[int, int]
WHOLE: Block = (-1, -1)


@dataclasses.dataclass(frozen=True)
class Layer:
    """The tensors whose names start with `prefix`. Taking one removes it from `unread`."""

    prefix: str
    unread: dict[str, Tensor]

    def __contains__(self, suffix: str) -> bool:
        return self.prefix + suffix in self.unread

    def peek(self, suffix: str) -> Tensor:
        if suffix not in self:
            raise ValueError(
                f"The checkpoint has no tensor {self.prefix}{suffix}, which its format needs."
            )
        return self.unread[self.prefix + suffix]

    def take(
        self, suffix: str, dtypes: Collection[np.dtype], shape: Sequence[int | None]
    ) -> np.ndarray:
        """Reads a tensor of this shape, where `None` stands for any length."""
        tensor = self.peek(suffix)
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
        return self.unread.pop(tensor.name).read()

    def take_blocks(
        self,
        suffix: str,
        shape: Sequence[int],
        block: Block,
        dtypes: Collection[np.dtype] = SCALE_TYPES,
    ) -> np.ndarray:
        """Reads an entry for each block of a weight `[..., N, K]`, with the weight's rank."""
        *stack, n, k = shape
        counts = (*stack, count_blocks(n, block[0]), count_blocks(k, block[1]))
        # Writers differ in whether they keep trailing axes of length 1.
        rank = len(self.peek(suffix).shape)
        stored = counts[:rank] if set(counts[rank:]) == {1} else counts
        return self.take(suffix, dtypes, stored).reshape(counts)

    def take_exponents(self, suffix: str, shape: Sequence[int], block: Block) -> np.ndarray:
        """Reads e8m0 scales, which most writers store as plain bytes."""
        return self.take_blocks(suffix, shape, block, (U8, E8M0)).view(E8M0)

    def refuse(self, suffix: str, reason: str) -> NoReturn:
        raise ValueError(f"The tensor {self.prefix}{suffix} {reason}.")


@dataclasses.dataclass(frozen=True)
class Format:
    """How to find and read the quantised weights of a checkpoint.

    Attributes:
        marker: A regular expression for the end of the name of one tensor that each weight has.
        read: Takes the tensors that share the rest of that name as a prefix, and makes a weight.
        suffix: Follows the prefix in the weight's name.
    """

    marker: str
    read: Callable[[Layer], Frozen]
    suffix: str = ".weight"


def count_blocks(length: int, block: int) -> int:
    return 1 if block == -1 else ceil_div(length, block)
