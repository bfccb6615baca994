"""Explicit mesh axes: lowering partitions an operation by the shardings in its types."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_ltgemm._sharding.meshes import explicit_mesh, partition_of, with_automatic_axes
from jax_ltgemm._sharding.partition import Operation, spec_of


def partitioned(
    operation: Operation,
    on_automatic_mesh: Callable[..., Sequence[jax.Array]],
    arrays: Sequence[jax.Array],
    result_types: Sequence[Any],
) -> Sequence[jax.Array]:
    """Runs the operation under `shard_map`, and gives its results the shardings of `result_types`.

    If the mesh also has automatic axes, all become automatic and `on_automatic_mesh` runs instead.
    """
    mesh = explicit_mesh(result_types)
    assert mesh is not None
    out_specs = [result.sharding.spec for result in result_types]
    if mesh.auto_axes:
        return with_automatic_axes(lambda *x: list(on_automatic_mesh(*x)), mesh, out_specs)(*arrays)

    with jax.sharding.use_abstract_mesh(mesh):
        operands = list(zip(operation.operand_axes, arrays, strict=True))
        partition = operation.choose_partition(
            [partition_of(axes, jax.typeof(array)) for axes, array in operands],
            partition_of(operation.result_axes[0], result_types[0]),
            operation.sizes(arrays),
            mesh.shape,
        )
        in_specs = tuple(spec_of(axes, partition) for axes in operation.operand_axes)
        sharded = jax.shard_map(
            functools.partial(operation.on_shards, partition),
            axis_names=frozenset(mesh.explicit_axes),
            in_specs=in_specs,
            out_specs=[spec_of(axes, partition) for axes in operation.result_axes],
            check_vma=False,
        )
        return jax.sharding.reshard(
            sharded(*jax.sharding.reshard(tuple(arrays), in_specs)), out_specs
        )
