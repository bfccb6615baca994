"""`convert`."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Container, Sequence
from typing import Any, ParamSpec, TypeVar

import jax

from jax_ltgemm._convert import arguments
from jax_ltgemm._convert.arguments import Signature, Traced
from jax_ltgemm._convert.layout import Layout, merge
from jax_ltgemm._convert.plan import Findings, Origin, make_plan
from jax_ltgemm._convert.policy import Policy, Where, check_where
from jax_ltgemm._convert.rewrite import Rewriter
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.shapes import Shape
from jax_ltgemm._fp8.recipe import RecipeLike, parse_recipe
from jax_ltgemm._quantize.frozen import Frozen

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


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

    def run(signature: Signature, held: frozenset[int], arrays: list[Any]) -> tuple[Any, ...]:
        traced, findings = trace_and_plan(fn, signature, arrays, held, policy)
        results = Rewriter().run_to_arrays(traced.program, findings.plan, *traced.inputs)
        result, (updates, static) = traced.results.unflatten(results)
        kept = _unchanged_frozen(traced, findings, signature)[len(result[0]) :]
        updates = [x if index is None else None for x, index in zip(updates, kept, strict=True)]
        has_frozen = any(isinstance(x, View) for x in traced.inputs)
        has_work = has_frozen or any(use.is_picked for use in findings.uses)
        return result, (updates, static), arguments.separate((kept, has_work))[1]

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
        call: Any = functools.partial(cached, signature, held)
        if not _is_hashable(signature):
            call = jax.jit(functools.partial(run, signature, held), inline=True)
        (results, result_tree), (updates, update_tree), notes = call(arrays)
        kept, has_work = notes.fill([])
        if not has_work:
            warnings.warn(_NOTHING_PICKED, stacklevel=2)
        updates = [x if i is None else arrays[i] for x, i in zip(updates, kept, strict=True)]
        arguments.write_back(nodes, update_tree.fill(updates))
        return result_tree.fill(results)

    return functools.update_wrapper(converted, fn, updated=())


_NOTHING_PICKED = (
    "jax_ltgemm.convert converted no product. Check that `argnums` names the arguments that hold "
    "the weights, and check `where`. jax_ltgemm.explain says why each product was left alone."
)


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
        with contextlib.suppress(TypeError, AttributeError):
            return attempt(as_is)
    return traced, findings


def _unchanged_frozen(traced: Traced, findings: Findings, signature: Signature) -> list[int | None]:
    """For each result that is a frozen weight as it came, that weight's index among the arrays.

    NNX's transformations set every variable again, which must not leave a model dequantised.
    """

    def index_of(origin: Origin | None, shape: Shape) -> int | None:
        if not (origin and origin.is_frozen and origin.layout):
            return None
        index = signature.names.index(origin.name)
        given = traced.program.in_avals[traced.sources.index(index)].shape
        is_whole = shape == given and merge(origin.layout.factors) == merge(
            Layout.whole(given).factors
        )
        return index if is_whole else None

    return list(map(index_of, findings.results, (x.shape for x in traced.program.out_avals)))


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
