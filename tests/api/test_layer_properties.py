"""Random layers and their gradients, with and without a recipe, against NumPy.

These sums are not exact. Their terms have random signs, so errors are measured against the root of
the sum of the terms' squares. A dropped term is about 1 / sqrt(K) of that, which is over 1%.
"""

import dataclasses
import functools

import jax
import numpy as np

import jax_ltgemm as lt
from tests.support import fp8_oracle
from tests.support.oracle import (
    BF16,
    F16,
    F32,
    assert_rounded,
    gelu,
    gelu_derivative,
    integers,
    wide,
)
from tests.support.seeded import Draw, padding, parametrize_seeds, running

LONGEST = 8192
# Fast accumulation errs by sqrt(K) / 2^11 at most. Up to this K, that is far less than a term.
LONGEST_FAST = 512
# Covers cuBLASLt's GELU and its derivative, which are right to four or five digits.
GELU_ERROR = 2**-12


def pytest_generate_tests(metafunc):
    parametrize_seeds(metafunc, one_in=20)


def draw_sizes(draw, count):
    """The number of rows, then the widths. One of them may be long, most often the rows."""
    sizes = [draw.size() for _ in range(count)]
    if draw.chance(0.4):
        sizes[draw.choice([0, draw.randrange(count)])] = draw.long_size(LONGEST)
    elif draw.chance(0.3):
        sizes[0] = draw.randint(1, 3)
    return sizes


def both_passes(layer, g, *arrays):
    def function(g, *arrays):
        out, backward = jax.vjp(layer, *arrays)
        return out, *backward(g)

    return jax.device_get(jax.jit(function)(g, *arrays))


def assert_within(got, wanted, dtype):
    """`wanted` names the results in order, and gives each one's value and error."""
    for each, (name, (want, error)) in zip(got, wanted.items(), strict=True):
        if each is not None:
            assert each.dtype == dtype, name
            try:
                assert_rounded(each, want, error / 2)  # It allows twice the slack.
            except AssertionError as complaint:
                raise AssertionError(f"{name}: {complaint}") from None


def norm(a, b):
    return np.sqrt(wide(a) ** 2 @ wide(b) ** 2)


def clear_of_ties(shape, dtype, seed):
    """Any two entries differ by powers of 2 and 5/4, so no scale puts one near a tie in FP8."""
    rng = np.random.default_rng([seed, *shape])
    rows, columns = (rng.choice([0.5, 0.625, 1, 1.25], size) for size in shape)
    return (integers(shape, F32, seed) * rows[:, None] * columns).astype(dtype)


def fp8_error(a, b, fast=False):
    """Tensor cores cut each term to 13 bits of the running sum, which is emptied every 128."""
    terms = len(b) if fast else min(len(b), 128)
    return np.sqrt(terms) * 2**-11 * norm(a, b)


def test_any_layer_under_a_recipe(linear, seed):
    draw = Draw(seed)
    (m, k, n), dtype = draw_sizes(draw, 3), draw.choice([BF16, BF16, F16, F32])
    name = fp8_oracle.RECIPES[seed % len(fp8_oracle.RECIPES)]
    recipe = dataclasses.replace(
        lt.Recipe.named(name),
        fast_forward=k <= LONGEST_FAST and draw.chance(0.7),
        wide_weight_gradient=draw.chance(0.15),
    )
    relu, biased = draw.chance(0.3), draw.chance(0.5)
    options = {"recipe": recipe, "activation": "relu" if relu else None, "tuning": draw.tuning()}

    with running(f"{m=} {k=} {n=} {dtype} {biased=} {options}", seed):
        g, x, w = (clear_of_ties(s, dtype, i) for i, s in enumerate([(m, n), (m, k), (k, n)]))
        bias = integers((n,), dtype) * dtype.type(biased)
        y = fp8_oracle.step(name, x, w, g)[0] + wide(bias)
        error = fp8_error(x, w, recipe.fast_forward) + 2**-22 * np.abs(y)
        if relu:
            g[np.abs(y) <= error] = 0  # There, either derivative is right.
        dz = wide(g) * (y > 0) if relu else wide(g)
        _, dx, dw = fp8_oracle.step(name, x, w, dz)
        wanted = {
            "y": (np.maximum(y, 0) if relu else y, error),
            "dx": (dx, fp8_error(dz, w.T)),
            "dw": multiply(x.T, dz) if recipe.wide_weight_gradient else (dw, fp8_error(x.T, dz)),
            "dbias": (dz.sum(0), 0),
        }
        got = both_passes(functools.partial(linear, **options), g, x, w, bias if biased else None)
        assert_within(got, wanted, dtype)


