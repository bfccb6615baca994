"""Which results of a product are computed, and which are saved for the backward pass.

These rules, for dead code and for `jax.checkpoint`, serve both dense and grouped products.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import Offloadable, Saveable
from jax.extend.core import JaxprEqn, Primitive, Var
from jax.interpreters import partial_eval

from jax_ltgemm._core.activations import Activation
from jax_ltgemm._core.dtypes import at_least_f32


def define_rules(primitive: Primitive) -> None:
    partial_eval.dce_rules[primitive] = _drop_unused
    partial_eval.partial_eval_jaxpr_custom_rules[primitive] = _split_for_checkpoint


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops an amax or a preactivation that nothing reads."""
    eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
    if not any(used):
        return [False] * len(eqn.invars), None
    problem = eqn.params["problem"]
    outvars = dict(zip(problem.results, eqn.outvars, strict=True))
    wanted = dict(zip(problem.results, used, strict=True))
    problem = dataclasses.replace(
        problem,
        amax_axes=problem.amax_axes if wanted.get("amax") else None,
        returns_preactivation=wanted.get("preactivation", False),
    )
    kept = [outvars[name] for name in problem.results]
    params = eqn.params | {"problem": problem}
    return [True] * len(eqn.invars), eqn.replace(outvars=kept, params=params)


def _split_for_checkpoint(
    policy: Any, unknown: Sequence[bool], available: Sequence[bool], eqn: JaxprEqn
) -> tuple[JaxprEqn | None, JaxprEqn | None, list[bool], list[bool], list[Var]]:
    """Splits the equation for `jax.checkpoint`, whose policies know only `dot_general`.

    Returns its parts for the forward and the backward pass, which results are unknown in the first
    and available in the second, and the values that the first must save for the second.
    """
    no, yes = [False] * len(eqn.outvars), [True] * len(eqn.outvars)
    verdict = None if any(unknown) else _ask_about_a_dot(policy, eqn)
    if verdict is True or verdict is Saveable:
        problem = eqn.params["problem"]
        if list(problem.results) != ["out", "preactivation"]:
            return eqn, None, no, no, []
        # As in plain JAX, only the activation's argument is saved, and its result is recomputed.
        out, z = eqn.outvars
        activate = _as_equation(lambda z: _activate(problem.activation, z), [z])
        return eqn, activate.replace(outvars=[out]), no, yes, [z]
    if isinstance(verdict, Offloadable):
        forward, backward, copies = _offload(eqn, verdict)
        return forward, backward, no, yes, copies
    pairs = zip(eqn.invars, available, strict=True)
    saved = [var for var, there in pairs if isinstance(var, Var) and not there]
    return (None, eqn, yes, yes, saved) if any(unknown) else (eqn, eqn, no, yes, saved)


def _ask_about_a_dot(policy: Any, eqn: JaxprEqn) -> Any:
    """What a policy says of the equivalent `dot_general`. Groups count as a batch axis."""
    problem = eqn.params["problem"]
    operands = eqn.params["structure"].unflatten([var.aval for var in eqn.invars])
    a, b = operands["a"], operands["b"]

    def shared_axes(in_result: bool) -> tuple[tuple[int, ...], ...]:
        shared = [x for x in a.labels if x in b.labels and (x in problem.out_axes) == in_result]
        return tuple(tuple(map(operand.axes.index, shared)) for operand in (a, b))

    batch = ((0,), (0,)) if "bounds" in operands else shared_axes(True)
    return policy(
        lax.dot_general_p,
        a.array,
        b.array,
        dimension_numbers=(shared_axes(False), batch),
        precision=None,
        preferred_element_type=problem.out_dtype,
        out_sharding=None,
    )


def _offload(eqn: JaxprEqn, verdict: Offloadable) -> tuple[JaxprEqn, JaxprEqn, list[Var]]:
    """An equation that also copies the results away, one that fetches them, and the copies."""

    def move(arrays: Sequence[jax.Array], memory_kind: str) -> list[jax.Array]:
        space = jax.memory.Space.Device if memory_kind == "device" else jax.memory.Space.Host
        return [jax.device_put(array, space) for array in arrays]

    def multiply_and_offload(*arrays: jax.Array) -> list[jax.Array]:
        results = eqn.primitive.bind(*arrays, **eqn.params)
        return [*results, *move(results, verdict.dst)]

    forward = _as_equation(multiply_and_offload, eqn.invars)
    copies = list(forward.outvars[len(eqn.outvars) :])
    backward = _as_equation(lambda *arrays: move(arrays, verdict.src), copies)
    forward = forward.replace(outvars=[*eqn.outvars, *copies])
    return forward, backward.replace(outvars=eqn.outvars), copies


def _activate(activation: Activation, z: jax.Array) -> jax.Array:
    return activation(z.astype(at_least_f32(z.dtype))).astype(z.dtype)


def _as_equation(function: Any, inputs: Sequence[Any]) -> JaxprEqn:
    (call,) = jax.make_jaxpr(jax.jit(function))(*(var.aval for var in inputs)).eqns
    return call.replace(invars=list(inputs))
