"""Automatic meshes: XLA's partitioner cuts the product while compiling, and calls back here."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh, NamedSharding

from jax_ltgemm import _reference, _shards
from jax_ltgemm._axes import UNIT, Labelled
from jax_ltgemm._meshes import explicit_mesh
from jax_ltgemm._problem import Evaluate, Operands, Problem, contracted, sizes_of


def is_needed(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether the operands are whole arrays over several devices, which their types do not cut."""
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
        return "an automatic mesh cannot be exported with the call; make its axes explicit"
    if not jax.config.values["jax_use_shardy_partitioner"]:
        return "jax_use_shardy_partitioner is off"
    if len(_devices(ctx)) < context.num_devices:
        return "an automatic mesh is lowered without its devices; make its axes explicit"
    return None


def with_mesh(ctx: mlir.LoweringRuleContext) -> mlir.LoweringRuleContext:
    """`custom_partitioning` wants a mesh, which JAX withholds from other primitives' lowerings.

    It only names places, so any devices will do. With an axis for each prime factor it also spells
    the shardings of a mesh that is out of sight, and those that a reshape makes.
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


def evaluate(multiply: Evaluate, problem: Problem, operands: Operands) -> Sequence[jax.Array]:
    """The problem's results, with `multiply` applied to each device's shards."""
    problem = dataclasses.replace(
        problem, operand_axes=tuple((name, operand.axes) for name, operand in operands.items())
    )
    whole = custom_partitioning(lambda *arrays: _reference.evaluate(problem, problem.label(arrays)))
    whole.def_partition(
        functools.partial(_partition, multiply, problem, jax.enable_x64.value),
        decode_shardings=False,
        sharding_rule=_sharding_rule(problem),
    )
    # The problem is otherwise only in a closure, where the compilation cache would not see it.
    with set_xla_metadata(ltgemm_problem=repr(problem)):
        return whole(*(operand.array for operand in operands.values()))


def _sharding_rule(problem: Problem) -> SdyShardingRule:
    def factors(owner: str, axes: str) -> ArrayMapping:
        return ArrayMapping(
            *(f"{owner}{i}" if x == UNIT else f"axis{ord(x)}" for i, x in enumerate(axes))
        )

    return SdyShardingRule(
        tuple(factors(name, axes) for name, axes in problem.operand_axes),
        tuple(factors(name, axes) for name, (axes, _) in problem.results.items()),
    )


def _partition(
    multiply: Evaluate, problem: Problem, x64: bool, mesh: Mesh, arguments: Any, results: Any
) -> tuple[Mesh, Callable[..., Any], Any, Any]:
    operands = problem.label(arguments)
    given = {"a": operands["a"], "b": operands["b"], "out": Labelled(results[0], problem.out_axes)}
    cuts = _shards.choose_cuts(
        {name: _cuts_of(each, mesh) for name, each in given.items()},
        contracted(operands, problem.out_axes),
        sizes_of(operands),
        mesh.shape,
    )

    def on_each_device(*arrays: jax.Array) -> Sequence[jax.Array]:
        # This runs while compiling, perhaps on another thread or under the caller's mesh.
        with jax.enable_x64(x64), jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
            return _shards.evaluate(multiply, problem, problem.label(arrays), cuts)

    def sharding(axes: str) -> NamedSharding:
        return NamedSharding(mesh, _shards.spec_of(axes, cuts))

    return (
        mesh,
        on_each_device,
        [sharding(axes) for axes, _ in problem.results.values()],
        tuple(sharding(axes) for _, axes in problem.operand_axes),
    )


def _cuts_of(operand: Labelled, mesh: Mesh) -> _shards.Cuts:
    """The mesh axes that split each label, slowest first.

    XLA may have chosen a sharding that no `PartitionSpec` spells. This then gives a near one.
    """
    rank = len(operand.axes)
    tiles = operand.array.sharding.devices_indices_map((mesh.size,) * rank)
    steps = zip(mesh.axis_names, np.eye(len(mesh.axis_names), dtype=int), strict=True)
    neighbours = {name: tiles[mesh.devices[*step]] for name, step in steps}

    def names(axis: int) -> tuple[str, ...]:
        starts = {name: tile[axis].start for name, tile in neighbours.items() if tile[axis].start}
        return tuple(sorted(starts, key=starts.__getitem__, reverse=True))

    return {label: names(axis) for axis, label in enumerate(operand.axes)}
