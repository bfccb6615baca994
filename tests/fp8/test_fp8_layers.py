"""Recipes on the Flax and Equinox layers, and models whose weights are stored in 8 bits."""

import functools
from contextlib import nullcontext

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jax_ltgemm as lt
from jax_ltgemm import equinox as lt_equinox
from jax_ltgemm import linen as lt_linen
from jax_ltgemm import nnx as lt_nnx
from tests.support import fp8_oracle
from tests.support.flax_models import KEY, from_numpy, keyed, make, pure
from tests.support.fp8_oracle import assert_near, distance, uneven
from tests.support.lowered import lower
from tests.support.oracle import BF16, E4M3, F32, normal
from tests.support.training import each_recipe, problem, run

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = uneven((2, 24, 32))
INITS = {"kernel_init": keyed, "bias_init": keyed}


def is_quantized(leaf):
    return isinstance(leaf, lt.Quantized)


def fp8_products(lowered):
    return [call.operands["w"].dtype == E4M3 for call in lowered.calls]


def linen_dense(recipe):
    layer = lt_linen.Dense(40, use_bias=False, recipe=recipe)
    return lambda x, w: layer.apply({"params": {"kernel": w}}, x)


def linen_substitute(recipe):
    layer = nn.DenseGeneral((5, 8), use_bias=False)

    @lt_linen.substitute(recipe)
    def apply(x, w):
        return layer.apply({"params": {"kernel": w.reshape(48, 5, 8)}}, x).reshape(-1, 40)

    return apply


def with_kernel(layer):
    graph, state = nnx.split(layer)
    return lambda x, w: nnx.merge(graph, jax.tree.map(lambda _: w, state))(x)


def nnx_linear(recipe):
    return with_kernel(make(lt_nnx.Linear, 48, 40, use_bias=False, recipe=recipe))


def nnx_convert(recipe):
    return with_kernel(lt_nnx.convert(make(nnx.LinearGeneral, 48, 40, use_bias=False), recipe))


@each_recipe
@pytest.mark.parametrize("layer", [linen_dense, linen_substitute, nnx_linear, nnx_convert])
def test_flax_layers_train_with_a_recipe(layer, recipe):
    g, x, w = problem((24,), 48, 40)
    assert_near(run(layer(recipe), g, x, w), fp8_oracle.step(recipe, x, w, g))


@each_recipe
def test_the_equinox_layer_scales_each_vector_alone(recipe):
    g, x, w = problem((6,), 48, 40)
    layer = lt_equinox.Linear(48, 40, use_bias=False, key=KEY, recipe=recipe)
    got = run(lambda x, w: jax.vmap(eqx.tree_at(lambda each: each.weight, layer, w.T))(x), g, x, w)
    steps = (fp8_oracle.step(recipe, x[i], w, g[i]) for i in range(6))
    y, dx, dw = map(np.stack, zip(*steps, strict=True))
    assert_near(got, [y, dx, dw.sum(0)])


@pytest.mark.parametrize(
    "call",
    [
        lambda: lt_linen.Dense(4, recipe="fp4"),
        lambda: lt_linen.substitute("fp4").__enter__(),
        lambda: lt_linen.quantize_weights({}, "fp4"),
        lambda: make(lt_nnx.Linear, 4, 4, recipe="fp4"),
        lambda: lt_nnx.convert(make(nnx.Linear, 4, 4), "fp4"),
        lambda: lt_nnx.quantize_weights(make(nnx.Linear, 4, 4), "fp4"),
        lambda: lt_equinox.Linear(4, 4, key=KEY, recipe="fp4"),
    ],
)
def test_an_unknown_recipe_raises_at_once(call):
    with pytest.raises(ValueError, match=r"'fp4'.*fp8_tensor"):
        call()


def test_each_recipe_has_a_trace_of_its_own():
    _, x, w = problem((24,), 48, 40)
    apply = jax.jit(
        functools.partial(nn.Dense(40, use_bias=False).apply, {"params": {"kernel": w}})
    )
    for recipe in fp8_oracle.RECIPES:
        with lt_linen.substitute(recipe):
            assert_near([apply(x)], fp8_oracle.step(recipe, x, w, x @ w)[:1])


