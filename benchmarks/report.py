"""Tables and plots of results."""

import csv
import statistics
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.races import LAYERS
from benchmarks.steps import FLAX, XLA
from benchmarks.timing import OURS, TORCH, Result
from benchmarks.training import StepResult

HEADER = (
    "| Problem | M x N x K | Ours (us) | TFLOP/s | XLA (us) | XLA / ours (target) "
    "| PyTorch / ours (target) | Notes |\n|---|---|--:|--:|--:|---|---|---|"
)
STEP_HEADER = (
    "| Step | Through | Ours (us) | XLA (us) | XLA / ours (target) | Flax's FP8 / ours (target) "
    "| Peak MiB, ours / XLA | Distance from XLA |\n|---|---|--:|--:|---|---|--:|--:|"
)


def _shape(result: Result) -> str:
    return " x ".join(map(str, result.race.shape))


def _tflops(result: Result, microseconds: float) -> float:
    return result.race.flops / microseconds / 1e6


def _ratio(result: Result, peer: str | None, target: float | None) -> str:
    if peer not in result.microseconds:
        return ""
    return against_target(result.ratio(peer), target)


def against_target(ratio: float, target: float | None, is_limit: bool = False) -> str:
    """The target is the least that the ratio should be, or with `is_limit` the most."""
    if target is None:
        return f"{ratio:.2f}"
    is_missed = ratio > target if is_limit else ratio < target
    return f"{ratio:.2f} ({target}{', **missed**' if is_missed else ''})"


def row(result: Result) -> str:
    race, ours, xla = result.race, result.median(OURS), result.best_xla
    notes = [f"{name}: {result.ratio(name):.2f}" for name in race.asides if xla]
    if xla and len(race.xla) > 1:
        notes.append(f"XLA's best: {xla}")
    cells = [
        race.name,
        _shape(result),
        f"{ours:.1f}",
        f"{_tflops(result, ours):.0f}",
        f"{result.median(xla):.1f}" if xla else "",
        _ratio(result, xla, race.target),
        _ratio(result, TORCH, race.torch_target),
        "; ".join(notes),
    ]
    return f"| {' | '.join(cells)} |"


def step_rows(result: StepResult) -> str:
    rows = []
    for name, entry in result.step.ours.items():
        cells = [
            result.step.name,
            name,
            f"{result.median(name):.0f}",
            f"{result.median(XLA):.0f}",
            *(
                against_target(result.median(peer) / result.median(name), entry.targets.get(peer))
                if peer in result.microseconds
                else ""
                for peer in (XLA, FLAX)
            ),
            " / ".join(f"{result.peak_bytes[each] / 2**20:.0f}" for each in (name, XLA)),
            f"{result.errors[name]:.1%}",
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows)


def write_steps(results: list[StepResult], setting: str, directory: Path) -> None:
    lines = [setting, "", STEP_HEADER, *map(step_rows, results)]
    for result in results:
        for name, kernels in result.profiles.items():
            lines += ["", f"{result.step.name}, {name}", "", "| us | Kernel |", "|--:|---|"]
            lines += [f"| {time:.1f} | `{kernel[:90]}` |" for kernel, time in kernels.items()]
    (directory / "steps.md").write_text("\n".join(lines) + "\n")


def write_races(results: list[Result], setting: str, directory: Path) -> None:
    lines = [setting, "", HEADER, *map(row, results)]
    layers = [r.ratio(r.best_xla) for r in results if r.race.name == LAYERS and r.best_xla]
    if layers:
        mean = statistics.geometric_mean(layers)
        lines += ["", f"Geometric mean of XLA / ours over the layers: {mean:.3f} (target 1.0)."]
    (directory / "races.md").write_text("\n".join(lines) + "\n")

    figure = Figure(figsize=(9, 1.5 + 0.36 * len(results)), layout="constrained")
    axes = figure.subplots()
    peers = {"XLA": [r.best_xla for r in results], TORCH: [TORCH] * len(results)}
    for offset, (peer, names) in zip((-0.2, 0.2), peers.items(), strict=True):
        if names[0] in results[0].microseconds:
            ratios = [r.ratio(name) for r, name in zip(results, names, strict=True)]
            axes.barh([i + offset for i in range(len(results))], ratios, 0.4, label=peer)
    places = [i - 0.2 for i in range(len(results))]
    axes.plot([r.race.target for r in results], places, "k|", label="target against XLA")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_yticks(range(len(results)), [f"{r.race.name}, {_shape(r)}" for r in results])
    axes.invert_yaxis()
    axes.set_xlabel("peer's time / ours (above 1, jax_ltgemm is faster)")
    axes.legend()
    figure.suptitle(setting, fontsize="medium")
    figure.savefig(directory / "races.png")


def speedups(races: list[Result], steps: list[StepResult]) -> dict[str, dict[str, float]]:
    """XLA's time over ours, for each kind of product and for each step that has a target."""
    kinds: dict[str, list[float]] = {}
    for result in races:
        if result.best_xla:
            kinds.setdefault(result.race.name, []).append(result.ratio(result.best_xla))
    return {
        "Products": {name: statistics.geometric_mean(each) for name, each in kinds.items()},
        "Layers, against bfloat16": {
            f"{result.step.name}: {name}": result.median(XLA) / result.median(name)
            for result in steps
            for name, entry in result.step.ours.items()
            if entry.targets
        },
    }


def write_speedups(groups: dict[str, dict[str, float]], setting: str, directory: Path) -> None:
    figure = Figure(figsize=(9, 1.2 + 0.25 * sum(map(len, groups.values()))), layout="constrained")
    axes = figure.subplots()
    for label, ratios in groups.items():
        axes.bar_label(axes.barh(list(ratios), list(ratios.values()), label=label), fmt=" %.2f")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.margins(x=0.08, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("XLA's time / ours (above 1, jax_ltgemm is faster)")
    figure.legend(loc="outside lower center", ncols=2)
    figure.suptitle(setting, fontsize="medium")
    figure.savefig(directory / "speedups.png")


def write_sweep(results: list[Result], setting: str, directory: Path) -> None:
    with (directory / "sweep.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["case", "size", "contestant", "min_us", "mean_us", "max_us", "tflops"])
        for result in results:
            for name, times in result.microseconds.items():
                mean = statistics.mean(times)
                figures = (
                    f"{x:.1f}" for x in (min(times), mean, max(times), _tflops(result, mean))
                )
                table.writerow([result.race.name, result.race.shape[0], name, *figures])

    figure = Figure(figsize=(11, 7), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey=True).flat
    for axes, case in zip(panels, dict.fromkeys(r.race.name for r in results), strict=True):
        series = [result for result in results if result.race.name == case]
        sizes = [result.race.shape[0] for result in series]
        for name in series[0].microseconds:
            slowest, mean, fastest = (
                [_tflops(result, pick(result.microseconds[name])) for result in series]
                for pick in (max, statistics.mean, min)
            )
            axes.plot(sizes, mean, ".-", label=name)
            axes.fill_between(sizes, slowest, fastest, alpha=0.2)
        axes.set(title=f"float16, {case}", xlabel="M = N = K", ylabel="TFLOP/s")
        axes.legend()
    figure.suptitle(setting, fontsize="medium")
    figure.savefig(directory / "sweep.png")
