"""Keeps a function's own derivative rule, and converts the half of it that runs forward."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.interpreters import ad

from jax_ltgemm._convert import equations, reasons
from jax_ltgemm._convert.equations import Equation, is_reference
from jax_ltgemm._convert.values import as_array
from jax_ltgemm._convert.view import View

# Converts a program with the equation's inputs, and runs it on operands.
RunConverted = Callable[[Any, Sequence[Any]], Sequence[jax.Array]]


def keep_jvp(eqn: Equation, primal: Callable[..., Any], run: RunConverted) -> Callable[..., Any]:
    """`primal`, with the derivative of a `custom_jvp` equation."""
    converted = jax.custom_jvp(primal)

    @functools.partial(converted.defjvp, symbolic_zeros=True)
    def _(operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero | View)]
        results, derivative = _forward_half(jax.linearize, eqn, run, operands, moving)
        with reasons.left_alone(reasons.Reason.OWN_RULE):
            return results, derivative.join(eqn)(*(tangents[i] for i in moving))

    return converted


def keep_vjp(eqn: Equation, primal: Callable[..., Any], run: RunConverted) -> Callable[..., Any]:
    """`primal`, with the derivative of a `custom_vjp` equation."""
    # With symbolic zeros we learn which operands are differentiated, but JAX then saves no `Ref`.
    has_zeros = not any(map(is_reference, eqn.invars))

    def is_moving(operand: Any, var: Any) -> bool:
        if isinstance(operand, View) or is_reference(var):
            return False
        return operand.perturbed if has_zeros else jnp.issubdtype(var.aval.dtype, jnp.inexact)

    def forward(*given: Any) -> tuple[Any, "_Derivative"]:
        moving = [
            i for i, pair in enumerate(zip(given, eqn.invars, strict=True)) if is_moving(*pair)
        ]
        operands = custom_vjp_primal_tree_values(given) if has_zeros else given
        return _forward_half(jax.vjp, eqn, run, operands, moving)

    def backward(derivative: _Derivative, cotangents: Sequence[Any]) -> tuple[Any, ...]:
        filled = [
            ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in cotangents
        ]
        with reasons.left_alone(reasons.Reason.OWN_RULE):
            found = dict(zip(derivative.moving, derivative.join(eqn)(filled), strict=True))
        return tuple(map(found.get, range(len(eqn.invars))))

    converted = _ClassicCustomVjp(primal)
    converted.defvjp(forward, backward, symbolic_zeros=has_zeros)
    return converted


class _ClassicCustomVjp(jax.custom_vjp[Any]):
    """Ignores `jax_custom_vjp3`, whose form refuses symbolic zeros inside `jax.checkpoint`."""

    def __new__(cls, *args: Any) -> "_ClassicCustomVjp":
        return object.__new__(cls)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Derivative:
    """The linear function that `jax.vjp` or `jax.linearize` gave, as a pytree of what it saves.

    It saves operands as they are, since a `Ref` cannot be a result and a `View` should not be.

    Attributes:
        computed, operands: Each saved value, by its place among the function's leaves.
        indices: Which operand is at each of the latter places.
        moving: The operands that it is the derivative for.
    """

    computed: dict[int, jax.Array]
    operands: dict[int, Any]
    indices: tuple[tuple[int, int], ...] = dataclasses.field(metadata={"static": True})
    moving: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    tree: Any = dataclasses.field(metadata={"static": True})

    def join(self, eqn: Equation) -> Callable[..., Any]:
        leaves = self.computed | {
            place: as_array(self.operands[place], eqn.invars[index].aval, "a derivative rule")
            for place, index in self.indices
        }
        return self.tree.unflatten(leaves[place] for place in range(len(leaves)))


def _forward_half(
    split: Callable[..., Any],
    eqn: Equation,
    run: RunConverted,
    operands: Sequence[Any],
    moving: Sequence[int],
) -> tuple[list[jax.Array], _Derivative]:
    """Splits the original equation with `jax.vjp` or `jax.linearize`, and runs the first half."""

    def forward(*inputs: Any) -> tuple[Any, _Derivative]:
        def original(*arrays: jax.Array) -> list[jax.Array]:
            given = dict(zip(moving, arrays, strict=True))
            return list(equations.bind(eqn, [given.get(i, x) for i, x in enumerate(inputs)]))

        results, derivative = split(original, *(inputs[i] for i in moving))
        leaves, tree = jax.tree.flatten(derivative)
        index_of = {id(x): index for index, x in enumerate(inputs)}
        indices = tuple(
            (place, index_of[id(x)]) for place, x in enumerate(leaves) if id(x) in index_of
        )
        computed = {place: x for place, x in enumerate(leaves) if id(x) not in index_of}
        return results, _Derivative(computed, {}, indices, tuple(moving), tree)

    program, shapes = jax.make_jaxpr(forward, return_shape=True)(*(x.aval for x in eqn.invars))
    results, derivative = jax.tree.unflatten(jax.tree.structure(shapes), run(program, operands))
    saved = {place: operands[index] for place, index in derivative.indices}
    return results, dataclasses.replace(derivative, operands=saved)
