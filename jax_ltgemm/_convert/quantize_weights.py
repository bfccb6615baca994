"""`quantize_weights`, which learns from a trace which axes of each weight are contracted."""

import collections
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from jax_ltgemm._api.formats import Format, freeze, parse_format, recipe_of
from jax_ltgemm._convert import arguments, roles, skipped
from jax_ltgemm._convert.convert import check_function
from jax_ltgemm._convert.equations import FLOATS
from jax_ltgemm._convert.layout import Factor, Layout, NoLayout, join, size
from jax_ltgemm._convert.plan import analyse
from jax_ltgemm._convert.policy import Policy, Where, check_where
from jax_ltgemm._convert.reasons import Reason
from jax_ltgemm._convert.sites import Site
from jax_ltgemm._convert.stored import StoredWeight
from jax_ltgemm._convert.trace import trace
from jax_ltgemm._convert.view import mesh_axes
from jax_ltgemm._core.shapes import Shape
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._quantize.older_checkpoints import watch_flax_restores
from jax_ltgemm._sharding import meshes

_Params = TypeVar("_Params")

_HIDDEN_AXES = "it is reshaped, transferred or chosen in a way that hides its contracted axes"


def quantize_weights(
    fn: Callable[..., Any],
    params: _Params,
    *example_args: Any,
    format: Recipe | str,
    where: Where | None = None,
) -> _Params:
    """Stores the weights of `fn(params, *example_args)` in a few bits, for `convert(fn)`.

    The tree keeps its structure, its shardings and its ties. Each picked weight becomes a private
    pytree that can be saved, and that `fn` sees in its original shape and type under `convert`.

    Args:
        params: A `jax.ShapeDtypeStruct` in place of a weight gives a result whose leaves are such
            too, to restore a checkpoint into.
        example_args: Only their shapes and types matter, so a `jax.ShapeDtypeStruct` will do.
        format: A recipe, for FP8 with that recipe's scales; `"int8"`, with a scale for each output;
            or `"int4"`, as `pack` makes by default.
        where: As for `convert`. With `None`, no format touches an output head, a router or a
            low-rank adapter, and a recipe also spares weights with `n` or `k` below 512.

    Warns:
        UserWarning: If no weight is picked, and for those that cannot be stored: their products
            contract different axes, or `fn` computes with them first or gives them to this library.
    """
    check_function(fn)
    format = parse_format("format", format)
    watch_flax_restores()
    policy = Policy(recipe_of(format), check_where(where), fuse=False)
    arrays, structure = arguments.separate(((params, *example_args), {}))
    by_name = dict(zip(structure.names, arrays, strict=True))
    uses, verdicts = collections.defaultdict(list), collections.defaultdict(set)
    complaints = list[str]()

    def find_uses(arrays: list[Any]) -> None:
        traced = trace(fn, structure, arrays, frozenset({0}))
        analysis = analyse(traced.program, traced.weights)
        for site in (x for x in analysis.sites if not x.origin.is_frozen):
            weight = id(by_name[site.origin.name])  # Tied weights are one object.
            uses[weight].append(site)
            verdicts[weight].add(
                policy.why_not_picked(site.product, analysis.roles.get(roles.key(site)))
            )
        unused = {name for name, w in by_name.items() if id(w) not in uses}
        complaints.extend(skipped.complaints(analysis, unused))

    jax.eval_shape(find_uses, arrays)
    # One use as a head, say, spares a weight. One that is merely small does not.
    harmless = {Reason.SMALL, Reason.NOT_PICKED}
    picked = [x for x, reasons in verdicts.items() if reasons - harmless == {None}]
    if not (picked or complaints):
        complaints.append("quantize_weights picked no weight. Check `where`.")
    stored = {}
    for weight in picked:
        name = uses[weight][0].origin.name
        try:
            stored[weight] = _store(by_name[name], uses[weight], format)
        except NoLayout as reason:
            why = str(reason) or _HIDDEN_AXES
            complaints.append(f"quantize_weights leaves {name} as it is: {why}.")
    for complaint in complaints:
        warnings.warn(complaint, stacklevel=2)
    ((params, *_), _), _ = structure.join([stored.get(id(x), x) for x in arrays])
    return params


