"""Unmodified functions on frozen weights, and `quantize_weights`."""

import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_ltgemm as lt
from tests.support.converted import (
    assert_same,
    everything,
    integers,
    normal,
    notes,
    relative_error,
    replaced,
    spec,
)
from tests.support.lowered import lower
from tests.support.packed_oracle import packed, quantized

TOKENS = np.array([[3, 63], [17, -2]])


def in_few_bits(w, x, index):
    """For `w[4, 64, 32]` and `x[4, 64]`."""
    return [
        x @ w[index],
        (x[:, :32] @ w[3].T.astype(jnp.float32)),
        w[1, 32:, 8:24].T @ x[0, :32],
        x @ w[2, :, 1::2],
        x @ lax.dynamic_slice_in_dim(w[0], index, 8, 1),
        jnp.einsum(
            "tab,bnah->htn", x.reshape(4, 8, 8), w[0].reshape(8, 8, 4, 8).transpose(1, 2, 0, 3)
        ),
        jnp.einsum("ed,edh->eh", x, w),
        jnp.einsum("td,edh->teh", x, w[1:3]),
        jnp.einsum("ted,edh->th", x.reshape(2, 2, 64), w[::2]),
        lax.ragged_dot(x, w.reshape(2, 2, 64, 32)[index].astype(x.dtype), np.array([1, 2])),
        jnp.take(w[index], TOKENS + 1, axis=0),
        w[0].T[TOKENS % 32],
        jax.vmap(lambda token: w[2][token])(jnp.asarray(TOKENS[0])),
    ]


def reordered(shape):
    w, values = packed(shape, group_size=16)
    order = np.stack([np.random.default_rng(i).permutation(shape[1]) for i in range(shape[0])])
    rows = np.take_along_axis(values, np.argsort(order)[..., None], 1)
    return w._replace(order=jnp.asarray(order[..., None], jnp.int32)), rows


KINDS = {
    "int4": lambda shape: packed(shape, group_size=16),
    "int8": quantized,
    "fp8": lambda shape: quantized(shape, "float8_e4m3fn", (-1, -1), transposed=False),
}


@pytest.fixture(scope="module")
def original():
    return jax.jit(in_few_bits)


@pytest.mark.parametrize("kind", KINDS)
def test_products_and_gathers_read_a_frozen_weight_through_any_moves(kind, original):
    (w, values), x, index = KINDS[kind]((4, 64, 32)), integers(4, 64), np.array(1)
    converted = lt.convert(in_few_bits)
    with jax.default_matmul_precision("highest"):
        assert_same(converted(w, x, index), original(values.astype(jnp.bfloat16), x, index))
        assert not notes(converted, w, x, index)


@pytest.mark.parametrize("make", [KINDS["int4"], reordered])
def test_any_other_use_dequantises_and_says_so(make):
    def fn(x, w):
        cut = jnp.einsum("ed,edh->eh", x.reshape(8, 8), w[0].reshape(8, 8, 32))
        return cut, x[:, :20] @ w[1, 4:24], 2 * w.reshape(2, 32, 64).mT, w[1][TOKENS]

    (w, values), x = make((2, 64, 32)), integers(1, 64)
    converted = lt.convert(fn, argnums=())
    assert_same(converted(x, w), jax.jit(fn)(x, values.astype(jnp.bfloat16)))
    assert notes(converted, x, w) == [
        "dequantises a frozen weight of shape (8, 8, 32) for a product that cuts its groups",
        "dequantises a frozen weight of shape (20, 32) for a product that cuts its groups",
        "dequantises a frozen weight of shape (2, 64, 32) for mul",
    ]


def test_slices_and_rows_of_block_scales():
    def fn(w, x):
        return x[:, :128] @ w[128:, 128:], x @ w[:, 100:140], w[TOKENS + 100], w.T[TOKENS + 100]

    (w, values), x = quantized((256, 200), "float8_e4m3fn", (128, 128)), integers(2, 256)
    assert_same(lt.convert(fn)(w, x), jax.jit(fn)(values.astype(jnp.bfloat16), x))


@pytest.mark.parametrize("transposed", [False, True])
def test_an_embedding_widens_only_its_rows(transposed):
    table = jax.eval_shape(lambda w: lt.pack(w).T if transposed else lt.pack(w), spec(4096, 4096))
    with jax.default_device(jax.devices("cpu")[0]):
        lowered = jax.jit(lt.convert(lambda w, tokens: w[tokens])).lower(table, TOKENS)
    assert "4096x4096xbf16" not in lowered.as_text() and "4096x4096xf32" not in lowered.as_text()


def layers(w, x):
    return lax.scan(
        lambda x, w: (x + jnp.einsum("td,dnh->tnh", x, w).reshape(x.shape), None), x, w
    )[0]


