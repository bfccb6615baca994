"""The primitive that makes one or two 8-bit copies of `x[..., m, n]`, each with its scale.

FP8 products need K last in both operands, and the backward pass contracts the other axis. So both
orientations are written from one read.

With an `activation` it takes further inputs, and makes those copies of each output of `apply_gate`.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir, partial_eval, xla

from jax_ltgemm._core.activations import count_gate_outputs
from jax_ltgemm._core.axes import UNIT, check_lengths, label_sizes
from jax_ltgemm._core.dtypes import F32
from jax_ltgemm._gemm.derivatives import NOT_LINEAR
from jax_ltgemm._quantize import lowering
from jax_ltgemm._quantize.reference import Copy
from jax_ltgemm._sharding import meshes
from jax_ltgemm._sharding.partition import spec_of

quantize_p = Primitive("ltgemm_quantize")
quantize_p.multiple_results = True


def _quantize_abstract_eval(*inputs: Any, copies: Sequence[Copy], **_: Any) -> list[Any]:
    x = inputs[0]
    check_lengths(x.shape)
    axes = lowering.input_labels(x.ndim)
    sizes = label_sizes([(axes, x.shape)]) | {UNIT: 1}
    partition = dict(meshes.partition_of(axes, x))
    for label in "mn":
        count = math.prod(x.sharding.mesh.shape[name] for name in partition[label])
        if sizes[label.upper()] % count == 0:
            partition[label.upper()] = partition[label]

    def array(labels: str, shape: list[Any], dtype: Any) -> Any:
        sharding = x.sharding.update(spec=spec_of(labels, partition))
        return x.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    results = []
    for copy in copies:
        data, scale = copy.labels(axes)
        shape = [*map(sizes.__getitem__, data[:-1]), copy.length(x.shape)]
        results += [array(data, shape, copy.dtype), array(scale, [sizes[s] for s in scale], F32)]
    return results * count_gate_outputs(len(inputs))


def _quantize_batch(
    arrays: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
) -> tuple[Sequence[jax.Array], list[int]]:
    mapped, first = next((x, dim) for x, dim in zip(arrays, dims, strict=True) if dim is not None)
    target = first if first < mapped.ndim - 2 else 0
    moved = (
        jnp.expand_dims(x, target) if dim is None else jnp.moveaxis(x, dim, target)
        for x, dim in zip(arrays, dims, strict=True)
    )
    results = quantize_p.bind(*jnp.broadcast_arrays(*moved), **params)
    return results, [target] * len(results)


def _quantize_dce(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Drops a copy that nothing reads."""
    eqn = rest[-1]  # JAX 0.12 passes one more argument before it.
    copies = eqn.params["copies"]
    owners = [copies[index // 2 % len(copies)] for index in range(len(used))]
    kept = tuple(copy for copy in copies if copy in itertools.compress(owners, used))
    if not kept:
        return [False] * len(eqn.invars), None
    outvars = [var for var, copy in zip(eqn.outvars, owners, strict=True) if copy in kept]
    return [True] * len(eqn.invars), eqn.replace(
        outvars=outvars, params=eqn.params | {"copies": kept}
    )


def refuse_derivative(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "Quantising has no derivative, so quantize has none and a layer with a recipe has only a "
        "first. To train a weight, pass it to linear with a recipe; to freeze it, apply "
        "jax.lax.stop_gradient before quantize; for higher derivatives, leave the recipe out."
    )


def refuse_transpose(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(NOT_LINEAR)


quantize_p.def_impl(functools.partial(xla.apply_primitive, quantize_p))
quantize_p.def_abstract_eval(_quantize_abstract_eval)
batching.primitive_batchers[quantize_p] = _quantize_batch
ad.primitive_jvps[quantize_p] = refuse_derivative
ad.primitive_transposes[quantize_p] = refuse_transpose
partial_eval.dce_rules[quantize_p] = _quantize_dce
mlir.register_lowering(quantize_p, functools.partial(lowering.lower, False))
mlir.register_lowering(quantize_p, functools.partial(lowering.lower, True), platform="cuda")
