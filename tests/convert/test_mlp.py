"""What the pass for two layers fuses. `test_passes.py` checks the values on random programs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltgemm as lt
from tests.support.converted import (
    derivatives,
    everything,
    normal,
    relative_error,
    replaced,
    spec,
    with_gradients,
)
from tests.support.random_programs import FUSABLE_LAYERS, LAYERS


def fused_in_gradient(fn, *args):
    gradient = jax.value_and_grad(lambda *args: fn(*args).sum(), (0, 1))
    return [x.fused for x in replaced(gradient, *args) if x.fused]


def block(w, x):
    return x + (jax.nn.gelu(x @ w[0] + w[1][None]) @ w[2] + w[3][None])


def arrays(dtype):
    w = normal(16, 32, deviation=0.3), normal(32), normal(32, 16, deviation=0.2), normal(16)
    return jax.tree.map(lambda x: x.astype(dtype), (w, normal(8, 16)))


def test_flax_layers_fuse_gelus_derivative_where_that_is_faster():
    first, second = (nn.Dense(n, dtype="bfloat16") for n in (3072, 768))
    model, x = nn.Sequential([first, nn.gelu, second]), spec(8, 1024, 768)
    params = jax.eval_shape(model.init, jax.random.key(0), x)
    fused = fused_in_gradient(lt.convert(model.apply), params, x)
    assert fused == [("bias", "gelu"), ("bias",), ("dgelu",)]
    assert not fused_in_gradient(lt.convert(model.apply), params, spec(8, 768))
    assert not fused_in_gradient(lt.convert(model.apply, fuse=False), params, x)


@pytest.mark.parametrize("name", [name for name in LAYERS if "layer" in name])
def test_each_spelling_is_fused_and_no_near_miss(name):
    converted = lt.convert(lambda w, x: LAYERS[name](x, w), where=everything)
    program = jax.make_jaxpr(jax.grad(lambda *xs: converted(*xs).sum()))(spec(16, 16), spec(16, 16))
    assert ("out_preactivation" in str(program)) == (name in FUSABLE_LAYERS)


def test_a_layer_that_where_refuses_stays_apart():
    converted = lt.convert(block, where=lambda product: product.n == 32)
    assert len(fused_in_gradient(converted, *arrays(jnp.bfloat16))) == 1


def test_values_and_gradients_in_16_bits(way):
    found = with_gradients(lt.convert(block, where=everything), *arrays(jnp.bfloat16))
    for x, y in zip(found, with_gradients(block, *arrays(np.float32)), strict=True):
        assert x.dtype == jnp.bfloat16 and relative_error(x, y) < 0.015


def test_forward_mode_higher_derivatives_and_vmap():
    found, want = (
        derivatives(fn, *arrays(np.float32)) for fn in (lt.convert(block, where=everything), block)
    )
    np.testing.assert_allclose(found, want, rtol=1e-4)
