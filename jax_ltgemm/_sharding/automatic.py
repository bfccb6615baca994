"""Automatic meshes: XLA's partitioner chooses shardings while compiling, and calls back here."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import (
    ArrayMapping,
    CompoundFactor,
    SdyShardingRule,
    custom_partitioning,
)
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jax_ltgemm._core.axes import UNIT, Labelled, Sizes
from jax_ltgemm._sharding.meshes import explicit_mesh
from jax_ltgemm._sharding.partition import Operation, Partition, spec_of

OPERATION_ATTRIBUTE = "ltgemm_operation"
_SHARDY_OPTION = "jax_use_shardy_partitioner"


def is_needed(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the program spans several devices, and the operands' types do not say how."""
    if (mesh := explicit_mesh(ctx.avals_in)) and not mesh.auto_axes:
        return False
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return any(n > 1 for x, n in context.mesh.shape.items() if x not in context.manual_axes)
    return context.num_devices > 1


def obstacle(ctx: mlir.LoweringRuleContext) -> str | None:
    """Why the partitioner cannot call back, if it cannot."""
    context: Any = ctx.module_context.axis_context
    if hasattr(context, "manual_axes"):
        return "only some of the mesh's axes are manual; leave axis_names out of shard_map"
    if ctx.module_context.lowering_parameters.for_export:
        return "an automatic mesh cannot be exported with a custom call; make its axes explicit"
    # From JAX 0.12.2 on, Shardy is the only partitioner and this option has no effect.
    if jax.__version_info__ < (0, 12, 2) and not jax.config.values.get(_SHARDY_OPTION, True):
        return f"{_SHARDY_OPTION} is off"
    if len(_devices(ctx)) < context.num_devices:
        return "an automatic mesh is lowered without its devices; make its axes explicit"
    return None


def with_mesh(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """Adds the mesh that `custom_partitioning` needs, which JAX withholds from our lowering.

    The mesh only names positions, so any devices will do. It gets an axis for each prime factor of
    the device count. It can then express the shardings of a mesh that appears only in
    `jit(in_shardings=...)`, and those that a reshape makes.
    """
    module: Any = ctx.module_context
    count = module.axis_context.num_devices
    avals: Any = ctx.avals_in
    meshes = jax.sharding.get_abstract_mesh(), *(aval.sharding.mesh for aval in avals)
    shape = next((mesh.axis_sizes for mesh in meshes if mesh.size == count), (count,))
    sizes = tuple(prime for size in shape for prime in _prime_factors(size))
    axis_context = dataclasses.replace(
        module.axis_context,
        device_assignment=tuple(_devices(ctx)[:count]),
        abstract_mesh=AbstractMesh(sizes, tuple(f"ltgemm{i}" for i in range(len(sizes)))),
    )
    return ctx.replace(module_context=module.replace(axis_context=axis_context))


def _prime_factors(number: int) -> list[int]:
    least = next((factor for factor in range(2, number + 1) if number % factor == 0), None)
    return [] if least is None else [least, *_prime_factors(number // least)]


def _devices(ctx: mlir.LoweringRuleContext) -> Sequence[jax.Device]:
    return jax.devices(ctx.module_context.backend)


def partitioned(operation: Operation, *arrays: jax.Array) -> Sequence[jax.Array]:
    """Runs the operation on each device's shards, whichever XLA chooses."""
    function = custom_partitioning(lambda *arrays: operation.reference(*arrays))
    function.def_partition(
        functools.partial(_partition_rule, operation, jax.enable_x64.value),
        decode_shardings=False,
        sharding_rule=_sharding_rule(operation, operation.sizes(arrays)),
    )
    # The operation is otherwise only in a closure, where the compilation cache would not see it.
    with set_xla_metadata(**{OPERATION_ATTRIBUTE: repr(operation)}):
        return function(*arrays)


def _sharding_rule(operation: Operation, sizes: Sizes) -> SdyShardingRule:
    """Tells Shardy which axes go together.

    An axis of whole blocks is factored into (blocks, block size), so its scales shard with it.
    """
    labels, block = "".join([*operation.operand_axes, *operation.result_axes]), operation.block
    in_blocks = {label.lower() for label in labels if label.isupper()}
    blocked = {x for x in in_blocks if sizes[x] % block == 0 and sizes[x] > block}
    units = itertools.count()

    def factor(label: str) -> str | CompoundFactor:
        if label in blocked:
            return CompoundFactor(f"axis{ord(label.upper())}", f"within_{label}")
        return f"unit{next(units)}" if label == UNIT else f"axis{ord(label)}"

    operands, results = (
        tuple(ArrayMapping(*map(factor, axes)) for axes in arrays)
        for arrays in (operation.operand_axes, operation.result_axes)
    )
    within: dict[str, Any] = {f"within_{label}": block for label in blocked}
    return SdyShardingRule(operands, results, **within)


def _partition_rule(
    operation: Operation, x64: bool, mesh: Mesh, arguments: Any, results: Any
) -> tuple[Mesh, Callable[..., Any], Any, Any]:
    operands = list(map(Labelled, arguments, operation.operand_axes))
    partition = operation.choose_partition(
        [_partition_of(operand, mesh) for operand in operands],
        _partition_of(Labelled(results[0], operation.result_axes[0]), mesh),
        operation.sizes(arguments),
        mesh.shape,
    )

    def on_each_device(*arrays: jax.Array) -> Sequence[jax.Array]:
        # This runs while compiling, perhaps on another thread or under the caller's mesh.
        with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return operation.on_shards(partition, *arrays)

    def shardings(labels: Sequence[str]) -> list[NamedSharding]:
        return [NamedSharding(mesh, spec_of(axes, partition)) for axes in labels]

    operand_shardings = tuple(shardings(operation.operand_axes))
    return mesh, on_each_device, shardings(operation.result_axes), operand_shardings


def _partition_of(operand: Labelled, mesh: Mesh) -> Partition:
    """The mesh axes that shard each label, major axis first.

    XLA may have chosen a sharding that no `PartitionSpec` expresses. This then gives a similar one.
    """
    rank = len(operand.axes)
    tiles = operand.array.sharding.devices_indices_map((mesh.size,) * rank)
    steps = zip(mesh.axis_names, np.eye(len(mesh.axis_names), dtype=int), strict=True)
    neighbours = {name: tiles[mesh.devices[*step]] for name, step in steps}

    def names(axis: int) -> tuple[str, ...]:
        starts = {name: tile[axis].start for name, tile in neighbours.items() if tile[axis].start}
        return tuple(sorted(starts, key=starts.__getitem__, reverse=True))

    return {label: names(axis) for axis, label in enumerate(operand.axes)}
