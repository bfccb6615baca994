"""What every row of the table of activations must satisfy. A new row is tested with no change."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltgemm as lt
from jax_ltgemm._core import activations
from tests.support import fp8_oracle
from tests.support.derivatives import in_float64
from tests.support.lowered import lower, spec
from tests.support.oracle import BF16, F32, bias_of, wide
from tests.support.training import each_recipe, problem, run

each_row = pytest.mark.parametrize("row", activations.ACTIVATIONS, ids=repr)


def value_and_derivative(function, z):
    """By JAX's own differentiation, which knows nothing of the table."""
    return in_float64(lambda z: jax.jvp(function, [z], [jnp.ones_like(z)]), z)


@each_row
def test_the_derivative_is_that_of_the_function(x64, row):
    z = np.linspace(-40, 40, 1601)
    _, want = value_and_derivative(row.function, z)
    np.testing.assert_allclose(row.derivative(jnp.asarray(z)), want, rtol=0, atol=1e-13)
    if row.saves_result:
        np.testing.assert_array_equal(row.derivative(row.function(z)), want)


@each_row
def test_the_derivative_is_finite_for_masks(row):
    z = jnp.array([-np.inf, np.finfo(F32).min, -1e30, 1e30, np.finfo(F32).max, np.inf], F32)
    assert np.isfinite(row.derivative(z)).all()


@each_row
def test_the_function_is_a_synonym_of_the_name(row):
    def gradient(activation):
        loss = lambda x, w: lt.linear(x, w, activation=activation).astype(F32).sum()  # noqa: E731
        return lower(jax.grad(loss), spec((32, 64), BF16), spec((64, 48), BF16)).text

    assert gradient(row.function) == gradient(row.name)


@each_row
def test_the_backward_pass_saves_one_array_of_the_results_type(row):
    x, w = jnp.ones((32, 64), BF16), jnp.ones((64, 48), BF16)
    _, backward = jax.vjp(functools.partial(lt.linear, activation=row.name), x, w)
    saved = [each.dtype for each in jax.tree.leaves(backward) if each.shape == (32, 48)]
    assert saved == [BF16]


@each_recipe
def test_a_new_row_gets_its_own_gradient(linear, monkeypatch, recipe):
    """Nothing outside the table knows softplus, so nothing can mistake it for GELU."""
    row = activations.Activation(
        name="softplus", function=jax.nn.softplus, derivative=jax.nn.sigmoid
    )
    monkeypatch.setattr(activations, "ACTIVATIONS", (*activations.ACTIVATIONS, row))
    (g, x, w), bias = problem((136,), 144, 40), bias_of(40, dtype=BF16)
    x = x / 16
    y, derivative = value_and_derivative(
        jax.nn.softplus, fp8_oracle.step(recipe, x, w, g)[0] + wide(bias)
    )
    dz = g * derivative
    got = run(functools.partial(linear, recipe=recipe, activation="softplus"), g, x, w, bias)
    want = [y, *fp8_oracle.step(recipe, x, w, dz)[1:], dz.sum(0)]
    fp8_oracle.assert_near(got, want, tolerance=0.015)


def test_a_new_rows_derivative_sees_large_arguments_unclipped(linear, monkeypatch):
    row = activations.Activation(name="square", function=jnp.square, derivative=lambda z: 2 * z)
    monkeypatch.setattr(activations, "ACTIVATIONS", (row,))
    w = np.ones((1, 1), F32)
    gradient = jax.grad(lambda x: linear(x, w, activation="square", precision="highest").sum())
    assert gradient(np.full((1, 1), 1e5, F32)) == 2e5


def test_explain_says_that_xla_applies_silu():
    x, w, bias = spec((32, 64), BF16), spec((64, 48), BF16), spec((48,), BF16)
    (record,) = lt.explain(lt.linear, x, w, bias, activation="silu")
    assert (record.implementation, record.fused) == ("cublaslt", ())
    assert record.reason == "XLA applies bias, silu afterwards: cuBLASLt has no silu epilogue"
