"""`dot_general` and the frameworks' layers, with a `Packed` or a `Quantized` weight."""

import collections
import functools
import re

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from jax_ltgemm import equinox as lt_equinox
from jax_ltgemm import linen as lt_linen
from jax_ltgemm import nnx as lt_nnx
from tests.frameworks.test_nnx import make
from tests.support.lowered import lower, spec
from tests.support.oracle import BF16, E4M3, F32, wide
from tests.support.packed_oracle import assert_rounds_to, packed, quantized, small_integers

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

int4 = functools.partial(packed, group_size=16)


def fp8(shape):
    """Its data is so small that even a GPU's fast accumulation is exact."""
    w, _ = quantized(shape)
    data = np.asarray(w.data) // 32
    return w._replace(data=jnp.asarray(data.astype(E4M3))), (data * wide(w.scale)).mT


each_weight = pytest.mark.parametrize(
    ("weight", "recipe"), [(int4, None), (quantized, None), (fp8, "fp8_row")], ids=["4", "8", "fp8"]
)
SIZES = {"b": 2, "t": 5, "s": 3, "k": 32, "n": 24}


def signs(shape, dtype=BF16, seed=0):
    """Any recipe quantises these exactly, with a scale that is a power of two."""
    return np.random.default_rng(seed).choice([-3.5, 3.5], shape).astype(dtype)


def dot_for(subscripts, **options):
    """`dot_general` for subscripts whose result is in its order."""
    a, b, out = subscripts.replace("->", ",").split(",")
    kinds = [x for x in a if x in b and x not in out], [x for x in out if x in a and x in b]
    numbers = [[[side.index(x) for x in kind] for side in (a, b)] for kind in kinds]
    return functools.partial(lt.dot_general, dimension_numbers=numbers, **options)


def operands_for(subscripts, weight):
    a, b, _ = subscripts.replace("->", ",").split(",")
    w, values = weight(tuple(SIZES[x] for x in b.replace("nk", "kn")))
    return signs([SIZES[x] for x in a]), *((w.mT, values.mT) if "nk" in b else (w, values))


@each_weight
def test_dot_general_over_every_kind_of_axis(way, weight, recipe):
    for subscripts in ("kt,nk->tn", "tbk,bskn->btsn", "tsk,skn->tn"):
        x, w, values = operands_for(subscripts, weight)
        y = jax.jit(dot_for(subscripts, recipe=recipe))(x, w)
        assert y.dtype == BF16
        assert_rounds_to(y, np.einsum(subscripts, wide(x), values))


@pytest.mark.parametrize("subscripts", ["tk,skn->tsn", "tsk,skn->tn"])
def test_a_stack_with_one_scale_follows_a_recipe_forward_and_backward(subscripts):
    x, w, _ = operands_for(subscripts, fp8)
    w = w._replace(scale=np.float32(0.25))
    dot = dot_for(subscripts, recipe="fp8_tensor", preferred_element_type=F32)
    y, dx = jax.jit(jax.value_and_grad(lambda x: 3.5 * dot(x, w).sum()))(x)
    values = 3.5 * wide(w.data).mT / 4
    assert_rounds_to(y, np.einsum(subscripts, wide(x), values).sum())
    assert_rounds_to(dx, np.broadcast_to(values.sum((0, 2) if x.ndim == 2 else 2), x.shape))


@pytest.mark.parametrize("weight", [int4, quantized])
@pytest.mark.parametrize("subscripts", ["tn,kn->tk", "ts,skn->tkn", "tkn,kn->t"])
def test_without_a_recipe_any_axes_can_be_contracted(weight, subscripts):
    x, w, values = operands_for(subscripts, weight)
    y = jax.jit(dot_for(subscripts, preferred_element_type=F32))(x, w)
    assert y.dtype == F32
    assert_rounds_to(y, np.einsum(subscripts, wide(x), values))