@pytest.mark.parametrize(("format", "recipe"), [("int4", None), ("fp8_row", "fp8_row")])
def test_decoding_does_not_copy_a_scanned_weight_out_of_its_stack(format, recipe):
    w = lt.quantize_weights(layers, spec(3, 512, 4, 128), spec(1, 512), format=format)
    codes = "64x512xui32" if format == "int4" else "512x512xf8E4M3FN"
    converted = lt.convert(layers, recipe)

    decoding, prefill = (lower(converted, w, spec(rows, 512)).text for rows in (16, 512))
    assert re.search(rf"@ltgemm_kernel_weight_only.*tensor<3x{codes}>", decoding)
    assert f"tensor<1x{codes}>" not in decoding and f"tensor<1x{codes}>" in prefill

    gradient = lower(jax.grad(lambda w, x: converted(w, x).sum(), 1), w, spec(16, 512)).text
    assert not re.search(r"tensor<3x512x512x(bf16|f32)>", gradient)


def test_experts_are_read_in_place_wherever_the_layers_axis_is(way):
    def fn(w, x, sizes):
        """For two layers of three experts, as `w[2, 3, 64, 32]` and as `w[3, 2, 64, 32]`."""
        return [
            lax.map(lambda w: lax.ragged_dot(x, w, sizes), stack)
            for stack in (w[0], w[1].swapaxes(0, 1))
        ]

    (first, second), values = zip(packed((2, 3, 64, 32)), quantized((3, 2, 64, 32)), strict=True)
    x, sizes = integers(8, 64, dtype=jnp.bfloat16), np.array([4, 0, 3])
    found = lt.convert(fn)((first, second), x, sizes)
    for result, stack in zip(found, (values[0], values[1].swapaxes(0, 1)), strict=True):
        want = [x[:4] @ stack[:, 0], x[4:7] @ stack[:, 2], np.zeros((2, 1, 32))]
        np.testing.assert_allclose(result.astype(np.float32), np.concatenate(want, 1), rtol=2**-8)


@pytest.mark.parametrize("format", ["int4", "int8", "fp8_tensor", "fp8_row", "fp8_block"])
def test_each_format_gives_what_its_own_quantiser_gives(way, format):
    w = normal(2, 256, 2, 128, deviation=0.05).astype(jnp.bfloat16)
    recipe = format if "fp8" in format else None
    x = normal(80 if recipe else 4, 256).astype(jnp.bfloat16)  # A recipe would not quantise 4 rows.
    stored = lt.quantize_weights(layers, w, x, format=format, where=everything)
    assert (stored.shape, stored.dtype) == (w.shape, w.dtype)
    assert sum(x.nbytes for x in jax.tree.leaves(stored)) < w.nbytes * (
        0.27 if format == "int4" else 0.51
    )

    @jax.jit
    def by_hand(w, x):
        for matrix in w.reshape(2, 256, 256):
            if format == "int4":
                matrix = lt.pack(matrix)
            elif format == "int8":
                matrix = lt.quantize(matrix, jnp.int8, block=(-1, 1))
            x += lt.linear(x, matrix, recipe=recipe)
        return x

    found = lt.convert(layers, recipe, where=everything)(stored, x)
    assert relative_error(found, by_hand(w, x)) < 0.01 < relative_error(found, layers(w, x)) * 3


def test_a_frozen_weight_runs_without_a_recipe_that_does_not_fit_or_pick_it():
    rows, blocks = (quantized((512, 512), "float8_e4m3fn", x)[0] for x in ((-1, 1), (128, 128)))
    weights = {"rows": rows, "spared": rows, "blocks": blocks, "packed": packed((512, 512))[0]}

    def fn(weights, x):
        return {name: x @ w for name, w in weights.items()}

    converted = lt.convert(fn, "fp8_row", where=lambda product: "spared" not in product.weight)
    records = lt.explain(converted, weights, spec(128, 512))
    assert [x.dtypes[0] for x in records] == ["bfloat16", "bfloat16", "float8_e4m3fn", "bfloat16"]
    assert ["runs without the recipe" in x.reason for x in records] == [True, True, False, False]
    assert records[3].reason.startswith("`where` did not pick it")


def test_calls_of_this_library_keep_their_frozen_weights():
    def fn(weights, x):
        x = lax.scan(lambda x, w: (lt.linear(x, w.T), None), x, weights["ours"])[0]
        return x @ weights["plain"]

    weights = {"ours": packed((2, 64, 64))[0], "plain": quantized((64, 64))[0]}
    args = lt.convert(fn), weights, spec(4, 64)
    assert len(replaced(*args)) == 2 and not notes(*args)

    def also_as_an_array(w, x):
        return lt.linear(x, w) + w[:4]

    (w, values), x = packed((8, 8), group_size=16), integers(4, 8)
    np.testing.assert_array_equal(lt.convert(also_as_an_array)(w, x), x @ values + values[:4])


def test_one_weight_that_must_be_an_array_does_not_widen_another():
    def fn(w, x):
        return lt.linear(x, w[0]) + lt.linear(x, w[1]) + x @ w[1]

    (a, b), values = zip(packed((64, 32)), packed((64, 32), group_size=32), strict=True)
    args = lt.convert(fn), (a, b), integers(4, 64)
    assert [x.dtypes[1] for x in replaced(*args)] == ["uint4"] * 3 and not notes(*args)
    np.testing.assert_array_equal(args[0](*args[1:]), args[2] @ (values[0] + 2 * values[1]))


