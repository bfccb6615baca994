"""`quantize_weights`, which learns from a trace which axes of each weight are contracted."""

import collections
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jax_ltgemm._api.formats import Format, freeze, parse_format, recipe_of
from jax_ltgemm._convert import arguments, roles, skipped
from jax_ltgemm._convert.calibration.calibrate import calibrate
from jax_ltgemm._convert.calibration.samples import Samples
from jax_ltgemm._convert.calibration.targets import Target
from jax_ltgemm._convert.convert import check_function
from jax_ltgemm._convert.equations import FLOATS
from jax_ltgemm._convert.layout import NoLayout
from jax_ltgemm._convert.matrices import Matrices
from jax_ltgemm._convert.origins import Origins
from jax_ltgemm._convert.plan import analyse
from jax_ltgemm._convert.policy import Policy, Where, check_where
from jax_ltgemm._convert.reasons import Reason
from jax_ltgemm._convert.sites import Site
from jax_ltgemm._convert.stored import StoredWeight
from jax_ltgemm._convert.trace import trace
from jax_ltgemm._core.checks import check_flags
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._quantize.older_checkpoints import watch_flax_restores
from jax_ltgemm._quantize.tiled import Tiled
from jax_ltgemm._sharding import meshes

_Params = TypeVar("_Params")

_HIDDEN_AXES = "it is reshaped, transferred or chosen in a way that hides its contracted axes"


def quantize_weights(
    fn: Callable[..., Any],
    params: _Params,
    *example_args: Any,
    format: Recipe | str,
    where: Where | None = None,
    group_size: int | None = None,
    calibration: Iterable[tuple[Any, ...]] | None = None,
    progress: bool = True,
) -> _Params:
    """Stores the weights of `fn(params, *example_args)` in a few bits, for `convert(fn)`.

    The tree keeps its structure, its shardings and its ties. Each picked weight becomes a private
    pytree that can be saved, and that `fn` sees in its original shape and type under `convert`.

    Args:
        params: A `jax.ShapeDtypeStruct` in place of a weight gives a result whose leaves are such
            too, to restore a checkpoint into.
        example_args: Only their shapes and types matter, so a `jax.ShapeDtypeStruct` will do.
        format: A recipe, for FP8 with that recipe's scales; `"int8"`, which is symmetric;
            `"int4"`, which has zero points; or `"mxfp4"` or `"nvfp4"`.
        where: As for `convert`. With `None`, no format touches an output head, a router or a
            low-rank adapter, and a recipe also spares weights with `n` or `k` below 512.
        group_size: How many inputs share a scale: 16, 32, 64, 128, 256, or -1 for all. It is only
            for `"int4"`, whose default is 128, and `"int8"`, whose default is -1.
        calibration: Tuples like `example_args`, whose shapes may differ. `fn` runs on each, and
            the weights are then rounded by GPTQ, to suit the inputs that their products saw. Each
            matrix of a stack has its own statistics, and one that saw no rows is rounded to
            nearest. Only values change, not the structure. An iterator is read once.
        progress: Whether calibration shows a progress bar on standard error.

    Raises:
        ValueError: If a product's input is not finite during calibration. It names the weight.

    Warns:
        UserWarning: If no weight is picked, and for those that cannot be stored: their products
            contract different axes, or `fn` computes with them first or gives them to this library.
    """
    check_function(fn)
    check_flags(progress=progress)
    parsed = parse_format("format", format, group_size)
    samples = None if calibration is None else Samples(calibration, len(example_args))
    watch_flax_restores()
    policy = Policy(recipe_of(parsed), check_where(where), fuse=False)
    arrays, structure = arguments.separate(((params, *example_args), {}))
    by_name = dict(zip(structure.names, arrays, strict=True))
    uses, verdicts = collections.defaultdict(list), collections.defaultdict(set)
    complaints, origins = list[str](), Origins()

    def find_uses(arrays: list[Any]) -> None:
        traced = trace(fn, structure, arrays, frozenset({0}))
        analysis = analyse(traced.program, traced.weights)
        origins.update(analysis.origins)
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
    targets = {}
    for weight in picked:
        name, *_ = names = list({use.origin.name: None for use in uses[weight]})
        try:
            matrices = _arrange(by_name[name], uses[weight])
            nearest = _freeze(by_name[name], matrices, parsed)
            targets[weight] = Target(names, by_name[name], matrices, uses[weight], nearest)
        except NoLayout as reason:
            why = str(reason) or _HIDDEN_AXES
            complaints.append(f"quantize_weights leaves {name} as it is: {why}.")
    for complaint in complaints:
        warnings.warn(complaint, stacklevel=2)

    frozen = [x.nearest for x in targets.values()]
    # Calibration changes only values, which a tree to restore into does not have.
    if samples and not all(isinstance(x.array, jax.ShapeDtypeStruct) for x in targets.values()):
        frozen = calibrate(fn, params, list(targets.values()), origins, samples, progress)
    stored = {
        weight: StoredWeight.of(tiled, x.matrices.layout(), jax.typeof(x.array).dtype)
        for (weight, x), tiled in zip(targets.items(), frozen, strict=True)
    }
    ((params, *_), _), _ = structure.join([stored.get(id(x), x) for x in arrays])
    return params


def _arrange(w: Any, uses: Sequence[Site]) -> Matrices:
    if (dtype := jax.typeof(w).dtype) not in FLOATS:
        raise NoLayout(f"its type is {dtype}")
    return Matrices.of(w, uses)


def _freeze(w: Any, matrices: Matrices, format: Format) -> Tiled:
    def store(w: jax.Array) -> Tiled:
        if not matrices.sharding:
            return freeze(matrices.arrange(jnp.asarray(w)), format)
        return freeze(_sharded(matrices.arrange, w, matrices.sharding), format)

    return jax.eval_shape(store, w) if isinstance(w, jax.ShapeDtypeStruct) else store(w)


def _sharded(function: Callable[..., jax.Array], w: jax.Array, sharding: NamedSharding) -> Any:
    if not sharding.mesh.explicit_axes:
        return jax.jit(function, out_shardings=sharding)(w)
    mesh = sharding.mesh.abstract_mesh
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.jit(meshes.with_automatic_axes(function, mesh, sharding))(w)
