"""What `quantize_weights` makes is a stored format."""

import functools
import pickle

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from jax_ltgemm import linen as lt_linen
from jax_ltgemm import nnx as lt_nnx
from jax_ltgemm._quantize import restored
from tests.fixtures.stored_weights_v1 import make as version_1
from tests.support.converted import assert_same, integers, normal, spec


def heads(params, x):
    return jnp.einsum("td,sndh->stnh", x, params["w"])


X = integers(3, 16)
quantize = functools.partial(lt.quantize_weights, heads, format="int4")


@pytest.fixture(scope="module")
def stored():
    return quantize({"w": normal(3, 2, 16, 4)}, X)


@pytest.fixture
def checkpointer():
    with ocp.Checkpointer(ocp.StandardCheckpointHandler()) as opened:
        yield opened


def test_it_can_be_saved_and_restored_into_a_tree_made_from_shapes(stored, checkpointer, tmp_path):
    blank = quantize({"w": spec(3, 2, 16, 4, dtype=jnp.float32)}, X)
    checkpointer.save(tmp_path / "weights", stored)
    copies = [
        checkpointer.restore(tmp_path / "weights", blank),
        flax.serialization.from_bytes(blank, flax.serialization.to_bytes(stored)),
        pickle.loads(pickle.dumps(stored)),
    ]
    converted = lt.convert(heads)
    for copy in copies:
        assert_same(converted(copy, X), converted(stored, X))
    exported = jax.export.export(jax.jit(converted), platforms=["cpu"])(stored, X)
    assert jax.export.deserialize(exported.serialize()).in_tree == exported.in_tree


def test_orbax_refuses_a_target_whose_columns_are_in_another_order(stored, checkpointer, tmp_path):
    """Sharded heads become the outermost part of N, and the leaves' shapes do not show that."""
    mesh = jax.make_mesh((2,), ("heads",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    w = jax.device_put(normal(3, 2, 16, 4), NamedSharding(mesh, P(None, "heads")))
    sharded = quantize({"w": w}, X)
    checkpointer.save(tmp_path / "weights", sharded)
    with pytest.raises(ValueError, match="do not match"):
        checkpointer.restore(tmp_path / "weights", stored)

    blank = quantize({"w": jax.ShapeDtypeStruct(w.shape, w.dtype, sharding=w.sharding)}, X)
    blank = jax.tree.map(lambda x, saved: x.update(sharding=saved.sharding), blank, sharded)
    assert_same(checkpointer.restore(tmp_path / "weights", blank), sharded)


def test_files_of_version_1_still_open():
    blank = version_1.quantize(spec(2, 2, 16, 4, dtype=jnp.float32))
    pickled = pickle.loads((version_1.FOLDER / "weights.pickle").read_bytes())
    packed = (version_1.FOLDER / "weights.msgpack").read_bytes()
    assert_same(*jax.device_put((flax.serialization.from_bytes(blank, packed), pickled)))
    run = lt.convert(lambda stored, x: [version_1.layers(w, x) for w in stored.values()])
    for found in run(pickled, version_1.INPUT):
        np.testing.assert_allclose(found, version_1.WEIGHT, atol=1 / 14)  # Half a step of int4.

    # Orbax stores only paths and leaves, and takes the rest from today's tree.
    def leaves(tree):
        pairs = jax.tree.leaves_with_path(tree)
        return {jax.tree_util.keystr(path): (x.shape, x.dtype) for path, x in pairs}

    assert jax.tree.structure(blank) == jax.tree.structure(pickled)
    assert leaves(blank) == leaves(pickled)
    key = "['v1_0x1x2_2x4x2_1x1x16_2x1x4']"
    assert [*leaves(blank["int4"]), *leaves(blank["int8"])] == [
        f"{key}.{name}" for name in ("words", "scale", "zero_point", "data", "scale")
    ]


def test_a_stored_weight_that_is_misused_says_why(stored):
    converted = lt.convert(heads)
    with pytest.raises(TypeError, match=r"Pass it to jax_ltgemm\.convert"):
        X @ stored["w"]
    with pytest.raises(ValueError, match="sliced, stacked or replaced"):
        converted(jax.tree.map(lambda leaf: leaf[:, :4], stored), X)
    with pytest.raises(ValueError, match="format version 2"):
        converted({"w": stored["w"]._replace(version=2)}, X)


def in_linen(format):
    return lt_linen.quantize_weights({"kernel": normal(16, 4)}, format)


def in_nnx(format):
    return nnx.state(lt_nnx.quantize_weights(nnx.Linear(16, 4, rngs=nnx.Rngs(0)), format))


def traced(format):
    return quantize({"w": normal(3, 2, 16, 4)}, X, format=format, where=lambda _: True)


@pytest.mark.parametrize("make", [traced, in_linen, in_nnx])
def test_orbax_refuses_to_restore_fp8_as_int8(make, checkpointer, tmp_path):
    target = make("int8")
    checkpointer.save(tmp_path / "fp8", make("fp8_row"))
    for each in (target, jax.eval_shape(lambda: target)):
        with pytest.raises(ValueError, match="holds a weight in FP8"):
            checkpointer.restore(tmp_path / "fp8", each)
    checkpointer.save(tmp_path / "int8", target)
    assert_same(checkpointer.restore(tmp_path / "int8", target), target)


@pytest.mark.parametrize("cast", [lambda x: x.clip(-128, 127), lambda x: x], ids=["clip", "wrap"])
def test_fp8_is_recognised_however_tensorstore_casts_it(cast):
    codes = np.asarray(lt.quantize(normal(64, 64), block=(1, -1)).data, np.int32)
    assert restored._was_fp8(cast(codes).astype(np.int8))


@pytest.mark.parametrize("make", [traced, in_linen, in_nnx])
def test_orbax_refuses_to_restore_int8_as_fp8(make, checkpointer, tmp_path):
    target = make("fp8_row")
    checkpointer.save(tmp_path / "int8", make("int8"))
    with pytest.raises(ValueError, match="holds a weight in int8"):
        checkpointer.restore(tmp_path / "int8", target)
    checkpointer.save(tmp_path / "fp8", target)
    assert_same(checkpointer.restore(tmp_path / "fp8", target), target)