def test_an_outer_recipe_overrules_a_layers_own_and_none_keeps_it():
    _, x, w = problem((24,), 48, 40)
    own = make(lt_nnx.Linear, 48, 40, use_bias=False, recipe="fp8_tensor")
    for outer in (None, "fp8_row"):
        want = fp8_oracle.step(outer or "fp8_tensor", x, w, x @ w)[0]
        in_linen = lt_linen.substitute(outer)(linen_dense("fp8_tensor"))
        assert_near([in_linen(x, w), with_kernel(lt_nnx.convert(own, outer))(x, w)], [want] * 2)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        x += nn.MultiHeadDotProductAttention(2, **INITS)(x)
        init = nn.with_partitioning(keyed, (None, None))
        return x + nn.Dense(32, kernel_init=init, use_bias=False)(x), None


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(32, 3, **INITS)(x)
        names = {"variable_axes": {"params": 0}, "metadata_params": {nn.PARTITION_NAME: None}}
        x, _ = nn.scan(Block, split_rngs={"params": True}, length=2, **names)(name="stack")(x, None)
        x = nn.DenseGeneral((2, 16), **INITS)(x)
        return nn.Dense(16, name="head", **INITS)(x.reshape(2, -1, 32))


@functools.cache
def variables():
    return jax.jit(Model().init)(KEY, X)


def not_the_head(path, _):
    return path != ("head",)


@each_recipe
def test_a_linen_model_serves_from_8_bit_kernels(recipe):
    served = jax.jit(lambda v: lt_linen.quantize_weights(v, recipe, not_the_head))(variables())
    frozen = list(filter(is_quantized, jax.tree.leaves(served, is_leaf=is_quantized)))
    assert sorted(each.shape for each in frozen) == [(2, 32, 32)] * 5 + [(32, 32)]

    apply = lt_linen.substitute(recipe, not_the_head)(Model().apply)
    assert_near([jax.jit(apply)(served, X)], [jax.jit(apply)(variables(), X)], tolerance=1e-5)
    assert all(fp8_products(lower(apply, served, X)))


def test_linen_kernels_serve_without_a_recipe_and_survive_serialisation():
    layer, w = lt_linen.Dense(40, use_bias=False), uneven((32, 40))
    served = lt_linen.quantize_weights({"kernel": w}, "fp8_row")
    target = jax.eval_shape(lambda w: lt_linen.quantize_weights({"kernel": w}, "fp8_row"), w)
    loaded = serialization.from_bytes(target, serialization.to_bytes(served))
    want = X @ fp8_oracle.rounded(w.T, "fp8_row", "weight").T
    assert_near([layer.apply({"params": loaded}, X)], [want])


def test_a_kernel_that_was_tiled_along_other_axes_stays_right():
    layer, w = nn.DenseGeneral((4, 8), use_bias=False), uneven((32, 4, 8))
    for kernel, notice in (
        (w, pytest.warns(match="Make it a matrix")),
        (w.reshape(32, 32), nullcontext()),
    ):
        served = lt_linen.quantize_weights({"kernel": kernel}, "fp8_row", axes=lambda *_: -2)
        with lt_linen.substitute(), notice:
            got = layer.apply({"params": served}, X)
        assert_near([got], [np.tensordot(X, served["kernel"].dequantize().reshape(w.shape), 1)])


@pytest.mark.parametrize(
    ("layer", "kernel", "error", "message"),
    [
        (nn.Conv(8, 3, use_bias=False), (3, 32, 8), TypeError, "Conv at .* `where`"),
        (nn.Dense(8, use_bias=False), (32, 16), ValueError, r"\(32, 16\).*features are \(8,\)"),
    ],
)
def test_a_quantized_kernel_that_a_layer_cannot_read(layer, kernel, error, message):
    served = lt_linen.quantize_weights({"kernel": normal(kernel)}, "fp8_row", axes=lambda *_: -2)
    with pytest.raises(error, match=message), lt_linen.substitute():
        layer.apply({"params": served}, X)


