"""The FFI call of the grouped product, whose kernel is `cuda/kernels/grouped.cu`.

With E groups, its buffers are:

                    Ragged rows               Ragged K      Ragged K in 8 bits
    a               [M, K]                    [K, M]        [K / 128, M, 128]
    b, b_gate       [E, K, N] or [E, N, K]    [K, N]        [K / 128, N, 128]
    out             [M, N]                    [E, M, N]     [E, M, N]
    preactivation   [M, N]
    bounds          [E + 1], in int32         [E + 1]       [E + 1], multiples of 128

The rest are optional, and in float32:

    row_scale       [M]                                     [E, M]
    column_scale    [E, N]                                  [E, N]
    bias            [E, N]
    out_scale       [M]
    a_blocks        [blocks of K, M]
    b_blocks        [E, blocks of N, blocks of K]

The rows of every operand and result must be a multiple of 16 bytes long.
"""

import dataclasses
from collections.abc import Mapping

import jax
import numpy as np

TARGET = "ltgemm_kernel_grouped_v1"


@dataclasses.dataclass(frozen=True)
class Call:
    """The results and attributes of one call. The kernel's source explains the attributes."""

    results: Mapping[str, jax.ShapeDtypeStruct]
    activation: str
    b_has_k_first: bool
    promote: bool
    cluster_size: int


def launch(call: Call, operands: Mapping[str, jax.Array]) -> list[jax.Array]:
    """Emits the call."""
    with jax.named_scope("ltgemm_kernel_grouped"):
        return list(
            jax.ffi.ffi_call(TARGET, list(call.results.values()))(
                *operands.values(),
                buffers=" ".join([*operands, *call.results]),
                activation=call.activation,
                b_has_k_first=np.int64(call.b_has_k_first),
                promote=np.int64(call.promote),
                cluster_size=np.int64(call.cluster_size),
            )
        )
