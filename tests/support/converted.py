"""What the tests of `convert` share."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_ltgemm as lt


def everything(product):
    return True


def integers(*shape, dtype=np.float32, seed=0):
    """Small enough that products are exact in any order of summation."""
    return np.random.default_rng([seed, *shape]).integers(-2, 3, shape).astype(dtype)


def normal(*shape, deviation=1.0, seed=0):
    return np.random.default_rng([seed, *shape]).normal(0, deviation, shape).astype(np.float32)


def spec(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def replaced(fn, *args):
    """The records of the products that run in this library."""
    records = lt.explain(fn, *args)
    return [x for x in records if not x.reason.startswith(("left alone", "dequantises"))]


def notes(fn, *args):
    """What `explain` says was left alone or dequantised."""
    reasons = (record.reason for record in lt.explain(fn, *args))
    return [x for x in reasons if x.startswith(("left alone", "dequantises"))]


def saved_types(fn, *args):
    """The types of the arrays that the backward pass needs, such as `"bfloat16[4, 8]"`."""
    saved = jax.eval_shape(lambda *args: jax.tree.leaves(jax.vjp(fn, *args)[1]), *args)
    return sorted(f"{x.dtype}{list(x.shape)}" for x in saved if x.size > 1)


def with_gradients(fn, *args):
    """The result alone, the result under differentiation, and the gradients of its sum."""

    def run(*args):
        out, backward = jax.vjp(fn, *args)
        return jax.tree.leaves((fn(*args), out, backward(jnp.ones_like(out))))

    return jax.jit(run)(*args)


def derivatives(fn, *args):
    """Under `vmap`, a scalar of the result and its first two derivatives as all arguments grow."""

    def along(factor):
        return jnp.sin(fn(*jax.tree.map(lambda x: x * factor, args))).sum()

    def at(factor):
        return along(factor), jax.jacfwd(along)(factor), jax.hessian(along)(factor)

    with jax.default_matmul_precision("highest"):
        return jax.jit(jax.vmap(at))(np.float32([0.5, 1]))


def assert_same(found, want):
    """The same structure, types, weak types and values."""
    assert jax.tree.structure(found) == jax.tree.structure(want)
    for x, y in zip(jax.tree.leaves(found), jax.tree.leaves(want), strict=True):
        assert (x.dtype, x.weak_type) == (y.dtype, y.weak_type)
        np.testing.assert_array_equal(np.asarray(x, np.float64), np.asarray(y, np.float64))


def relative_error(found, want):
    found, want = (
        np.concatenate([np.asarray(x, np.float64).ravel() for x in jax.tree.leaves(tree)])
        for tree in (found, want)
    )
    return np.linalg.norm(found - want) / np.linalg.norm(want)
