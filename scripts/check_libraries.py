"""Has the extension open the cuBLASLt and NVRTC under a directory, given their major version.

Opening a library looks up every symbol that `cuda/runtime/libraries.h` imports from it.
It needs no GPU.
"""

import ctypes
import os
import sys
from pathlib import Path

from jax_ltgemm import _extension

# A kernel from the disk cache would prove nothing about this NVRTC.
os.environ["JAX_LTGEMM_CACHE_DIR"] = ""

directory, major = Path(sys.argv[1]).resolve(), int(sys.argv[2])
# JAX's plugin loads them in this way. The extension then asks by name, and gets these copies.
for name in ("libcublasLt", "libnvrtc"):
    (library,) = directory.rglob(f"{name}.so.{major}")
    ctypes.CDLL(str(library))
_extension.select_cuda(major)

version = _extension.cublas_version()
macros = [
    "INPUT=bfloat16",
    "STRAIGHT_TYPE=float8_e4m3fn",
    "STRAIGHT_TILE=rows",
    "TRANSPOSED_TYPE=float8_e4m3fn",
    "TRANSPOSED_TILE=columns",
]
# For Blackwell, which an old NVRTC does not know.
assert _extension.compile_kernel("quantize.cu", macros, "sm_100").startswith(b"\x7fELF")
print(f"cuBLASLt {version} and NVRTC have every symbol we import, and the quantiser compiles.")