def test_linen_ties_stay_tied():
    w, table = normal((8, 8)), normal((8, 8), seed=1)
    params = {name: {"kernel": w} for name in "ab"} | {
        "head": {"kernel": table},
        "embedding": table,
    }
    served = lt_linen.quantize_weights(params, "fp8_row")
    assert served["a"]["kernel"].data is served["b"]["kernel"].data
    assert served["head"]["kernel"] is served["embedding"] is table


def test_linen_warns_of_what_it_cannot_quantise():
    params = {"stem": {"kernel": normal((3, 8, 8)), "bias": normal((8,))}}
    with pytest.warns(UserWarning, match="picked no kernel"), pytest.warns(match="skips.*stem"):
        assert lt_linen.quantize_weights(params, "fp8_row")["stem"]["kernel"].dtype == F32


class Network(nnx.Module):
    def __init__(self):
        inits = dict.fromkeys(("kernel_init", "bias_init"), from_numpy)
        self.attention = nnx.MultiHeadAttention(2, 32, decode=False, rngs=nnx.Rngs(0), **inits)
        self.batched = make(nnx.LinearGeneral, 32, (2, 16), batch_axis={0: 2})
        self.stack = jax.tree.map(lambda x: jnp.stack([x, -x]), make(nnx.Linear, 32, 32))
        self.head = make(nnx.Linear, 32, 16)

    def __call__(self, x):
        x = self.batched(x + self.attention(x)).reshape(x.shape)
        scan = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return self.head(scan(x, self.stack))


@each_recipe
def test_an_nnx_model_serves_from_8_bit_kernels(recipe):
    model = Network()
    served = lt_nnx.quantize_weights(model, recipe, not_the_head)
    assert model.stack.kernel.dtype == served.head.kernel.dtype == F32
    call = nnx.jit(lambda model: model(X))
    assert_near([call(served)], [call(lt_nnx.convert(model, recipe, not_the_head))], 1e-5)
    assert 0.01 < distance(call(served), call(model)) < 0.3
    assert all(fp8_products(lower(*pure(served), X)))


@each_recipe
def test_served_weights_take_half_the_memory_and_survive_orbax(recipe, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")

    def build():
        return lt_nnx.quantize_weights(make(nnx.Linear, 512, 256, param_dtype=BF16), recipe)

    served, x = build(), normal((4, 512), BF16)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(nnx.state(served))) < 0.51 * 512 * 256 * 2
    graph, target = nnx.split(nnx.eval_shape(build))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", nnx.state(served))
        checkpointer.wait_until_finished()
        loaded = nnx.merge(graph, checkpointer.restore(tmp_path / "model", target))
    np.testing.assert_array_equal(loaded(x), served(x), strict=True)


def test_nnx_ties_stay_tied():
    model = nnx.Dict({name: make(nnx.Linear, 8, 8) for name in ("a", "b", "head")})
    model["embed"] = nnx.Embed(8, 8, rngs=nnx.Rngs(0), embedding_init=from_numpy)
    model["b"].kernel, model["head"].kernel = model["a"].kernel, model["embed"].embedding
    served = lt_nnx.quantize_weights(model, "fp8_row")
    assert served["a"].kernel is served["b"].kernel and is_quantized(served["a"].kernel.get_value())
    assert served["head"].kernel is served["embed"].embedding


def test_lora_trains_on_a_served_nnx_model():
    layer = nnx.LoRALinear(32, 16, lora_rank=4, b_initializer=from_numpy, rngs=nnx.Rngs(0))
    gradient = nnx.grad(lambda m: jnp.sum(m(X) ** 2), argnums=nnx.DiffState(0, nnx.LoRAParam))
    got, want = (gradient(each) for each in (lt_nnx.quantize_weights(layer, "fp8_row"), layer))
    assert_near(jax.tree.leaves(got), jax.tree.leaves(want), tolerance=0.05)
