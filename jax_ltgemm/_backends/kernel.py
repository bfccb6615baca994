"""`Kernel`: what a way of running products on a GPU must provide."""

import dataclasses
from collections.abc import Callable

import jax

from jax_ltgemm._backends.devices import Device
from jax_ltgemm._backends.record import Record
from jax_ltgemm._core.problem import Implementation, Operands, Problem

# What `reference.gemm` would return, and a function that gives the product's row in `explain`.
Emitted = tuple[list[jax.Array], Callable[[], Record]]


class NoKernel(Exception):
    """A kernel does not take the product. The message says why, and `explain` shows it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Kernel:
    """A kernel's functions, which see one device's product while JAX lowers a program.

    Attributes:
        is_for: Whether it is meant for this GPU. If not, it is passed over without a reason.
        applies: Whether it is meant for this kind of product, as that was called. The same holds.
        obstacle: Why it cannot compute all of the product, or `None`.
        why_slower: Why a later kernel or a rewrite would be faster, or `None`.
        run: Emits the call. It raises `NoKernel` for an obstacle that only planning reveals.
        takes_groups: The last three get the grouped form `mk,ekn->mn`, even of a dense product,
            which has no `bounds` if it is one group. Otherwise it is given only dense products.
        adds_c: In that form, it also takes a dense product's `c`, if `beta` is 1.
        repays_widening: It gains enough over the loop to widen every group's frozen weight for it.
        implementations: The values of `implementation`, besides `None`, that allow it.
    """

    is_for: Callable[[Device], bool] = lambda device: True
    applies: Callable[[Problem, Operands], bool] = lambda problem, operands: True
    obstacle: Callable[[Problem, Operands, Device], str | None]
    why_slower: Callable[[Problem, Operands, Device], str | None]
    run: Callable[[Problem, Operands, Device], Emitted]
    takes_groups: bool = True
    adds_c: bool = False
    repays_widening: bool = False
    implementations: tuple[Implementation, ...] = ("cuda",)

    def refusal(self, problem: Problem, operands: Operands, device: Device) -> str | None:
        question = problem, operands, device
        return self.obstacle(*question) or self.why_slower(*question)
