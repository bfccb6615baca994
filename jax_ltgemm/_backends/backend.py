"""`Backend`: what a way of running products on a GPU must provide."""

import dataclasses
from collections.abc import Callable
from typing import Generic, TypeVar

import jax

from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.record import Record
from jax_ltgemm._core.problem import Operands, Problem

Plan = TypeVar("Plan")


class NoKernel(Exception):
    """A back end cannot run the product. The message says why, and `explain` shows it."""


@dataclasses.dataclass(frozen=True)
class Backend(Generic[Plan]):
    """A back end's functions. All of them run while JAX lowers a program.

    Attributes:
        implementations: The values of `implementation`, besides `None`, that allow it.
        declines: Gives a reason to leave a product to others that holds for any device and any
            shard, or `None`. If every back end has one, XLA partitions the product by itself.
        plan: Decides how to run one device's product, or raises `NoKernel`.
        execute: Emits the operations of a plan, and returns what `reference.gemm` would.
        describe: Gives a plan's row in `explain`.
        applies: Whether it is meant for this kind of product at all. If not, it gives no reason.
    """

    implementations: tuple[str, ...]
    declines: Callable[[Problem, Operands], str | None]
    plan: Callable[[Problem, Operands, Device], Plan]
    execute: Callable[[Plan], list[jax.Array]]
    describe: Callable[[Plan], Record]
    applies: Callable[[Problem, Operands], bool] = lambda problem, operands: True
