"""What happens to a frozen weight outside a product: it is moved, gathered from or dequantised."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding

from jax_ltgemm._backends.record import Record, attach
from jax_ltgemm._convert.equations import FLOATS
from jax_ltgemm._convert.layout import NoLayout, follow, size
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.dtypes import as_weakly_typed
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._sharding import meshes


def move(eqn: JaxprEqn, view: View, *indices: Any) -> list[View]:
    """Applies an equation for which `is_move` holds. Raises `NoLayout`."""
    if eqn.outvars[0].aval.dtype not in FLOATS:
        raise NoLayout
    if isinstance(sharding := eqn.params.get("sharding"), NamedSharding):
        if eqn.primitive.name == "sharding_constraint" and sharding.mesh.size > 1:
            view = _constrain(view, sharding)
    return [view.moved(layout) for layout in follow(view.layout, eqn, indices)]


def gather_rows(eqn: JaxprEqn, view: View, indices: jax.Array) -> jax.Array:
    """Runs a gather along one axis on a table of only its rows. Raises `NoLayout` for any other."""
    numbers, shape = eqn.params["dimension_numbers"], view.layout.shape
    if len(numbers.start_index_map) != 1 or numbers.operand_batching_dims or not indices.size:
        raise NoLayout
    (axis,) = numbers.start_index_map
    factors = view.layout.axes()[axis]
    if len(factors) != 1 or eqn.params["slice_sizes"][axis] != 1:
        raise NoLayout

    def gather(view: View, indices: jax.Array) -> jax.Array:
        rows = indices.ravel().astype(jnp.int32)
        inside = jnp.clip(rows, 0, size(factors) - 1)
        table = view.widen(eqn.outvars[0].aval.dtype, {factors[0]: inside})
        table = table.reshape((*shape[:axis], len(rows), *shape[axis + 1 :]))
        places = lax.iota(jnp.int32, len(rows))
        if eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
            places = jnp.where(rows == inside, places, len(rows))
        options = {name: eqn.params[name] for name in ("slice_sizes", "mode", "fill_value")}
        return lax.gather(table, places.reshape(indices.shape), numbers, **options)

    return compute_as(eqn.outvars[0].aval, gather, view, jnp.asarray(indices))


def as_array(value: Any, aval: Any, use: str) -> Any:
    """Dequantises a view, and records for `explain` what needed that. Other values pass through."""
    if not isinstance(value, View):
        return value
    weight = value.weight
    codes = weight.code_type if isinstance(weight, Packed) else str(weight.data.dtype)
    dtypes = codes, str(weight.scale.dtype), str(aval.dtype)
    reason = f"dequantises a frozen weight of shape {aval.shape} for {use}"
    record = Record(0, *weight.shape[:-3:-1], 1, dtypes, "xla", reason=reason)
    array = compute_as(aval, lambda view: view.widen(aval.dtype).reshape(aval.shape), value)
    return attach(record, [array])[0]


def compute_as(aval: Any, function: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Gives the function's result the type `aval`, and leaves explicit mesh axes to XLA within."""
    leaves: Sequence[Any] = jax.tree.leaves(args)
    if mesh := meshes.explicit_mesh([aval, *map(jax.typeof, leaves)]):
        sharding = NamedSharding(mesh, aval.sharding.spec)
        function = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
    with jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext():
        return typed_as(aval, function(*args))


def typed_as(aval: Any, array: jax.Array) -> jax.Array:
    """Restores the weak type, and the axes of `shard_map` that the value varies over."""
    varying = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    array = lax.pcast(array, tuple(sorted(varying)), to="varying") if varying else array
    return as_weakly_typed(array) if aval.weak_type else array


def _constrain(view: View, sharding: NamedSharding) -> View:
    """A constraint is a hint, so one that would cut the weight's groups is dropped."""
    try:
        compact = view.compact()
        specs, _ = compact.split(sharding.spec, sharding.mesh)
    except NoLayout:
        return view
    shardings = jax.tree.map(lambda spec: sharding.update(spec=spec), specs)
    return View(lax.with_sharding_constraint(compact.weight, shardings), compact.layout)
