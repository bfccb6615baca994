"""Whole models, as people write them, against their unconverted selves."""

import functools
import warnings

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax

import jax_ltgemm as lt
import jax_ltgemm.nnx
from tests.support.converted import (
    everything,
    normal,
    notes,
    relative_error,
    replaced,
)

WIDTH, HEADS, HIDDEN, VOCABULARY, EXPERTS = 16, 2, 32, 24, 4
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, (2, 8))


class GemmaBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        weight = functools.partial(self.param, init_fn=nn.initializers.zeros)
        head = WIDTH // HEADS
        qkv = weight("qkv", shape=(3, HEADS, WIDTH, head))
        q, k, v = jnp.einsum("btd,sndh->sbtnh", nn.RMSNorm()(x), qkv)
        attention = jax.nn.softmax(jnp.einsum("btnh,bsnh->bnts", q, k))
        mixed = jnp.einsum("bnts,bsnh->btnh", attention, v)
        x += nn.Einsum((HEADS, head, WIDTH), "btnh,nhd->btd", use_bias=False)(mixed)
        gating = weight("gating", shape=(2, WIDTH, HIDDEN))
        hidden = nn.gelu(jnp.dot(x, gating[0])) * jnp.dot(x, gating[1])
        return x + nn.Dense(WIDTH)(hidden), None


class Gemma(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(VOCABULARY, WIDTH)
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        x, _ = nn.scan(nn.remat(GemmaBlock), length=2, **axes)()(embed(tokens), None)
        return embed.attend(x)


class NnxModel(nnx.Module):
    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.heads = nnx.LinearGeneral(WIDTH, (HEADS, WIDTH), rngs=rngs)
        self.out = nnx.LinearGeneral((HEADS, WIDTH), WIDTH, axis=(-2, -1), rngs=rngs)

    def __call__(self, tokens):
        return self.embed.attend(self.out(jnp.tanh(self.heads(self.embed(tokens)))))


class EquinoxModel(eqx.Module):
    embed: eqx.nn.Embedding
    mlp: eqx.nn.MLP

    def __init__(self, key):
        self.embed = eqx.nn.Embedding(VOCABULARY, WIDTH, key=key)
        self.mlp = eqx.nn.MLP(WIDTH, VOCABULARY, HIDDEN, 1, jnp.tanh, key=key)

    def __call__(self, tokens):
        return jax.vmap(jax.vmap(lambda token: self.mlp(self.embed(token))))(tokens)


def experts(params, tokens):
    x = params["embedding"][tokens.ravel()]
    choice = tokens.ravel() % EXPERTS
    order, sizes = np.argsort(choice), np.bincount(choice, minlength=EXPERTS)
    gate = jax.nn.softmax(x @ params["router"])[np.arange(len(x)), choice, None]
    hidden = jax.nn.silu(lax.ragged_dot(x[order], params["up"], sizes))
    x += gate * lax.ragged_dot(hidden, params["down"], sizes)[np.argsort(order)]
    slots = jnp.einsum("ecd,edv->ecv", x.reshape(EXPERTS, -1, WIDTH), params["heads"])
    return slots.reshape(*tokens.shape, VOCABULARY)


def with_random_values(tree):
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        normal(*x.shape, deviation=0.2, seed=seed) if hasattr(x, "shape") else x
        for seed, x in enumerate(leaves)
    )


@functools.cache
def model(name):
    """A function of the parameters, the parameters, and how many products have a weight."""
    key = jax.random.key(0)
    if name == "linen":
        shapes = jax.eval_shape(Gemma().init, key, TOKENS)
        return lambda params: Gemma().apply(params, TOKENS), with_random_values(shapes), 6
    if name == "experts":
        shapes = {"embedding": (VOCABULARY, WIDTH), "router": (WIDTH, EXPERTS)}
        shapes |= {"up": (EXPERTS, WIDTH, HIDDEN), "down": (EXPERTS, HIDDEN, WIDTH)}
        shapes |= {"heads": (EXPERTS, WIDTH, VOCABULARY)}
        params = with_random_values({name: np.empty(shape) for name, shape in shapes.items()})
        return functools.partial(experts, tokens=TOKENS), params, 4
    if name == "nnx":
        shapes, count = nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0))), 3
    else:
        shapes, count = eqx.filter_eval_shape(EquinoxModel, key), 2
    return lambda model: model(TOKENS), jax.tree.map(as_jax, with_random_values(shapes)), count


def as_jax(leaf):
    return jnp.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf


def train(fn, params):
    """The first step's logits and gradients, and how three steps change the parameters."""
    first, rest = eqx.partition(params, eqx.is_array)
    optimizer = optax.sgd(0.1, momentum=0.9)

    def loss(params):
        logits = fn(eqx.combine(params, rest))
        return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS).mean(), logits

    def step(carry, _):
        gradients, logits = jax.grad(loss, has_aux=True)(carry[0])
        updates, state = optimizer.update(gradients, carry[1])
        return (optax.apply_updates(carry[0], updates), state), (logits, gradients)

    @jax.jit
    def run(first):
        (last, _), steps = lax.scan(step, (first, optimizer.init(first)), length=3)
        return *jax.tree.map(lambda x: x[0], steps), jax.tree.map(jnp.subtract, last, first)

    with jax.default_matmul_precision("highest"):
        return run(first)


