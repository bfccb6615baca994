"""`Quantized`, `Packed` and the leaves of `quantize_weights` behave alike."""

import copy
import dataclasses
import functools
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jax_ltgemm as lt
from jax_ltgemm import equinox as lt_equinox
from jax_ltgemm import linen as lt_linen
from tests.support.packed_oracle import packed, quantized

assert_close = functools.partial(np.testing.assert_allclose, rtol=0, atol=2e-4)


@pytest.fixture(autouse=True)
def full_precision():
    """By default, a GPU rounds float32 operands to TF32."""
    with jax.default_matmul_precision("highest"):
        yield


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def store(fn, shape, k, format):
    """The leaf for the weight of `fn(w, x[k])`, and its values as `convert` gives them."""
    x = np.zeros(k, np.float32)
    w = lt.quantize_weights(fn, normal(*shape), x, format=format, where=lambda _: True)
    values = np.asarray(jax.jit(lt.convert(lambda w: w * 1))(w))
    np.testing.assert_allclose(values, normal(*shape), atol=0.3)
    return w, values


def by_einsum(subscripts):
    return lambda w, x: jnp.einsum(subscripts, x, w)


def scanned(w, x):
    return jax.lax.map(lambda w: x @ w, w)


@functools.cache
def stack_of(kind):
    shape = (4, 24, 8)
    if kind == "stored":
        return store(scanned, shape, 24, "int4")
    return {"packed": packed, "quantized": quantized}[kind](shape)


each_kind = pytest.mark.parametrize("kind", ["packed", "quantized", "stored"])


@each_kind
def test_a_stack_is_a_sequence_of_its_layers(kind):
    w, values = stack_of(kind)
    assert (len(w), w.shape, w.ndim, len(w[4:])) == (4, values.shape, 3, 0)
    assert_close([layer.dequantize() for layer in w], values)
    assert_close([layer.dequantize() for layer in reversed(w)], values[::-1])
    for index in (slice(1, None), slice(None, None, -2), slice(1), np.array([[3], [0]]), -1):
        assert type(w[index]) is type(w)
        assert_close(w[index].mT.dequantize(), values[index].swapaxes(-1, -2))


@each_kind
def test_a_matrix_is_no_sequence(kind):
    w = stack_of(kind)[0][0]
    for use in (len, list, reversed, lambda w: w[:2]):
        with pytest.raises(TypeError, match="only the leading axes of a stack"):
            use(w)
    for use in (np.asarray, lambda w: 1 in w, lambda w: w + w):
        with pytest.raises(TypeError, match="not an array"):
            use(w)
    assert w and stack_of(kind)[0][:0]


class Holder(nn.Module):
    weight: object

    def __call__(self):
        return self.weight


@each_kind
@pytest.mark.parametrize("index", [0, slice(2)], ids=["matrix", "stack"])
def test_code_for_named_tuples_keeps_it_whole(kind, index):
    w = stack_of(kind)[0][index]
    copies = [
        *(pickle.loads(pickle.dumps(w, protocol)) for protocol in (0, 5)),
        *(copy.copy(w), copy.deepcopy(w), w._replace(), w._make(w._asdict().values())),
        Holder(w).apply({}),
        dataclasses.asdict(Holder(w))["weight"],
        nnx.clone(nnx.Dict(w=nnx.Param(w)))["w"].get_value(),
        eqx.combine(*eqx.partition(w, eqx.is_inexact_array)),
        optax.tree_utils.tree_set({"w": w, "count": 0}, count=1)["w"],
    ]
    assert copy.copy(w) == w
    for each in copies:
        assert jax.tree.structure(each) == jax.tree.structure(w)
        np.testing.assert_array_equal(each.dequantize(), w.dequantize())


@each_kind
def test_leaves_may_be_in_partitioning_boxes(kind):
    (w, values), x = stack_of(kind), normal(2, 24)
    boxed = jax.tree.map(lambda leaf: nn.Partitioned(leaf, (None,) * leaf.ndim), w)
    assert boxed.shape == values.shape
    assert_close(lt.einsum("td,ldn->ltn", x, boxed), x @ values)
    assert_close(lt.convert(lambda w: x @ w[1])(boxed), x @ values[1])


def in_thirds(w, x):
    return [x @ part for part in w.reshape(len(x), 3, -1).swapaxes(0, 1)]


