"""The head's two primitives: `head_p` for each token's loss, and `total_p` for a weighted sum.

A step is three products if the logits are computed only once. There are two ways to that:

- The cotangent of a weighted sum is known but for one number. So its gradients are computed with
  its value, and no logits are saved.
- Each token's loss saves its slopes, and the backward pass multiplies by them.

If the slopes are too large to save, the backward pass computes them again, which is a fourth.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla
from jax.sharding import NamedSharding, PartitionSpec

from jax_ltgemm._core.axes import label_sizes
from jax_ltgemm._core.dtypes import BF16
from jax_ltgemm._head import lowering, products
from jax_ltgemm._head.head import (
    MOST_BYTES,
    PARAMETERS,
    Arrays,
    Head,
    axes_of,
    definition,
    is_by_token,
    type_of,
)
from jax_ltgemm._sharding import meshes
from jax_ltgemm._sharding.partition import mesh_axes_of, spec_of

head_p, total_p = Primitive("ltgemm_head"), Primitive("ltgemm_head_total")
head_p.multiple_results = True
Names = tuple[str, ...]


def bind(head: Head, operands: Arrays, *results: str) -> dict[str, jax.Array]:
    """Computes these results. `head.py` lists their names, and those of the operands."""
    arrays = meshes.vary_alike(list(operands.values()))
    found = head_p.bind(*arrays, head=head, names=tuple(operands), results=results)
    return dict(zip(results, found, strict=True))


def total(head: Head, operands: Arrays, weights: jax.Array) -> jax.Array:
    """The sum of the losses times their weights."""
    arrays = meshes.vary_alike([weights, *operands.values()])
    return total_p.bind(*arrays, head=head, names=tuple(operands))


def weigh(losses: jax.Array, weights: jax.Array) -> jax.Array:
    """A weight of 0 leaves out even an infinite loss, which a masked label has."""
    return weights * _weighable(losses, weights)


def _weighable(losses: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.where(jnp.isinf(losses) & (weights == 0), 0, losses)


def _result_types(*avals: Any, head: Head, names: Names, results: Names) -> list[Any]:
    types = dict(zip(names, avals, strict=True))
    x, w, rank = types["x"], types["w"], types["labels"].ndim
    sizes = label_sizes([(axes_of("x", rank), x.shape), ("kn", w.shape)])
    mesh = meshes.explicit_mesh(avals) or x.sharding.mesh
    of_x, of_w = meshes.partition_of(axes_of("x", rank), x), meshes.partition_of("kn", w)
    taken = mesh_axes_of(axes_of("labels", rank), of_x)
    by_token = {**of_x, "n": tuple(name for name in of_w["n"] if name not in taken)}

    def result_type(name: str) -> Any:
        axes, partition = axes_of(name, rank), by_token if is_by_token(name) else of_w
        return x.update(
            shape=[sizes[label] for label in axes],
            dtype=type_of(name, x.dtype),
            weak_type=False,
            sharding=NamedSharding(mesh, spec_of(axes, partition)),
        )

    return list(map(result_type, results))


def _batch(
    arrays: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    head: Head,
    names: Names,
    results: Names,
) -> tuple[list[jax.Array], list[int]]:
    """Examples that share the head are more tokens. Otherwise they run one after another."""
    operands = dict(zip(names, arrays, strict=True))
    pairs = zip(names, dims, strict=True)
    mapped = {name: jnp.moveaxis(operands[name], dim, 0) for name, dim in pairs if dim is not None}
    if all(map(is_by_token, (*mapped, *results))):
        like = next(iter(mapped.values()))
        for name in filter(is_by_token, operands.keys() - mapped.keys()):
            mapped[name] = _broadcast_like(operands[name], like)
        found = bind(head, operands | mapped, *results)
    else:
        found = lax.map(lambda one: bind(head, operands | one, *results), mapped)
    return [found[name] for name in results], [0] * len(results)


def _broadcast_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """Adds the other array's first axis, with its explicit sharding."""
    mesh, specs = (
        meshes.explicit_mesh([jax.typeof(like)]),
        [jax.typeof(y).sharding.spec for y in (like, x)],
    )
    sharding = NamedSharding(mesh, PartitionSpec(specs[0][0], *specs[1])) if mesh else None
    return lax.broadcast(x, like.shape[:1], out_sharding=sharding)