@each_weight
@pytest.mark.parametrize("subscripts", ["tk,skn->tsn", "tsk,skn->tn"])
def test_out_sharding_holds_for_a_stack(weight, recipe, subscripts):
    x, w, values = operands_for(subscripts, weight)
    want = np.einsum(subscripts, wide(x), values)
    columns = P(*[None] * (want.ndim - 1), "x")
    with jax.set_mesh(Mesh(jax.devices("cpu")[:2], ("x",), axis_types=(AxisType.Explicit,))):
        y = jax.jit(dot_for(subscripts, recipe=recipe, out_sharding=columns))(x, w)
    assert y.sharding.spec == columns
    assert_rounds_to(y, want)


def test_dot_general_names_what_it_cannot_do():
    x, dot = signs((5, 32)), dot_for("tk,kn->tn", recipe="fp8_row")
    with pytest.raises(TypeError, match="lhs is a Packed, but only rhs"):
        dot(int4((5, 32))[0], x.T)
    with pytest.raises(ValueError, match=r"rhs is Packed.*recipe=None"):
        dot(x, int4((32, 8))[0])
    with pytest.raises(TypeError, match="contracting dimensions"):
        dot(x, fp8((16, 8))[0])
    with pytest.raises(ValueError, match=r"rhs has .* needs"):
        dot(x, fp8((8, 32))[0].T)  # Its scales vary along the contracted axis.
    with pytest.raises(ValueError, match="last two axes of a Quantized"):
        dot(x, fp8((32, 4, 8))[0])


def in_linen(recipe, x, w, bias):
    layer = lt_linen.Dense(w.shape[1], recipe=recipe)
    return layer.apply({"params": {"kernel": w, "bias": bias}}, x)


def in_substitute(recipe, x, w, bias):
    layer = nn.DenseGeneral((2, w.shape[1] // 2), axis=(1, 2))
    params = {"kernel": w, "bias": bias.reshape(2, -1)}
    with lt_linen.substitute(recipe):
        return layer.apply({"params": params}, x.reshape(len(x), 4, -1)).reshape(len(x), -1)


def in_nnx(recipe, x, w, bias):
    layer = make(lt_nnx.Linear, *w.shape, recipe=recipe, precision=None)
    layer.kernel, layer.bias = nnx.Param(w), nnx.Param(bias)
    return layer(x)


def in_equinox(recipe, x, w, bias):
    layer = eqx.filter_eval_shape(lt_equinox.Linear, *w.shape, key=jax.random.key(0), recipe=recipe)
    return jax.vmap(eqx.tree_at(lambda each: (each.weight, each.bias), layer, (w.T, bias)))(x)


each_layer = pytest.mark.parametrize("layer", [in_linen, in_substitute, in_nnx, in_equinox])


@each_layer
@each_weight
def test_a_layer_passes_gradients_to_its_input_and_bias(layer, weight, recipe):
    (w, values), x, bias = weight((32, 24)), signs((5, 32)), small_integers((24,))
    w = w._replace(scale=jnp.full_like(w.scale, 0.25)) if recipe else w  # So that dx is exact.
    values, g = wide(w.data).T / 4 if recipe else values, signs((5, 24), seed=2)

    @jax.jit
    def both_passes(x, w, bias):
        y, backward = jax.vjp(lambda x, bias: layer(recipe, x, w, bias), x, bias)
        return y, *backward(g)

    wanted = wide(x) @ values + wide(bias), wide(g) @ values.T, wide(g).sum(0)
    for found, want in zip(both_passes(x, w, bias), wanted, strict=True):
        assert found.dtype == BF16
        assert_rounds_to(found, want)


@each_layer
@each_weight
def test_a_layer_does_no_more_to_its_weight_than_linear(layer, weight, recipe):
    def work_on_the_weight(function):
        args = spec((48, 256), BF16), weight((256, 128))[0], spec((128,), BF16)
        lines = lower(function, *args).text.splitlines()
        uses = (line for line in lines if re.search("(256x128|128x256|32x128)x", line))
        return collections.Counter(re.findall(r"stablehlo\.(?!reshape)(\w+)", "".join(uses)))

    ours = work_on_the_weight(functools.partial(layer, recipe))
    assert ours and ours <= work_on_the_weight(functools.partial(lt.linear, recipe=recipe))
