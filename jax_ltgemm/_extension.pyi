"""The compiled extension, whose bindings are in `cuda/module.cc`.

Functions raise `RuntimeError` when a library fails. An `ordinal` is CUDA's index of a GPU.
"""

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

# Each buffer's dtype, shape and device address (0 if it has none), by the buffer's name.
_Arrays: TypeAlias = dict[str, tuple[str, tuple[int, ...], int]]
# A GPU's name and its number of multiprocessors.
_Model: TypeAlias = tuple[str, int]
# One launch's sizes, types and settings, and an algorithm's configuration, as in a tuning file.
_Launch: TypeAlias = dict[str, Any]
_Algorithm: TypeAlias = dict[str, int]
# Half-open ranges, each [first, end).
_Ranges: TypeAlias = Sequence[tuple[int, int]]

class Candidate:
    """An algorithm that passed cuBLASLt's check and our guards against its known faults."""

    description: str
    configuration: _Algorithm
    workspace_bytes: int

def handlers() -> dict[str, object]:
    """Every FFI handler as a capsule, by its target name."""

def compile_kernel(
    source_name: str, macros: Sequence[str], architecture: str, text: str | None = None
) -> bytes:
    """Compiles a kernel to a cubin or PTX, through the same caches as a launch. It needs no GPU.

    Args:
        source_name: A file of `cuda/kernels/`, such as "quantize.cu".
        macros: Preprocessor definitions, each "NAME=value".
        architecture: The target, such as "sm_90" or "sm_90a".
        text: Source code to compile in place of that file. It may include the headers there.
    """

def check_compiler(architecture: str, /) -> str:
    """Compiles a trivial kernel for an architecture such as "sm_90", bypassing the caches.

    Returns "" if that works, and otherwise the reason in one line. It needs no GPU.
    """

def set_known_faults(rows: Sequence[tuple[str, _Ranges, _Ranges, str]], /) -> None:
    """Replaces the table of NVIDIA's known faults. It loads no library.

    A row has the fault's name, the compute capabilities (such as 90) and cuBLAS versions (such as
    130100) that have it, and the message for a call that is refused because of it.
    """

def select_cuda(major: int, /) -> None:
    """Sets the CUDA major version whose cuBLASLt and NVRTC are loaded on first use."""

def cublas_version() -> int:
    """Loads cuBLASLt and returns its version, as major * 10000 + minor * 100 + patch."""

def model(ordinal: int, /) -> _Model:
    """This GPU's model. GPUs of the same model share their autotuned algorithms."""

def candidates(ordinal: int, arrays: _Arrays, attributes: dict[str, Any], /) -> list[Candidate]:
    """The algorithms that can run a call, in the order that `Tuning.algorithm` indexes."""

def time_candidates(
    ordinal: int, arrays: _Arrays, attributes: dict[str, Any], /
) -> list[list[float]]:
    """Runs the call on these addresses, and returns each candidate's times in microseconds."""

def adopt(ordinal: int, launch: _Launch, algorithm: _Algorithm, /) -> str:
    """Makes all GPUs of this model use the algorithm for this launch.

    Returns "" on success, and otherwise the reason.
    """

def choices() -> list[tuple[_Model, _Launch, _Algorithm, Literal["first", "timed", "loaded"]]]:
    """The algorithm chosen for each launch with `autotune` so far, and how it was chosen.

    It is the first candidate, the fastest when timed, or one loaded from a tuning file.
    """