def multiply(a, b, a_error=None):
    """The product and its error, which `a_error` passes with a chance of 1e-8 by Hoeffding."""
    summing = (len(b) + 8) * 2**-23 * norm(a, b)
    return wide(a) @ wide(b), summing + (0 if a_error is None else 6 * norm(a_error, b))


def stored(value, error, dtype, precision):
    """The same as an operand: most errors vanish in the rounding, and a few become a whole step."""
    if dtype == F32:
        return value, error + np.abs(value) * (2**-23 if precision == "highest" else 2**-10)
    low, middle, high = (wide((value + each).astype(dtype)) for each in (-error, 0, error))
    return middle, np.maximum(high - middle, middle - low)


def activate(activation, z, dh, dtype):
    """The activation of `z` and the cotangent of `z`, each with its error."""
    if activation != "gelu":
        derivative = z > 0 if activation else 1
        return (z * derivative, 0), (dh * derivative, 0)
    # Either may be rounded first. GELU's first two derivatives stay below 1.2.
    z_error, dh_error = (np.abs(wide(each.astype(dtype)) - each) for each in (z, dh))
    error = GELU_ERROR + 1.2 * z_error
    return (gelu(z), error), (dh * gelu_derivative(z), np.abs(dh) * error + 1.2 * dh_error)


def test_any_linear_or_mlp(linear, seed):
    draw = Draw(seed)
    (m, k, hidden, n), dtype = draw_sizes(draw, 4), draw.choice([BF16, BF16, F16, F32])
    if draw.chance(0.7):
        hidden += -hidden % 8  # Otherwise neither gelu_aux nor dgelu is fused.
    two, biased, padded = seed % 3 != 1, draw.chance(0.7), draw.chance(0.5)
    activation, precision = draw.weighted({"gelu": 8, "relu": 1, None: 1}), None
    if dtype == F32 and draw.chance(0.5):
        precision = "highest"
    options = {"activation": activation, "precision": precision, "tuning": draw.tuning()}
    problem = f"{m=} {k=} {hidden=} {n=} {dtype} {two=} {biased=} {padded=} {options}"

    with running(problem, seed), padding(padded):
        step = dtype.type(2.0 ** -np.ceil(np.log2(k) / 2))  # Keeps `z` where GELU bends.
        x, w1 = integers((m, k), dtype, 1), integers((k, hidden), dtype, 2) * step
        b1, w2 = integers((hidden,), dtype) * dtype.type(biased), integers((hidden, n), dtype, 3)
        g = integers((m, n if two else hidden), dtype, 4)
        z, dh = wide(x) @ wide(w1) + wide(b1), wide(g) @ wide(w2).T if two else wide(g)
        h, dz = activate(activation, z, dh, dtype)

        # XLA may sum the bias's gradient before or after `dz` is rounded.
        dz_value, dz_error = stored(*dz, dtype, precision)
        unrounded = dz_error + dz[1] + np.abs(dz_value - dz[0])
        ones = np.ones((m, 1))
        wanted = {
            "y": h,
            "dx": multiply(dz_value, w1.T, dz_error),
            "dw1": [each.T for each in multiply(dz_value.T, x, dz_error.T)],
            "db1": [each[:, 0] for each in multiply(dz_value.T, ones, unrounded.T)],
        }
        layer, arrays = linear, [x, w1, b1 if biased else None]
        if two:
            h_value, h_error = stored(*h, dtype, precision)
            wanted["y"] = multiply(h_value, w2, h_error)
            wanted["dw2"] = multiply(h_value.T, g, h_error.T)
            layer, arrays = functools.partial(lt.mlp, b2=None, **linear.keywords), [*arrays, w2]
        assert_within(both_passes(functools.partial(layer, **options), g, *arrays), wanted, dtype)
