"""Shardings that are part of JAX's types: explicit axes, and the manual ones of `shard_map`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jax_ltgemm._core.axes import Labelled, Sizes, flat_size
from jax_ltgemm._core.problem import Operands, Problem, sizes_of, subset
from jax_ltgemm._core.reference import scaled_along_k
from jax_ltgemm._core.weight import weight_and
from jax_ltgemm._sharding.partition import Partition, mesh_axes_of, spec_of


def explicit_mesh(types: Iterable[Any]) -> AbstractMesh | None:
    """The mesh of these types or of the context, if it has explicit axes."""
    meshes = *(each.sharding.mesh for each in types), jax.sharding.get_abstract_mesh()
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)


def with_automatic_axes(
    function: Callable[..., Any], mesh: AbstractMesh | None, out_specs: Any
) -> Callable[..., Any]:
    """Wraps a function that JAX cannot type on explicit axes, such as one that sorts or gathers.

    XLA chooses the shardings within it, and its results get `out_specs`. If there is no mesh or it
    has no explicit axes, the function is returned as it is.
    """
    if mesh is None or not mesh.explicit_axes:
        return function
    automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=out_specs)
    if mesh.manual_axes:
        # Under `shard_map`, JAX fails if the backward pass needs a value that was made within
        # `auto_axes`. So it makes those values again.
        automatic = jax.checkpoint(automatic)

    def on_mesh(*args: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh):
            return automatic(*args)

    return on_mesh


def types_of(operands: Operands) -> list[Any]:
    return [jax.typeof(operand.array) for operand in operands.values()]


def partition_of(axes: str, array_type: Any) -> Partition:
    spec: PartitionSpec = array_type.sharding.spec
    names = (() if x is None else x if isinstance(x, tuple) else (x,) for x in spec)
    return dict(zip(axes, names, strict=True))


def with_out_partition(problem: Problem, partition: Partition) -> Problem:
    return dataclasses.replace(
        problem, out_partition=tuple(pair for pair in partition.items() if pair[1])
    )


def is_partial_sum(array_type: Any) -> bool:
    kinds = array_type.sharding.spec, array_type.manual_axis_type
    return any(kind.reduced or kind.unreduced for kind in kinds)


def result_type(problem: Problem, operands: Operands, out_sharding: Any) -> Any:
    """Asks JAX's own rules for the result's sharding. They also raise where `jnp.dot` would."""
    addends = () if "bounds" in operands else ("c", "bias")  # A grouped bias is gathered by row.
    sizes, terms = sizes_of(operands), subset(operands, "a", "b", *addends)

    def stand_in(terms: Operands) -> jax.Array:
        a, b = terms["a"], terms["b"]
        more = "".join(label for label in problem.out_axes if label not in a.axes + b.axes)
        left = lax.broadcast(a.arrange(a.labels, sizes), [sizes[label] for label in more])
        right = b.arrange(b.labels, sizes)
        subscripts = f"{more}{a.labels},{b.labels}->{problem.out_axes}"
        out = jnp.einsum(subscripts, left != 0, right != 0, out_sharding=out_sharding)
        if out_sharding is None:
            for addend in subset(terms, "c", "bias").values():
                out = out | (addend.arrange(problem.out_axes, sizes) != 0)
        return out

    return jax.make_jaxpr(stand_in)(terms).out_avals[0]


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Makes the arrays vary over the same manual axes. Its transpose sums their gradients."""
    varying = {axis for array in arrays for axis in jax.typeof(array).manual_axis_type.varying}

    def cast(array: jax.Array) -> jax.Array:
        missing = tuple(sorted(varying - jax.typeof(array).manual_axis_type.varying))
        return lax.pcast(array, missing, to="varying") if missing else array

    return list(map(cast, arrays))


def shard_for_epilogue(problem: Problem, operands: Operands) -> Operands:
    """Reshards the other operands like what each is combined with: `a`, `b` or the result.

    With explicit axes, JAX refuses elementwise operations on arrays whose shardings conflict.
    """
    types = types_of(operands)
    partners = {f"{name}_scale": name for name in scaled_along_k(problem, operands)}
    partners["a_preactivation"] = "a"

    def reshard(name: str, operand: Labelled) -> Labelled:
        partition: Partition = dict(problem.out_partition)
        if partner := operands.get(partners.get(name, "")):
            partition = {**partition, **partition_of(partner.axes, jax.typeof(partner.array))}
        return _reshard(operand, partition, types)

    kept = weight_and(operands, "a") if problem.weight_only else ("a", "b")
    return {name: x if name in kept else reshard(name, x) for name, x in operands.items()}


def may_be_sharded(operands: Operands) -> bool:
    """Whether the operands' types or the context have a mesh with automatic or explicit axes."""
    meshes = *(each.sharding.mesh for each in types_of(operands)), jax.sharding.get_abstract_mesh()
    return any(mesh.auto_axes or mesh.explicit_axes for mesh in meshes)


def mesh_context(operands: Operands) -> contextlib.AbstractContextManager[Any]:
    mesh = explicit_mesh(types_of(operands))
    return jax.sharding.use_abstract_mesh(mesh) if mesh else contextlib.nullcontext()


def _reshard(operand: Labelled, partition: Partition, types: Iterable[Any]) -> Labelled:
    if mesh := explicit_mesh(types):
        sharding = NamedSharding(mesh, spec_of(operand.axes, partition))
        return operand.with_array(jax.sharding.reshard(operand.array, sharding))
    return operand


def shard_like(operand: Labelled, partner: Labelled) -> Labelled:
    """Reshards the operand so that each label has the partner's explicit mesh axes."""
    like = jax.typeof(partner.array)
    return _reshard(operand, partition_of(partner.axes, like), [like, jax.typeof(operand.array)])


def gather(operand: Labelled, label: str) -> Labelled:
    """Reshards the operand so that no explicit mesh axis shards this label."""
    own = jax.typeof(operand.array)
    return _reshard(operand, {**partition_of(operand.axes, own), label: ()}, [own])


def merge_partition(partition: Partition, groups: Mapping[str, str]) -> Partition:
    """The partition after each group of labels is flattened into one new label."""
    return {label: mesh_axes_of(group, partition) for label, group in groups.items()}


def flatten(operand: Labelled, groups: Mapping[str, str]) -> Labelled:
    """Makes one axis, with a new label, of each group of labels. Other axes must have length 1."""
    sizes = dict(zip(operand.axes, operand.array.shape, strict=True))
    partition = merge_partition(partition_of(operand.axes, jax.typeof(operand.array)), groups)
    shape = {label: flat_size(group, sizes) for label, group in groups.items()}
    array = operand.arrange("".join(groups.values()), sizes)
    return Labelled(reshape(array, shape, partition), "".join(groups), operand.block)


def reshape(array: jax.Array, shape: Sizes, partition: Partition) -> jax.Array:
    """Reshapes to axes with these labels and lengths, and on an explicit mesh this partition."""
    mesh = explicit_mesh([jax.typeof(array)])
    sharding = NamedSharding(mesh, spec_of(shape, partition)) if mesh else None
    return lax.reshape(array, tuple(shape.values()), out_sharding=sharding)