def _jvp(
    primals: Sequence[jax.Array],
    tangents: Sequence[Any],
    *,
    head: Head,
    names: Names,
    results: Names,
) -> tuple[list[jax.Array], list[Any]]:
    operands, moving = dict(zip(names, primals, strict=True)), _nonzero(names, tangents)
    if results != ("losses",):
        return _jvp_of_definition(head, operands, moving, results)
    moving = {f"{name}_tangent": x for name, x in moving.items() if name in PARAMETERS}
    if not _may_save_slopes(head, operands):
        losses = bind(head, operands, "losses")["losses"]
        return [losses], [bind(head, operands | moving, "tangent")["tangent"]]
    found = bind(head, operands, "losses", "slopes", "factor")
    tangent_of = functools.partial(products.tangent_of, head)
    return [found["losses"]], [
        sharded_like(jax.typeof(found["losses"]), tangent_of, operands | moving | found)
    ]


def _may_save_slopes(head: Head, operands: Arrays) -> bool:
    """An automatic mesh is taken to spread the logits over all its devices."""
    x, w = jax.typeof(operands["x"]), jax.typeof(operands["w"])
    mesh = max(x.sharding.mesh, jax.sharding.get_abstract_mesh(), key=lambda mesh: not mesh.empty)
    tokens = math.prod(x.shape[:-1])
    if head.chunk_size == math.inf or not isinstance(tokens * w.shape[1], int):
        return head.chunk_size == math.inf

    def count_shards(axes: str, aval: Any, of: str) -> int:
        names = mesh_axes_of(of, meshes.partition_of(axes, aval))
        return math.prod(mesh.shape[name] for name in names)

    x_axes = axes_of("x", x.ndim - 1)
    tokens //= count_shards(x_axes, x, x_axes[:-1])
    if head.chunk_size:
        return tokens <= head.chunk_size
    shards = count_shards("kn", w, "n") * math.prod(mesh.shape[name] for name in mesh.auto_axes)
    return x.dtype == BF16 and 2 * tokens * w.shape[1] <= MOST_BYTES * shards


def _jvp_of_definition(
    head: Head, operands: Arrays, moving: Arrays, results: Names
) -> tuple[list[jax.Array], list[Any]]:
    """Higher derivatives. The slopes get all of their tangent, and their factor none."""
    wanted = dict.fromkeys((*results, "factor") if "slopes" in results else results)
    found = bind(head, operands, *wanted)
    varied = {name: operands[name] for name in moving}

    def tangent_of(name: str, operands: Arrays, varied: Arrays, moving: Arrays) -> jax.Array:
        return jax.jvp(lambda xs: definition(head, {**operands, **xs})[name], [varied], [moving])[1]

    tangents = {
        name: sharded_like(
            jax.typeof(found[name]), functools.partial(tangent_of, name), operands, varied, moving
        )
        for name in results
    }
    if "slopes" in results:
        tangents["slopes"] /= found["factor"][..., None]
    return [found[x] for x in results], [tangents[x].astype(found[x].dtype) for x in results]


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, head: Head, names: Names, results: Names
) -> list[Any]:
    """Only the `tangent` is linear in any operands, and its transpose is the gradients."""
    given = dict(zip(names, arrays, strict=True))
    linear = {name: x.aval for name, x in given.items() if ad.is_undefined_primal(x)}
    if results != ("tangent",) or not all(name.endswith("_tangent") for name in linear):
        raise TypeError("linear_cross_entropy is not linear, so it has no transpose. Use jax.vjp.")
    operands = {name: x for name, x in given.items() if not name.endswith("_tangent")}
    operands["cotangent"] = ad.instantiate_zeros(cotangents[0])
    wanted = {name: name.replace("tangent", "gradient") for name in linear}
    found = bind(head, operands, *wanted.values())
    return [_typed(found[wanted[name]], linear[name]) if name in linear else None for name in names]


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Under `jax.checkpoint`, the forward pass needs only the losses."""
    eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
    kept = {x: var for x, var, y in zip(eqn.params["results"], eqn.outvars, used, strict=True) if y}
    smaller = eqn.replace(outvars=[*kept.values()], params=eqn.params | {"results": tuple(kept)})
    return [bool(kept)] * len(eqn.invars), smaller if kept else None


def _total_of_losses(weights: jax.Array, *arrays: jax.Array, head: Head, names: Names) -> jax.Array:
    return weigh(
        bind(head, dict(zip(names, arrays, strict=True)), "losses")["losses"], weights
    ).sum()


def _total_type(weights: Any, *_: Any, **__: Any) -> Any:
    return weights.update(shape=(), weak_type=False, sharding=weights.sharding.update(spec=()))


def _total_batch(arrays: Sequence[jax.Array], dims: Sequence[Any], **params: Any) -> Any:
    """It goes by the tokens' losses, or each example would get a gradient of `w` of its own."""
    return jax.vmap(functools.partial(_total_of_losses, **params), tuple(dims))(*arrays), 0


