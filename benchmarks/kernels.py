"""Where a contestant's time goes, from a profiler trace."""

import collections
import tempfile
from pathlib import Path

import jax

from benchmarks.contestants import Contestant

_CALLS = 5


def profile(contestant: Contestant) -> dict[str, float]:
    """The microseconds that each kernel takes in one call, longest first."""
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            for _ in range(_CALLS):
                contestant.wait(contestant.start())
        (path,) = Path(directory).rglob("*.xplane.pb")
        trace = jax.profiler.ProfileData.from_file(str(path))

    times: dict[str, float] = collections.defaultdict(float)
    for plane in trace.planes:
        for line in plane.lines:
            if plane.name.startswith("/device:GPU") and line.name.startswith("Stream"):
                for event in line.events:
                    times[event.name] += event.duration_ns / 1e3 / _CALLS
    return dict(sorted(times.items(), key=lambda pair: -pair[1]))
