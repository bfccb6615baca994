"""`convert`."""

import functools
import operator
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from jax_ltgemm._convert import arguments
from jax_ltgemm._convert.arguments import Signature, Static, Traced
from jax_ltgemm._convert.layout import Layout
from jax_ltgemm._convert.plan import Origin, Plan, Use, make_plan
from jax_ltgemm._convert.policy import Policy, Where, check_where
from jax_ltgemm._convert.rewrite import Rewriter
from jax_ltgemm._convert.view import View
from jax_ltgemm._fp8.recipe import RecipeLike, parse_recipe

_Arguments, _Result = ParamSpec("_Arguments"), TypeVar("_Result")


def convert(
    fn: Callable[_Arguments, _Result],
    recipe: RecipeLike = None,
    *,
    argnums: int | Sequence[int] = 0,
    where: Where | None = None,
) -> Callable[_Arguments, _Result]:
    """Returns `fn` with its products replaced by this library's, however they were written.

    A product's weight is the operand that comes from `argnums` through nothing but casts,
    transposes, reshapes, slices and sharding constraints. A product with no weight, or with two, is
    left alone, and `explain` lists it. A `Quantized`, a `Packed` or a leaf from `quantize_weights`
    in any argument looks like an array to `fn`, and is a weight that stays in its few bits.

    As under `jax.jit`, `fn` is traced once for each signature. Arguments that are not arrays are
    static, and updates to NNX arguments are written back. Convert first, then differentiate.

    Args:
        recipe: Runs the picked products and their gradients in FP8, as for `linear`.
        argnums: The positional arguments that hold the weights, as for `jax.grad`.
        where: `where(product)` picks products. Its argument has `weight`, the weight's key path in
            the arguments as a string, `scope`, `m`, `n`, `k`, `batch` and `dtype`. `None` picks
            all, but under a recipe it spares the output head and products with `n` or `k` below
            512. With neither a recipe nor `where`, XLA keeps the products that it runs as fast.

    Warns:
        UserWarning: If no product is picked.
    """
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}. Pass a function.")
    policy, positions = Policy(parse_recipe(recipe), check_where(where)), _check_argnums(argnums)

    def run(signature: Signature, held: frozenset[int], arrays: list[Any]) -> tuple[Any, Static]:
        traced = arguments.trace(fn, signature, arrays)
        plan, uses = plan_call(traced, signature, held, policy)
        results = Rewriter().run_to_arrays(traced.jaxpr, plan, *traced.inputs)
        has_work = any(use.is_picked or use.origin.is_frozen for use in uses)
        return traced.results.unflatten(results), arguments.separate(has_work)[1]

    run.__name__ = getattr(fn, "__name__", "converted")
    cached = jax.jit(run, static_argnums=(0, 1), inline=True)

    def converted(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise TypeError(
                f"argnums is {argnums}, but the function was called with {len(args)} positional "
                "arguments. Pass the weights by position."
            )
        held = frozenset(position % len(args) for position in positions)
        arrays, signature, nodes = arguments.flatten(args, kwargs)
        if _is_hashable(signature):
            (results, static), has_work = cached(signature, held, arrays)
        else:
            uncached = jax.jit(functools.partial(run, signature, held), inline=True)
            (results, static), has_work = uncached(arrays)
        if not has_work.fill([]):
            warnings.warn(_NOTHING_PICKED, stacklevel=2)
        result, updates = static.fill(results)
        arguments.write_back(nodes, updates)
        return result

    return functools.update_wrapper(converted, fn, updated=())


_NOTHING_PICKED = (
    "jax_ltgemm.convert converted no product. Check that `argnums` names the arguments that hold "
    "the weights, and check `where`. jax_ltgemm.explain says why each product was left alone."
)


def plan_call(
    traced: Traced, signature: Signature, held: Collection[int], policy: Policy
) -> tuple[Plan, list[Use]]:
    """Plans a traced call, whose weights are those that are frozen or in the arguments `held`."""
    inputs = zip(traced.inputs, traced.jaxpr.in_avals, strict=True)
    origins = [
        Origin(name, isinstance(x, View), Layout.whole(aval.shape))
        if isinstance(x, View) or position in held
        else None
        for (x, aval), name, position in zip(
            inputs, signature.names, signature.positions, strict=True
        )
    ]
    return make_plan(traced.jaxpr, origins, policy)


def _check_argnums(argnums: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, argnums if isinstance(argnums, Sequence) else [argnums]))
    except TypeError:
        raise TypeError(f"argnums is {argnums!r}. Pass an integer or a sequence of them.") from None


def _is_hashable(signature: Signature) -> bool:
    try:
        hash(signature)
    except TypeError:
        return False
    return True
