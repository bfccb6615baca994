"""Explicit mesh axes: lowering cuts the product by the types of its operands and its result."""

import functools
from collections.abc import Sequence

import jax
from jax.sharding import AbstractMesh, NamedSharding

from jax_ltgemm import _shards
from jax_ltgemm._meshes import cuts_of
from jax_ltgemm._problem import Evaluate, Operands, Problem, contracted, sizes_of


def evaluate(
    multiply: Evaluate, problem: Problem, operands: Operands, mesh: AbstractMesh
) -> Sequence[jax.Array]:
    """The problem's results. `multiply` gets shards, or whole arrays if some axes are automatic."""
    wanted = dict(problem.out_cuts)
    shardings = [
        NamedSharding(mesh, _shards.spec_of(axes, wanted)) for axes, _ in problem.results.values()
    ]
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.auto_axes:
            function = functools.partial(multiply, problem)
            automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes)
            return automatic(operands, out_sharding=shardings)
        return jax.sharding.reshard(_shard_map(multiply, problem, operands, mesh), shardings)


def _shard_map(
    multiply: Evaluate, problem: Problem, operands: Operands, mesh: AbstractMesh
) -> Sequence[jax.Array]:
    given = {name: cuts_of(operands[name].axes, jax.typeof(operands[name].array)) for name in "ab"}
    given["out"] = dict.fromkeys(problem.out_axes, ()) | dict(problem.out_cuts)
    depth = contracted(operands, problem.out_axes)
    cuts = _shards.choose_cuts(given, depth, sizes_of(operands), mesh.shape)
    in_specs = tuple(_shards.spec_of(operand.axes, cuts) for operand in operands.values())
    sharded = jax.shard_map(
        lambda *shards: _shards.evaluate(multiply, problem, problem.label(shards), cuts),
        axis_names=frozenset(mesh.explicit_axes),
        in_specs=in_specs,
        out_specs=[_shards.spec_of(axes, cuts) for axes, _ in problem.results.values()],
        check_vma=False,
    )
    return sharded(*jax.sharding.reshard(tuple(x.array for x in operands.values()), in_specs))
