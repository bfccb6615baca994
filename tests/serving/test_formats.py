"""`group_size`, MXFP4 and NVFP4, in each of the three `quantize_weights`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from jax_ltgemm import linen as lt_linen
from jax_ltgemm import nnx as lt_nnx
from tests.support.converted import normal
from tests.support.flax_models import assert_same, make
from tests.support.meshes import both_kinds, mesh_of, put
from tests.support.oracle import wide

W, X = normal(72, 8) * np.logspace(-2, 1, 8, dtype=np.float32), normal(4, 72)
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def layer(w, x):
    return jnp.dot(x, w, precision="highest")


def quantize(w, format, **options):
    return lt.quantize_weights(layer, w, X, format=format, **options)


@pytest.mark.parametrize(("format", "dtype"), [("int4", jnp.uint4), ("int8", jnp.int8)])
def test_group_size_gives_what_pack_does(format, dtype):
    assert_same(quantize(W, format, group_size=32).frozen, lt.pack(W, dtype, group_size=32), 0)


@pytest.mark.parametrize(("format", "group"), [("mxfp4", 32), ("nvfp4", 16)])
def test_four_bit_floats_have_their_formats_scales_and_the_nearest_codes(format, group):
    served = quantize(W, format)
    packed = served.frozen
    assert (packed.code_type, packed.group_size) == ("float4_e2m1fn", group)
    largest = np.maximum.reduceat(abs(wide(W)), np.arange(0, 72, group))
    if format == "mxfp4":
        assert packed.scale.dtype == jnp.float8_e8m0fnu and packed.factor is None
        steps = 2 ** np.ceil(np.log2(largest / 7))
    else:
        assert packed.scale.dtype == jnp.float8_e4m3fn and packed.factor.shape == (1, 1)
        factor = largest.max() / (6 * 448)
        steps = wide((largest / 6 / factor).astype(jnp.float8_e4m3fn)) * factor
    steps = steps.repeat(group, 0)[:72]
    want = np.sign(W) * steps * E2M1[abs(abs(W / steps)[..., None] - E2M1).argmin(-1)]
    np.testing.assert_allclose(served.dequantize(), want, rtol=1e-6)
    np.testing.assert_allclose(lt.convert(layer)(served, X), X @ want, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4"])
def test_zeros_stay_and_an_infinity_spoils_only_its_group(format):
    w = W.copy()
    w[:, 0], w[64, 1] = 0, np.inf
    found = np.asarray(quantize(w, format).dequantize())
    assert not found[:, 0].any() and np.isnan(found[64:, 1]).all() and np.isnan(found).sum() == 8
    assert not np.asarray(quantize(0 * W, format).dequantize()).any()


@pytest.mark.cpu
@both_kinds
def test_every_shard_of_nvfp4_has_the_whole_matrixs_factor(kind):
    (w,) = put(mesh_of(kind), [W[:64]], [P("x", "y")])
    sharded, whole = (lt.quantize_weights(layer, x, X[:, :64], format="nvfp4") for x in (w, W[:64]))
    assert sharded.frozen.scale.sharding.spec == P("x", "y")
    assert sharded.frozen.factor.is_fully_replicated
    jax.tree.map(np.testing.assert_array_equal, sharded, whole)


@pytest.mark.parametrize(("format", "group_size"), [("int4", 32), ("mxfp4", None), ("nvfp4", None)])
def test_the_flax_functions_store_the_same(format, group_size):
    want, dense = quantize(W, format, group_size=group_size).frozen, make(nnx.Linear, 72, 8)
    dense.kernel[...] = W
    in_linen = lt_linen.quantize_weights({"up": {"kernel": W}}, format, group_size=group_size)
    in_nnx = lt_nnx.quantize_weights(dense, format, group_size=group_size)
    for found in in_linen["up"]["kernel"], in_nnx.kernel.get_value():
        jax.tree.map(np.testing.assert_array_equal, found, want)
    assert lt_linen.quantize_weights(in_linen, format)["up"]["kernel"] is in_linen["up"]["kernel"]
    with pytest.raises(ValueError, match="already quantised"):
        lt_linen.quantize_weights(in_linen, "nvfp4" if format == "mxfp4" else "mxfp4")


@pytest.mark.parametrize(
    ("format", "group_size", "message"),
    [("int4", 48, "Pass one of"), ("nvfp4", 16, "Leave"), ("fp8_block", 128, "Leave")],
)
def test_a_group_size_that_the_format_cannot_have_is_refused(format, group_size, message):
    with pytest.raises(ValueError, match=f"group_size is {group_size}.* {message}"):
        quantize(W, format, group_size=group_size)
