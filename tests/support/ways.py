"""Which plain and emulated cases run, in what order, and with which lowering rules.

Nearly every case compiles a new program, and that is where the time goes. So on the CPU, each way
runs just enough of a test's grid that every pair of values occurs. The GPU runs whole grids.
"""

import collections
import contextlib

from tests.support import emulated_cublaslt, grids
from tests.support.emulation import planner_on_the_cpu

# The fixtures that choose a way, and what each emulates cuBLASLt with.
LAUNCHES = {"way": emulated_cublaslt.launch, "on_host_devices": emulated_cublaslt.launch_traced}


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def cpu_way_of(item):
    """`"plain"` or `"emulated"`, or `None` for a case that runs on the GPU or takes no way."""
    ways = (_parameters(item).get(fixture) for fixture in LAUNCHES)
    return next((way for way in ways if way in ("plain", "emulated")), None)


def spare_cases(items):
    """The cases whose pairs of values all occur in other cases of the same test and way."""
    cases = collections.defaultdict(list)
    for item in items:
        # Cases on host devices have no twin on the GPU, so all of them run.
        if cpu_way_of(item) and "way" in _parameters(item):
            cases[item.parent.nodeid, item.originalname, cpu_way_of(item)].append(item)

    spare = set()
    for (_, test, way), grid in cases.items():
        strength = 0 if way == "plain" and grid[0].get_closest_marker("one_plain_case") else 2
        choices = {case: grids.choices_of(case, besides=["way"]) for case in grid}
        # The seed differs between the ways, so that together they run more of the grid.
        spare |= set(grid).difference(grids.cover(choices, strength, seed=f"{test} {way}"))
    return spare


def _emulating_fixture(item):
    return next((name for name in LAUNCHES if _parameters(item).get(name) == "emulated"), "")


def grouped_by_way(items):
    """Puts each file's emulated cases together, because changing the rules clears JAX's caches."""
    files = {path: index for index, path in enumerate(dict.fromkeys(item.path for item in items))}
    return sorted(items, key=lambda item: (files[item.path], _emulating_fixture(item)))


_emulation = contextlib.ExitStack()
_current_group = None


def set_up_lowering(item):
    """Puts the emulators in place or takes them away, unless the last case needed the same."""
    global _current_group
    fixture = _emulating_fixture(item)
    # JAX's caches cannot see what a test patches, so such a test shares them with no other.
    patches = fixture and "monkeypatch" in item.fixturenames
    group = fixture, item.nodeid if patches else item.path
    if group != _current_group:
        _current_group = group
        _emulation.close()
        if fixture:
            _emulation.enter_context(planner_on_the_cpu(LAUNCHES[fixture]))
