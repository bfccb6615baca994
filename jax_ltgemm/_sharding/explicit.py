"""Explicit mesh axes: lowering cuts an operation by the types of its operands and its results."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding

from jax_ltgemm._core.axes import measure
from jax_ltgemm._sharding.meshes import cuts_of, explicit_mesh
from jax_ltgemm._sharding.partition import Operation, spec_of


def evaluate(
    operation: Operation,
    whole: Callable[..., Sequence[jax.Array]],
    arrays: Sequence[jax.Array],
    results: Sequence[Any],
) -> Sequence[jax.Array]:
    """Results of these types. If some mesh axes are automatic, `whole` makes them."""
    mesh = explicit_mesh(results)
    assert mesh is not None
    shardings = [NamedSharding(mesh, result.sharding.spec) for result in results]
    with jax.sharding.use_abstract_mesh(mesh):
        if mesh.auto_axes:
            automatic = jax.sharding.auto_axes(lambda *x: list(whole(*x)), axes=mesh.explicit_axes)
            return automatic(*arrays, out_sharding=shardings)

        operands = list(zip(operation.operand_axes, arrays, strict=True))
        cuts = operation.choose_cuts(
            [cuts_of(axes, jax.typeof(array)) for axes, array in operands],
            cuts_of(operation.result_axes[0], results[0]),
            measure((axes, array.shape) for axes, array in operands),
            mesh.shape,
        )
        in_specs = tuple(spec_of(axes, cuts) for axes in operation.operand_axes)
        sharded = jax.shard_map(
            functools.partial(operation.on_shards, cuts),
            axis_names=frozenset(mesh.explicit_axes),
            in_specs=in_specs,
            out_specs=[spec_of(axes, cuts) for axes in operation.result_axes],
            check_vma=False,
        )
        return jax.sharding.reshard(
            sharded(*jax.sharding.reshard(tuple(arrays), in_specs)), shardings
        )
