"""A grouped product's arrays, and a step of training: the result and the gradients."""

import jax

from tests.support.oracle import BF16, integers


def problem(m, n, k, groups, dtype=BF16):
    """`lhs`, `rhs` and a cotangent."""
    shapes = (m, k), (groups, k, n), (m, n)
    return [integers(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def step(function, cotangent, *arrays):
    out, backward = jax.vjp(function, *arrays)
    return out, *backward(cotangent.astype(out.dtype))
