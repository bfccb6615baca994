"""Lowers an `Operation`, on one device or on each device of any kind of mesh.

Partitioning waits until now, because a `shard_map` made while tracing could not take an axis that
`vmap` maps later.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jax_ltgemm._sharding import automatic, meshes
from jax_ltgemm._sharding.partition import Operation, spec_of


def is_sharded(ctx: mlir.LoweringRuleContext) -> bool:
    return automatic.is_needed(ctx) or meshes.explicit_mesh(ctx.avals_in) is not None


def lower(
    operation: Operation,
    ctx: mlir.LoweringRuleContext,
    args: Sequence[Any],
    finish: Callable[[Sequence[jax.Array]], Sequence[jax.Array]] = list,
) -> Sequence[Any]:
    """Explicit axes are partitioned by `shard_map`, and automatic ones by a callback from XLA.

    If a mesh has both kinds, all become automatic. `finish` is applied to the whole results.
    """
    calls_back = automatic.is_needed(ctx)
    if calls_back and (reason := operation.why_only_xla(ctx.avals_in) or automatic.obstacle(ctx)):
        operation, calls_back = operation.in_xla(reason), False  # XLA partitions plain JAX itself.
    result_types: Any = ctx.avals_out
    mesh = meshes.explicit_mesh(result_types)

    def on_whole_arrays(*arrays: jax.Array) -> list[jax.Array]:
        if calls_back:
            return list(automatic.partitioned(operation, *arrays))
        return list(operation.on_shards({}, *arrays))

    def function(*arrays: jax.Array) -> Sequence[jax.Array]:
        if mesh and not mesh.auto_axes:
            return finish(_on_explicit_axes(operation, mesh, arrays, result_types))
        specs = [result.sharding.spec for result in result_types]
        return finish(meshes.with_automatic_axes(on_whole_arrays, mesh, specs)(*arrays))

    context = automatic.with_mesh(ctx) if calls_back else ctx
    return mlir.lower_fun(function, multiple_results=True)(context, *args)


def _on_explicit_axes(
    operation: Operation,
    mesh: AbstractMesh,
    arrays: Sequence[jax.Array],
    result_types: Sequence[Any],
) -> Sequence[jax.Array]:
    partition = operation.choose_partition(
        list(map(meshes.partition_of, operation.operand_axes, map(jax.typeof, arrays))),
        meshes.partition_of(operation.result_axes[0], result_types[0]),
        operation.sizes(arrays),
        mesh.shape,
    )
    in_specs = tuple(spec_of(axes, partition) for axes in operation.operand_axes)
    with jax.sharding.use_abstract_mesh(mesh):
        sharded = jax.shard_map(
            functools.partial(operation.on_shards, partition),
            axis_names=frozenset(mesh.explicit_axes),
            in_specs=in_specs,
            out_specs=[spec_of(axes, partition) for axes in operation.result_axes],
            check_vma=False,
        )
        results = sharded(*jax.sharding.reshard(tuple(arrays), in_specs))
        return jax.sharding.reshard(results, [result.sharding.spec for result in result_types])
