"""`ragged_dot` under JAX's transformations and on meshes."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from tests.support import grouped_oracle as oracle
from tests.support.derivatives import (
    assert_close,
    assert_same_function,
    with_gradients,
    with_tangent,
)
from tests.support.grouped_oracle import assert_equal_once_rounded, uneven_sizes
from tests.support.grouped_training import problem, step
from tests.support.lowered import lower, spec
from tests.support.meshes import EXPLICIT, both_kinds, mesh_of, put
from tests.support.oracle import BF16, F32, I32, bias_of, normal

pytestmark = pytest.mark.one_plain_case

SIZES = np.array([5, 0, 9])


def ours(lhs, rhs, bias):
    return lt.ragged_dot(lhs, rhs, SIZES, "highest", bias=bias, activation="silu")


def plain(lhs, rhs, bias):
    groups = [lhs[rows] @ rhs[e] + bias[e] for e, rows in enumerate(oracle.slices(SIZES, 16))]
    return jnp.pad(jax.nn.silu(jnp.concatenate(groups)), ((0, 2), (0, 0)))


def gradient_of_rhs(function):
    return lambda *arrays: with_gradients(function)(*arrays)[1][1]


ORDERS = {
    "forward": with_tangent,
    "forward over reverse": lambda f: with_tangent(gradient_of_rhs(f)),
    "reverse over reverse": lambda f: with_gradients(gradient_of_rhs(f)),
    "reverse over forward": lambda f: with_gradients(lambda *x: with_tangent(f)(*x)[1]),
    "checkpoint": lambda f: with_gradients(jax.checkpoint(f)),
}


@pytest.mark.parametrize("order", ORDERS)
def test_derivatives(way, order):
    dtype = F32 if way == "plain" else BF16
    arrays = [(normal(shape) / 2).astype(dtype) for shape in ((16, 8), (3, 8, 24), (3, 24))]
    assert_same_function(ORDERS[order](ours), ORDERS[order](plain), *arrays, roundings=8)


@pytest.mark.parametrize(
    "mapped", [x for x in itertools.product([0, None], repeat=3) if 0 in x], ids=str
)
def test_vmap_with_gradients(way, mapped):
    examples = []
    for i in range(3):
        seeds = [0 if axis is None else i for axis in mapped]
        lhs, rhs = problem(40, 24, 16, 3)[:2]
        examples.append(
            (np.roll(lhs, seeds[0], 0), np.roll(rhs, seeds[1], 1), uneven_sizes(3, 35, seeds[2]))
        )
    g = np.stack([np.roll(problem(40, 24, 16, 3)[2], i, 1) for i in range(3)])
    columns = zip(zip(*examples, strict=True), mapped, strict=True)
    lhs, rhs, sizes = (x[0] if axis is None else np.stack(x) for x, axis in columns)

    def product(lhs, rhs):
        return jax.vmap(lt.ragged_dot, mapped)(lhs, rhs, sizes)

    got = jax.jit(functools.partial(step, product))(g, lhs, rhs)
    each = [
        (oracle.ragged_dot(*x), *oracle.gradients(*x, gi)[:2])
        for x, gi in zip(examples, g, strict=True)
    ]
    want = [np.stack(x) for x in zip(*each, strict=True)]
    want[1:] = [x.sum(0) if axis is None else x for x, axis in zip(want[1:], mapped, strict=False)]
    assert_equal_once_rounded(got, want)


def test_examples_that_share_weights_are_one_product():
    arrays = spec((5, 64, 32), BF16), spec((4, 32, 48), BF16), spec((5, 4), I32)
    (record,) = lt.explain(jax.vmap(lt.ragged_dot, (0, None, 0)), *arrays)
    assert record.m == 5 * 64


def test_gradients_for_each_example(way):
    (lhs, rhs, g), sizes = problem(40, 24, 16, 3), np.array([[5, 20, 9], [0, 1, 30]])

    def gradient(sizes):
        return step(lambda rhs: lt.ragged_dot(lhs, rhs, sizes), g, rhs)[1]

    want = np.stack([oracle.gradients(lhs, rhs, each, g)[1] for each in sizes])
    assert_equal_once_rounded([jax.jit(jax.vmap(gradient))(sizes)], [want])


def test_scan_over_layers(way):
    (lhs, rhs, _), sizes = problem(40, 8, 8, 6), np.array([[5, 20, 9], [0, 1, 30]])
    layers = rhs.reshape(2, 3, 8, 8)
    got, _ = jax.lax.scan(lambda x, layer: (lt.ragged_dot(x, *layer), None), lhs, (layers, sizes))
    want = oracle.ragged_dot(oracle.ragged_dot(lhs, layers[0], sizes[0]), layers[1], sizes[1])
    assert_equal_once_rounded([got], [want])


def test_an_export_with_a_symbolic_number_of_rows(way):
    (lhs, rhs, _), (m,) = problem(300, 24, 16, 3), jax.export.symbolic_shape("m")
    exported = jax.export.export(
        jax.jit(lambda *arrays: lt.ragged_dot(*arrays)),
        platforms=["cuda" if way == "cublaslt" else "cpu"],
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("ltgemm_kernel_grouped_v1")],
    )(spec((m, 16), BF16), spec(rhs.shape, BF16), spec((3,), I32))
    restored = jax.export.deserialize(exported.serialize())
    for rows in (7, 300):
        sizes = uneven_sizes(3, rows)
        got = restored.call(lhs[:rows], rhs, sizes)
        assert_equal_once_rounded([got], [oracle.ragged_dot(lhs[:rows], rhs, sizes)])


SHARDINGS = {
    "n": (P(), P(None, None, "x"), P(None, "x")),
    "k": (P(None, "x"), P(None, "x"), P()),
    "rows and n": (P("x"), P(None, None, "y"), P("x", "y")),
    "groups": (P(), P("x"), P()),
}


@both_kinds
@pytest.mark.parametrize("name", SHARDINGS)
def test_a_mesh(on_host_devices, kind, name):
    (lhs, rhs, g), sizes, mesh = problem(64, 32, 32, 4), np.array([20, 0, 7, 30]), mesh_of(kind)
    bias = bias_of(4, 32, dtype=BF16)

    def layer(lhs, rhs, bias):
        out_sharding = SHARDINGS[name][2] if kind == EXPLICIT else None
        return lt.ragged_dot(lhs, rhs, sizes, bias=bias, out_sharding=out_sharding)

    with jax.set_mesh(mesh):
        *arrays, cotangent = put(mesh, [lhs, rhs, g], SHARDINGS[name])
        got = jax.jit(functools.partial(step, layer))(cotangent, *arrays, bias)
    want = oracle.ragged_dot(lhs, rhs, sizes, bias=bias), *oracle.gradients(lhs, rhs, sizes, g)
    assert_equal_once_rounded(got, want)


def test_a_type_that_gemm_lacks_is_refused_on_an_explicit_mesh():
    with jax.set_mesh(mesh_of(EXPLICIT)), pytest.raises(TypeError, match="explicit sharding"):
        lhs = jax.device_put(np.ones((16, 8), I32), P("x"))
        lt.ragged_dot(lhs, np.ones((3, 8, 8), I32), SIZES)


def test_each_device_gets_the_kernel_on_its_shard():
    mesh = mesh_of(EXPLICIT)
    rhs = spec((4, 64, 128), BF16).update(sharding=jax.NamedSharding(mesh, P(None, None, "x")))
    with jax.set_mesh(mesh):
        text = lower(lt.ragged_dot, spec((256, 64), BF16), rhs, spec((4,), I32)).text
    (call,) = [line for line in text.splitlines() if "@ltgemm_kernel_grouped" in line]
    assert call.endswith("tensor<256x32xbf16>")


def test_vmap_over_a_sharded_axis(on_host_devices):
    (lhs, rhs, _), mesh = problem(160, 8, 8, 3), mesh_of(EXPLICIT)
    lhs, sizes = lhs.reshape(4, 40, 8), np.stack([uneven_sizes(3, 35, i) for i in range(4)])
    with jax.set_mesh(mesh):
        arrays = put(mesh, [lhs, rhs, sizes], [P("x"), P(), P("x")])
        got = jax.jit(jax.vmap(lt.ragged_dot, (0, None, 0)))(*arrays)
    assert got.sharding.spec == P("x", None, None)
    want = [oracle.ragged_dot(x, rhs, each) for x, each in zip(lhs, sizes, strict=True)]
    assert_equal_once_rounded([got], [np.stack(want)])


def test_shard_map_with_an_offset_for_each_device(on_host_devices):
    (lhs, rhs, g), sizes, mesh = problem(64, 16, 24, 8), uneven_sizes(8, 60), mesh_of(EXPLICIT)

    @functools.partial(jax.shard_map, in_specs=(P(), P("x")), out_specs=P())
    def product(lhs, rhs):
        own = lt.ragged_dot(lhs, rhs, sizes, group_offset=2 * jax.lax.axis_index("x"))
        return jax.lax.psum(own, "x")

    with jax.set_mesh(mesh):
        got = jax.jit(functools.partial(step, product))(
            *put(mesh, [g, lhs, rhs], [P(), P(), P("x")])
        )
    assert_close(
        got, (oracle.ragged_dot(lhs, rhs, sizes), *oracle.gradients(lhs, rhs, sizes, g)[:2])
    )


def test_the_gradient_of_vmap_under_a_shard_map_that_leaves_an_axis_explicit(on_host_devices):
    (lhs, rhs, g), mesh = problem(64, 16, 24, 8, F32), mesh_of(EXPLICIT)
    sizes = uneven_sizes(8, 15)

    @functools.partial(jax.shard_map, in_specs=(P(), P("y")), out_specs=P(), axis_names={"y"})
    def product(lhs, rhs):
        offset = 4 * jax.lax.axis_index("y")
        own = jax.vmap(lambda x: lt.ragged_dot(x, rhs, sizes, group_offset=offset))(lhs)
        return jax.lax.psum(own, "y")

    lhs, g = lhs.reshape(4, 16, -1), g.reshape(4, 16, -1)
    with jax.set_mesh(mesh):
        arrays = put(mesh, [g, lhs, rhs], [P("x"), P("x"), P("y")])
        _, dlhs, drhs = jax.jit(functools.partial(step, product))(*arrays)
    want = [oracle.gradients(x, rhs, sizes, each) for x, each in zip(lhs, g, strict=True)]
    assert_equal_once_rounded(
        (dlhs, drhs), (np.stack([each[0] for each in want]), sum(each[1] for each in want))
    )
