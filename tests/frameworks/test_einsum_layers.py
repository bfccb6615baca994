"""`einsum=True` in `substitute` and `convert`, and their warning of weights that they miss."""

import functools
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jax_ltgemm import linen as lt_linen
from jax_ltgemm import nnx as lt_nnx
from jax_ltgemm.linen import substitute
from tests.frameworks import test_nnx
from tests.frameworks.test_linen import (
    EXACT,
    KEY,
    PER_LAYER,
    Model,
    X,
    assert_same,
    lowered,
    on_cpu,
    with_gradients,
)
from tests.frameworks.test_nnx import make, pure
from tests.serving.test_frozen_layers import int4
from tests.support.oracle import BF16, E4M3, wide

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

HEADS, SHAPE = "btd,ndh->nbth", (3, 16, 8)


def in_linen(**options):
    return Model(lambda x: nn.Einsum(SHAPE, **EXACT | options)(x, HEADS))


def in_nnx(**options):
    return make(nnx.Einsum, HEADS, SHAPE, (3, 8), **options)


def test_linen_keeps_initial_values_results_and_gradients():
    model, ours = in_linen(), substitute(einsum=True)
    variables = on_cpu(model.init, KEY, X)
    assert_same(on_cpu(ours(model.init), KEY, X), variables, tolerance=0)
    both = with_gradients(model.apply)
    assert_same(on_cpu(substitute(einsum=True)(both), variables, X), on_cpu(both, variables, X))


def test_nnx_keeps_results_and_gradients_through_a_pickle():
    stock = in_nnx()
    ours = pickle.loads(pickle.dumps(lt_nnx.convert(in_nnx(), einsum=True)))
    found, want = (on_cpu(with_gradients(f), s, X) for f, s in map(pure, (ours, stock)))
    assert_same(found, want)


@pytest.mark.parametrize(("recipe", "dtype"), [(None, BF16), ("fp8_row", E4M3)])
def test_the_recipe_and_the_layers_types_reach_cublaslt(recipe, dtype):
    options = {"dtype": BF16, "preferred_element_type": jnp.float32}
    with substitute(recipe, einsum=True):
        results = [lowered(in_linen(**options))]
    results.append(test_nnx.lowered(lt_nnx.convert(in_nnx(**options), recipe, einsum=True)))
    for result in results:
        assert result.call.operands["w"].dtype == dtype and "dot_general" not in result.ops
        assert result.call.results["d"].dtype == jnp.float32


def test_the_kernel_may_be_frozen_in_its_own_shape():
    (w, values), layer = int4(SHAPE), nn.Einsum(SHAPE, HEADS, False, precision="highest")
    converted = lt_nnx.convert(make(nnx.Einsum, HEADS, SHAPE), einsum=True)
    converted.kernel = nnx.Param(w)
    apply = substitute(einsum=True)(lambda w: layer.apply({"params": {"kernel": w}}, X))
    want = np.einsum(HEADS, wide(X), values).astype(X.dtype)
    assert_same([jax.jit(apply)(w), on_cpu(*pure(converted), X)], [want] * 2)
    with pytest.raises(ValueError, match=r"\(16, 24\), but its Einsum layer needs \(3, 16, 8\)"):
        apply(int4((16, 24))[0])


def test_an_nnx_layer_with_its_own_einsum_is_skipped():
    model = nnx.Sequential(
        make(nnx.Linear, 16, 16), in_nnx(einsum_op=functools.partial(jnp.einsum))
    )
    with pytest.warns(UserWarning, match="its own einsum_op"):
        assert test_nnx.lowered(lt_nnx.convert(model, einsum=True)).products == 1


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Einsum((16, 16), "btd,df->btf", use_bias=False)(x), None


def scanned(length):
    """A head of 512 weights, and 256 in each layer. The table does not count."""

    def body(x):
        x += nn.Embed(1000, 16)(jnp.zeros(x.shape[:2], int))
        x, _ = nn.scan(Layer, length=length, **PER_LAYER)(name="layers")(x, None)
        return nn.Dense(32)(x)

    return Model(body)


# substitute remembers the modules that each `where` has met, and other tests rely on None's.
only_dense = functools.partial(substitute, where=lambda *_: True)


def test_substitute_warns_when_it_misses_most_weights():
    message = r"\(75%\).*'layers', 'Einsum_0', 'kernel'.*einsum=True"
    with pytest.warns(UserWarning, match=message) as caught, only_dense():
        assert lowered(scanned(6)).products == 1
    assert [warning.filename for warning in caught] == [__file__]
    with only_dense():
        assert lowered(scanned(2)).products == 1
    with substitute(einsum=True):
        assert lowered(scanned(6)).products == 2


def test_packed_weights_count_by_their_elements():
    quantize = functools.partial(lt_linen.quantize_weights, recipe="int4")
    served = jax.eval_shape(lambda: quantize(scanned(2).init(KEY, X)))
    with only_dense():
        assert jax.eval_shape(scanned(2).apply, served, X).shape == (2, 8, 32)


def test_convert_warns_when_it_misses_most_weights():
    table = nnx.Embed(1000, 16, rngs=nnx.Rngs(0), embedding_init=test_nnx.from_numpy)
    model = nnx.Dict(table=table, heads=in_nnx(), out=make(nnx.Linear, 16, 8))
    with pytest.warns(UserWarning, match=r"\(76%\).*'heads', 'kernel'.*einsum=True") as caught:
        assert type(lt_nnx.convert(model).heads) is nnx.Einsum
    assert [warning.filename for warning in caught] == [__file__]
    assert type(lt_nnx.convert(model, einsum=True).heads) is not nnx.Einsum