@functools.cache
def original(name):
    return train(*model(name)[:2])


each_model = pytest.mark.parametrize("name", ["linen", "nnx", "equinox", "experts"])


@each_model
@pytest.mark.parametrize(("recipe", "least", "most"), [(None, 0, 1e-5), ("fp8_row", 0.005, 0.12)])
def test_values_gradients_and_optimiser_steps(name, recipe, least, most):
    fn, params, count = model(name)
    converted = lt.convert(fn, recipe, where=everything)
    assert len(replaced(converted, params)) == count
    for found, want in zip(train(converted, params), original(name), strict=True):
        assert least <= relative_error(found, want) < most


@each_model
def test_serving_in_int8(name):
    fn, params, count = model(name)
    stored, converted = (
        lt.quantize_weights(fn, params, format="int8", where=everything),
        lt.convert(fn),
    )
    assert type(stored) is type(params)
    assert 0.001 < relative_error(converted(stored), original(name)[0]) < 0.02
    assert len(replaced(converted, stored)) == count
    assert not [note for note in notes(converted, stored) if "neither operand" not in note]


@pytest.mark.parametrize("name", ["nnx", "equinox"])
def test_passing_the_model_itself_as_the_function_warns(name):
    _, params, _ = model(name)
    for fn in params, params.__call__:
        with pytest.warns(UserWarning, match="Pass the model as one"):
            lt.convert(fn)


def test_passing_a_bound_linen_module_or_a_keras_layer_warns():
    class LikeKeras:
        def __call__(self, x): ...

        def stateless_call(self, trainable, non_trainable, x): ...

    bound = nn.Dense(4, use_bias=False).bind({"params": {"kernel": jnp.ones((4, 4))}})
    for fn in bound, bound.__call__, LikeKeras(), LikeKeras().__call__:
        with pytest.warns(UserWarning, match="holds arrays"):
            lt.convert(fn)
    with warnings.catch_warnings(action="error"):
        for fn in nn.Dense(4).apply, bound.apply, LikeKeras().stateless_call:
            lt.convert(fn)


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.first = nnx.Linear(4, 4, kernel_init=nnx.initializers.ones, rngs=rngs)
        self.second = self.first
        self.norm, self.dropout = nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        assert self.first is self.second
        x = self.norm(self.first(x))
        self.normalised = nnx.data(nnx.Intermediate(x))
        return self.dropout(self.second(x + 1))


def test_updates_to_nnx_arguments_are_written_back():
    def call(model, x):
        return model(x)

    names, x, model = [], normal(8, 4), Stateful(nnx.Rngs(0))
    twin, kernel = nnx.clone(model), model.first.kernel.get_value()
    converted = lt.convert(call, where=lambda product: not names.append(product.weight))
    with jax.default_matmul_precision("highest"):
        for run in converted, nnx.jit(converted):
            np.testing.assert_allclose(run(model, x), nnx.jit(call)(twin, x), atol=1e-5)
            if run is converted:
                assert model.first.kernel.get_value() is kernel
    assert model.dropout.rngs.count[...] == 2 and set(names) == {"[0].first.kernel.value"}
    np.testing.assert_allclose(model.norm.mean[...], twin.norm.mean[...], atol=1e-6)
    np.testing.assert_allclose(model.normalised[...], twin.normalised[...], atol=1e-5)


def test_our_own_layers_keep_their_quantised_kernels():
    fn, params, _ = model("nnx")
    served = jax_ltgemm.nnx.quantize_weights(params, "fp8_row")
    records = lt.explain(lt.convert(fn, where=everything), served)
    assert records[:2] == lt.explain(fn, served)[:2] and len(records) == 3


class Scanned(nnx.Module):
    def __init__(self):
        self.stack, self.shared = nnx.Param(normal(4, 2, 4)), nnx.Param(normal(4, 4))

    def __call__(self, x):
        @nnx.scan(in_axes=(nnx.Carry, 1), out_axes=nnx.Carry)
        @nnx.remat
        def layers(carry, w):
            return carry[0] @ w[...] @ carry[1][...], carry[1]

        x, _ = layers(layers((x, self.shared), self.stack), self.stack)
        return nnx.cond(x.sum() > 0, *[lambda w: x @ w[...]] * 2, self.shared)


def test_weights_that_nnx_transformations_hand_back_stay_frozen():
    def call(model, x):
        return model(x)

    model, x = Scanned(), normal(3, 4)
    served = lt.quantize_weights(call, model, x, format="int8")
    before = jax.tree.leaves(served)
    assert relative_error(lt.convert(call)(served, x), jax.jit(call)(model, x)) < 0.05
    assert list(map(id, jax.tree.leaves(served))) == list(map(id, before)) and len(before) == 4
    assert not notes(lt.convert(call), served, x)
