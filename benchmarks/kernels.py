"""Where a contestant's time goes, from a profiler trace."""

import collections
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import jax

from benchmarks.contestants import Contestant

# A kernel is of the first kind whose pattern is in its name. XLA names a fusion after its root.
KINDS = {
    "Attention": r"cudnn|fmha|sdpa|flash",
    "Products": r"nvjet|(?<!lt)gemm|cublas|cutlass|xmma|splitk|^ltgemm_(?!cast|measure)",
    "Quantising": r"ltgemm_(cast|measure)",
    "Stacks and copies": r"dynamic.(update.)?slice|broadcast|memcpy|memset|copy",
    "Reductions": r"reduce(?!.precision)",
    "Other": r"",
}


def profile(contestant: Contestant, calls: int = 5) -> dict[str, float]:
    """The microseconds that each kernel takes in one call, longest first."""
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            for _ in range(calls):
                contestant.wait(contestant.start())
        (path,) = Path(directory).rglob("*.xplane.pb")
        trace = jax.profiler.ProfileData.from_file(str(path))

    times: dict[str, float] = collections.defaultdict(float)
    for plane in trace.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                for event in line.events:
                    times[event.name] += event.duration_ns / 1e3 / calls
    return dict(sorted(times.items(), key=lambda pair: -pair[1]))


def kind_of(kernel: str) -> str:
    return next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel.lower()))


def by_kind(times: Mapping[str, float]) -> dict[str, float]:
    """Adds up a profile."""
    return {kind: sum(x for name, x in times.items() if kind_of(name) == kind) for kind in KINDS}
