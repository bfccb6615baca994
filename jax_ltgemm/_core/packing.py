"""`Packing`: how 4-bit and 8-bit codes lie in 32-bit words.

This is a stored format: checkpoints hold these words, so it must not change. A word holds
consecutive codes along one axis. Codes 0, 2, 4, ... fill its low half from the lowest bit up, and
codes 1, 3, 5, ... its high half. One mask then gives a kernel two neighbours as a pair of 16-bit
values. Each code keeps the bits of its own type.

Such words can be sharded, sliced and stored on any platform, and both weight-only kernels read them
as they are.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._core.dtypes import BF16, E2M1, F32, I32, U32

# Halfway between the magnitudes of the codes 0 to 7. Adding 8 negates a code.
_E2M1_MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5)


@dataclasses.dataclass(frozen=True)
class Packing:
    """Describes an array of words.

    Attributes:
        dtype: The codes' type, one of `dtypes.CODE_TYPES`.
        label: The label of the axis along which codes share a word.
        padding: How many codes at the end of that axis only fill the last word.
    """

    dtype: np.dtype
    label: str = "k"
    padding: int = 0

    @property
    def bits(self) -> int:
        return (jnp.finfo(E2M1) if self.dtype == E2M1 else jnp.iinfo(self.dtype)).bits

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    def length(self, words: Any) -> Any:
        """The number of codes in this many words."""
        return words * self.per_word - self.padding

    def pack(self, codes: jax.Array) -> jax.Array:
        """Makes words `[..., ceil(K / per_word), N]` of `codes[..., K, N]`."""
        if self.dtype == E2M1:
            codes = _e2m1_bits(codes.astype(F32))
        fields = codes.astype(I32).astype(U32) & (2**self.bits - 1)
        if self.padding:
            fields = jnp.pad(fields, [(0, 0)] * (codes.ndim - 2) + [(0, self.padding), (0, 0)])
        *stack, rows, columns = fields.shape
        fields = fields.reshape(*stack, rows // self.per_word, self.per_word, columns)
        return (fields << self._shifts(fields.ndim, fields.ndim - 2)).sum(-2, dtype=U32)

    def unpack(self, words: jax.Array, axis: int) -> jax.Array:
        """The codes' values: integers in int32, and E2M1 in bfloat16."""
        words = jnp.expand_dims(words, axis + 1)
        fields = (words >> self._shifts(words.ndim, axis + 1)) & (2**self.bits - 1)
        fields = lax.collapse(fields.astype(I32), axis, axis + 2)
        if self.padding:
            fields = lax.slice_in_dim(fields, 0, fields.shape[axis] - self.padding, axis=axis)
        sign = 2 ** (self.bits - 1)
        if self.dtype == E2M1:
            # Each hexadecimal digit is twice the magnitude of one code.
            doubled = (np.uint32(0xC8643210) >> (4 * (fields % sign)).astype(U32)) & 15
            return doubled.astype(BF16) * jnp.where(fields < sign, 0.5, -0.5)
        return (fields ^ sign) - sign if jnp.issubdtype(self.dtype, jnp.signedinteger) else fields

    def _shifts(self, rank: int, axis: int) -> jax.Array:
        """The lowest bit of each code of a word, along `axis`."""
        index = lax.broadcasted_iota(
            U32, [self.per_word if i == axis else 1 for i in range(rank)], axis
        )
        return index % 2 * 16 + index // 2 * self.bits


def _e2m1_bits(values: jax.Array) -> jax.Array:
    """The bits of the nearest code, or of the even one in a tie.

    XLA's CPU back end cannot always bitcast 4-bit types, so we go by value. Its GPU back end drops
    a conversion to E2M1 and back, so the values may not have been rounded yet.
    """
    size = abs(values)
    passed = (size >= x if code % 2 else size > x for code, x in enumerate(_E2M1_MIDPOINTS))
    return sum((x.astype(I32) for x in passed), 8 * jnp.signbit(values).astype(I32))
