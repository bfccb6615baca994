"""What a converted function does to its arguments, and what it sees when they change."""

import dataclasses
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_ltgemm as lt
from tests.support.converted import everything, integers, normal
from tests.support.packed_oracle import packed

W, X = jnp.asarray(integers(4, 4)), jnp.asarray(integers(2, 4))


class Settings:
    def __init__(self):
        self.scales = {"out": np.ones(1)}


@dataclasses.dataclass
class Unhashable:
    scales: dict = dataclasses.field(default_factory=lambda: {"out": np.ones(1)})


class WithLock(Settings):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


@pytest.mark.parametrize("kind", [Settings, Unhashable, WithLock])
def test_an_object_that_is_changed_in_place_is_traced_again(kind):
    traces, settings = [], kind()

    def fn(w, x, settings):
        traces.append(1)
        return x @ w * settings.scales["out"][0]

    converted = lt.convert(fn, where=everything)
    for scale in 1, 1, 3:
        settings.scales["out"][0] = scale
        np.testing.assert_array_equal(converted(W, X, settings), scale * X @ W)
    assert len(traces) == (3 if kind is WithLock else 2)


def test_a_change_that_the_function_makes_to_an_object_is_made_every_time():
    def fn(w, x, settings):
        settings.scales["out"] += 1
        return x @ w

    converted = lt.convert(fn, where=everything)
    for settings in Unhashable(), Unhashable():
        converted(W, X, settings)
        assert settings.scales["out"] == 2


class Decoder(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(2, 4, decode=True, rngs=rngs)
        self.dropout, self.position = nnx.Dropout(0.5, rngs=rngs), 0
        self.logged = nnx.Intermediate(jnp.ones(3))


def test_changes_to_an_nnx_model_last():
    def step(model, x):
        if model.position == 0:
            model.attention.init_cache(x.shape)
            model.eval()
            nnx.pop(model, nnx.Intermediate)
        model.position += 1
        return model.dropout(model.attention(x[:, model.position - 1, None])), model

    model, twin, x = Decoder(), Decoder(), normal(1, 3, 4)
    converted = lt.convert(step, where=everything)
    with jax.default_matmul_precision("highest"):
        for _ in range(2):
            found, returned = converted(model, x)
            np.testing.assert_allclose(found, nnx.jit(step)(twin, x)[0], atol=1e-5)
            assert returned is model
    assert model.position == 2 and model.dropout.deterministic and not hasattr(model, "logged")
    assert model.attention.cache_index[...] == 2


def test_a_model_that_does_not_change_may_belong_to_an_outer_trace():
    model = nnx.Linear(4, 4, rngs=nnx.Rngs(0))
    converted = lt.convert(lambda model, x: model(x), where=everything)
    np.testing.assert_allclose(jax.jit(lambda x: converted(model, x))(X), model(X), atol=1e-2)


def test_weights_come_back_as_they_went_in():
    def step(params, x):
        params, y = jax.jit(lambda params: (params, x @ params["packed"] @ params["stored"]))(
            params
        )
        return {**params, "bias": params["bias"] + 1}, y, params["packed"].astype(jnp.float32)

    frozen, values = packed((16, 16), group_size=16)
    params, x = {"packed": frozen, "stored": normal(16, 16), "bias": jnp.ones(2)}, normal(2, 16)
    params = lt.quantize_weights(step, params, x, format="int8")
    returned, _, widened = lt.convert(step)(params, x)
    assert returned["packed"] is frozen and returned["stored"] is params["stored"]
    np.testing.assert_array_equal(returned["bias"], [2, 2])
    np.testing.assert_array_equal(widened, values)
    assert jax.tree.structure(jax.jit(lt.convert(step))(params, x)[0]) == jax.tree.structure(params)


def test_a_frozen_model_that_is_returned_stays_frozen():
    def call(model, x):
        return model, model(x)

    served = lt.quantize_weights(call, nnx.Linear(4, 4, rngs=nnx.Rngs(0)), X, format="int8")
    leaves = jax.tree.leaves(served)
    assert lt.convert(call)(served, X)[0] is served
    assert list(map(id, jax.tree.leaves(served))) == list(map(id, leaves))


def test_a_jitted_function_keeps_its_donations():
    step = jax.jit(lambda w, x, kept: (w, x @ w, kept), donate_argnums=(1, 2))
    x, kept = X + 0, X + 1
    w, y, returned = lt.convert(step, where=everything)(W, x, kept)
    assert x.is_deleted() and not w.is_deleted()
    np.testing.assert_array_equal(y, X @ W)
    np.testing.assert_array_equal(returned, X + 1)
