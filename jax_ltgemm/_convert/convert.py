"""`convert`."""

import dataclasses
import functools
import operator
import sys
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
from jax.extend.core import jaxpr_as_fun

from jax_ltgemm._convert import arguments
from jax_ltgemm._convert.arguments import Structure
from jax_ltgemm._convert.emit import Emitter
from jax_ltgemm._convert.graph import Graph
from jax_ltgemm._convert.inlining import bring_heads_to_losses
from jax_ltgemm._convert.located import Located
from jax_ltgemm._convert.plan import Analysis, analyse, make_plan, read_in_place
from jax_ltgemm._convert.policy import Policy, Where, check_where
from jax_ltgemm._convert.trace import Results, Traced, trace
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.checks import check_flags
from jax_ltgemm._fp8.recipe import RecipeLike, parse_recipe

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MOST_VERSIONS = 256  # A Python number that counts steps would otherwise fill the memory.
_NOTHING_PICKED = (
    "jax_ltgemm.convert converted no product{}. Check that `argnums` names the arguments that hold "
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
    fuse: bool = True,
) -> Callable[_Arguments, _Result]:
    """Returns `fn` with its products replaced by this library's, however they were written.

    A product's weight is the operand that comes from `argnums` through nothing but casts,
    transposes, reshapes, slices and changes of sharding. A product with no weight, or with two, is
    left alone, and `explain` lists it. A `Quantized`, a `Packed` or a leaf from `quantize_weights`
    in any argument looks like an array to `fn`, and is a weight that stays in its few bits.

    As under `jax.jit`, `fn` is traced once for each signature. Arguments that are not arrays are
    static, and changes to NNX arguments last. Convert first, then differentiate.

    Args:
        recipe: Runs the picked products and their gradients in FP8, as for `linear`.
        argnums: The positional arguments that hold the weights, as for `jax.grad`.
        where: `where(product)` picks products. Its argument has `weight`, the weight's key path in
            the arguments as a string, `scope`, `m`, `n`, `k`, `batch` and `dtype`. With `None`, a
            recipe spares output heads, routers, low-rank adapters and products with `n` or `k`
            below 512. Of the products that get no recipe, XLA keeps those that it runs as fast.
        fuse: Whether products take in what surrounds them: a bias, a residual, an activation, the
            gate of a gated MLP, a second layer after GELU, and a head's loss. Products of few rows
            that share their input become one launch, with an RMSNorm before them. A `scan` with no
            checkpoint recomputes its cheap work in the backward pass. Only roundings change.

    Warns:
        UserWarning: If no product is picked, or if `fn` is itself a model that holds arrays.
    """
    check_function(fn)
    check_flags(fuse=fuse)
    policy = Policy(parse_recipe(recipe), check_where(where), fuse)
    indices = _check_argnums(argnums)
    if _is_a_model(fn):
        warnings.warn(_WEIGHTS_IN_FN, stacklevel=2)
    versions: dict[Hashable, _Version] = {}

    def converted(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        if not all(-len(args) <= index < len(args) for index in indices):
            raise TypeError(
                f"argnums is {argnums}, but the function was called with {len(args)} positional "
                "arguments. Pass the weights by position."
            )
        positions = frozenset(index % len(args) for index in indices)
        with arguments.tracking_updates():
            arrays, structure = arguments.separate((args, kwargs), is_tracked=True)
            key = structure.key()
            known = versions.get(key)
            version = known or _Version(fn, policy, structure, positions)
            computed, summary = version.run(arrays)
            # If `fn` has changed a static argument, it must run again to make that change again.
            if not known and structure.key() == key:
                versions[key] = version
                if len(versions) > _MOST_VERSIONS:
                    versions.pop(next(iter(versions)), None)
            if not summary.has_work:
                # A product that the recipe spares may still have been padded or fused.
                to_what = " to FP8" if policy.recipe else ""
                warnings.warn(_NOTHING_PICKED.format(to_what), stacklevel=2)
            return summary.results.join(computed, arrays)

    return functools.update_wrapper(converted, fn, updated=())


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class _Summary:
    """What a conversion gives besides its program.

    Attributes:
        has_work: Whether a product was picked or a weight is frozen.
        donated: The indices of the arrays that the function gives to a `jit` as donations.
    """

    results: Results
    has_work: bool
    donated: tuple[int, ...]


class _Version:
    """The converted function for one set of static arguments. JAX caches it by array types."""

    def __init__(
        self,
        fn: Callable[..., Any],
        policy: Policy,
        structure: Structure,
        positions: frozenset[int],
    ) -> None:
        def compile_call(*arrays: Any) -> tuple[list[jax.Array], _Summary]:
            traced = trace(fn, structure, arrays, positions, is_tracked=True)
            analysis = analyse(traced.program, traced.weights)
            donations = _donated(analysis.graph)
            if policy.fuse:
                analysis = bring_heads_to_losses(analysis, traced.weights)
            plan, is_any_picked = make_plan(analysis, policy)
            results, computed = _keep_frozen_results(traced, analysis)
            names = read_in_place(plan)
            inputs = (
                Located.whole(x) if origin and origin.name in names else x
                for x, origin in zip(traced.inputs, traced.weights, strict=True)
            )
            outputs = Emitter().run_to_arrays(analysis.graph.program, plan, *inputs)
            has_work = is_any_picked or any(isinstance(x, View) for x in traced.inputs)
            donated = tuple(i for i in donations if i not in results.kept)
            return [outputs[i] for i in computed], _Summary(results, has_work, donated)

        self._name = compile_call.__name__ = getattr(fn, "__name__", "converted")
        self._compile = jax.make_jaxpr(compile_call, return_shape=True)
        self._jitted: Callable[..., Any] | None = None

    def run(self, arrays: Sequence[Any]) -> tuple[list[jax.Array], _Summary]:
        def in_line(*arrays: Any) -> tuple[list[jax.Array], _Summary]:
            program, (_, summary) = self._compile(*arrays)
            return jaxpr_as_fun(program)(*jax.tree.leaves(arrays)), summary

        # JAX takes much longer to differentiate a nested `jit` than the same equations in line.
        if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(arrays)):
            return in_line(*arrays)
        if self._jitted is None:
            _, (_, summary) = self._compile(*arrays)
            in_line.__name__ = self._name
            self._jitted = jax.jit(in_line, donate_argnums=summary.donated)
        return self._jitted(*arrays)


