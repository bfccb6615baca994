"""Meshes that show in JAX's types: explicit axes, and the manual ones of `shard_map`."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ltgemm._core.axes import Labelled, Sizes, extent
from jax_ltgemm._core.problem import Operands, Problem, select, sizes_of
from jax_ltgemm._core.reference import scaled_along_k
from jax_ltgemm._sharding.partition import Cuts, across, spec_of


def explicit_mesh(types: Iterable[Any]) -> AbstractMesh | None:
    """The mesh of these types or of the context, if it has explicit axes."""
    meshes = *(each.sharding.mesh for each in types), jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def types_of(operands: Operands) -> list[Any]:
    return [jax.typeof(operand.array) for operand in operands.values()]


def cuts_of(axes: str, array_type: Any) -> Cuts:
    spec: PartitionSpec = array_type.sharding.spec
    names = (() if x is None else x if isinstance(x, tuple) else (x,) for x in spec)
    return dict(zip(axes, names, strict=True))


def cut_result(problem: Problem, cuts: Cuts) -> Problem:
    return dataclasses.replace(problem, out_cuts=tuple(pair for pair in cuts.items() if pair[1]))


def is_partial_sum(array_type: Any) -> bool:
    kinds = array_type.sharding.spec, array_type.manual_axis_type
    return any(kind.reduced or kind.unreduced for kind in kinds)


def result_type(problem: Problem, operands: Operands, out_sharding: Any) -> Any:
    """Asks JAX's own rules for the result's sharding. They also raise where `jnp.dot` would."""
    sizes, terms = sizes_of(operands), select(operands, "a", "b", "c", "bias")

    def outline(terms: Operands) -> jax.Array:
        a, b = terms["a"], terms["b"]
        more = "".join(label for label in problem.out_axes if label not in a.axes + b.axes)
        left = lax.broadcast(a.spread(a.labels, sizes), [sizes[label] for label in more])
        right = b.spread(b.labels, sizes)
        subscripts = f"{more}{a.labels},{b.labels}->{problem.out_axes}"
        out = jnp.einsum(subscripts, left != 0, right != 0, out_sharding=out_sharding)
        if out_sharding is None:
            for addend in select(terms, "c", "bias").values():
                out = out | (addend.spread(problem.out_axes, sizes) != 0)
        return out

    return jax.make_jaxpr(outline)(terms).out_avals[0]


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Makes the arrays vary over the same manual axes. Transposed, that sums their gradients."""
    varying = {axis for array in arrays for axis in jax.typeof(array).manual_axis_type.varying}

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(varying - jax.typeof(array).manual_axis_type.varying))
        return lax.pcast(array, missing, to="varying") if missing else array

    return list(map(cast, arrays))


def conform(problem: Problem, operands: Operands) -> Operands:
    """Shards each operand like what the plain definition combines it with, to give it a type."""
    mesh = explicit_mesh(types_of(operands))
    if mesh is None:
        return operands
    partners = {f"{name}_scale": name for name in scaled_along_k(operands)} | {"a_gelu": "a"}

    def reshard(name: str, operand: Labelled) -> Labelled:
        cuts: Cuts = dict(problem.out_cuts)
        if partner := operands.get(partners.get(name, "")):
            cuts = {**cuts, **cuts_of(partner.axes, jax.typeof(partner.array))}
        sharding = NamedSharding(mesh, spec_of(operand.axes, cuts))
        return Labelled(jax.sharding.reshard(operand.array, sharding), operand.axes)

    return {name: x if name in ("a", "b") else reshard(name, x) for name, x in operands.items()}


def may_be_sharded(operands: Operands) -> bool:
    """Whether a mesh with axes that are not manual is in sight."""
    meshes = *(each.sharding.mesh for each in types_of(operands)), jax.sharding.get_abstract_mesh()
    return any(mesh.auto_axes or mesh.explicit_axes for mesh in meshes)


def mesh_context(operands: Operands) -> contextlib.AbstractContextManager[Any]:
    mesh = explicit_mesh(types_of(operands))
    return jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext()


def _recut(operand: Labelled, cuts: Cuts, types: Iterable[Any]) -> Labelled:
    if mesh := explicit_mesh(types):
        sharding = NamedSharding(mesh, spec_of(operand.axes, cuts))
        return Labelled(jax.sharding.reshard(operand.array, sharding), operand.axes)
    return operand


def shard_like(operand: Labelled, partner: Labelled) -> Labelled:
    """With the partner's explicit cuts, and no others."""
    like = jax.typeof(partner.array)
    return _recut(operand, cuts_of(partner.axes, like), [like, jax.typeof(operand.array)])


def gather(operand: Labelled, label: str) -> Labelled:
    """With no explicit cut of this label."""
    own = jax.typeof(operand.array)
    return _recut(operand, {**cuts_of(operand.axes, own), label: ()}, [own])


def join_cuts(cuts: Cuts, groups: Mapping[str, str]) -> Cuts:
    return {label: across(group, cuts) for label, group in groups.items()}


def flatten(operand: Labelled, groups: Mapping[str, str]) -> Labelled:
    """Makes one axis, with a new label, of each group of labels. Other axes must have length 1."""
    sizes = dict(zip(operand.axes, operand.array.shape, strict=True))
    cuts = join_cuts(cuts_of(operand.axes, jax.typeof(operand.array)), groups)
    shape = {label: extent(group, sizes) for label, group in groups.items()}
    array = operand.spread("".join(groups.values()), sizes)
    return Labelled(reshape(array, shape, cuts), "".join(groups))


def reshape(array: jax.Array, shape: Sizes, cuts: Cuts) -> jax.Array:
    """To axes with these labels and lengths, which on an explicit mesh get these cuts."""
    mesh = explicit_mesh([jax.typeof(array)])
    sharding = NamedSharding(mesh, spec_of(shape, cuts)) if mesh else None
    return lax.reshape(array, tuple(shape.values()), out_sharding=sharding)
