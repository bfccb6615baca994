"""`Packed` and `pack`, and what `Quantized` shares with them."""

import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from jax_ltgemm._core.packing import Packing
from tests.support.packed_oracle import (
    CODE_TYPES,
    assert_rounds_to,
    packed,
    quantized,
    small_integers,
)

each_code_type = pytest.mark.parametrize("code_type", CODE_TYPES)
each_kind = pytest.mark.parametrize("make", [packed, quantized])


@each_code_type
@pytest.mark.parametrize(("shape", "group_size"), [((2, 75, 9), 32), ((13, 4), -1), ((0, 3), 16)])
def test_from_codes_stands_for_its_formula(code_type, shape, group_size):
    w, values = packed(shape, code_type, group_size)
    assert (w.shape, w.ndim) == (shape, len(shape))
    np.testing.assert_array_equal(w.dequantize(), values)
    np.testing.assert_array_equal(w.mT.dequantize(), values.swapaxes(-1, -2))


def test_the_stored_words_never_change():
    codes, scale = np.arange(1, 9)[:, None], np.ones((1, 1), np.float32)
    four = lt.Packed.from_codes(codes.astype(jnp.uint4), scale, group_size=-1)
    eight = lt.Packed.from_codes((-codes).astype(jnp.int8), scale, group_size=-1)
    assert jax.tree.leaves(four)[0].tolist() == [[0x86427531]]
    assert jax.tree.leaves(eight)[0].tolist() == [[0xFCFEFDFF], [0xF8FAF9FB]]


@each_code_type
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_pack_rounds_to_nearest_and_keeps_zeros(code_type, dtype):
    w = np.random.default_rng(0).normal(0.5, 1, (2, 80, 24)).astype(dtype)
    w[:, ::7], w[0, :32, 3] = 0, 0
    found = np.asarray(lt.pack(w, getattr(jnp, code_type), group_size=32).dequantize())
    assert (found[w == 0] == 0).all()
    for start in (0, 32, 64):
        group = w[:, start : start + 32].astype(np.float64)
        low, high = group.min(1, keepdims=True, initial=0), group.max(1, keepdims=True, initial=0)
        # The widest step between two codes.
        steps = {"uint4": 15, "uint8": 255, "int4": 7, "int8": 127, "float4_e2m1fn": 3}[code_type]
        step = (high - low if code_type[0] == "u" else np.maximum(high, -low)) / steps
        assert (abs(found[:, start : start + 32] - group) <= step / 2 * (1 + 2**-7)).all()


def test_e2m1_codes_are_right_even_if_xla_drops_their_rounding():
    values = (np.arange(-48, 48, dtype=np.float32) / 8)[:, None]  # It includes every tie.
    packing = Packing(np.dtype(jnp.float4_e2m1fn))
    found = packing.unpack(packing.pack(jnp.asarray(values)), 0)
    np.testing.assert_array_equal(found, values.astype(jnp.float4_e2m1fn).astype(np.float32))


def test_pack_confines_a_nan_to_its_group():
    w = np.ones((64, 2), np.float32)
    w[3, 0], w[40, 1] = np.nan, np.inf
    found = np.isnan(lt.pack(w, group_size=32).dequantize())
    np.testing.assert_array_equal(found, np.repeat([[True, False], [False, True]], 32, 0))


def test_four_bits_take_half_a_byte():
    w = jax.eval_shape(lt.pack, jax.ShapeDtypeStruct((4096, 1024), jnp.bfloat16))
    assert w.shape == (4096, 1024)
    assert sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(w)) < 0.53 * 4096 * 1024


@each_kind
def test_stacks_are_indexed_scanned_and_mapped(make):
    ws, values = zip(*(make((40, 40), seed=seed) for seed in range(3)), strict=True)
    stack, x = jax.tree.map(lambda *a: jnp.stack(a), *ws), small_integers((2, 40), np.float32)
    np.testing.assert_array_equal(stack[-2].T.dequantize(), values[1].T)
    for last_two in (slice(1, 3), np.array([1, 2])):
        np.testing.assert_array_equal(stack[last_two].dequantize(), values[1:])
    from_the_host = jax.jit(lambda i: jax.device_get(stack)[i].dequantize())
    np.testing.assert_array_equal(from_the_host(2), values[2])
    assert_rounds_to(jax.lax.map(lambda w: lt.linear(x, w), stack), x @ np.stack(values))
    assert_rounds_to(jax.vmap(lambda w: lt.linear(x, w))(stack), x @ np.stack(values))
    with pytest.raises(ValueError, match="mT"):
        _ = stack.T
    with pytest.raises(IndexError):
        stack[3]
    with pytest.raises(TypeError, match="cannot be indexed"):
        ws[0][0]
    with pytest.raises(TypeError, match="no arithmetic"):
        x @ ws[0]


