"""The FFI call to cuBLASLt, in that library's own terms but row-major:

    d = d_scale * epilogue(alpha * (x * x_scale) @ (w * w_scale) + beta * c + bias)

Every buffer but the workspace has the batch axes of `d`, each of full length or 1, and two more:

    x                           [M, K], or [K, M] if `x_transposed`
    w                           [K, N], or [N, K] if `w_transposed`
    c, d                        [M, N]
    aux                         [M, N]: GELU's argument, which gelu_aux writes and dgelu reads
    bias                        [1, N]
    x_scale, w_scale            see `scale_shape`
    alpha, beta, d_scale, amax  [1, 1]
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import jax
import numpy as np

from jax_ltgemm._backends import ffi
from jax_ltgemm._core.axes import BLOCK, Size, ceil_div, round_up
from jax_ltgemm._core.precision import Compute
from jax_ltgemm._core.tuning import Tuning

TARGET = ffi.MATMUL
WORKSPACE_ALIGNMENT = 256
# cuBLAS 13.1's heuristic can divide by zero when it plans for one multiprocessor.
FEWEST_SMS = 8

EPILOGUES = (
    *("default", "bias", "relu", "relu_bias", "gelu", "gelu_bias"),
    *("gelu_aux", "gelu_aux_bias", "dgelu"),
)
ScaleMode = Literal["scalar", "vector", "1x128", "128x128"]
Buffers = Mapping[str, jax.ShapeDtypeStruct]


@dataclasses.dataclass(frozen=True)
class Call:
    """The buffers and attributes of one call.

    Attributes:
        scalars: alpha and beta in the accumulator's type, unless there are operands of those names.
        in_place: `d` takes the memory of `c`.
        strided_axis: The batch axis that one launch covers, or -1. The handler loops over the rest.
        max_rows: The most rows of `d` that one launch covers.
        may_time: Candidates may be timed, if `tuning.autotune` finds no choice made or loaded.
    """

    operands: Buffers
    results: Buffers
    x_transposed: bool
    w_transposed: bool
    compute: Compute
    fast_accumulation: bool
    epilogue: str
    x_scale_mode: ScaleMode
    w_scale_mode: ScaleMode
    scalars: np.ndarray
    in_place: bool
    strided_axis: int
    max_rows: int
    tuning: Tuning
    may_time: bool

    @property
    def shape(self) -> tuple[Size, Size, Size]:
        """M, N and K, with their padding."""
        *_, m, n = self.results["d"].shape
        return m, n, self.operands["x"].shape[-2 if self.x_transposed else -1]

    @property
    def workspace_limit(self) -> int:
        return self.tuning.workspace_bytes // WORKSPACE_ALIGNMENT * WORKSPACE_ALIGNMENT

    def with_workspace(self, size: int) -> "Call":
        """The same call with a workspace, which is a hidden result so that XLA allocates it."""
        if size == 0:
            return self
        workspace = jax.ShapeDtypeStruct((round_up(size, WORKSPACE_ALIGNMENT),), np.uint8)
        return dataclasses.replace(self, results={**self.results, "workspace": workspace})

    def arrays(self, addresses: Mapping[str, int]) -> dict[str, tuple[str, tuple[int, ...], int]]:
        """The buffers in the form that the extension's `candidates` and `time_candidates` take."""
        buffers = {**self.operands, **self.results}
        return {
            name: (x.dtype.name, x.shape, addresses.get(name, 0)) for name, x in buffers.items()
        }

    def attributes(self) -> dict[str, Any]:
        tuning = self.tuning
        integers = {
            "x_transposed": self.x_transposed,
            "w_transposed": self.w_transposed,
            "fast_accumulation": self.fast_accumulation,
            "strided_axis": self.strided_axis,
            "max_rows": self.max_rows,
            "autotune": tuning.autotune and tuning.algorithm is None,
            "may_time": self.may_time,
            "workspace_limit": self.workspace_limit,
            "sm_count": tuning.sm_count and max(tuning.sm_count, FEWEST_SMS),
            "algorithm": -1 if tuning.algorithm is None else tuning.algorithm,
        }
        host_scalars = b"".join(scalar.tobytes().ljust(16, b"\0") for scalar in self.scalars)
        return {name: np.int64(value) for name, value in integers.items()} | {
            "buffers": " ".join([*self.operands, *self.results]),
            "compute": self.compute,
            "epilogue": self.epilogue,
            "x_scale_mode": self.x_scale_mode,
            "w_scale_mode": self.w_scale_mode,
            "host_scalars": np.frombuffer(host_scalars, np.int64),
        }


def scale_shape(mode: ScaleMode, outer: Size, k: Size) -> tuple[Size, Size]:
    """The last two axes of a float32 scale. `outer` is M for `x` and N for `w`.

    Rows are a multiple of 16 bytes, which keeps every element of a batch aligned.
    """
    return {
        "scalar": (1, 1),
        "vector": (1, round_up(outer, 4)),
        "1x128": (ceil_div(k, BLOCK), outer),
        "128x128": (ceil_div(outer, BLOCK), round_up(ceil_div(k, BLOCK), 4)),
    }[mode]


def launch(call: Call, operands: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
    """Emits the call."""
    for name, wanted in call.operands.items():
        assert (operands[name].shape, operands[name].dtype) == (wanted.shape, wanted.dtype), name
    return ffi.launch(
        TARGET,
        {name: operands[name] for name in call.operands},
        call.results,
        detail="{}x{}x{}_{}".format(*call.shape, call.epilogue),
        overwrites=["c"] if call.in_place else [],
        **call.attributes(),
    )
