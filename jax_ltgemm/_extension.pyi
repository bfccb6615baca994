from typing import Any

class Candidate:
    """An algorithm that passed cuBLASLt's check and our guards."""

    id: int
    splits: int
    workspace_bytes: int

class Choice:
    """How the algorithm for one problem was picked."""

    shape: tuple[int, int, int]
    candidates: list[Candidate]
    microseconds: list[float]
    index: int
    during_capture: bool

def handler() -> object:
    """The FFI handler of products, as a capsule."""

def quantize_handler() -> object:
    """The FFI handler of the quantiser, as a capsule."""

def compile_quantizer(macros: list[str], capability: int, /) -> bytes:
    """The machine code of one variant of the quantiser, through NVRTC. It needs no GPU."""

def select_cuda(major: int, /) -> None:
    """Names the CUDA version whose libraries are opened on first use."""

def cublas_version() -> int:
    """Opens cuBLASLt and returns its version, as major * 10000 + minor * 100 + patch."""

def query(
    ordinal: int, buffers: dict[str, tuple[str, tuple[int, ...]]], attributes: dict[str, Any], /
) -> list[list[Candidate]]:
    """The candidates for each chunk of a call's rows. Buffers are given as (dtype, shape)."""

def choices() -> list[Choice]:
    """Every choice that this process has made, oldest first."""
