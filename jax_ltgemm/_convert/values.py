"""What happens to a frozen weight outside a product: it is moved, gathered from or dequantised."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from jax_ltgemm._convert.equations import FLOATS, Equation
from jax_ltgemm._convert.layout import NoLayout, clamp
from jax_ltgemm._convert.located import Located
from jax_ltgemm._convert.moves import follow
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.dtypes import as_weakly_typed
from jax_ltgemm._sharding import meshes


def move(eqn: Equation, view: View, *indices: Any) -> list[View]:
    """Applies an equation for which `is_move` holds. Raises `NoLayout`."""
    if eqn.outvars[0].aval.dtype not in FLOATS:
        raise NoLayout
    sharding = eqn.params["sharding"] if eqn.primitive.name == "sharding_constraint" else None
    if isinstance(sharding, NamedSharding) and sharding.mesh.size > 1:
        view = _constrain(view, sharding, eqn.outvars[0].aval)
    return [view.moved(layout) for layout in follow(view.layout, eqn, indices)]


def gather_rows(eqn: Equation, view: View, indices: jax.Array) -> jax.Array:
    """Runs a gather along one axis on a table of only its rows. Raises `NoLayout` for any other."""
    numbers, shape = eqn.params["dimension_numbers"], view.layout.shape
    lengths, factors = eqn.params["slice_sizes"], view.layout.axes()
    partial = [axis for axis in numbers.start_index_map if lengths[axis] != shape[axis]]
    if len(partial) != 1 or lengths[partial[0]] != 1 or len(factors[partial[0]]) != 1:
        raise NoLayout
    if any(isinstance(length, int) and not length for length in indices.shape):
        raise NoLayout
    axis, column = partial[0], numbers.start_index_map.index(partial[0])

    def gather(view: View, indices: jax.Array) -> jax.Array:
        rows = indices[..., column].ravel()
        inside = clamp(rows, shape[axis] - 1)
        table = view.widen(eqn.outvars[0].aval.dtype, {factors[axis][0]: inside})
        table = table.reshape((*shape[:axis], rows.size, *shape[axis + 1 :]))
        places = lax.iota(jnp.int32, rows.size)
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            places = jnp.where(rows == inside.astype(rows.dtype), places, -1)
        starts = indices.astype(jnp.int32).at[..., column].set(places.reshape(indices.shape[:-1]))
        options = {name: eqn.params[name] for name in ("slice_sizes", "mode", "fill_value")}
        return lax.gather(table, starts, numbers, **options)

    return compute_as(eqn.outvars[0].aval, gather, view, jnp.asarray(indices))


def resume(eqn: Equation, operands: Sequence[Any]) -> list[jax.Array]:
    """Makes a deferred call of this library, with the frozen weights that its views stand for."""
    call = eqn.params["call"]

    def argument(index: int, value: Any) -> Any:
        with contextlib.suppress(NoLayout):
            if isinstance(value, View) and index in call.weights:
                return value.plain()
        return as_array(value, eqn.invars[index].aval, "a call of this library")

    results = call.function(*(argument(*pair) for pair in enumerate(operands)))
    pairs = zip(call.result_types, results, strict=True)
    return [typed_as(aval, x.astype(aval.dtype)) for aval, x in pairs]


def as_array(value: Any, aval: Any, use: str) -> Any:
    """Dequantises a view, and records for `explain` what needed that. Other values pass through."""
    if not isinstance(value, View):
        return without_location(value)
    array = compute_as(aval, lambda view: view.widen(aval.dtype).reshape(aval.shape), value)
    reason = f"dequantises a frozen weight of shape {aval.shape} for {use}"
    return value.with_note(array, aval.dtype, reason)


def without_location(value: Any) -> Any:
    return value.array if isinstance(value, Located) else value


def compute_as(aval: Any, function: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Gives the function's result the type `aval`, and leaves explicit mesh axes to XLA within."""
    leaves: Sequence[Any] = jax.tree.leaves(args)
    mesh = meshes.explicit_mesh([aval, *map(jax.typeof, leaves)])
    function = meshes.with_automatic_axes(function, mesh, aval.sharding.spec)
    with jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext():
        return typed_as(aval, function(*args))


def typed_as(aval: Any, array: jax.Array) -> jax.Array:
    """Restores the weak type, and the axes of `shard_map` that the value varies over."""
    varying = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    array = lax.pcast(array, tuple(sorted(varying)), to="varying") if varying else array
    return as_weakly_typed(array) if aval.weak_type else array


def _constrain(view: View, sharding: NamedSharding, aval: Any) -> View:
    """A constraint is a hint, so one that would cut the weight's groups is dropped."""
    try:
        compact = view.compact()
        specs, _ = compact.split(sharding.spec, sharding.mesh)
    except NoLayout:
        (codes, *others), tree = jax.tree.flatten(view)
        reason = f"drops the constraint {sharding.spec}, which would cut a frozen weight's groups"
        codes = view.with_note(lax.optimization_barrier(codes), aval.dtype, reason)
        return jax.tree.unflatten(tree, [codes, *others])
    shardings = jax.tree.map(lambda spec: sharding.update(spec=spec), specs)
    return View(lax.with_sharding_constraint(compact.weight, shardings), compact.layout)
