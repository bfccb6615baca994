"""A gated MLP's arrays, and its result and gradients in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import fp8_oracle
from tests.support.fp8_oracle import uneven
from tests.support.oracle import F32, gelu, gelu_derivative, silu, silu_derivative, wide

# Each as the library takes it, and it and its derivative in NumPy.
ACTIVATIONS = {
    "silu": (jax.nn.silu, silu, silu_derivative),
    "gelu": ("gelu", gelu, gelu_derivative),
    "relu": (jax.nn.relu, lambda z: np.maximum(z, 0), lambda z: z > 0),
    "tanh": (jnp.tanh, np.tanh, lambda z: 1 - np.tanh(z) ** 2),
    "none": (None, lambda z: z, np.ones_like),
}


def problem(rows, k=48, hidden=136, n=40, dtype=F32):
    """A cotangent, an input and the three weights."""
    shapes = (*rows, n), (*rows, k), (k, hidden), (k, hidden), (hidden, n)
    factors = 1, 1, k**-0.5 / 2, k**-0.5 / 2, hidden**-0.5
    return [(uneven(s, seed=i) * factors[i]).astype(dtype) for i, s in enumerate(shapes)]


def step(recipe, g, x, w_gate, w_up, w_down, activation="silu"):
    """The result and the four gradients, in NumPy."""

    def layer(x, w, g=None):
        x, w = wide(x), wide(w)
        g = np.zeros((*x.shape[:-1], w.shape[1])) if g is None else wide(g)
        if recipe:
            return fp8_oracle.step(recipe, x, w, g)
        return x @ w, g @ w.T, x.reshape(-1, len(w)).T @ g.reshape(-1, w.shape[1])

    _, function, derivative = ACTIVATIONS[activation]
    gate, up = layer(x, w_gate)[0], layer(x, w_up)[0]
    y, dh, dw_down = layer(function(gate) * up, w_down, g)
    _, dx_gate, dw_gate = layer(x, w_gate, dh * up * derivative(gate))
    _, dx_up, dw_up = layer(x, w_up, dh * function(gate))
    return [y, dx_gate + dx_up, dw_gate, dw_up, dw_down]
