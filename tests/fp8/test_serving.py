"""`Quantized` weights: inference, and gradients that flow through them."""

import functools

import jax
import numpy as np
import pytest

import jax_ltgemm as lt
from tests.fp8.test_recipes import both_passes, each_recipe, problem, run
from tests.support import fp8_oracle
from tests.support.fp8_oracle import assert_near, uneven
from tests.support.lowered import lower, spec
from tests.support.oracle import (
    BF16,
    E4M3,
    E5M2,
    F16,
    F32,
    I8,
    bias_of,
    values_of,
    wide,
)

BLOCK_OF = {"fp8_tensor": (-1, -1), "fp8_row": (1, -1), "fp8_block": (128, 128)}


def stored(w, recipe, transposed=True):
    """As a checkpoint from elsewhere would have it."""
    data, scale = fp8_oracle.quantize(w.T, E4M3, BLOCK_OF[recipe])
    return lt.Quantized(data, scale, True) if transposed else lt.Quantized(data.T, scale.T)


@each_recipe
@pytest.mark.parametrize("transposed", [True, False])
@pytest.mark.parametrize(("rows", "k", "n"), [((16,), 256, 384), ((3, 11), 200, 139)], ids=str)
def test_a_frozen_weight_passes_gradients_to_x_and_the_bias(linear, recipe, transposed, rows, k, n):
    (g, x, w), bias = problem(rows, k, n), bias_of(n)
    frozen = stored(w, recipe, transposed)
    y, dx, dbias = run(lambda x, bias: linear(x, frozen, bias, recipe=recipe), g, x, bias)

    x2, g2, values = x.reshape(-1, k), g.reshape(-1, n), values_of(frozen)
    want_y = fp8_oracle.rounded(x2, recipe, "activation") @ values + bias
    # A scale for each column goes into the cotangent before that is quantised.
    moved = frozen.scale.reshape(1, n) if recipe == "fp8_row" else 1
    want_dx = fp8_oracle.rounded(g2 * moved, recipe, "gradient") @ (values / moved).T
    assert_near([y, dx, dbias], [want_y.reshape(g.shape), want_dx.reshape(x.shape), g2.sum(0)])


@pytest.mark.parametrize("dtype", [E4M3, E5M2, I8], ids=str)
@pytest.mark.parametrize("block", [None, (-1, 1), (128, 128)], ids=str)
def test_without_a_recipe_x_stays_wide(way, dtype, block):
    g, x, w = problem((9,), 200, 139, F16)
    frozen = lt.quantize(w, dtype, block=block)
    y, dx = run(lambda x: lt.linear(x, frozen), g, x)
    assert y.dtype == dx.dtype == F16
    assert_near(
        [y, dx],
        [wide(x) @ values_of(frozen), wide(g) @ values_of(frozen).T],
    )


@pytest.mark.parametrize("dtype", [BF16, F16, jax.numpy.float8_e8m0fnu], ids=str)
def test_scales_of_any_floating_type(linear, dtype):
    x, frozen = uneven((20, 300)), stored(uneven((300, 200), seed=1), "fp8_block")
    frozen = frozen._replace(scale=frozen.scale.astype(dtype))
    want = fp8_oracle.rounded(x, "fp8_block", "activation") @ values_of(frozen)
    assert_near([linear(x, frozen, recipe="fp8_block")], [want])


@each_recipe
@pytest.mark.parametrize("power", [0, -90])
def test_a_small_weight_with_a_column_of_zeros_keeps_its_gradient(linear, recipe, power):
    g, x, w = problem((24,), 48, 40)
    g, w[:, 7] = g * F32.type(2.0**-16), 0
    frozen = stored(w * F32.type(2.0 ** (power - 10)), recipe)
    _, dx = run(lambda x: linear(x, frozen, recipe=recipe), g * 1024, x)
    assert_near([dx], [wide(g * 1024) @ values_of(frozen).T], tolerance=0.07)


def test_a_served_layer_can_be_exported_and_serialised():
    x, frozen = uneven((4, 48)), stored(uneven((48, 40)), "fp8_row")
    layer = jax.jit(functools.partial(lt.linear, recipe="fp8_row", implementation="xla"))
    loaded = jax.export.deserialize(jax.export.export(layer)(x, frozen).serialize())
    np.testing.assert_array_equal(loaded.call(x, frozen), layer(x, frozen))


def test_lora_trains_beside_a_frozen_mlp(linear):
    g, x, w = problem((24,), 48, 48)
    frozen, down, up = stored(w / 8, "fp8_row"), uneven((48, 4)) / 8, uneven((4, 48))

    def model(mlp):
        return lambda down, up: mlp(x + x @ down @ up)

    options = {"recipe": "fp8_row", **linear.keywords}
    ours = model(lambda x: lt.mlp(x, frozen, None, frozen, None, **options))
    layer = functools.partial(linear, w=frozen, recipe="fp8_row")
    two_layers = model(lambda x: layer(layer(x, activation="gelu")))
    got = run(ours, g, down, up)
    assert_near(got, run(two_layers, g, down, up), tolerance=1e-6)
    assert all(np.any(each) for each in got)


def aligned(recipe):
    return stored(uneven((512, 1024)), recipe)


@each_recipe
@pytest.mark.parametrize("rows", [1, 16, 256])
def test_an_aligned_weight_goes_straight_into_the_product(recipe, rows):
    layer = functools.partial(lt.linear, recipe=recipe)
    lowered = lower(layer, spec((rows, 512), BF16), aligned(recipe))
    uses = [
        line for line in lowered.text.splitlines() if "1024x512x" in line or "512x1024x" in line
    ]
    assert lowered.products == (rows > 32)
    assert lowered.text.count("@ltgemm_kernel_weight_only") == (rows <= 32)
    assert all(any(word in line for word in ("func.", "call ", "reshape")) for line in uses)


@each_recipe
def test_nothing_is_quantised_or_saved_for_a_frozen_weight(recipe):
    x, frozen = spec((256, 512), BF16), aligned(recipe)
    layer = functools.partial(lt.linear, recipe=recipe)
    lowered = lower(both_passes(layer), spec((256, 1024), BF16), x, frozen)
    assert lowered.products == lowered.text.count("@ltgemm_quantize") == 2
    assert "512x256xf8" not in lowered.text and "1024x256xf8" not in lowered.text
    backward = jax.eval_shape(lambda *args: jax.vjp(layer, *args)[1], x, frozen)
    assert x.size not in [each.size for each in jax.tree.leaves(backward)]


@pytest.mark.parametrize(
    ("weight", "recipe"),
    [
        (aligned("fp8_row"), "fp8_block"),
        (aligned("fp8_block"), "fp8_tensor"),
        (aligned("fp8_tensor"), "fp8_block"),
        (lt.Quantized(np.ones((512, 8), I8), np.ones((), F32)), "fp8_tensor"),
    ],
    ids=["rows", "blocks", "whole", "int8"],
)
def test_a_recipe_that_contradicts_the_weight_raises(weight, recipe):
    with pytest.raises(ValueError, match=f'w has .* recipe="{recipe}" needs'):
        lt.linear(np.ones((2, 512), F32), weight, recipe=recipe)
