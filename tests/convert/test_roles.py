"""By default neither a recipe nor a format touches a head, a router, an adapter or a cache."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from tests.support.converted import everything, normal, relative_error, spec

WIDTH = 512
X, LABELS = spec(8, WIDTH), np.arange(8)


def over_a_mesh(w, x):
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:4])
    specs = {"in_specs": (P(None, "model"), P()), "out_specs": P(None, "model")}
    return jax.shard_map(lambda w, x: x @ w, mesh=mesh, **specs)(w, x)


def in_a_loop(w, x):
    return lax.map(lambda i: x @ lax.dynamic_slice_in_dim(w, 4096 * i, 4096, 1), jnp.arange(4))


def routed(w, x):
    weights, _ = lax.top_k(jax.nn.sigmoid(x @ w[0]) + 0.5, 2)
    return (x * weights[:, :1]) @ jnp.ones((WIDTH, WIDTH), x.dtype)


def with_adapter(w, x):
    kept = jnp.where(jnp.arange(WIDTH)[None] % 2, x / 0.5, 0)
    return x @ jnp.ones((WIDTH, 1024), x.dtype) + 2 * (jax.jit(jnp.dot)(kept, w[0]) @ w[1])


def attend(cache, x):
    scores = jnp.einsum("hd,hsd->hs", x, cache[0])
    return jnp.einsum("hs,hsd->hd", jax.nn.softmax(scores), cache[1])


# The shapes of the weights that must be spared, and a function of them and of the hidden state.
SPARED = {
    "wide head": ([(WIDTH, 16384)], lambda w, x: x @ w[0]),
    "head of a wide model": ([(8192, 32000)], lambda w, x: jnp.tile(x, (1, 16)) @ w[0]),
    "split head": ([(WIDTH, 16384)], lambda w, x: [x @ y for y in jnp.split(w[0], 4, 1)]),
    "joined head": ([(WIDTH, 8192)] * 2, lambda w, x: jnp.concatenate([x @ y for y in w], 1)),
    "scanned head": (
        [(16384, WIDTH)],
        lambda w, x: lax.map(lambda y: x @ y.T, w[0].reshape(4, -1, WIDTH)),
    ),
    "looped head": ([(WIDTH, 16384)], lambda w, x: in_a_loop(w[0], x)),
    "sharded head": ([(WIDTH, 16384)], lambda w, x: over_a_mesh(w[0], x)),
    "small head with a loss": (
        [(WIDTH, 1000)],
        lambda w, x: optax.softmax_cross_entropy_with_integer_labels(x @ w[0], LABELS),
    ),
    "capped head": ([(WIDTH, 512)], lambda w, x: jax.nn.log_softmax(30 * jnp.tanh(x @ w[0] / 30))),
    "sampled head": (
        [(WIDTH, 512)],
        lambda w, x: jax.random.categorical(jax.random.key(0), x @ w[0]),
    ),
    "router": ([(WIDTH, 512)], routed),
    "adapter": ([(WIDTH, 256), (256, 1024)], with_adapter),
    "lone adapter": ([(WIDTH, 8), (8, WIDTH)], lambda w, x: x @ w[0] @ w[1]),
    "cache": ([(8, 512, WIDTH)] * 2, attend),
    "cache of one head": ([(1024, WIDTH)] * 2, lambda w, x: jax.nn.softmax(x @ w[0].T) @ w[1]),
}
QUANTISED = {
    "last layer": ([(WIDTH, 8192)], lambda w, x: x @ w[0]),
    "last layer, twice": ([(WIDTH, 8192)], lambda w, x: (x[:4] @ w[0], x[4:] @ w[0])),
    "last of a stack": (
        [(40, WIDTH, WIDTH)],
        lambda w, x: lax.scan(lambda x, y: (x @ y, 0), x, w[0]),
    ),
    "wide hidden layer": ([(WIDTH, 16384), (16384, WIDTH)], lambda w, x: jnp.tanh(x @ w[0]) @ w[1]),
    "narrow hidden layer": (
        [(WIDTH, 512), (512, WIDTH)],
        lambda w, x: x + jnp.tanh(x @ w[0]) @ w[1],
    ),
    "query": ([(WIDTH, WIDTH)], lambda w, x: jax.nn.softmax((x @ w[0]) @ x.T)),
}


@pytest.mark.parametrize("name", [*SPARED, *QUANTISED])
def test_the_default_choice(name):
    shapes, rest = (SPARED | QUANTISED)[name]

    def fn(params, x):
        return rest(params[1], jax.nn.relu(x @ params[0]) @ jnp.eye(WIDTH, dtype=x.dtype))

    params = spec(WIDTH, WIDTH), [spec(*shape) for shape in shapes]
    for format in "int4", "fp8_row":
        first, others = lt.quantize_weights(fn, params, X, format=format)
        assert not isinstance(first, jax.ShapeDtypeStruct)
        assert {isinstance(x, jax.ShapeDtypeStruct) for x in others} == {name in SPARED}
    records = lt.explain(lt.convert(fn, "fp8_row"), params, X)
    assert (sum(x.dtypes[0] == "float8_e4m3fn" for x in records) == 1) == (name in SPARED)


def test_where_replaces_the_default():
    shapes, fn = SPARED["wide head"]
    (head,) = lt.quantize_weights(fn, [spec(*shapes[0])], X, format="int4", where=everything)
    assert not isinstance(head, jax.ShapeDtypeStruct)


def test_a_table_that_is_also_the_head_stays_whole():
    def fn(params, tokens):
        x = jax.nn.one_hot(tokens, 64) @ params["embedding"] @ params["layer"]
        return (x @ params["head"].T).argmax(-1)

    table = jnp.asarray(normal(64, 32))
    params = {"embedding": table, "layer": normal(32, 32), "head": table}
    stored = lt.quantize_weights(fn, params, LABELS, format="int8")
    assert stored["embedding"] is stored["head"] is table and stored["layer"] is not params["layer"]


def test_adapters_train_beside_a_frozen_weight():
    def loss(params, x):
        return ((x @ params["base"] + x @ params["a"] @ params["b"]) ** 2).sum()

    params, x = {"base": normal(64, 64), "a": normal(64, 16), "b": normal(16, 64)}, normal(4, 64)
    stored = lt.quantize_weights(loss, params, x, format="int8")
    found = jax.grad(lambda a: lt.convert(loss)({**stored, "a": a}, x))(stored["a"])
    assert 0 < relative_error(found, jax.grad(loss)(params, x)["a"]) < 0.01


def test_a_spared_head_is_padded_as_without_a_recipe():
    def fn(params, x):
        return jnp.tanh(x @ params[0]) @ params[1]

    args = (spec(768, 768), spec(768, 50257)), spec(8192, 768)
    with_recipe, without = (lt.explain(lt.convert(fn, x), *args)[1] for x in ("fp8_row", None))
    assert with_recipe.padded == without.padded == ("n",) and with_recipe.dtypes == without.dtypes


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.checkpoint])
def test_cotangents_are_not_taken_for_activations(wrap):
    w, x = normal(WIDTH, WIDTH), normal(64, WIDTH)
    cotangent = normal(64, WIDTH, seed=1) * np.logspace(0, -7, 64, dtype=np.float32)[:, None]
    gradient = jax.grad(lambda w, x: (wrap(lambda w, x: x @ w)(w, x) * cotangent).sum(), 1)
    found, want = lt.convert(gradient, "fp8_tensor")(w, x), cotangent @ w.T
    assert (np.linalg.norm(found - want, axis=1) < 0.06 * np.linalg.norm(want, axis=1)).all()
