"""`dot_general`, against `lax.dot_general` on the CPU."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax import lax

import jax_ltgemm as lt
from tests.support.derivatives import assert_same_function, with_gradients
from tests.support.lowered import lower, spec
from tests.support.oracle import BF16, C64, E4M3, F16, F32, I8, I32, integers

MATMUL = ((1,), (0,)), ((), ())


@st.composite
def contractions(draw):
    """Shapes and dimension numbers, with up to two axes of each kind in any order."""
    kinds = {kind: [(kind, i) for i in range(draw(st.integers(0, 2)))] for kind in "bklr"}
    sizes = {axis: draw(st.sampled_from([1, 2, 3, 8])) for axes in kinds.values() for axis in axes}
    lhs, rhs = (draw(st.permutations(kinds["b"] + kinds["k"] + kinds[own])) for own in "lr")
    numbers = [[[side.index(axis) for axis in kinds[kind]] for side in (lhs, rhs)] for kind in "kb"]
    return [tuple(map(sizes.get, side)) for side in (lhs, rhs)], numbers


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(contractions())
def test_any_dimension_numbers_and_their_gradients(gemm, contraction):
    shapes, numbers = contraction
    ours = functools.partial(lt.dot_general, dimension_numbers=numbers, **gemm.keywords)
    theirs = functools.partial(lax.dot_general, dimension_numbers=numbers)
    arrays = [integers(shape, seed=i) for i, shape in enumerate(shapes)]
    assert_same_function(with_gradients(ours), with_gradients(theirs), *arrays, roundings=0)


@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [
        (BF16, BF16, None),
        (BF16, BF16, F32),
        (F32, F32, F16),
        (BF16, F32, None),
        (F32, C64, None),
        (I8, I8, None),
        (I8, I8, I32),
        (I8, I8, F32),
        (E4M3, E4M3, None),
        (E4M3, E4M3, F32),
        (I32, I32, None),
        (bool, bool, None),
    ],
    ids=str,
)
def test_types_and_overflow_are_those_of_lax(way, lhs, rhs, preferred):
    a, b = (integers((8, 16)) * 32).astype(lhs), integers((16, 8)).astype(rhs)
    with jax.default_device(jax.devices("cpu")[0]):
        want = np.asarray(lax.dot_general(a, b, MATMUL, preferred_element_type=preferred))
    got = lt.dot_general(a, b, MATMUL, preferred_element_type=preferred)
    assert got.dtype == want.dtype
    np.testing.assert_array_equal(np.asarray(got).astype(C64), want.astype(C64))


def test_bad_input():
    x = np.ones((4, 4), I32)
    with pytest.raises(TypeError, match="no kernel for int32 x int32"):
        lt.dot_general(x, x, MATMUL, implementation="cublaslt")
    with pytest.raises(ValueError, match="implementation is 'triton'"):
        lt.dot_general(x, x, MATMUL, implementation="triton")
    with pytest.raises(TypeError, match="contracting dimensions"):
        lt.dot_general(x.astype(F32), np.ones((3, 4), F32), MATMUL)


def test_as_einsums_product(gemm):
    def attention(dot_general):
        einsum = functools.partial(jnp.einsum, precision="highest", _dot_general=dot_general)
        return with_gradients(lambda q, k, v: einsum("bqhd,bkhd,bkhe->bqhe", q, k, v))

    arrays = [integers((2, 5, 3, 8), seed=i) for i in range(3)]
    ours = attention(functools.partial(lt.dot_general, **gemm.keywords))
    assert_same_function(ours, attention(lax.dot_general), *arrays, roundings=0)


def test_as_flaxs_product():
    x = spec((4, 8, 16), F32)
    model = nn.DenseGeneral((2, 8), dot_general=lt.dot_general)
    assert lower(model.apply, jax.eval_shape(model.init, jax.random.key(0), x), x).products == 1
    layer = nnx.eval_shape(lambda: nnx.Linear(16, 8, dot_general=lt.dot_general, rngs=nnx.Rngs(0)))
    assert lower(lambda layer, x: layer(x), layer, x).products == 1


@pytest.mark.parametrize(
    ("w", "summed"), [((128, 4, 16), ((2,), (0,))), ((4, 16, 128), ((2, 3), (0, 1)))], ids=str
)
def test_attentions_projections_and_their_gradients_copy_nothing(w, summed):
    def backward(x, w, cotangent):
        out, pull = jax.vjp(lambda x, w: lt.dot_general(x, w, (summed, ((), ()))), x, w)
        return out, pull(cotangent)

    x, out = (2, 32, *w[: len(summed[1])]), (2, 32, *w[len(summed[1]) :])
    lowered = lower(backward, *(spec(shape, BF16) for shape in (x, w, out)))
    assert [call.results["d"].ndim for call in lowered.calls] == [2, 2, 2] and not lowered.ops