class _Axes(NamedTuple):
    """The factors of a weight, by the axis of `[..., K, N]` that they go to."""

    stack: list[Factor]
    k: list[Factor]
    n: list[Factor]


def _store(w: Any, uses: Sequence[Site], format: Format) -> StoredWeight:
    dtype = jax.typeof(w).dtype
    if dtype not in FLOATS:
        raise NoLayout(f"its type is {dtype}")
    factors = _cut_at_strides(w.shape, uses)
    axes, sharding = _assign_axes(factors, uses), _named_sharding(w)
    # An axis's mesh axes go to its outermost factor, and stay in force if that leads its group.
    spec = dict(enumerate(sharding.spec if sharding else ()))
    outermost = (x for x in factors if x.stride * x.length == w.shape[x.axis])
    names = {x: mesh_axes(spec[x.axis]) for x in outermost if spec.get(x.axis)}
    groups = [[x] for x in axes.stack]
    groups += [sorted(group, key=lambda x: x not in names) for group in (axes.k, axes.n)]

    def as_matrices(w: jax.Array) -> jax.Array:
        w = w.reshape([x.length for x in factors]).transpose([*map(factors.index, join(groups))])
        return w.reshape([size(group) for group in groups])

    def store(w: jax.Array) -> Frozen:
        if not (sharding and names):
            return freeze(as_matrices(jnp.asarray(w)), format)
        specs = (tuple(name for x in group for name in names.get(x, ())) for group in groups)
        wanted = sharding.update(spec=PartitionSpec(*(x or None for x in specs)))
        return freeze(_sharded(as_matrices, w, wanted), format)

    places = {
        x: Factor(axis, size(group[index + 1 :]), x.length)
        for axis, group in enumerate(groups)
        for index, x in enumerate(group)
    }
    layout = Layout(w.shape, tuple(places[x] for x in factors), (0,) * len(groups))
    frozen = jax.eval_shape(store, w) if isinstance(w, jax.ShapeDtypeStruct) else store(w)
    return StoredWeight.of(frozen, layout, dtype)


def _named_sharding(w: Any) -> NamedSharding | None:
    """A traced array shows only the explicit axes of its mesh."""
    sharding = getattr(jax.typeof(w) if isinstance(w, jax.core.Tracer) else w, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def _sharded(function: Callable[..., jax.Array], w: jax.Array, sharding: NamedSharding) -> Any:
    if not sharding.mesh.explicit_axes:
        return jax.jit(function, out_shardings=sharding)(w)
    mesh = sharding.mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(meshes.with_automatic_axes(function, mesh, sharding))(w)


def _factors_of(use: Site, axes: Sequence[int] | None = None) -> tuple[Factor, ...]:
    if use.origin.layout is None:
        raise NoLayout
    factors = use.origin.layout.axes()
    return join(factors if axes is None else (factors[axis] for axis in axes))


def _cut_at_strides(shape: Shape, uses: Sequence[Site]) -> list[Factor]:
    """Splits the weight's axes wherever a product's view of them does."""
    factors, seen = [], join(map(_factors_of, uses))
    for axis, length in enumerate(shape):
        strides = sorted({1, length, *(x.stride for x in seen if x.axis == axis)}, reverse=True)
        for outer, stride in itertools.pairwise(strides):
            if outer % stride:
                raise NoLayout
            factors.append(Factor(axis, stride, outer // stride))
    return factors


def _assign_axes(factors: Sequence[Factor], uses: Sequence[Site]) -> _Axes:
    """What no product contracts or keeps as columns is stacked: layers, experts and the like."""

    def covered(use: Site, axes: Sequence[int]) -> list[Factor]:
        parts = _factors_of(use, axes)
        return [
            x
            for x in factors
            if any(y.axis == x.axis and y.stride <= x.stride < y.stride * y.length for y in parts)
        ]

    k, *others = (covered(use, use.weight_axes.summed) for use in uses)
    if any(other != k for other in others):
        raise NoLayout("its products contract different axes")
    free = [covered(use, use.weight_axes.free) for use in uses]
    n = [x for x in factors if all(x in each for each in free)]
    return _Axes([x for x in factors if x not in k and x not in n], k, n)
