"""`device_put`, and what `shard_map` may do to a frozen weight."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from tests.support.packed_oracle import assert_rounds_to, packed, quantized, small_integers

DEVICES = jax.devices("cpu")[:2]
MESH = jax.make_mesh((2,), ("x",), (AxisType.Auto,), devices=DEVICES)
EXPLICIT = jax.make_mesh((2,), ("x",), (AxisType.Explicit,), devices=DEVICES)


def blocks(shape, transposed=False):
    return quantized(shape, block=(128, 128), transposed=transposed)


def reordered(shape):
    w, values = packed(shape)
    return w._replace(order=jnp.arange(shape[0])[::-1, None]), values[::-1]


def stored(shape, subscripts="k,lnk->ln", format="int4"):
    def fn(w, x):
        return (
            jax.lax.map(lambda w: w @ x, w) if subscripts is None else jnp.einsum(subscripts, x, w)
        )

    w, x = small_integers(shape, np.float32), np.zeros(shape[-1], np.float32)
    w = lt.quantize_weights(fn, w, x, format=format, where=lambda _: True)
    return w, np.asarray(w.dequantize())


def transposed(w, values):
    return w.mT, values.swapaxes(-1, -2)


SHAPE = 2, 256, 256
WEIGHTS = {
    "packed": lambda: packed(SHAPE),
    "packed.mT": lambda: transposed(*packed(SHAPE, group_size=-1)),
    "rows": lambda: quantized(SHAPE),
    "blocks": lambda: blocks(SHAPE),
    "stored": lambda: stored(SHAPE, None),
    "stored.mT": lambda: transposed(*stored(SHAPE, None, "fp8_row")),
}


@pytest.mark.parametrize("kind", WEIGHTS)
def test_device_put_shards_a_weight_as_its_array(kind):
    w, values = WEIGHTS[kind]()
    for spec in (P("x"), P(None, "x"), P(None, None, "x")):
        with jax.set_mesh(EXPLICIT):
            placed = lt.device_put(w, spec)
            found = jax.jit(lambda w: w.dequantize())(placed)
        assert jax.tree.structure(placed) == jax.tree.structure(w)
        assert found.sharding.is_equivalent_to(NamedSharding(EXPLICIT, spec), 3)
        np.testing.assert_array_equal(found, values)


def test_device_put_takes_what_jax_takes():
    (w, _), rows = packed((256, 8)), NamedSharding(MESH, P("x"))
    whole = lt.quantize(np.ones((4, 2), np.float32))
    tree = {"a": [w.T, whole, np.ones(4)], "b": nnx.State({"w": nnx.Param(w)}), "c": w, "d": w}
    per_leaf = jax.tree.map(lambda _: rows, w)
    placed = lt.device_put(tree, {"a": rows, "b": rows, "c": DEVICES[1], "d": per_leaf})
    specs = [leaf.sharding.spec for leaf in jax.tree.leaves([placed[key] for key in "abd"])]
    along_k, along_n = [P("x", None)], [P(None, "x")]
    assert specs == along_n * 3 + along_k + [P(), P("x")] + along_k * 3 + [P("x")] * 3
    assert placed["c"].scale.devices() == {DEVICES[1]}
    assert lt.device_put(placed, None)["c"].scale.devices() == {DEVICES[1]}

    state = lt.device_put(tree["b"], nnx.State({"w": nnx.Param(rows)}))
    assert state["w"].get_value().scale.sharding.spec == P("x", None)


@pytest.mark.parametrize(
    ("make", "spec", "words"),
    [
        (lambda: packed((960, 8)), P("x"), "shards of 480 would cut groups"),
        (lambda: transposed(*packed((384, 8))), P(None, "x"), "shards of 192"),
        (lambda: blocks((8, 960), transposed=True), P(None, "x"), "shards of 480"),
        (lambda: stored((2, 4, 384)), P(None, None, "x"), "shards of 192"),
        (lambda: reordered((256, 8)), P("x"), "desc_act"),
        (lambda: packed((8, 3)), P(None, "x"), "divided evenly"),
        (lambda: packed((8, 4)), P(None, None, "x"), "too few axes"),
    ],
)
def test_device_put_refuses_to_break_a_weight(make, spec, words):
    with pytest.raises(ValueError, match=rf"\['w'\].*{words}"):
        lt.device_put({"w": make()[0]}, NamedSharding(MESH, spec))


def in_shards(function, spec, out_spec, **options):
    return jax.shard_map(function, mesh=MESH, in_specs=spec, out_specs=out_spec, **options)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    ("make", "spec"),
    [
        (lambda: packed((960, 8)), P("x")),
        (lambda: packed((192, 8)), P("x")),
        (lambda: packed((60, 8), group_size=32), P("x")),
        (lambda: blocks((960, 8)), P("x")),
        (lambda: blocks((8, 192)), P(None, "x")),
        (lambda: reordered((256, 8)), P("x")),
    ],
)
def test_shard_map_cannot_cut_groups_unseen(make, spec, check_vma):
    uses = [
        lambda w: w.T.dequantize(),
        jax.jit(lambda w: lt.linear(jnp.ones(w.shape[::-1]), w)),
        lt.convert(lambda w: w * 2),
    ]
    for use in uses:
        with pytest.raises(ValueError, match="breaks their groups"):
            jax.jit(in_shards(use, spec, spec, check_vma=check_vma))(make()[0])


def test_a_cut_weight_does_not_share_the_trace_of_a_sound_one():
    widen = jax.jit(lambda w: w.dequantize())
    for length in (480, 96):
        sound, values = blocks((length, 512))
        np.testing.assert_array_equal(in_shards(widen, P(None, "x"), P(None, "x"))(sound), values)
        with pytest.raises(ValueError, match="breaks their groups"):
            in_shards(widen, P("x"), P("x"))(blocks((2 * length, 256))[0])


def test_shard_map_cannot_join_partial_groups_unseen():
    joined = jax.jit(in_shards(lt.pack, P("x"), P("x")))(np.ones((960, 8), np.float32))
    with pytest.raises(ValueError, match="breaks their groups"):
        joined.dequantize()


@pytest.mark.parametrize("make", [packed, blocks, reordered])
def test_shard_map_may_shard_the_other_axis_of_a_partial_group(make):
    (w, values), x = make((576, 256)), small_integers((2, 576), np.float32)
    specs = jax.tree.map(lambda leaf: P(None, "x" if leaf.shape[1] > 1 else None), w)
    layer = in_shards(lambda w: lt.linear(x, w), (specs,), P(None, "x"))
    assert_rounds_to(jax.jit(layer)(w), x @ values)


def test_shards_that_cut_groups_may_be_gathered_again():
    w, values = packed((960, 8))
    specs = jax.tree.map(lambda _: P("x"), w)

    def gathered(w):
        w = jax.tree.map(lambda x, spec: jax.lax.all_gather(x, spec[0], tiled=True), w, specs)
        return w.dequantize()[None]

    np.testing.assert_array_equal(jax.jit(in_shards(gathered, (specs,), P("x")))(w), [values] * 2)


def test_shard_map_may_split_a_stored_stack():
    w, values = stored((4, 8, 16), None)
    found = jax.jit(in_shards(lambda w: w.dequantize(), P("x"), P("x")))(w)
    np.testing.assert_array_equal(found, values)
