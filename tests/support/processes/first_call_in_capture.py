"""cuBLASLt is first used inside a graph capture."""

import dataclasses
from unittest import mock

import jax

import jax_ltgemm as lt
from jax_ltgemm._backends import devices
from tests.support.choices import choices_for
from tests.support.oracle import BF16, assert_right, bias_of, operands

arguments = operands(256, 264, 272, BF16) | {"bias": bias_of(264), "activation": "relu"}


@jax.jit
def branches(taken, a, b):
    return jax.lax.cond(
        taken, lambda: lt.gemm(**arguments | {"a": a, "b": b}), lambda: a[:, :264] + b[:256]
    )


# Asking the library while lowering would create its handle early.
unasked = dataclasses.replace(devices.current_device(), query_workspaces=None)
with mock.patch.object(devices, "current_device", lambda: unasked):
    # XLA runs an executable once before it captures it, and then captures both branches.
    for _ in range(3):
        branches(False, arguments["a"], arguments["b"]).block_until_ready()
    for _ in range(2):
        assert_right(branches(True, arguments["a"], arguments["b"]), **arguments)

assert [origin for _, origin in choices_for(256, 264, 272)] == ["first"]