def library_calls(w, x):
    """For `w[2, 32, 32]` and `x[4, 32]`."""
    return [
        lt.linear(x, w[0], activation=lambda z: z * 2),
        jax.vmap(lambda row: lt.linear(row, w[1].T))(x),
        jax.vmap(lt.linear, (None, 0))(x, w),
        jax.grad(lambda x: lt.linear(x, w[0], activation="relu").sum())(x),
        lt.mlp(x, w[0], None, w[1], None, activation="relu"),
        lt.gated_mlp(x, w[0], w[1], w[0], activation="relu"),
        lt.einsum("td,edh->teh", x, w),
        lt.dot_general(x, w[0], (((1,), (0,)), ((), ()))),
        lt.ragged_dot(x, w, np.array([1, 3])),
        lt.moe(x, np.array([[0], [1], [1], [0]]), np.ones((4, 1)), w, w, w, activation="relu"),
    ]


def test_every_call_of_this_library_gets_its_frozen_weight_from_one_trace():
    traces = []
    converted = lt.convert(lambda w, x: traces.append(1) or library_calls(w, x))
    w, x = packed((2, 32, 32), group_size=16)[0], integers(4, 32)
    with jax.default_matmul_precision("highest"):
        assert_same(converted(w, x), jax.jit(library_calls)(w, x))
        assert {y.dtypes[1] for y in lt.explain(converted, w, x)} == {"uint4"}
    assert len(traces) == 1


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_float16_activations_stay_float16(kind):
    def fn(w, x):
        return lax.scan(lambda x, w: (x @ w / 64, None), x, w)[0]

    (w, values), x = KINDS[kind]((2, 32, 32)), integers(4, 32, dtype=np.float16)
    found = lt.convert(fn)(w, x)
    assert found.dtype == np.float16
    assert relative_error(found, x @ values[0] @ values[1] / 64**2) < 2e-3


def test_with_no_16_bit_argument_float16_scales_promote_neither_type():
    w = packed((32, 32), group_size=16)[0]
    w = w._replace(scale=w.scale.astype(jnp.float16))
    converted = lt.convert(lambda w, x, dtype: x.astype(dtype) @ w)
    for dtype in jnp.float16, jnp.bfloat16, jnp.float32:
        assert converted(w, integers(4, 32), dtype).dtype == dtype


def test_large_weights_that_are_changed_before_their_product_are_named():
    def fn(params, tokens):
        x = params["table"][tokens] + params["positions"]
        x = x @ jnp.concatenate([params["q"], params["k"]], 1) @ (params["out"] * 0.5)
        return (x @ x.T) @ x @ params["plain"]

    shapes = {"table": (256, 128), "positions": (128, 128), "out": (256, 128)}
    shapes |= dict.fromkeys(["q", "k", "plain"], (128, 128))
    params = {name: spec(*shape) for name, shape in shapes.items()}
    with pytest.warns(UserWarning, match="before their product") as caught:
        lt.quantize_weights(fn, params, spec(128, dtype=jnp.int32), format="int4")
    assert re.findall(r"'(\w+)'", str(caught[0].message)) == ["q", "k", "out"]


def test_weights_that_a_converted_function_hides_are_not_skipped_silently():
    def fn(params, x):
        x = lax.ragged_dot(x @ params["dense"], params["experts"], np.array([1, 3]))
        return lt.linear(x, params["frozen"], params["bias"])

    params = {"dense": normal(8, 8), "experts": normal(2, 8, 8), "bias": normal(8)}
    params["frozen"] = quantized((8, 8))[0]
    with pytest.warns(UserWarning, match=r"as they are: \[0\]\['experts'\]\. .* the original"):
        lt.quantize_weights(lt.convert(fn), params, normal(4, 8), format="int8")
    with warnings.catch_warnings(action="error"):
        lt.quantize_weights(fn, params, normal(4, 8), format="int8")


def tied_model(params, tokens):
    x = params["embedding"][tokens] * params["gain"][None, None]
    x = x @ params["both"] @ params["both"].T @ params["fused"][:, ::2]
    return x @ params["head"].T


def test_ties_are_kept_and_a_weight_that_is_contracted_two_ways_stays():
    table = jnp.asarray(normal(64, 16))
    params = {"embedding": table, "head": table, "gain": normal(16), "both": normal(16, 16)}
    params["fused"] = normal(16, 32)
    with pytest.warns(UserWarning, match=r"leaves \[0\]\['both'\] as it is: .* different axes"):
        stored = lt.quantize_weights(tied_model, params, TOKENS, format="int8")
    assert stored["embedding"] is stored["head"] is not table
    assert stored["gain"] is params["gain"] and stored["both"] is params["both"]
    converted = lt.convert(tied_model, where=everything)
    assert 0 < relative_error(converted(stored, TOKENS), tied_model(params, TOKENS)) < 0.02
    assert not notes(converted, stored, TOKENS)
    with pytest.warns(UserWarning, match="picked no weight"):
        lt.quantize_weights(tied_model, params, TOKENS, format="fp8_row")
