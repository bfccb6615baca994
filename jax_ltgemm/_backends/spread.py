"""The FFI call that copies each row to several places. Its kernel is `cuda/kernels/spread.cu`.

Its buffers are these, where a row must be a multiple of 16 bytes long:

    rows      [T, D]
    places    [T, k], in int32: a permutation of the rows of `out`
    out       [T * k, D]
"""

import jax

from jax_ltgemm._backends import ffi
from jax_ltgemm._backends.devices import Device
from jax_ltgemm._core.axes import Size
from jax_ltgemm._core.dtypes import F32, SIXTEEN_BIT

# A gather finds a smaller matrix in L2, so it loses nothing by reading each row many times.
_LARGE_BYTES = 2**24


def is_faster(rows: jax.Array, copies: Size, device: Device) -> bool:
    """Whether the kernel can copy these rows, and does so faster than XLA's gather."""
    if rows.ndim != 2 or rows.dtype not in (*SIXTEEN_BIT, F32):
        return False
    if not isinstance(rows.size * copies, int) or rows.shape[1] * rows.dtype.itemsize % 16:
        return False
    is_large = rows.size * rows.dtype.itemsize > _LARGE_BYTES
    return copies > 1 and is_large and not device.why_no_kernels()


def launch(rows: jax.Array, places: jax.Array) -> jax.Array:
    """Emits the call."""
    out = jax.ShapeDtypeStruct((places.size, rows.shape[1]), rows.dtype)
    return ffi.launch(ffi.SPREAD, {"rows": rows, "places": places}, {"out": out})["out"]