def check_function(fn: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}. Pass a function.")


def _keep_frozen_results(traced: Traced, analysis: Analysis) -> tuple[Results, list[int]]:
    """Hands a frozen weight back as it came, if a result is that weight after moves that cancel.

    NNX's transformations move every variable, which must not leave a model dequantised. Also gives
    the indices of the program's results that are still needed.
    """
    graph, kept, computed = analysis.graph, list(traced.results.kept), []
    frozen = {x.name: i for i, x in enumerate(traced.weights) if x and x.is_frozen}
    places = [place for place, index in enumerate(kept) if index is None]
    for index, (place, value) in enumerate(zip(places, graph.results, strict=True)):
        origin = analysis.origins.get(value)
        if origin and origin.is_frozen and origin.layout:
            given = graph.inputs[frozen[origin.name]].aval
            if origin.layout.is_all_of(given.shape) and value.aval.dtype == given.dtype:
                kept[place] = frozen[origin.name]
                continue
        computed.append(index)
    return dataclasses.replace(traced.results, kept=tuple(kept)), computed


def _donated(graph: Graph) -> list[int]:
    donations = {
        operand
        for node in graph.nodes
        if node.name == "jit"
        for operand, flag in zip(node.operands, node.eqn.params["donated_invars"], strict=True)
        if flag
    }
    return [index for index, value in enumerate(graph.inputs) if value in donations]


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
