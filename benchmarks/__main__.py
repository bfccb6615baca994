"""Races jax_ltgemm against XLA and PyTorch, checks each result, and writes tables and plots."""

import argparse
import importlib.util
import os
from collections.abc import Iterable
from pathlib import Path

# PyTorch shares the GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.9")

import jax

from benchmarks import (
    calibration,
    conversion,
    decoding,
    experts,
    longevity,
    losses,
    lowering,
    races,
    report,
    serving,
    steps,
    timing,
    training,
    whole_steps,
)
from jax_ltgemm._backends.devices import current_device

TABLES = {
    "loss": losses.report,
    "experts": experts.report,
    "weights": serving.report,
    "decoding": decoding.report,
    "conversion": conversion.report,
    "calibration": calibration.report,
}
PARTS = ["models", "races", "steps", *TABLES, "sweep", "lowering", "longevity"]


def main() -> None:
    installed = ["xla", "torch"] if importlib.util.find_spec("torch") else ["xla"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="default: all")
    parser.add_argument(
        "--match", default="", help="pick models, races and steps by part of a name"
    )
    parser.add_argument(
        "--step",
        type=int,
        default=256,
        choices=[256 << i for i in range(7)],
        help="between the sweep's sizes; larger is shorter (default: 256, for 64 sizes)",
    )
    parser.add_argument(
        "--peers", nargs="*", choices=installed, default=installed, help="default: all installed"
    )
    parser.add_argument("--profile", action="store_true", help="list each step's kernels too")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results"))
    args = parser.parse_args()

    named = {"models": whole_steps.CASES, "races": races.RACES, "steps": steps.STEPS}
    chosen_models, chosen_races, chosen_steps = (
        [each for each in listed if args.match in each.name and part in args.only]
        for part, listed in named.items()
    )
    if args.match and not (chosen_models or chosen_races or chosen_steps):
        parser.error(f"no model, race or step to be run has {args.match!r} in its name")
    if "lowering" in args.only:
        print(lowering.report())
        print(conversion.lowering_report())
    if set(args.only) == {"lowering"}:
        return
    if jax.default_backend() != "gpu":
        parser.error(f"the benchmarks need an NVIDIA GPU, and JAX is on {jax.default_backend()}")
    setting = f"{current_device()}, JAX {jax.__version__}"
    if "torch" in args.peers:
        setting += f", PyTorch {importlib.import_module('torch').__version__}"
    args.out.mkdir(parents=True, exist_ok=True)

    def run_all(problems: Iterable[races.Race], rounds: int, seconds: float) -> list[timing.Result]:
        print(f"\n{report.HEADER}")
        results = []
        for race in problems:
            results.append(timing.run(race, args.peers, rounds, seconds))
            print(report.row(results[-1]), flush=True)
        return results

    def write_table(part: str, lines: Iterable[str]) -> None:
        print()
        with (args.out / f"{part}.md").open("w") as file:
            print(f"{setting}\n", file=file)
            for line in lines:
                print(line, flush=True)
                print(line, file=file, flush=True)

    print(setting)
    if chosen_models or "decoding" in args.only:  # They need most of the memory in one piece.
        whole_steps.reserve_memory()
    if chosen_models:
        write_table("models", whole_steps.report(chosen_models, args.profile, args.out))
    if "longevity" in args.only:
        print()
        for line in longevity.report():
            print(line, flush=True)
    for part, lines_of in TABLES.items():
        if part in args.only:
            write_table(part, lines_of(args.peers, args.profile))
    raced = run_all(chosen_races, rounds=7, seconds=0.04) if chosen_races else []
    if raced:
        report.write_races(raced, setting, args.out)
    stepped = []
    if chosen_steps:
        print(f"\n{report.STEP_HEADER}")
        for step in chosen_steps:
            stepped.append(training.run(step, rounds=5, seconds=0.2, profile=args.profile))
            print(report.step_rows(stepped[-1]), flush=True)
        report.write_steps(stepped, setting, args.out)
    if raced and stepped:
        report.write_speedups(report.speedups(raced, stepped), setting, args.out)
    if "sweep" in args.only:
        sweep = run_all(races.sweep(args.step), rounds=4, seconds=0.04)
        report.write_sweep(sweep, setting, args.out)
    print(f"\nTables and plots are in {args.out}.")


if __name__ == "__main__":
    main()
