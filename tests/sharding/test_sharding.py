"""Meshes of 8 host devices, through the CUDA lowering over the emulator."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from tests.support.derivatives import assert_close, in_float64, plain, with_gradients, with_tangent
from tests.support.lowered import lower
from tests.support.meshes import (
    AUTO,
    EXPLICIT,
    STRATEGIES,
    both_kinds,
    collectives,
    flops,
    mesh_of,
    put,
)
from tests.support.oracle import (
    BF16,
    E4M3,
    F16,
    F32,
    I8,
    assert_right,
    bias_of,
    distinct,
    integers,
    normal,
)

pytestmark = pytest.mark.cpu

insist = functools.partial(lt.gemm, implementation="cublaslt")


def gradient(function):
    return jax.grad(lambda args: jnp.sum(function(*args) ** 2))


@both_kinds
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_shard_has_a_call_and_no_more_is_sent_than_for_jnp_dot(launch, kind, strategy):
    x_spec, w_spec, out_spec, ways = STRATEGIES[strategy]
    mesh, specs = mesh_of(kind), (x_spec, w_spec, P(*out_spec[2:]))
    arrays = normal((4, 64, 32)), normal((32, 48)) / 4, normal((48,))
    typed = {"out_sharding": out_spec} if kind == EXPLICIT else {}

    def ours(x, w, bias):
        return insist(x, w, bias=bias, activation="gelu", **typed)

    def theirs(x, w, bias, typed=typed):
        return jax.nn.gelu(jnp.dot(x, w, **typed) + bias[None, None])

    def step(layer, cotangent, *args):
        out, backward = jax.vjp(layer, *args)
        return out, backward(cotangent)

    with jax.set_mesh(mesh):
        args = put(mesh, (normal((4, 64, 48)), *arrays), (out_spec, *specs))
        mine, stock = (
            jax.jit(functools.partial(step, layer), out_shardings=(out_spec, specs))
            .lower(*args)
            .compile()
            for layer in (ours, theirs)
        )
        results = mine(*args)
    assert max(flops(launch)) == 4 * 64 * 32 * 48 // ways
    assert collectives(mine) <= collectives(stock)
    oracle = functools.partial(step, functools.partial(theirs, typed={}))
    assert_close(results, in_float64(oracle, *args))


@both_kinds
def test_a_tensor_parallel_mlp_fuses_gelu_both_ways(launch, kind):
    mesh, specs = mesh_of(kind), (P("x"), P(None, "y"), P("y"), P("y"), P())
    arrays = [(normal(s) / 2).astype(F16) for s in ((16, 8), (8, 32), (32,), (32, 8), (8,))]
    typed = {"out_sharding": P("x")} if kind == EXPLICIT else {}

    def theirs(x, w1, b1, w2, b2):
        return jax.nn.gelu(x @ w1 + b1) @ w2 + b2

    with jax.set_mesh(mesh):
        ours = functools.partial(lt.mlp, implementation="cublaslt", **typed)
        gradients = jax.jit(gradient(ours))(put(mesh, arrays, specs))
    assert_close(gradients, in_float64(gradient(theirs), arrays))
    assert {"gelu_aux_bias", "dgelu"} < {args[0].epilogue for args, _ in launch.call_args_list}
    assert flops(launch) == {16 * 8 * 32 // 8}


@both_kinds
def test_forward_mode_vmap_scan_and_checkpoint(kind):
    def model(gemm):
        @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.dots_saveable)
        def step(x, w):
            return jax.vmap(lambda row: gemm(row, w, activation="gelu"))(x), None

        def loss(x, stack):
            return jnp.sum(jax.lax.scan(step, x, stack)[0] ** 2)

        return lambda x, stack, v: jax.jvp(lambda w: jax.grad(loss)(x, w), [stack], [v])

    mesh, arrays = mesh_of(kind), (normal((8, 16)), normal((2, 16, 16)) / 4, integers((2, 16, 16)))
    with jax.set_mesh(mesh):
        results = jax.jit(model(insist))(*put(mesh, arrays, (P("x"), P(), P())))
    assert_close(results, in_float64(model(plain), *arrays))


@both_kinds
@pytest.mark.parametrize("dtype", [BF16, I8], ids=str)
def test_partial_sums_are_wide_and_precede_the_epilogue(kind, dtype):
    mesh, a, b = mesh_of(kind), (integers((8, 64)) * 61).astype(dtype), integers((64, 24), dtype)
    options = {"c": integers((8, 24), BF16), "bias": bias_of(24), "alpha": 0.5, "beta": 2}
    options |= {"activation": "relu", "return_amax": True}
    typed = {"out_sharding": P(None, "y")} if kind == EXPLICIT else {}
    with jax.set_mesh(mesh):
        results = insist(*put(mesh, (a, b), (P(None, "x"), P("x", "y"))), **options, **typed)
    assert_right(results, a=a, b=b, **options)


@both_kinds
def test_amax_sees_a_nan_on_any_device(kind):
    mesh, a = mesh_of(kind), integers((8, 16))
    a[5, 3] = np.nan
    with jax.set_mesh(mesh):
        _, amax = insist(*put(mesh, (a, integers((16, 8))), (P("x"), P())), return_amax=True)
    assert np.isnan(amax)


@both_kinds
@pytest.mark.parametrize(
    ("scales", "specs", "size"),
    [
        ("rows", (P("x"), P(None, "y")), 256),
        ("rows", (P(None, "x"), P("x")), 256),
        ("blocks", (P("x", "y"), P("y")), 256),
        ("blocks", (P(), P(None, "y")), 256),
        ("blocks", (P(None, "x"), P("x")), 256),
        ("blocks", (P("y"), P(None, "x")), 320),
    ],
    ids=str,
)
def test_sharded_scales_and_shards_that_split_blocks(kind, scales, specs, size):
    blocks = -(-size // 128)
    shapes = {"rows": ((16, 1), (1, size)), "blocks": ((16, blocks), (blocks, blocks))}[scales]
    arrays = {"a": integers((16, size), E4M3), "b": integers((size, size), E4M3)}
    arrays |= {"a_scale": distinct(shapes[0]), "b_scale": distinct(shapes[1])}
    mesh, typed = mesh_of(kind), {"out_sharding": P()} if kind == EXPLICIT else {}
    with jax.set_mesh(mesh):
        placed = put(mesh, arrays.values(), (*specs, P(*specs[0][:1]), P()))
        out = insist(**dict(zip(arrays, placed, strict=True)), out_dtype=F32, **typed)
    assert_right(out, **arrays)


@pytest.mark.parametrize("specs", [(P(None, "x"), P("x")), (P("x"), P(None, "y"))], ids=str)
def test_axes_that_the_mesh_does_not_divide(specs):
    mesh, a, b = mesh_of(AUTO), integers((8, 16)), integers((16, 8))
    with jax.set_mesh(mesh):
        function = jax.jit(lambda a, b: insist(a[:7, :15] + 1, b[:15, :7] + 1))
        out = function(*put(mesh, (a, b), specs))
    assert_right(out, a=a[:7, :15] + 1, b=b[:15, :7] + 1)


def test_a_sharding_that_no_partition_spec_spells():
    mesh, a, b = mesh_of(AUTO), integers((32, 16)), integers((2, 16, 8))
    with jax.set_mesh(mesh):
        # The reshape spreads the four devices of x over two axes.
        out = jax.jit(lambda a: insist(a.reshape(2, 16, 16), b))(*put(mesh, [a], [P("x")]))
    assert_right(out, a=a.reshape(2, 16, 16), b=b)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(launch, check_vma):
    def model(x, w1, bias, w2):
        hidden = insist(x, w1, bias=bias, activation="gelu")
        return jax.lax.psum(insist(hidden, w2), "y")

    def theirs(x, w1, bias, w2):
        return jax.nn.gelu(x @ w1 + bias) @ w2

    specs = {"in_specs": (P("x"), P(None, "y"), P("y"), P("y")), "out_specs": P("x")}
    ours = jax.shard_map(model, mesh=mesh_of(AUTO), **specs, check_vma=check_vma)
    arrays = [normal(shape) / 2 for shape in ((16, 8), (8, 32), (32,), (32, 8))]
    for mode in (with_gradients, with_tangent):
        assert_close(jax.jit(mode(ours))(*arrays), in_float64(mode(theirs), *arrays))
    assert flops(launch) == {16 * 8 * 32 // 8}


def test_shard_map_knows_along_which_axes_the_result_varies():
    specs = {"in_specs": (P("x"), P(None, "y")), "out_specs": P("x")}
    with pytest.raises(ValueError, match="replication"):
        jax.shard_map(insist, mesh=mesh_of(AUTO), **specs)(integers((8, 16)), integers((16, 8)))


@both_kinds
def test_a_mesh_that_only_the_operands_bring(launch, kind):
    mesh, a, b = mesh_of(kind), integers((8, 16)), integers((16, 8))
    out = insist(*put(mesh, (a, b), (P("x"), P(None, "y"))))
    assert_right(out, a=a, b=b)
    assert out.sharding.spec == P("x", "y") and flops(launch) == {8 * 16 * 8 // 8}


def test_a_mesh_that_only_in_shardings_bring(launch):
    a, b, mesh = integers((8, 16)), integers((16, 8)), mesh_of(AUTO)
    shardings = NamedSharding(mesh, P("x")), NamedSharding(mesh, P(None, "y"))
    assert_right(jax.jit(insist, in_shardings=shardings)(a, b), a=a, b=b)
    assert flops(launch) == {8 * 16 * 8 // 8}


def test_two_meshes_in_one_function():
    a, b = integers((8, 16)), integers((16, 8))
    flat = jax.make_mesh((8,), ("z",), (AUTO,), devices=jax.devices("cpu"))

    def function(a):
        return insist(
            jax.lax.with_sharding_constraint(insist(a, b), NamedSharding(flat, P("z"))), a
        )

    assert_right(jax.jit(function)(*put(mesh_of(AUTO), [a], [P("y")])), a=a @ b, b=a)


def test_a_mesh_with_explicit_and_automatic_axes(launch):
    mesh, arrays = mesh_of(EXPLICIT, AUTO), (normal((8, 16)), normal((16, 8)))
    ours, theirs = (gradient(functools.partial(f, activation="gelu")) for f in (insist, plain))
    with jax.set_mesh(mesh):
        results = jax.jit(ours)(put(mesh, arrays, (P("x"), P(None, "y"))))
    assert_close(results, in_float64(theirs, list(arrays)))
    assert flops(launch) == {8 * 16 * 8 // 8}


PARTLY_MANUAL = {"in_specs": (P("x"), P()), "out_specs": P("x"), "axis_names": {"x"}}


def test_manual_axes_beside_explicit_ones(launch):
    mesh, arrays = mesh_of(EXPLICIT), [normal((8, 16)), normal((16, 8))]
    with jax.set_mesh(mesh):
        ours = jax.shard_map(functools.partial(insist, activation="gelu"), **PARTLY_MANUAL)
        results = jax.jit(gradient(ours))(put(mesh, arrays, (P("x"), P(None, "y"))))
    assert_close(results, in_float64(gradient(functools.partial(plain, activation="gelu")), arrays))
    assert flops(launch) == {8 * 16 * 8 // 8}


@pytest.mark.parametrize("transform", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("w_spec", [P(), P(None, "y")], ids=str)
def test_vmap_over_an_explicit_axis(launch, transform, w_spec):
    def model(gemm):
        def layer(x, w):
            return gemm(x, w, activation="gelu")

        per_example = jax.vmap(jax.grad(lambda x, w: layer(x, w).sum()), (0, None))
        return lambda args: (gradient(jax.vmap(layer, (0, None)))(args), per_example(*args))

    mesh, arrays = mesh_of(EXPLICIT), [normal((8, 16)), normal((16, 8))]
    with jax.set_mesh(mesh):
        results = transform(model(insist))(put(mesh, arrays, (P("x"), w_spec)))
    assert_close(results, in_float64(model(plain), arrays))
    assert max(flops(launch)) <= 8 * 16 * 8 // 4


@both_kinds
@pytest.mark.parametrize("scales", [((16, 1), (1, 256)), ((16, 2), (2, 2))], ids=str)
def test_gradients_of_sharded_scales(kind, scales):
    def model(gemm, **typed):
        return gradient(lambda a, b, s, t: gemm(a, b, a_scale=s, b_scale=t, **typed))

    arrays = [normal((16, 256)), normal((256, 256)), *map(distinct, scales)]
    mesh, typed = mesh_of(kind), {"out_sharding": P(None, "x")} if kind == EXPLICIT else {}
    with jax.set_mesh(mesh):
        args = put(mesh, arrays, (P("x", "y"), P("y"), P("x"), P(None, "y")))
        results = jax.jit(model(insist, **typed))(args)
    assert_close(results, in_float64(model(plain), arrays))


def test_manual_axes_beside_automatic_ones_run_in_xla_or_raise(launch):
    mesh, a, b, specs = mesh_of(AUTO), integers((8, 16)), integers((16, 8)), PARTLY_MANUAL
    with jax.set_mesh(mesh):
        args = put(mesh, (a, b), (P("x"), P(None, "y")))
        assert_right(jax.jit(jax.shard_map(lt.gemm, **specs))(*args), a=a, b=b)
        with pytest.raises(ValueError, match="only some of the mesh's axes are manual"):
            jax.jit(jax.shard_map(insist, **specs))(*args)
    assert not launch.called


def test_reduced_weights_get_unreduced_gradients_from_xla():
    mesh, a, b = mesh_of(EXPLICIT), integers((8, 16)), integers((16, 8))
    with jax.set_mesh(mesh):
        args = put(mesh, (a, b), (P("x"), P(reduced={"x"})))
        gradient = jax.jit(jax.grad(lambda a, b: lt.gemm(a, b).sum(), 1))(*args)
        assert gradient.sharding.spec.unreduced == {"x"}
        assert_right(jax.sharding.reshard(gradient, P()), a=a.T, b=np.ones((8, 8), F32))
        with pytest.raises(ValueError, match="reduced or unreduced"):
            insist(*args)


def test_explicit_types_follow_jnp_dot():
    mesh, arrays = mesh_of(EXPLICIT), (integers((8, 16)), integers((16, 8)))
    with jax.set_mesh(mesh):
        args = put(mesh, arrays, (P(None, "x"), P("x")))
        assert insist(*args, out_sharding=P("y", "x")).sharding.spec == P("y", "x")
        with pytest.raises(Exception, match="out_sharding"):
            insist(*args)


@pytest.mark.parametrize(("kind", "kept"), [(EXPLICIT, True), (AUTO, False)], ids=str)
def test_export_for_an_abstract_mesh(launch, kind, kept):
    mesh = AbstractMesh((16,), ("x",), axis_types=(kind,))
    a = jax.ShapeDtypeStruct((256, 64), BF16, sharding=NamedSharding(mesh, P("x")))
    jax.export.export(jax.jit(lambda a: lt.gemm(a, jnp.ones((64, 8), BF16))), platforms=["cuda"])(a)
    assert flops(launch) == ({16 * 64 * 8} if kept else set())


def test_a_cache_key_without_pointers_still_tells_problems_apart():
    (a,) = put(mesh_of(AUTO), [integers((8, 8))], [P("x")])
    texts = {
        re.sub(r'backend_config = "\d+"', "", lower(functools.partial(insist, **option), a, a).text)
        for option in ({}, {"activation": "relu"}, {"alpha": 2}, {"tuning": lt.Tuning(False)})
    }
    assert len(texts) == 4


def test_without_shardy_the_product_runs_in_xla(launch):
    a, b = integers((8, 16)), integers((16, 8))
    with contextlib.ExitStack() as stack:
        stack.callback(jax.config.update, "jax_use_shardy_partitioner", True)
        jax.config.update("jax_use_shardy_partitioner", False)
        assert_right(lt.gemm(*put(mesh_of(AUTO), (a, b), (P("x"), P()))), a=a, b=b)
    assert not launch.called
