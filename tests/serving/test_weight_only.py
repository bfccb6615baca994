"""Products with frozen weights against NumPy, on values that sum exactly."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from tests.support import fp8_oracle, grouped_oracle
from tests.support.fp8_oracle import assert_near, uneven
from tests.support.lowered import lower, spec
from tests.support.oracle import BF16, E4M3, F16, F32, values_of, wide
from tests.support.packed_oracle import (
    CODE_TYPES,
    assert_rounds_to,
    packed,
    quantized,
    small_integers,
)
from tests.support.seeded import Draw, parametrize_seeds, running

E8M0 = jnp.float8_e8m0fnu
WEIGHT_BLOCKS = {"fp8_tensor": (-1, -1), "fp8_row": (1, -1), "fp8_block": (128, 128)}


def pytest_generate_tests(metafunc):
    parametrize_seeds(metafunc, one_in=4)


def random_weight(draw, shape):
    if draw.chance(0.6):
        options = {
            "code_type": draw.choice(CODE_TYPES),
            "group_size": draw.choice([16, 32, 64, 128, 256, -1]),
            "zeros": draw.chance(0.5),
            "scale_dtype": draw.choice([F32, BF16, F16, E4M3, E8M0]),
        }
        w, values = packed(shape, **options)
        if options["zeros"] and draw.chance(0.3):
            w = w._replace(zero_point=w.zero_point.astype(jnp.int32))
        if draw.chance(0.2):
            w, values = w._replace(factor=jnp.full((*shape[:-2], 1, 1), 0.5)), values / 2
        return w, values, options
    options = {
        "dtype": draw.choice(["int8", "float8_e4m3fn", "float8_e5m2"]),
        "block": draw.choice([(-1, -1), (-1, 1), (-1, 1), (128, 128), (128, 1), (1, -1), (1, 128)]),
        "transposed": draw.chance(0.6),
    }
    return *quantized(shape, **options), options


def test_random_dense_products(way, seed):
    draw = Draw(seed)
    m = draw.choice([1, draw.randint(2, 17), draw.randint(17, 140), draw.randint(60, 300)])
    k, n = (draw.choice([draw.size(), 16 * draw.randint(1, 80)]) for _ in "kn")
    w, values, options = random_weight(draw, (k, n))
    x = small_integers((m, k), draw.choice([BF16, F16]))
    bias = small_integers(n, draw.choice([x.dtype, F32]), 2) if draw.chance(0.5) else None
    activation = draw.choice([None, "relu"])
    with running((m, n, k, x.dtype, options, activation), seed):
        found = jax.jit(functools.partial(lt.linear, activation=activation))(x, w, bias)
        want = wide(x) @ values + (0 if bias is None else wide(bias))
        assert found.dtype == x.dtype
        assert_rounds_to(found, np.maximum(want, 0) if activation else want)


def test_random_grouped_products(way, seed):
    draw = Draw(seed + 10**6)
    groups, m = (
        draw.choice([1, 3, 8, 40]),
        draw.choice([draw.randint(1, 70), draw.randint(70, 700)]),
    )
    k, n = (draw.choice([draw.small_size(), 16 * draw.randint(1, 20)]) for _ in "kn")
    w, values, options = random_weight(draw, (groups, k, n))
    sizes = grouped_oracle.uneven_sizes(groups + 2, m, seed)  # The first and last are elsewhere.
    x, bias = small_integers((m, k), draw.choice([BF16, F16])), small_integers((groups, n), F32, 2)
    x[: sizes[0]] = x[m - sizes[-1] :] = np.nan
    with running((groups, m, n, k, x.dtype, options), seed):
        found = jax.jit(lt.ragged_dot)(x, w, sizes, group_offset=1, bias=bias)
        assert_rounds_to(found, grouped_oracle.ragged_dot(x, values, sizes, 1, bias))


@pytest.mark.parametrize("rows", [3, 100, 1100])
@pytest.mark.parametrize(
    "make", [packed, quantized, functools.partial(quantized, block=(128, 128))]
)
def test_the_gradient_to_x_runs_in_16_bits_and_saves_no_weight(way, make, rows):
    (w, values), x = make((256, 144)), small_integers((rows, 256))
    g, bias = small_integers((rows, 144), seed=1), small_integers(144, F32, 2)

    def step(x, w, bias):
        out, backward = jax.vjp(lambda x: lt.linear(x, w, bias, activation="relu"), x)
        assert not any(
            r.size == values.size and r.dtype.itemsize > 1 for r in jax.tree.leaves(backward)
        )
        return out, *backward(g)

    out, dx = jax.jit(step)(x, w, bias)
    z = wide(x) @ values + bias
    assert_rounds_to(out, np.maximum(z, 0))
    assert_rounds_to(dx, (wide(g) * (z > 0)) @ values.T)
    if way != "emulated":  # The emulator of cuBLASLt cannot be lowered for a GPU.
        for record in lt.explain(step, x, w, bias):
            assert record.implementation != "xla" and record.dtypes[0] == "bfloat16"


@pytest.mark.parametrize("rows", [2, 70])
def test_the_preactivation_is_kept_for_the_gradient(way, rows):
    (w, values), x = packed((256, 64)), uneven((rows, 256)).astype(BF16) / 64
    found = jax.grad(lambda x: lt.linear(x, w, activation="silu").astype(F32).sum())(x)
    want = jax.grad(lambda x: jax.nn.silu(jnp.dot(x, values, precision="highest")).sum())(
        x.astype(F32)
    )
    assert np.linalg.norm(wide(found) - want) < 0.01 * np.linalg.norm(want)


@pytest.mark.parametrize("rows", [1, 100, 1100])
@pytest.mark.parametrize("power", [-24, 8])
def test_float16_need_not_hold_the_weights(way, rows, power):
    w, values = quantized((256, 256), "float8_e4m3fn", (128, 128))
    x = small_integers((rows, 256), F16) * F16.type(2.0 ** (12 if power < 0 else -12))
    found = lt.linear(x, w._replace(scale=w.scale * 2.0**power))
    assert_rounds_to(found, wide(x) @ values * 2.0**power)


@pytest.mark.parametrize("rows", [5, 100])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_a_nan_reaches_its_own_row_or_column(way, rows, dtype):
    w, _ = quantized((144, 48), "float8_e4m3fn")
    w, x = w._replace(data=w.data.at[7, 143].set(np.nan)), small_integers((rows, 144), dtype)
    x[-1, 0] = np.nan
    want = (np.arange(rows) == rows - 1)[:, None] | (np.arange(48) == 7)[None]
    np.testing.assert_array_equal(np.isnan(wide(lt.linear(x, w))), want)


@pytest.mark.parametrize("in_axes", [(0, 0), (None, 0), (1, None)], ids=str)
def test_vmap_takes_one_launch(way, in_axes):
    (w, values), x = packed((3, 160, 40), "int4", 32), small_integers((3, 3, 160))
    x = x[0] if in_axes[0] is None else x
    w, values = (w[0], values[0]) if in_axes[1] is None else (w, values)
    mapped = jax.vmap(lt.linear, in_axes)
    assert_rounds_to(mapped(x, w), wide(x.swapaxes(0, 1) if in_axes[0] == 1 else x) @ values)
    assert [record.implementation for record in lt.explain(mapped, x, w)] == ["kernel"]


def test_rows_in_another_order(way):
    (w, values), x = packed((2, 160, 40), group_size=32), small_integers((9, 160))
    order = np.stack([np.random.default_rng(seed).permutation(160) for seed in range(2)])
    w = w._replace(order=jnp.asarray(order[..., None], jnp.int32))
    values = np.take_along_axis(values, np.argsort(order)[..., None], 1)
    assert_rounds_to(lt.linear(x, w[1]), wide(x) @ values[1])
    assert_rounds_to(
        lt.ragged_dot(x, w, np.array([4, 5])), grouped_oracle.ragged_dot(x, values, [4, 5])
    )


@pytest.mark.parametrize("tokens", [4, 100])
def test_moe_widens_no_expert(way, tokens):
    rng = np.random.default_rng(0)
    shapes = (4, 128, 64), (4, 128, 64), (4, 64, 128)
    ws = [lt.pack(rng.normal(0, 0.1, shape).astype(BF16), group_size=32) for shape in shapes]
    x, experts = rng.normal(size=(tokens, 128)).astype(BF16), rng.integers(-1, 4, (tokens, 2))
    weights = rng.random((tokens, 2), F32)
    want = grouped_oracle.moe(x, experts, weights, *(w.dequantize() for w in ws))
    found = wide(lt.moe(x, experts, weights, *ws))
    assert np.linalg.norm(found - want) < 0.01 * np.linalg.norm(want)
    records = lt.explain(lt.moe, x, experts, weights, *ws)
    assert [each.dtypes[1] for each in records] == ["uint4"] * (2 if tokens == 4 else 3)


@pytest.mark.parametrize("rows", [1, 16, 256])
@pytest.mark.parametrize(
    "make", [packed, quantized, functools.partial(quantized, transposed=False)]
)
def test_a_call_is_one_kernel_and_copies_nothing(make, rows):
    w, _ = make((256, 512))
    layer = functools.partial(lt.linear, activation="gelu")
    arguments = spec((2, rows, 256), BF16), w, spec((512,), BF16)
    lowered = lower(layer, *arguments)
    assert lowered.text.count("@ltgemm_kernel_weight_only") == 1
    assert lowered.ops <= {"broadcast_in_dim", "slice"}


def test_asking_for_more_precision_keeps_the_weight_exact(way):
    w = lt.quantize(uneven((256, 128)), block=(128, 128))
    x = small_integers((100, 256))
    want = wide(x) @ values_of(w)
    found = lt.linear(x, w, out_dtype=F32)
    assert np.linalg.norm(found - want) < 1e-6 * np.linalg.norm(want)


# ---- With a recipe.


def for_recipe(shape, recipe):
    """A weight for the recipe, and its values."""
    w = lt.quantize(uneven(shape, seed=1).mT, block=WEIGHT_BLOCKS[recipe]).mT
    return w, wide(w.dequantize())


@pytest.mark.parametrize("recipe", WEIGHT_BLOCKS)
@pytest.mark.parametrize(("rows", "k", "dtype"), [(1, 2304, BF16), (13, 330, F16), (32, 512, BF16)])
def test_few_rows_stay_in_16_bits(way, recipe, rows, k, dtype):
    (w, values), x = for_recipe((k, 200), recipe), uneven((rows, k)).astype(dtype)
    layer = functools.partial(lt.linear, recipe=recipe, out_dtype=F32)
    assert_near([layer(x, w)], [wide(x) @ values])
    (record,) = lt.explain(layer, x, w)
    assert "leaves so few rows in 16 bits" in record.reason and record.dtypes[0] == x.dtype.name
    if way == "cublaslt":
        text = jax.jit(layer).lower(x, w).compile().as_text()
        assert text.count("custom_call_target") == 1 and " fusion(" not in text


def test_one_scale_is_accepted_under_row_scaling(way):
    (w, values), x = for_recipe((256, 64), "fp8_tensor"), uneven((40, 256)).astype(BF16)
    found = lt.linear(x, w, recipe="fp8_row", out_dtype=F32)
    assert_near([found], [fp8_oracle.rounded(x, "fp8_row", "activation") @ values])


@pytest.mark.parametrize("recipe", WEIGHT_BLOCKS)
@pytest.mark.parametrize("rows", [22, 70])
def test_groups_are_quantised_unless_they_have_few_rows(way, recipe, rows):
    (w, values), x = for_recipe((3, 256, 64), recipe), uneven((rows + 2, 256)).astype(BF16)
    used = fp8_oracle.rounded(x[:rows], recipe, "activation") if rows > 64 else x[:rows]
    sizes = np.array([3, 0, rows - 3])
    want = grouped_oracle.ragged_dot(used, values, sizes)
    x[rows:] = np.nan
    found = lt.ragged_dot(x, w, sizes, None, F32, recipe=recipe)
    assert_near([found], [np.pad(want, [(0, 2), (0, 0)])])


def test_the_rows_of_all_examples_count_and_each_keeps_its_own_scale(way):
    (w, values), x = for_recipe((256, 64), "fp8_tensor"), uneven((40, 256)).astype(BF16)
    x = x.reshape(2, 20, 256)
    found = jax.vmap(lambda x: lt.linear(x, w, recipe="fp8_tensor", out_dtype=F32))(x)
    assert_near(
        found, [fp8_oracle.rounded(each, "fp8_tensor", "activation") @ values for each in x]
    )


@pytest.mark.parametrize("recipe", WEIGHT_BLOCKS)
@pytest.mark.parametrize(
    ("sharded", "rows"), [(P("x", None), 8), (P(None, "x"), 8), (P("x", None), 160)], ids=str
)
def test_shards_keep_16_bits_or_the_scales_of_the_whole(on_host_devices, recipe, sharded, rows):
    (w, values), x = for_recipe((256, 64), recipe), uneven((rows, 256)).astype(BF16)
    layer = functools.partial(lt.linear, recipe=recipe, out_dtype=F32, out_sharding=P(sharded[0]))
    with jax.set_mesh(jax.make_mesh((4,), ("x",), devices=jax.devices("cpu")[:4])):
        data = jax.device_put(w.data, P(None, sharded[1]))
        found = jax.jit(layer)(
            jax.device_put(x, sharded), w._replace(data=data, scale=np.asarray(w.scale))
        )
    used = fp8_oracle.rounded(x, recipe, "activation") if rows > 8 else wide(x)
    assert_near([found], [used @ values])


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [3, 200])
def test_a_stack_of_more_than_2_to_the_32_bytes(rows):
    last, values = quantized((1, 2048, 2048))
    w = jax.jit(lambda w: jax.tree.map(lambda x: jnp.pad(x, [(1025, 0), (0, 0), (0, 0)]), w))(last)
    x, sizes = small_integers((rows * 100, 2048)), np.array([0] * 1025 + [rows])
    found = lt.ragged_dot(x, w, sizes, implementation="cuda")
    assert_rounds_to(found[:rows], wide(x[:rows]) @ values[0])
    assert not found[rows:].any()
