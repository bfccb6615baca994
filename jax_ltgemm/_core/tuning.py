"""`Tuning`: how the algorithm for a product is chosen."""

import dataclasses
import numbers
import os
import re

import jax

_DETERMINISM_FLAGS = re.compile(
    r"--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(=(true|1))?(\s|$)"
    r"|--xla_gpu_autotune_level=0(\s|$)",
    re.IGNORECASE,
)


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Controls cuBLASLt's choice of algorithm. It does not affect products that run in XLA.

    Attributes:
        autotune: Use what `load_tuning` gave, or else time the candidates on a problem's first run
            and keep the fastest. XLA's determinism flags turn the timing off. `False` takes the
            first candidate, which gives the same bits in every process.
        workspace_bytes: The most scratch memory that an algorithm may use.
        sm_count: How many multiprocessors to plan for, when other kernels run alongside. 0 is all,
            and fewer than 8 count as 8. If no algorithm suits that count, all are used.
        algorithm: Run the candidate with this index in `profile`'s result, and time nothing.
            Gradient products use their first candidate. An index that is out of range raises.
    """

    __module__ = "jax_ltgemm"  # Pickles then name the public path.

    autotune: bool = True
    workspace_bytes: int = 32 * 2**20
    sm_count: int = 0
    algorithm: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.autotune, bool):
            raise TypeError(f"autotune must be True or False; got {self.autotune!r}.")
        _check_count("workspace_bytes", self.workspace_bytes, bits=62)
        _check_count("sm_count", self.sm_count, bits=31)
        if self.algorithm is not None:
            _check_count("algorithm", self.algorithm, bits=31)


def _check_count(name: str, value: object, bits: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer; got {value!r}.")
    if not 0 <= int(value) < 2**bits:
        raise ValueError(f"{name} must be at least 0 and below 2**{bits}; got {value}.")


def determinism_requested() -> bool:
    return bool(_DETERMINISM_FLAGS.search(os.environ.get("XLA_FLAGS", "")))


def may_time(given: Tuning | None) -> bool:
    """Whether autotuning may time candidates.

    Timings differ between processes, and so would the results' last bits. With several processes
    it is therefore off unless the caller passes a `Tuning`.
    """
    if determinism_requested():
        return False
    return jax.process_count() == 1 if given is None else given.autotune