def _total_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, head: Head, names: Names
) -> tuple[jax.Array, jax.Array]:
    weights, operands = primals[0], dict(zip(names, primals[1:], strict=True))
    moving = _nonzero(("weights", *names), tangents)
    wanted = (f"{name}_gradient" for name in PARAMETERS if name in moving)
    found = bind(head, operands | {"cotangent": weights}, "losses", *wanted)
    found["weights_gradient"] = _weighable(found["losses"], weights)
    value = (weights * found["weights_gradient"]).sum()

    def tangent_of(found: Arrays, moving: Arrays) -> jax.Array:
        terms = [products.inner(found[f"{name}_gradient"], x).sum() for name, x in moving.items()]
        return sum(terms[1:], terms[0])

    return value, sharded_like(jax.typeof(value), tangent_of, found, moving)


def _nonzero(names: Names, tangents: Sequence[Any]) -> dict[str, jax.Array]:
    pairs = zip(names, tangents, strict=True)
    return {name: x for name, x in pairs if not isinstance(x, ad.Zero) and name != "labels"}


def sharded_like(aval: Any, function: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Calls the function with XLA choosing the shardings. The result is sharded like `aval`."""
    mesh = meshes.explicit_mesh([aval])
    return meshes.with_automatic_axes(function, mesh, aval.sharding.spec)(*args)


def _typed(gradient: jax.Array, aval: Any) -> jax.Array:
    is_explicit = meshes.explicit_mesh([aval])
    return (jax.sharding.reshard(gradient, aval.sharding) if is_explicit else gradient).astype(
        aval.dtype
    )


head_p.def_impl(functools.partial(xla.apply_primitive, head_p))
head_p.def_abstract_eval(_result_types)
batching.primitive_batchers[head_p] = _batch
ad.primitive_jvps[head_p] = _jvp
ad.primitive_transposes[head_p] = _transpose
partial_eval.dce_rules[head_p] = _drop_unused
# The lowering looks at what made its operands, which a cached one could not.
mlir.register_lowering(head_p, functools.partial(lowering.lower, False), cacheable=False)
mlir.register_lowering(head_p, functools.partial(lowering.lower, True), "cuda", cacheable=False)

total_p.def_impl(functools.partial(xla.apply_primitive, total_p))
total_p.def_abstract_eval(_total_type)
batching.primitive_batchers[total_p] = _total_batch
ad.primitive_jvps[total_p] = _total_jvp
mlir.register_lowering(
    total_p, mlir.lower_fun(_total_of_losses, multiple_results=False), cacheable=False
)
