"""The products that turn slopes into derivatives."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._core.axes import Labelled, batch_labels
from jax_ltgemm._core.dtypes import at_least_f32
from jax_ltgemm._core.problem import Problem
from jax_ltgemm._gemm.primitive import bind
from jax_ltgemm._head.head import Arrays, Head


def problem_of(head: Head, out_axes: str, dtype: np.dtype, out_dtype: np.dtype) -> Problem:
    return Problem(
        out_axes=out_axes,
        dtypes=(dtype, dtype),
        epilogue_dtype=at_least_f32(dtype),
        out_dtype=out_dtype,
        precision=head.precision,
        implementation=head.implementation or "xla",
        tuning=None,
    )


def multiply(head: Head, slopes: Labelled, other: Labelled, axes: str, out: np.dtype) -> jax.Array:
    """Multiplies in the slopes' type. XLA is as fast as cuBLASLt, and never copies a transpose."""
    other = other.with_array(other.array.astype(slopes.dtype))
    if head.insists_on_a_kernel:
        return bind(problem_of(head, axes, slopes.dtype, out), {"a": slopes, "b": other})[0]
    subscripts, arrays = f"{slopes.axes},{other.axes}->{axes}", (slopes.array, other.array)
    return jnp.einsum(subscripts, *arrays, precision=head.precision, preferred_element_type=out)


def tangent_of(head: Head, arrays: Arrays, w_axes: str = "kn") -> jax.Array:
    """The losses' tangent, from the slopes and the tangents of some operands.

    No array in it is as large as the slopes. JAX transposes it into one product for each gradient.
    """
    factor = arrays["factor"]
    tokens, terms = batch_labels(factor.ndim), []
    slopes = Labelled(arrays["slopes"], tokens + "n")
    for of_x, of_w in ("x_tangent", "w"), ("x", "w_tangent"):
        if of_x in arrays and of_w in arrays:
            w = Labelled(arrays[of_w], w_axes)
            summed = multiply(head, slopes, w, tokens + "k", slopes.dtype)
            terms.append(inner(summed, arrays[of_x]))
    if "bias_tangent" in arrays:
        bias = lax.broadcast_to_rank(arrays["bias_tangent"], slopes.array.ndim)
        terms.append(inner(slopes.array, bias))
    return factor * sum(terms[1:], terms[0])


@functools.partial(jax.checkpoint, prevent_cse=False)
def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """Sums along the last axis in float32, and saves no float32 copy for the backward pass."""
    wide = at_least_f32(a.dtype)
    return (a.astype(wide) * b.astype(wide)).sum(-1)
