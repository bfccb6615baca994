"""The FFI call of the weight-only product. `cuda/kernels/weight_only.cuh` has its formula.

With E groups, its buffers are:

    x        [M, K]
    codes    Words [E, K / codes in a word, N], or bytes [E, N, K] or [E, K, N].
    scale    [E or 1, ., .], with the last two axes in the order of the codes'.
    out      [splits of K, M, N]

The rest are optional:

    zero     Like the scale.
    factor   [E], in float32.
    bias     [E, N]
    bounds   [E + 1], in int32. Without it, there is one group that has all the rows.

Tiles of 8 or 16 rows select `few_rows.cu`. Tiles of 64 or 128 select `many_rows.cu`, which alone
can split K, and needs the rows of `x` and of `codes` to be a multiple of 16 bytes long.
"""

import dataclasses
from collections.abc import Mapping
from typing import Literal

import jax
import numpy as np

TARGET = "ltgemm_kernel_weight_only_v1"

CodeLayout = Literal["words", "k_last", "n_last"]
XScales = Literal["unscaled", "whole", "by_row", "by_block"]


@dataclasses.dataclass(frozen=True)
class Call:
    """The result and attributes of one call. The kernels' source explains the attributes."""

    out: jax.ShapeDtypeStruct
    activation: str
    code_type: str
    layout: CodeLayout
    x_scales: XScales
    scale_k: int
    scale_n: int
    tile_rows: int


def launch(call: Call, operands: Mapping[str, jax.Array]) -> jax.Array:
    """Emits the call."""
    with jax.named_scope("ltgemm_kernel_weight_only"):
        return jax.ffi.ffi_call(TARGET, call.out)(
            *operands.values(),
            buffers=" ".join([*operands, "out"]),
            activation=call.activation,
            code_type=call.code_type,
            layout=call.layout,
            x_scales=call.x_scales,
            scale_k=np.int64(call.scale_k),
            scale_n=np.int64(call.scale_n),
            tile_rows=np.int64(call.tile_rows),
        )
