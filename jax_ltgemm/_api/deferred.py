"""Defers a call of this library, so that `convert` can give it a frozen weight.

A converted function sees a frozen weight as an array, but our calls choose their kernels while they
are traced, and need the weight itself. So while `deferring` is set, each call leaves one equation
that holds it as a Python function. `convert` calls that function again, with the weight in place.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_Function = TypeVar("_Function", bound=Callable[..., jax.Array])

deferring = jax.make_user_context(False)
call_p = Primitive("ltgemm_deferred")
call_p.multiple_results = True


class Call(NamedTuple):
    """The parameter of `call_p`. `function` takes a frozen weight at the indices `weights`."""

    function: Callable[..., Sequence[jax.Array]]
    weights: frozenset[int]
    result_types: tuple[Any, ...]


def deferrable(*weight_names: str) -> Callable[[_Function], _Function]:
    """Decorates a function whose arguments with these names may be frozen."""

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> jax.Array:
            if not deferring.value:
                return function(*args, **kwargs)
            named = inspect.signature(function).bind(*args, **kwargs).arguments
            weights = [named.get(name) for name in weight_names]
            weights = [x for each in weights for x in (each if type(each) is tuple else [each])]
            leaves, tree = jax.tree.flatten((args, kwargs))
            traced = [i for i, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]
            arrays = [leaves[i] for i in traced]
            indices = {i for i, x in enumerate(arrays) if any(x is weight for weight in weights)}
            constants = [None if i in traced else x for i, x in enumerate(leaves)]
            precision = jax.default_matmul_precision.value

            def on_arrays(*arrays: Any) -> list[jax.Array]:
                given = dict(zip(traced, arrays, strict=True))
                filled = (given.get(i, x) for i, x in enumerate(constants))
                args, kwargs = jax.tree.unflatten(tree, filled)
                with deferring(False), jax.default_matmul_precision(precision):
                    return [function(*args, **kwargs)]

            return _bind(on_arrays, frozenset(indices), arrays)[0]

        return cast(_Function, call)

    return decorate


def _bind(function: Callable[..., Any], weights: frozenset[int], arrays: Sequence[Any]) -> Any:
    program = jax.make_jaxpr(function)(*arrays)
    # An activation may have effects, or close over traced values. It cannot be called again then.
    if (
        not weights
        or program.effects
        or any(isinstance(x, jax.core.Tracer) for x in program.consts)
    ):
        return function(*arrays)
    return call_p.bind(*arrays, call=Call(function, weights, tuple(program.out_avals)))


def _batch(arrays: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call) -> Any:
    # Only the axes of a stack can be mapped.
    mapped = ((i, dims[i]) for i in call.weights)
    weights = frozenset(i for i, dim in mapped if dim is None or dim < arrays[i].ndim - 2)
    results = _bind(jax.vmap(call.function, tuple(dims)), weights, arrays)
    return results, [0] * len(results)


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call) -> Any:
    """The tangent is a deferred call too. An operand that has a tangent is no frozen weight."""
    moving = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    count, weights = len(primals), call.weights - set(moving)

    def jvp(*arrays: Any) -> Any:
        varied = _of_some(call.function, arrays[:count], moving)
        return jax.jvp(varied, [arrays[i] for i in moving], list(arrays[count:]))

    arrays = [*primals, *(tangents[i] for i in moving)]
    if not weights:
        return jvp(*arrays)
    return call_p.bind(*primals, call=call), _bind(lambda *xs: jvp(*xs)[1], weights, arrays)


def _transpose(cotangents: Sequence[Any], *arrays: Any, call: Call) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(arrays) if ad.is_undefined_primal(x)}
    known = [i for i in range(len(arrays)) if i not in linear]

    def transposed(*given: Any) -> Any:
        fixed = dict(zip(known, given, strict=False))
        varied = _of_some(call.function, [*map(fixed.get, range(len(arrays)))], [*linear])
        return jax.linear_transpose(varied, *linear.values())(list(given[len(known) :]))

    weights = frozenset(known.index(i) for i in call.weights if i in known)
    operands = [*(arrays[i] for i in known), *map(ad.instantiate_zeros, cotangents)]
    found = dict(zip(linear, _bind(transposed, weights, operands), strict=True))
    return list(map(found.get, range(len(arrays))))


def _of_some(function: Callable[..., Any], fixed: Sequence[Any], free: Sequence[int]) -> Any:
    """The function of only the arguments at the indices `free`."""

    def partial(*arrays: Any) -> Any:
        given = dict(zip(free, arrays, strict=True))
        return function(*(given.get(i, x) for i, x in enumerate(fixed)))

    return partial


def _make_call(*arrays: jax.Array, call: Call) -> Sequence[jax.Array]:
    return call.function(*arrays)


call_p.def_impl(_make_call)
call_p.def_abstract_eval(lambda *_, call: call.result_types)
batching.primitive_batchers[call_p] = _batch
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
mlir.register_lowering(call_p, mlir.lower_fun(_make_call, multiple_results=True))
