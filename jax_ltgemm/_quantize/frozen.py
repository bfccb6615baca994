"""A frozen weight, which is a `Quantized` or a `Packed`, as the operands of a product."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltgemm._core.axes import UNIT, Labelled, label_sizes
from jax_ltgemm._core.checks import as_operand, check_quantizable
from jax_ltgemm._core.problem import Operands
from jax_ltgemm._quantize import array_like, packed
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._quantize.quantized import Quantized, as_scaled, check_quantized

Frozen = Quantized | Packed
Weight = jax.Array | Frozen


def as_weight(name: str, value: Any) -> Weight:
    """Checks an array or a frozen weight. The latter is returned with no gradient."""
    if isinstance(value, Packed):
        return packed.check_packed(name, value)
    return check_quantized(name, value) if isinstance(value, Quantized) else as_operand(name, value)


def with_weight(a: Labelled, weight: Weight, axes: str) -> Operands:
    """The operands of `a` times a checked weight, given the labels of the array it stands for."""
    if isinstance(weight, Quantized):
        return {"a": a, **as_scaled(weight, axes).as_operands("b")}
    if not isinstance(weight, Packed):
        return {"a": a, "b": Labelled(weight, axes)}
    check_quantizable("The input", a.array, "to meet a Packed weight")
    if weight.order is not None:
        k = axes[-1 if weight.transposed else -2]
        if not set(axes[:-2] + k) <= set(a.axes):
            return {"a": a, "b": Labelled(weight.dequantize(a.dtype), axes)}
        # The weight's rows are stored in another order, so `a` takes that order too.
        order = Labelled(weight.order, axes[:-2] + k + UNIT)
        indices = order.arrange(a.axes, label_sizes([(a.axes, a.shape)]))
        a = a.with_array(reorder(a.array, indices, a.axes.index(k)))
    return {"a": a, **packed.as_operands(weight, axes)}


def reorder(x: jax.Array, permutations: jax.Array, axis: int) -> jax.Array:
    """If `shard_map` has split the axis, indices leave the shard, and give NaN."""
    take = functools.partial(jnp.take_along_axis, axis=axis, mode="fill")
    return array_like.compute_sharded(jax.typeof(x).sharding.spec, take, x, permutations)
