"""`convert`."""

import contextlib
import dataclasses
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from jax_ltgemm._convert import arguments
from jax_ltgemm._convert.arguments import Separated, Signature, Traced
from jax_ltgemm._convert.layout import Layout
from jax_ltgemm._convert.plan import Findings, Origin, make_plan
from jax_ltgemm._convert.policy import Policy, Where, check_where
from jax_ltgemm._convert.rewrite import Rewriter
from jax_ltgemm._convert.view import View
from jax_ltgemm._fp8.recipe import RecipeLike, parse_recipe
from jax_ltgemm._quantize.frozen import Frozen

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_NOTHING_PICKED = (
    "jax_ltgemm.convert converted no product. Check that `argnums` names the arguments that hold "
    "the weights, and check `where`. jax_ltgemm.explain says why each product was left alone."
)
_WEIGHTS_IN_FN = (
    "fn is a model that holds arrays, but jax_ltgemm.convert finds weights only in the arguments. "
    "Pass the model as one: convert(lambda model, x: model(x))(model, x). In linen, convert "
    "model.apply, and in Keras, model.stateless_call."
)


def convert(
    fn: Callable[_Arguments, _Result],
    recipe: RecipeLike = None,
    *,
    argnums: int | Sequence[int] = 0,
    where: Where | None = None,
) -> Callable[_Arguments, _Result]:
    """Returns `fn` with its products replaced by this library's, however they were written.

    A product's weight is the operand that comes from `argnums` through nothing but casts,
    transposes, reshapes, slices and changes of sharding. A product with no weight, or with two, is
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
        UserWarning: If no product is picked, or if `fn` is itself a model that holds arrays.
    """
    check_function(fn)
    policy, positions = Policy(parse_recipe(recipe), check_where(where)), _check_argnums(argnums)
    if _is_a_model(fn):
        warnings.warn(_WEIGHTS_IN_FN, stacklevel=2)

    def run(signature: Signature, held: frozenset[int], arrays: list[Any]) -> _Outcome:
        traced, findings = trace_and_plan(fn, signature, arrays, held, policy)
        results = Rewriter().run_to_arrays(traced.program, findings.plan, *traced.inputs)
        result, updates = traced.results.unflatten(results)
        first = len(result.arrays)
        kept = _unchanged_frozen(traced, findings.results, signature, first)
        changed = [x for index, x in enumerate(updates.arrays) if index not in kept]
        has_work = any(isinstance(x, View) for x in traced.inputs)
        has_work = has_work or any(use.is_picked for use in findings.uses)
        return _Outcome(result, updates._replace(arrays=changed), (*kept.items(),), has_work)

    run.__name__ = getattr(fn, "__name__", "converted")
    cached = _compiled_or_replayed(run, static_argnums=(0, 1))

    def converted(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not all(-len(args) <= position < len(args) for position in positions):
            raise TypeError(
                f"argnums is {argnums}, but the function was called with {len(args)} positional "
                "arguments. Pass the weights by position."
            )
        held = frozenset(position % len(args) for position in positions)
        arrays, signature, nodes = arguments.flatten(args, kwargs)
        if _is_hashable(signature):
            outcome = cached(signature, held, arrays)
        else:
            outcome = _compiled_or_replayed(functools.partial(run, signature, held))(arrays)
        if not outcome.has_work:
            warnings.warn(_NOTHING_PICKED, stacklevel=2)
        for place, index in outcome.kept:
            outcome.updates.arrays.insert(place, arrays[index])
        arguments.write_back(nodes, outcome.updates.join())
        return outcome.result.join()

    return functools.update_wrapper(converted, fn, updated=())


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Outcome:
    """What a converted call gives.

    Attributes:
        updates: The NNX variables that were set, without the arrays in `kept`.
        kept: The updates that `_unchanged_frozen` found.
        has_work: Whether a product was picked or a weight is frozen.
    """

    result: Separated
    updates: Separated
    kept: tuple[tuple[int, int], ...] = dataclasses.field(metadata={"static": True})
    has_work: bool = dataclasses.field(metadata={"static": True})


def _compiled_or_replayed(run: Callable[..., _Outcome], **options: Any) -> Callable[..., _Outcome]:
    """`jax.jit`, but it replays its trace if the arrays in its last argument are being traced.

    JAX takes much longer to differentiate a nested `jit` than the same equations in line.
    """
    compiled, trace = jax.jit(run, **options), jax.make_jaxpr(run, return_shape=True, **options)

    def call(*args: Any) -> _Outcome:
        leaves = jax.tree.leaves(args[-1])
        if not any(isinstance(x, jax.core.Tracer) for x in leaves):
            return compiled(*args)
        program, shapes = trace(*args)
        return jax.tree.unflatten(jax.tree.structure(shapes), jaxpr_as_fun(program)(*leaves))

    return call


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}. Pass a function.")


def trace_and_plan(
    fn: Callable[..., Any],
    signature: Signature,
    arrays: Sequence[Any],
    held: Container[int],
    policy: Policy,
) -> tuple[Traced, Findings]:
    """The call's weights are those that are frozen, and the arrays in the arguments `held`."""

    def attempt(as_is: Container[str]) -> tuple[Traced, Findings]:
        traced = arguments.trace(fn, signature, arrays, as_is)
        inputs = zip(traced.inputs, traced.sources, traced.program.in_avals, strict=True)
        origins = [
            Origin(signature.names[index], isinstance(x, View), Layout.whole(aval.shape))
            if isinstance(x, View) or signature.positions[index] in held
            else None
            for x, index, aval in inputs
        ]
        return traced, make_plan(traced.program, origins, policy)

    # This library's own calls choose their kernels while tracing, so they need the frozen weight
    # itself, and our layers may not even accept an array of its shape. If `fn` also needs it to be
    # an array, they get it dequantised, which `explain` reports.
    frozen = {
        name for name, x in zip(signature.names, arrays, strict=True) if isinstance(x, Frozen)
    }
    try:
        traced, findings = attempt(())
    except Exception:
        if frozen:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                return attempt(frozen)
        raise
    if as_is := frozen & findings.passed_to_library:
        with contextlib.suppress(Exception):  # The first trace will do.
            return attempt(as_is)
    return traced, findings


def _unchanged_frozen(
    traced: Traced, origins: Sequence[Origin | None], signature: Signature, first: int
) -> dict[int, int]:
    """The results from `first` on that are a frozen weight as it came, and that weight's index.

    NNX's transformations set every variable again, which must not leave a model dequantised.
    """
    inputs = zip(traced.sources, traced.program.in_avals, strict=True)
    given = {signature.names[index]: (index, aval.shape) for index, aval in inputs}
    unchanged = {}
    for place, origin in enumerate(origins[first:]):
        if origin and origin.is_frozen and origin.layout:
            index, shape = given[origin.name]
            if origin.layout.is_all_of(shape):
                unchanged[place] = index
    return unchanged


def _is_a_model(fn: Any) -> bool:
    """Whether it holds its own weights, or is a method of something that does."""
    owner, name = getattr(fn, "__self__", fn), getattr(fn, "__name__", "")
    if hasattr(type(owner), "stateless_call"):  # A Keras layer.
        return not name.startswith("stateless_")
    if (linen := sys.modules.get("flax.linen")) and isinstance(owner, linen.Module):
        return owner.scope is not None and name != "apply"
    # NNX and Equinox models are pytrees.
    has_matrices = any(isinstance(x, jax.Array) and x.ndim > 1 for x in jax.tree.leaves(owner))
    return has_matrices and not isinstance(fn, functools.partial)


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
