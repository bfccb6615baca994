"""The primitive that makes one or two 8-bit copies of `x[..., m, n]`, each with its scale."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jax_ltgemm import _meshes
from jax_ltgemm._axes import UNIT, measure
from jax_ltgemm._dtypes import F32
from jax_ltgemm._fp8 import lowering
from jax_ltgemm._fp8.tiles import Copy
from jax_ltgemm._shards import spec_of

quantize_p = Primitive("ltgemm_quantize")
quantize_p.multiple_results = True


def _quantize_abstract_eval(x: Any, *, copies: Sequence[Copy], **_: Any) -> list[Any]:
    axes = lowering.input_labels(x.ndim)
    sizes = measure([(axes, x.shape)]) | {UNIT: 1}
    cuts = dict(_meshes.cuts_of(axes, x))
    for label in "mn":
        count = math.prod(x.sharding.mesh.shape[name] for name in cuts[label])
        if sizes[label.upper()] % count == 0:
            cuts[label.upper()] = cuts[label]

    def array(labels: str, shape: list[Any], dtype: Any) -> Any:
        sharding = x.sharding.update(spec=spec_of(labels, cuts))
        return x.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    results = []
    for copy in copies:
        data, scale = copy.labels(axes)
        shape = [*map(sizes.__getitem__, data[:-1]), copy.length(x.shape)]
        results += [array(data, shape, copy.dtype), array(scale, [sizes[s] for s in scale], F32)]
    return results


def _quantize_batch(
    arrays: Sequence[jax.Array], dims: Sequence[int], **params: Any
) -> tuple[Sequence[jax.Array], list[int]]:
    dim = dims[0] if dims[0] < arrays[0].ndim - 2 else 0
    results = quantize_p.bind(jnp.moveaxis(arrays[0], dims[0], dim), **params)
    return results, [dim] * len(results)


def _quantize_dce(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops a copy that nobody reads."""
    eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
    kept = [index for index in range(len(used) // 2) if used[2 * index] or used[2 * index + 1]]
    if not kept:
        return [False], None
    outvars = [var for index, var in enumerate(eqn.outvars) if index // 2 in kept]
    copies = tuple(eqn.params["copies"][index] for index in kept)
    return [True], eqn.replace(outvars=outvars, params=eqn.params | {"copies": copies})


def refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "Quantising has no derivative, so quantize has none and a layer with a recipe has only a "
        "first. To train a weight, pass it to linear with a recipe; to freeze it, apply "
        "jax.lax.stop_gradient before quantize; for higher derivatives, leave the recipe out."
    )


quantize_p.def_impl(functools.partial(xla.apply_primitive, quantize_p))
quantize_p.def_abstract_eval(_quantize_abstract_eval)
batching.primitive_batchers[quantize_p] = _quantize_batch
ad.primitive_jvps[quantize_p] = refuse_derivative
partial_eval.dce_rules[quantize_p] = _quantize_dce
mlir.register_lowering(quantize_p, functools.partial(lowering.lower, False))
mlir.register_lowering(quantize_p, functools.partial(lowering.lower, True), platform="cuda")
