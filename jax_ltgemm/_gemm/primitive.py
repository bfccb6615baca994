"""`gemm_p`, the JAX primitive: its result types, and its rule for `vmap`.

Its parameters are a `Problem`, and the `Structure` that names and labels its operands.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import NamedSharding

from jax_ltgemm._core.axes import Labelled, Sizes, check_lengths, unused_labels
from jax_ltgemm._core.problem import Operands, Problem, Structure, flatten_operands, sizes_of
from jax_ltgemm._gemm import derivatives, lowering, saving
from jax_ltgemm._sharding import meshes
from jax_ltgemm._sharding.partition import spec_of

gemm_p = Primitive("ltgemm")
gemm_p.multiple_results = True


def bind_labelled(
    primitive: Primitive, problem: Problem, operands: Operands, **params: Any
) -> Sequence[jax.Array]:
    """Binds a primitive to named operands. Its results are those that `problem.results` lists."""
    arrays, structure = flatten_operands(operands)
    return primitive.bind(
        *meshes.vary_alike(arrays), problem=problem, structure=structure, **params
    )


bind = functools.partial(bind_labelled, gemm_p)


def result_types(
    *avals: Any, problem: Problem, structure: Structure, lengths: Sizes | None = None
) -> list[Any]:
    """The abstract evaluation rule. `lengths` overrules the sizes that the operands give."""
    operands = structure.unflatten(avals)
    # The result's rows may exceed the limit, because the handler splits them over several launches.
    rows = set(problem.out_axes) - set(operands["b"].axes) if "b" in operands else set()
    for x in operands.values():
        check_lengths(x.array.shape, exempt=[i for i, label in enumerate(x.axes) if label in rows])
    sizes = {**sizes_of(operands), **(lengths or {})}
    like = max(avals, key=lambda aval: not aval.sharding.mesh.empty)
    mesh = meshes.explicit_mesh(avals) or like.sharding.mesh
    return [
        like.update(
            shape=[sizes[label] for label in axes],
            dtype=dtype,
            weak_type=False,
            sharding=NamedSharding(mesh, spec_of(axes, dict(problem.out_partition))),
        )
        for axes, dtype in problem.results.values()
    ]


def batch(
    bind: Callable[..., Sequence[jax.Array]],
    arrays: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    problem: Problem,
    structure: Structure,
    **params: Any,
) -> tuple[Sequence[jax.Array], list[int]]:
    """The `vmap` rule. It only gives the mapped axis a new label, so no data moves."""
    operands: dict[str, Labelled] = structure.unflatten(arrays)
    label = next(unused_labels("".join(operand.axes for operand in operands.values())))
    for (name, x), dim in zip(operands.items(), dims, strict=True):
        if dim is not None:
            operands[name] = dataclasses.replace(x, axes=x.axes[:dim] + label + x.axes[dim:])
    mapped = next(operand for operand in operands.values() if label in operand.axes)
    mesh_axes = meshes.partition_of(mapped.axes, jax.typeof(mapped.array))[label]
    problem = dataclasses.replace(
        meshes.with_out_partition(problem, {label: mesh_axes, **dict(problem.out_partition)}),
        out_axes=label + problem.out_axes,
        amax_axes=None if problem.amax_axes is None else label + problem.amax_axes,
    )
    results = bind(problem, operands, **params)
    return results, [0] * len(results)


gemm_p.def_impl(functools.partial(xla.apply_primitive, gemm_p))
gemm_p.def_abstract_eval(result_types)
batching.primitive_batchers[gemm_p] = functools.partial(batch, bind)
ad.primitive_jvps[gemm_p] = functools.partial(
    derivatives.jvp, functools.partial(derivatives.tangents_of, bind)
)
ad.primitive_transposes[gemm_p] = functools.partial(
    derivatives.transpose, functools.partial(derivatives.gradients, bind)
)
saving.define_rules(gemm_p)
mlir.register_lowering(gemm_p, functools.partial(lowering.lower, False))
mlir.register_lowering(gemm_p, functools.partial(lowering.lower, True), platform="cuda")
