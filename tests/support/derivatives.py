"""gemm's formula in jax.numpy, and the comparison of two functions' derivatives."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from tests.support.oracle import normal, wide


def plain(a, b, c=None, *, bias=None, activation=None, alpha=1, beta=1, out_scale=1, **options):
    """The formula, for JAX to differentiate. Options that do not change it are passed over."""

    def operand(name, x):
        scale = jnp.asarray(options.get(f"{name}_scale", 1))
        for axis in (-2, -1) if scale.ndim else ():
            if scale.shape[axis] not in (1, x.shape[axis]):
                scale = scale.take(np.arange(x.shape[axis]) // 128, axis)
        x = x * scale
        return x.mT if options.get(f"transpose_{name}") else x

    y = alpha * (operand("a", a) @ operand("b", b))
    y = y + (0 if c is None else beta * c) + (0 if bias is None else bias)
    functions = {None: lambda z: z, "relu": jax.nn.relu, "gelu": jax.nn.gelu, "silu": jax.nn.silu}
    return functions.get(activation, activation)(y) * out_scale


def in_float64(function, *args):
    """The function's results on the CPU, from arguments that are converted to 64 bits."""
    args = jax.tree.map(wide, jax.device_get(args))
    jitted = jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})
    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("allow"),
        jax.default_device(jax.devices("cpu")[0]),
    ):
        return jax.device_get(jitted(*args))


def with_gradients(function):
    """Gives the value and the gradients for a cotangent that every type holds exactly."""

    def both(*args):
        out, backward = jax.vjp(function, *args)
        cotangent = (normal(out.shape, seed=7) * 4).round() / 4
        return out, backward(jnp.asarray(cotangent).astype(out.dtype))

    return both


def with_tangent(function):
    def both(*args):
        def direction(x):
            return jnp.asarray((normal(x.shape, seed=8) * 4).round() / 4).astype(x.dtype)

        return jax.jvp(function, args, jax.tree.map(direction, args))

    return both


def assert_close(got, want, roundings=4):
    """Each array is within some roundings of its own type, relative to its largest entry."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert x.shape == y.shape
        info = ml_dtypes.finfo(x.dtype)
        # In 32 and 64 bits, long sums and cuBLASLt's tanh count for more than a rounding.
        error = roundings * {64: 1e-13, 32: 4e-6}.get(info.bits, float(info.eps) / 2)
        np.testing.assert_allclose(wide(x), y, rtol=0, atol=error * np.abs(y).max(initial=0))


def assert_same_function(ours, theirs, *args, roundings=4):
    assert_close(jax.jit(ours)(*args), in_float64(theirs, *args), roundings)
