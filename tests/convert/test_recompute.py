"""What a converted scan saves. `test_passes.py` checks the values on random programs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from tests.support import meshes
from tests.support.converted import (
    derivatives,
    everything,
    normal,
    relative_error,
    saved_types,
    spec,
    with_gradients,
)

STEPS, ROWS, WIDTH, HIDDEN = 3, 24, 16, 32
WEIGHTS = normal(STEPS, WIDTH, HIDDEN, deviation=0.2), normal(STEPS, HIDDEN, WIDTH, deviation=0.2)
ARGS = WEIGHTS, normal(ROWS, WIDTH).astype(jnp.bfloat16)


def norm(x):
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True))).astype(x.dtype)


def layer(x, w, between=jax.nn.gelu):
    return x + between(norm(x) @ w[0].astype(x.dtype)) @ w[1].astype(x.dtype)


def scanned(layer, **options):
    return lambda w, x: lax.scan(lambda x, w: (layer(x, w), None), x, w, **options)[0]


def with_step(step):
    return scanned(functools.partial(layer, between=lambda z: jax.nn.gelu(step(z))))


def count_in_gradient(primitive, fn, *args):
    def count(jaxpr):
        inner = (x for eqn in jaxpr.eqns for x in jax.extend.core.jaxprs_in_params(eqn.params))
        return sum(primitive in eqn.primitive.name for eqn in jaxpr.eqns) + sum(map(count, inner))

    return count(jax.make_jaxpr(jax.grad(lambda *args: fn(*args).sum()))(*args).jaxpr)


@pytest.mark.parametrize("where", [None, everything])
def test_only_the_input_and_a_product_are_saved(where):
    given = ["float32[3, 16, 32]", "float32[3, 32, 16]"]  # No stack of their casts is.
    saved = saved_types(lt.convert(scanned(layer), where=where), *ARGS)
    assert saved == ["bfloat16[3, 24, 16]", "bfloat16[3, 24, 32]", *given]
    assert len(saved_types(lt.convert(scanned(layer), where=where, fuse=False), *ARGS)) > 10


@pytest.mark.parametrize("recipe", ["fp8_tensor", "fp8_row"])
def test_fp8_copies_are_saved_and_not_made_again(recipe):
    fused, plain = (
        lt.convert(scanned(layer), recipe, where=everything, fuse=fuse) for fuse in (True, False)
    )
    saved = saved_types(fused, *ARGS)
    assert sum("float8" in x for x in saved) == 4 and "float32[3, 24, 16]" not in saved
    assert count_in_gradient("quantize", fused, *ARGS) == 6
    assert relative_error(with_gradients(fused, *ARGS), with_gradients(plain, *ARGS)) < 0.1


@jax.custom_vjp
def own_rule(z):
    return lax.cummax(z, 1)


own_rule.defvjp(lambda z: (own_rule(z), z), lambda z, cotangent: (cotangent * z,))

# Each primitive's name, and a step that has it.
COSTLY = {
    "dot_general": lambda z: jax.nn.dot_product_attention(*[z[:, None]] * 3)[:, 0],
    "conv_general": lambda z: jax.vmap(lambda row: jnp.convolve(row, z[0, :3], "same"))(z),
    "sort": jnp.sort,
    "random_bits": lambda z: (
        z * jax.random.bernoulli(jax.random.key(z[0, 0].astype(int)), 0.5, z.shape)
    ),
    "cummax": own_rule,
}


@pytest.mark.parametrize("primitive", COSTLY)
def test_costly_work_runs_once(primitive):
    fn = with_step(COSTLY[primitive])
    converted = lt.convert(fn)
    assert "float32[3, 24, 16]" not in saved_types(converted, *ARGS)
    assert (
        0
        < count_in_gradient(primitive, converted, *ARGS)
        <= count_in_gradient(primitive, fn, *ARGS)
    )


def test_a_collective_runs_once():
    mesh = meshes.mesh_of(meshes.AUTO)
    local = with_step(lambda z: z + lax.ppermute(z, "x", [(0, 1), (1, 0)]))
    fn = jax.shard_map(local, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    converted = lt.convert(fn)
    assert len(saved_types(converted, *ARGS)) < len(saved_types(fn, *ARGS)) / 2
    assert count_in_gradient("ppermute", converted, *ARGS) == 2
    assert relative_error(with_gradients(converted, *ARGS), with_gradients(fn, *ARGS)) < 0.02


def printing(z):
    jax.debug.print("{}", z[0, 0])
    return z


def recurrent(w, x):
    return lax.scan(lambda x, _: (jnp.tanh(x @ w[0].astype(x.dtype)), None), x, length=3)[0]


def unrolled(w, x):
    return functools.reduce(layer, zip(*w, strict=True), x)


policies = jax.checkpoint_policies
UNTOUCHED = {
    "a checkpoint": scanned(jax.checkpoint(layer)),
    "a policy": scanned(jax.checkpoint(layer, policy=policies.everything_saveable)),
    "a checkpoint of a part": with_step(jax.checkpoint(jnp.tanh)),
    "a checkpoint outside": jax.checkpoint(scanned(layer), policy=policies.everything_saveable),
    "a name": with_step(lambda z: checkpoint_name(z, "hidden")),
    "an effect": with_step(printing),
    "an inner loop": with_step(lambda z: lax.scan(lambda a, b: (a * b, a), z[0], z)[1]),
    "FP8 of the user's": with_step(
        lambda z: lax.optimization_barrier(z.astype(jnp.float8_e4m3fn)).astype(z.dtype)
    ),
    "an unrolled scan": scanned(layer, unroll=True),
    "unrolled layers": unrolled,
    "nothing to gain": scanned(lambda x, w: (x @ w[0]) @ w[1]),
}


@pytest.mark.parametrize("name", UNTOUCHED)
def test_what_saves_as_much_as_before(name):
    fn, args = UNTOUCHED[name], (WEIGHTS, normal(ROWS, WIDTH))
    assert saved_types(lt.convert(fn), *args) == saved_types(fn, *args)


def test_a_recurrent_layer_casts_its_weight_once():
    args = [spec(512, 512, dtype=jnp.float32)], spec(8, 512)
    assert "bfloat16[512, 512]" in saved_types(lt.convert(recurrent), *args)


def test_a_policy_around_the_converted_function_decides():
    ours, theirs = (
        jax.checkpoint(fn, policy=policies.nothing_saveable)
        for fn in (lt.convert(scanned(layer)), scanned(layer))
    )
    assert saved_types(ours, *ARGS) == saved_types(theirs, *ARGS)


def test_a_scan_with_no_picked_product_is_left_as_it_is():
    converted = lt.convert(scanned(layer), where=lambda product: False)
    with pytest.warns(UserWarning, match="converted no product"):
        assert saved_types(converted, *ARGS) == saved_types(scanned(layer), *ARGS)


def test_forward_mode_higher_derivatives_and_vmap():
    both = lt.convert(scanned(layer)), scanned(layer)
    found, want = (derivatives(fn, WEIGHTS, normal(ROWS, WIDTH)) for fn in both)
    np.testing.assert_allclose(found, want, rtol=1e-4)


@pytest.mark.parametrize("is_manual", [False, True], ids=["explicit", "manual"])
def test_a_fused_activation_is_recomputed_on_a_mesh(is_manual):
    mesh, fn = meshes.mesh_of(meshes.EXPLICIT), scanned(layer)
    want = with_gradients(fn, *ARGS)
    *w, x = meshes.put(mesh, [*WEIGHTS, ARGS[1]], [P(), P(), P("x")])
    if is_manual:
        fn = jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    with jax.set_mesh(mesh):
        assert relative_error(with_gradients(lt.convert(fn, where=everything), w, x), want) < 0.02
