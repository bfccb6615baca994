"""Saves into the folders 0, 1, 2 ... of a given one, each time in a child that dies a step later.

A step is a call that finishes or moves a file. The last child is the first that lives to the end.
"""

import itertools
import os
import signal
import sys
from pathlib import Path

import numpy as np

from jax_ltgemm.checkpoints import save

# With only NumPy arrays JAX starts no threads, so it is safe to fork.
PARAMS = {name: np.arange(100, dtype=np.float32) for name in "ab"}


def save_until(step, folder):
    steps = itertools.count()

    def fatal(function):
        def call(*arguments):
            if next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*arguments)

        return call

    os.fsync, os.replace = fatal(os.fsync), fatal(os.replace)
    save(PARAMS, folder, config={}, max_shard_bytes=400, progress=False)


for step in itertools.count():
    if not (child := os.fork()):
        save_until(step, Path(sys.argv[1], str(step)))
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status != -signal.SIGKILL:
        sys.exit(status)
