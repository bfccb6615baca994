"""Random problems that a seed decides. Each is a test of its own, whose name ends in that seed."""

import contextlib
import os
import random
from unittest import mock

import jax
import numpy as np
import pytest

from jax_ltgemm import Tuning
from jax_ltgemm._backends.cublaslt import plan
from jax_ltgemm._backends.cublaslt.padding import pad


class Draw(random.Random):
    def chance(self, probability):
        return self.random() < probability

    def weighted(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def size(self):
        """Tiny, aligned, at the edge of a block, or anything."""
        tiny, aligned = self.randint(1, 8), 8 * self.choice([1, 2, 3, 4, 8, 16, 17, 32])
        edge = 128 * self.randint(1, 3) + self.choice([-1, 0, 1])
        return self.choice(
            [tiny, aligned, aligned, edge, self.randint(9, 70), self.randint(9, 300)]
        )

    def small_size(self):
        """Below a kernel's tile, or just beyond one."""
        return self.choice([self.randint(1, 8), self.randint(1, 48) | 1, self.randint(9, 96)])

    def long_size(self, most):
        """Mostly odd. Just past a round number, every split leaves whole tiles and a remainder."""
        past_round = 1024 * self.randint(2, most // 1024) + self.choice([1, 1, 1, 3, 8, 16])
        return self.choice([past_round, self.randint(2000, most) | 1])

    def tuning(self):
        """Mostly untimed, since timing holds the GPU far longer than a product does."""
        return Tuning(
            autotune=self.chance(0.3),
            workspace_bytes=self.weighted({2**25: 14, 2**20: 2, 5000: 1, 0: 3}),
            sm_count=self.weighted({0: 12, 1: 1, 7: 1, 64: 1}),
        )


def parametrize_seeds(metafunc, one_in=1):
    """Gives a test that takes `seed` its share of `--problems`."""
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(-(-metafunc.config.getoption("problems") // one_in)))


def padding(wanted):
    """Without it, odd rows and odd batch strides reach cuBLASLt, and misalign its pointers."""

    def only_where_required(dims, counts, layout, arithmetic, *args, **kwargs):
        if arithmetic.dtypes[0].itemsize > 1:
            return dims
        return pad(dims, counts, layout, arithmetic, *args, **kwargs)

    return mock.patch.object(plan, "pad", pad if wanted else only_where_required)


@contextlib.contextmanager
def running(problem, seed):
    """Reports a failure as the problem and the complaint, and keeps a long run healthy."""
    if seed % 64 == 63:
        jax.clear_caches()
    try:
        yield
    except Exception as error:
        report = f"{type(error).__name__}: {str(error).strip()[:600]}\n{problem}"
        if "PYTEST_XDIST_WORKER" in os.environ and not _device_works():
            # A kernel's fault would fail every later test here. xdist replaces a worker that dies.
            os._exit(1)
        raise pytest.fail.Exception(report, pytrace=False) from None


def _device_works():
    with contextlib.suppress(Exception):
        return float(jax.device_put(np.float32(1)) + 1) == 2
    return False