def test_it_survives_being_stored(tmp_path):
    w, values = packed((75, 9), group_size=32)
    w, values, empty = w.T, values.T, jax.tree.map(jnp.zeros_like, w.T)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "w", {"w": w})
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "w", {"w": empty})["w"]
    exported = jax.export.deserialize(jax.export.export(jax.jit(lambda w: w))(w).serialize())
    from_flax = flax.serialization.from_bytes(empty, flax.serialization.to_bytes(w))
    for each in (from_orbax, from_flax, exported.call(w), pickle.loads(pickle.dumps(w))):
        np.testing.assert_array_equal(each.dequantize(), values)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P(None, "x"), P("x", None)], ids=str)
def test_a_sharded_weight_stays_sharded(on_host_devices, axis_type, spec):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu")[:4])
    values, x = small_integers((256, 64), np.float32), small_integers((4, 256), seed=1)
    values[::32] = 7  # Each group's scale is then 1.
    with jax.set_mesh(mesh):
        w = lt.pack(jax.device_put(values, spec), jnp.int4, group_size=32)
        for leaf in jax.tree.leaves(w):
            assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
        out_sharding = P() if axis_type == AxisType.Explicit else None
        found = jax.jit(lambda x, w: lt.linear(x, w, out_sharding=out_sharding))(x, w)
        widened = w.dequantize()
    assert_rounds_to(found, x.astype(np.float32) @ values)
    np.testing.assert_array_equal(widened, values)
    assert widened.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)


def test_a_sharded_weight_with_a_partial_word_is_dequantised():
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    w, values = packed((63, 8), group_size=32)
    w = jax.device_put(w, NamedSharding(mesh, P("x")))
    np.testing.assert_array_equal(w.T.dequantize(), values.T)


def reordered(shape):
    """A weight whose rows are stored in reverse."""
    w, values = packed(shape, group_size=32)
    return w._replace(order=jnp.arange(shape[0])[::-1, None]), values[::-1]


def test_a_reordered_weight_takes_an_input_that_is_sharded_along_k(on_host_devices):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    (w, values), x = reordered((64, 8)), small_integers((4, 64), np.float32)
    with jax.set_mesh(mesh):
        layer = jax.jit(lambda x: lt.linear(x, w, out_sharding=P()))
        y, backward = jax.vjp(layer, jax.device_put(x, P(None, "x")))
        (gradient,) = backward(jnp.ones_like(y))
    assert_rounds_to(y, x @ values)
    assert_rounds_to(gradient, np.ones(y.shape) @ values.T)


def test_reordered_experts_are_sharded_by_expert(on_host_devices):
    mesh = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    (w, values), x = reordered((64, 8)), small_integers((4, 64), np.float32)
    in_order = w._replace(order=w.order[::-1])
    experts = jax.tree.map(lambda *leaves: jnp.stack(leaves), w, in_order)
    with jax.set_mesh(mesh):
        layer = jax.jit(lambda w: lt.ragged_dot(x, w, jnp.array([1, 3]), out_sharding=P()))
        y = layer(jax.device_put(experts, P("x")))
    assert_rounds_to(y, np.concatenate([x[:1] @ values, x[1:] @ values[::-1]]))


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda w: lt.pack(w, jnp.int16), TypeError, "dtype is"),
        (lambda w: lt.pack(w, group_size=48), ValueError, "group_size is 48"),
        (lambda w: lt.pack(w[0]), ValueError, "needs shape"),
        (lambda w: lt.pack(w.astype(int)), TypeError, "int"),
        (lambda w: lt.Packed.from_codes(w, w, group_size=16), TypeError, "codes has type"),
        (
            lambda w: lt.Packed.from_codes(w.astype("i1"), w, group_size=16),
            ValueError,
            "need shape",
        ),
        (lambda w: lt.linear(w, lt.pack(w), recipe="fp8_row"), ValueError, "recipe=None"),
        (lambda w: lt.linear(w, jax.tree.map(jnp.float32, lt.pack(w))), TypeError, "converted"),
    ],
)
def test_bad_input_names_its_cause(call, error, words):
    with pytest.raises(error, match=words):
        call(np.ones((32, 32), np.float32))
