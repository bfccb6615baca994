"""A linear layer's arrays, and a step of training: the result and the gradients."""

import jax
import pytest

from tests.support.fp8_oracle import RECIPES, uneven
from tests.support.oracle import F32

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def both_passes(layer):
    def function(g, *args):
        out, backward = jax.vjp(layer, *args)
        return out, *backward(g)

    return function


def run(layer, g, *args):
    return jax.jit(both_passes(layer))(g, *args)


def problem(rows, k, n, dtype=F32):
    """A cotangent, an input and a weight."""
    shapes = (*rows, n), (*rows, k), (k, n)
    return [uneven(shape, dtype, seed) for seed, shape in enumerate(shapes)]
