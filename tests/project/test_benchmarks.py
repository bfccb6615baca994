"""The benchmark's own arithmetic and its reports. Speeds are not tested."""

import pytest

from benchmarks import races, report, steps
from benchmarks.timing import OURS, Result
from benchmarks.training import StepResult


def raced(race):
    slower = {name: [5.0 + i, 3.0 + i, 4.0 + i] for i, name in enumerate(race.xla)}
    return Result(race, {OURS: [2.0, 1.0, 9.0], **slower, **dict.fromkeys(race.asides, (1.0,))})


def stepped(step):
    times = {steps.XLA: [3.0], **{name: [2.0] for name in step.ours}}
    return StepResult(step, times, dict.fromkeys(times, 2**20), dict.fromkeys(times, 0.01), {})


def test_ratios_are_medians_against_the_best_spelling_and_misses_are_marked(tmp_path):
    results = list(map(raced, races.RACES)), list(map(stepped, steps.STEPS))
    products, layers = report.speedups(*results).values()
    assert list(products.values()) == pytest.approx([2] * len(products))
    assert set(layers.values()) == {1.5}

    report.write_steps(results[1], "a GPU", tmp_path)
    table = (tmp_path / "steps.md").read_text()
    assert "1.50 (1.66, **missed**)" in table and "1.50 (1.35)" in table

    report.write_races(results[0], "a GPU", tmp_path)
    report.write_sweep(list(map(raced, races.sweep(8192))), "a GPU", tmp_path)
    report.write_speedups(report.speedups(*results), "a GPU", tmp_path)
    assert {path.stem for path in tmp_path.glob("*.png")} == {"races", "sweep", "speedups"}