def by_heads(w, x):
    return jnp.einsum("hd,hdn->hn", x.reshape(2, -1), w.reshape(2, -1, w.shape[1]))


# A function that decides the layout, the weight's shape and the input's.
LAYOUTS = {
    "stored transposed": (by_einsum("k,nk->n"), (8, 40), 40),
    "columns in a stack": (in_thirds, (40, 24), 40),
    "rows in a stack": (by_heads, (48, 8), 48),
    "stack in the columns": (by_einsum("k,ekn->en"), (2, 136, 8), 136),
    "stack in the rows": (by_einsum("ek,ekn->n"), (2, 128, 8), (2, 128)),
    "stack across groups": (by_einsum("ek,ekn->n"), (2, 96, 8), (2, 96)),
    "contracted first": (by_einsum("k,khd->hd"), (16, 2, 8), 16),
    "stack in the middle": (by_einsum("ek,ken->en"), (16, 2, 8), (2, 16)),
    "one column": (scanned, (2, 16, 1), 16),
}


@pytest.mark.parametrize("format", ["int4", "int8", "fp8_block"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stored_weight_is_right_in_any_layout(layout, format):
    w, values = store(*LAYOUTS[layout], format)
    x = normal(2, w.shape[-2])

    @jax.jit
    def uses(w):
        last = w if w.ndim == 2 else w[-1]
        return w.dequantize(), lt.einsum("tk,...kn->...tn", x, w), lt.linear(x, last)

    wanted = values, x @ values, x @ values.reshape(-1, *w.shape[-2:])[-1]
    for found, want in zip(uses(w), wanted, strict=True):
        assert_close(found, want)


@pytest.mark.parametrize("layout", ["columns in a stack", "stack in the columns"])
def test_a_rearranged_weight_keeps_its_few_bits(layout):
    w, _ = store(*LAYOUTS[layout], "int4")
    x = np.zeros((2, w.shape[-2]), jnp.bfloat16)
    (record,) = lt.explain(lambda w: lt.einsum("tk,...kn->...tn", x, w), w)
    assert "uint4" in record.dtypes


def test_every_call_takes_stored_weights():
    w, values = store(scanned, (2, 16, 16), 16, "fp8_row")
    x, sizes, experts = normal(4, 16) / 4, jnp.array([1, 3]), np.arange(4)[:, None] % 2
    layer = lt_equinox.Linear(16, 16, False, key=jax.random.key(0))

    @jax.jit
    def calls(w):
        return [
            lt.mlp(x, w[0], None, w[1], None, activation="relu"),
            lt.gated_mlp(x, w[0], w[1], w[0].T),
            lt.dot_general(x, w, (((1,), (2,)), ((), ()))),
            lt.ragged_dot(x, w, sizes, transpose_rhs=True),
            lt.moe(x, experts, np.ones((4, 1), np.float32), w, w, w),
            lt_linen.Dense(16, use_bias=False).apply({"params": {"kernel": w[1]}}, x),
            jax.vmap(eqx.tree_at(lambda layer: layer.weight, layer, w[1]))(x),
        ]

    for found, want in zip(calls(w), calls(values), strict=True):
        assert_close(found, want)
    in_fp8 = lt.linear(x, w[1], recipe="fp8_row")
    np.testing.assert_allclose(in_fp8, x @ values[1], atol=0.15)


@each_kind
def test_astype_gives_the_array(kind):
    w, values = stack_of(kind)
    found = w.astype(jnp.float16)
    assert found.dtype == jnp.float16
    np.testing.assert_allclose(found, values, rtol=2e-3, atol=1e-6)


def test_a_stored_stack_is_scanned_mapped_and_stacked():
    (w, values), x = stack_of("stored"), normal(2, 24)
    assert_close(jax.lax.map(lambda w: lt.linear(x, w), w[1:]), x @ values[1:])
    assert_close(jax.vmap(lt.convert(lambda w: x @ w))(w), x @ values)
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), w[3], w[0])
    assert_close(stack.dequantize(), values[[3, 0]])


def test_a_stack_that_is_stored_along_another_axis_cannot_be_mapped():
    w, _ = store(by_einsum("ek,ken->en"), (2, 2, 8), (2, 2), "int8")
    with pytest.raises(ValueError, match="Index the weight itself"):
        jax.vmap(lambda w: w.dequantize())(w)
