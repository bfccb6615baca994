"""Small linen and NNX models that are quick to make, and how to run and compare them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from tests.support.lowered import lower
from tests.support.oracle import F32, normal


def keyed(key, shape, dtype):
    """An initialiser that depends on the key and the fan-in, but compiles faster than JAX's."""
    phase = (jax.random.key_data(key)[0] % 1000).astype(F32)
    return (jnp.sin(phase + normal(shape) * 9) / shape[0] ** 0.5).astype(dtype)


KEY = jax.random.key(0)
X = normal((2, 8, 16))
# A bias of zeros would hide its loss, and TF32 would hide a small error.
EXACT = {"kernel_init": keyed, "bias_init": keyed, "precision": "highest"}
PER_LAYER = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}


def on_cpu(function, *args):
    jitted = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    with jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jitted(*jax.device_get(args)))


def assert_same(ours, stock, tolerance=1e-4):
    assert jax.tree.structure(ours) == jax.tree.structure(stock)
    for got, expected in zip(jax.tree.leaves(ours), jax.tree.leaves(stock), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        got, expected = np.asarray(got, np.float64), np.asarray(expected, np.float64)
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


def with_gradients(apply):
    def both(variables, x):
        y, backward = jax.vjp(apply, variables, x)
        return y, backward(normal(y.shape, y.dtype, seed=3))

    return both


class Model(nn.Module):
    """Makes a module of a function that creates layers."""

    body: object

    @nn.compact
    def __call__(self, x):
        return self.body(x)


def lowered_linen(model, x=X):
    return lower(model.apply, jax.eval_shape(model.init, KEY, x), x)


def from_numpy(key, shape, dtype):
    """An initialiser that compiles nothing."""
    return jnp.asarray(normal(shape, dtype, seed=1) / 4)


def make(cls, *args, **options):
    options = {"kernel_init": from_numpy, "bias_init": from_numpy, "precision": "highest"} | options
    return cls(*args, rngs=nnx.Rngs(0), **options)


def pure(model):
    """The model as a function of its state, and that state."""
    graph, state = nnx.split(model)
    return (lambda state, x: nnx.merge(graph, state)(x)), jax.device_get(state)


def lowered_nnx(model, x=X):
    return lower(*pure(model), x)
