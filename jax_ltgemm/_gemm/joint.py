"""`joint_p`: a function of plain products, with a `Joint` that one GPU may run in its place.

The function is the definition. Derivatives, meshes and other platforms use it, and so does a GPU
whose kernel refuses. Whichever is not used leaves its inputs as dead code.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir, xla

from jax_ltgemm._backends import select
from jax_ltgemm._backends.kernel import NoKernel
from jax_ltgemm._core.joint import Joint
from jax_ltgemm._gemm.lowering import route_for
from jax_ltgemm._sharding import lowering, meshes

joint_p = Primitive("ltgemm_joint")
joint_p.multiple_results = True

Arrays = Sequence[jax.Array]


def bind(joint: Joint, apart: Callable[..., Arrays], *args: Any) -> Arrays:
    """`apart(*args)`, whose results must be those of `joint`, reshaped.

    `apart` must not close over a traced value.
    """
    of_joint, structure = jax.tree.flatten(joint)
    arrays, definition = jax.tree.leaves(args), jax.make_jaxpr(apart)(*args)
    return joint_p.bind(
        *arrays, *meshes.vary_alike(of_joint), definition=definition, structure=structure
    )


def _own(definition: Any, operands: Sequence[Any]) -> Sequence[Any]:
    """Those of the primitive's operands that the definition takes."""
    return operands[: len(definition.in_avals)]


def _of_some(definition: Any, operands: Sequence[Any]) -> Callable[[dict[int, Any]], Arrays]:
    """The definition as a function of some of its operands, by index."""
    own = list(enumerate(_own(definition, operands)))
    return lambda some: jaxpr_as_fun(definition)(*(some.get(i, x) for i, x in own))


def _jvp(primals: Arrays, tangents: Sequence[Any], *, definition: Any, structure: Any) -> Any:
    nonzero = {i: t for i, t in enumerate(_own(definition, tangents)) if type(t) is not ad.Zero}
    return jax.jvp(_of_some(definition, primals), [{i: primals[i] for i in nonzero}], [nonzero])


def _transpose(cotangents: Sequence[Any], *operands: Any, definition: Any, structure: Any) -> Any:
    own = enumerate(_own(definition, operands))
    wanted = {i: x.aval for i, x in own if ad.is_undefined_primal(x)}
    transposed = jax.linear_transpose(_of_some(definition, operands), wanted)
    (found,) = transposed(list(map(ad.instantiate_zeros, cotangents)))
    return list(map(found.get, range(len(operands))))


def _batch(
    operands: Arrays, dims: Sequence[int | None], *, definition: Any, structure: Any
) -> tuple[Arrays, list[int]]:
    """Examples that share their weights become more rows of the same launch."""
    count, out_dims = len(definition.in_avals), [0] * len(definition.out_avals)
    apart = jax.vmap(jaxpr_as_fun(definition), tuple(dims[:count]))
    joint, mapped = (structure.unflatten(each[count:]) for each in (operands, dims))
    shared = mapped.members, mapped.bounds, mapped.norm and mapped.norm.gain
    is_shared = not jax.tree.leaves(shared) and joint.bounds is None
    if not is_shared or meshes.explicit_mesh(map(jax.typeof, operands)):
        return apart(*operands[:count]), out_dims
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)

    def as_rows(x: Any, dim: int | None) -> Any:
        return None if x is None else lax.collapse(batching.bdim_at_front(x, dim, size), 0, 2)

    norm = joint.norm and dataclasses.replace(joint.norm, x=as_rows(joint.norm.x, mapped.norm.x))
    names = "x", "residual", "row_factor"
    rows = {name: as_rows(getattr(joint, name), getattr(mapped, name)) for name in names}
    return bind(dataclasses.replace(joint, norm=norm, **rows), apart, *operands[:count]), out_dims


def lower(
    cuda: bool, ctx: mlir.LoweringRuleContext, *args: Any, definition: Any, structure: Any
) -> Sequence[Any]:
    count, route = len(definition.in_avals), route_for(cuda, ctx)

    def run(*operands: jax.Array) -> Arrays:
        if cuda and not lowering.is_sharded(ctx):
            try:
                results = select.run_joint(route, structure.unflatten(operands[count:]))
            except NoKernel:
                pass  # Each product then gives its own reasons to `explain`.
            else:
                pairs = zip(results, definition.out_avals, strict=True)
                return [result.reshape(aval.shape) for result, aval in pairs]
        return jaxpr_as_fun(definition)(*operands[:count])

    return mlir.lower_fun(run, multiple_results=True)(ctx, *args)


joint_p.def_impl(functools.partial(xla.apply_primitive, joint_p))
joint_p.def_abstract_eval(lambda *_, definition, structure: definition.out_avals)
ad.primitive_jvps[joint_p] = _jvp
ad.primitive_transposes[joint_p] = _transpose
batching.primitive_batchers[joint_p] = _batch
mlir.register_lowering(joint_p, functools.partial(lower, False))
mlir.register_lowering(joint_p, functools.partial(lower, True), platform="cuda")
