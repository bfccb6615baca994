"""What the extension has chosen, and fresh processes for it to choose in."""

import os
import subprocess
import sys
from pathlib import Path


def choices_for(*shape):
    """The algorithm and the origin of each choice for M, N and K."""
    from jax_ltgemm import _extension

    return [
        (algorithm, origin)
        for _, problem, algorithm, origin in _extension.choices()
        if (problem["m"], problem["n"], problem["k"]) == shape
    ]


def run_python(*arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
