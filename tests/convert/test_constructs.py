"""`convert` enters JAX's constructs, and keeps what each of them means."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from tests.support.converted import assert_same, everything, integers, normal, notes, replaced, spec
from tests.support.packed_oracle import packed, quantized


@jax.custom_vjp
def tripled_backward(x, w):
    return x @ w


tripled_backward.defvjp(lambda x, w: (x @ w, (x, w)), lambda r, g: (3 * g @ r[1].T, r[0].T @ g))


@jax.custom_jvp
def doubled_tangent(x, w):
    return x @ w


doubled_tangent.defjvps(lambda dx, _, x, w: 2 * dx @ w, lambda dw, _, x, w: x @ dw)


def scanned(w, x):
    def step(carry, pair):
        return carry + pair[1], carry @ pair[0]

    return lax.scan(step, x, (w, jnp.arange(2.0)), reverse=True, unroll=2)[1]


def on_platform(w, x):
    return lax.platform_dependent(x, tpu=lambda x: 0 * x, default=lambda x: x @ w[1])


# Each takes `w[2, 16, 16]` and `x[4, 16]`, and has one product.
DIFFERENTIABLE = {
    "jit": lambda w, x: x @ jax.jit(lambda w: w[1].T)(w),
    "scan": scanned,
    "carried": lambda w, x: lax.scan(lambda c, _: ((c[0], x @ c[0][0]), None), (w, x), length=2)[0][
        1
    ],
    "cond": lambda w, x: lax.switch(1 + (x[0, 0] > 9), [jnp.sin, lambda x: x @ w[1], jnp.cos], x),
    "platform": on_platform,
    "checkpoint": lambda w, x: jax.checkpoint(jnp.dot)(x, checkpoint_name(w[0], "w")),
    "custom_vjp": lambda w, x: tripled_backward(x, w[0]),
    "custom_jvp": lambda w, x: lax.map(functools.partial(doubled_tangent, x), w),
}


def looped(w, x):
    def step(carry):
        index, total, w = carry
        return index + 1, total + x @ w[index], w

    return lax.while_loop(lambda carry: carry[0] < 2, jax.checkpoint(step), (0, x, w))[1]


def everywhere(w, x):
    return {name: fn(w, x) for name, fn in DIFFERENTIABLE.items()}


def with_gradient(fn, argnum):
    """Each construct's result, and the gradient of its sum."""

    def run(*args):
        results, backward = jax.vjp(
            lambda y: fn(*args[:argnum], y, *args[argnum + 1 :]), args[argnum]
        )
        return results, backward(jax.tree.map(jnp.ones_like, results))

    return jax.jit(run)


@pytest.mark.parametrize("fn", [*DIFFERENTIABLE.values(), looped], ids=[*DIFFERENTIABLE, "while"])
def test_the_product_inside_is_replaced(fn):
    x, frozen = spec(4, 16, dtype=jnp.float32), packed((2, 16, 16), group_size=16)[0]
    for w in spec(2, 16, 16, dtype=jnp.float32), frozen:
        args = lt.convert(fn, where=everything), w, x
        assert replaced(*args) and not notes(*args)


@pytest.mark.parametrize("argnum", [0, 1])
def test_values_and_derivative_rules_are_kept(argnum):
    args, converted = (
        (integers(2, 16, 16), integers(4, 16)),
        lt.convert(everywhere, where=everything),
    )
    assert_same(with_gradient(converted, argnum)(*args), with_gradient(everywhere, argnum)(*args))


def test_a_frozen_weight_goes_through_them_all():
    (frozen, values), x = packed((2, 16, 16), group_size=16), integers(4, 16)
    w = jnp.asarray(values, jnp.bfloat16)
    assert_same(
        with_gradient(lt.convert(everywhere), 1)(frozen, x), with_gradient(everywhere, 1)(w, x)
    )
    assert_same(lt.convert(looped)(frozen, x), looped(w, x))


@pytest.mark.parametrize("rule", [tripled_backward, doubled_tangent])
def test_only_the_forward_half_of_a_derivative_rule_is_converted(rule):
    converted = lt.convert(jax.jit(lambda w, x: rule(x, w).sum()), "fp8_row")
    args = jax.value_and_grad(converted, (0, 1)), spec(512, 512), spec(64, 512)
    assert [x.dtypes[0] for x in replaced(*args)] == ["float8_e4m3fn"]
    assert notes(*args) == ["left alone: it is in the function's own derivative rule"] * 2


def test_it_works_under_vmap_and_forward_mode_and_around_grad():
    def transformed(wrap):
        fn = wrap(lambda w, x: doubled_tangent(x, w) ** 2)
        inner = wrap(jax.grad(lambda w, x: (jax.checkpoint(jnp.dot)(x, w) ** 2).sum(), 1))
        w, x = jnp.asarray(integers(2, 4, 4)), jnp.asarray(integers(2, 3, 4))
        return jax.vmap(fn)(w, x), jax.jvp(fn, (w[0], x[0]), (w[1], x[1])), inner(w[0], x[0])

    convert = functools.partial(lt.convert, where=everything)
    assert_same(*(jax.jit(functools.partial(transformed, x))() for x in (convert, lambda fn: fn)))


@contextlib.contextmanager
def option(name):
    if name not in jax.config.values:
        pytest.skip(f"this JAX has no {name}")
    before = jax.config.values[name]
    jax.config.update(name, True)
    try:
        yield
    finally:
        jax.config.update(name, before)


def with_own_vjp(**options):
    product = jax.custom_vjp(lambda w, x: x @ w)
    product.defvjp(
        lambda w, x: (x @ w, (w, x)),
        lambda r, g: (jnp.einsum("...k,...n->kn", r[1], g), 3 * g @ r[0].T),
        **options,
    )
    return product


def with_own_jvp():
    product = jax.custom_jvp(lambda w, x: x @ w)
    product.defjvp(lambda p, t: (p[1] @ p[0], 2 * t[1] @ p[0] + p[1] @ t[0]))
    return product


def named_and_checkpointed():
    return jax.checkpoint(lambda w, x: x @ checkpoint_name(w, "w"))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("jax_remat3", named_and_checkpointed),
        ("jax_custom_vjp3", with_own_vjp),
        ("jax_custom_vjp3", functools.partial(with_own_vjp, optimize_remat=True)),
        ("jax_custom_vjp3", lambda: jax.vmap(with_own_vjp(), (None, 0))),
        ("jax_custom_vjp3", lambda: jax.checkpoint(with_own_vjp())),
        ("jax_custom_jvp3", with_own_jvp),
    ],
)
def test_the_next_forms_of_these_constructs_are_entered_too(name, make):
    w, x = integers(16, 16), integers(4, 16)
    with option(name):
        fn = make()
        converted = lt.convert(fn, where=everything)
        assert len(replaced(converted, w, x)) == 1 and not notes(converted, w, x)
        assert replaced(lambda *args: jax.vjp(converted, *args)[0], w, x)
        assert_same(with_gradient(converted, 1)(w, x), with_gradient(fn, 1)(w, x))


def with_own_vmap(w, x):
    product = jax.custom_batching.custom_vmap(jnp.matmul)
    product.def_vmap(lambda size, mapped, x, w: (x @ w, True))
    return product(x, w)


@pytest.mark.parametrize(
    "fn",
    [with_own_vmap, lax.composite(lambda w, x: x @ w, "test.layer")],
    ids=["vmap", "composite"],
)
def test_any_other_primitive_that_calls_a_program_is_entered(fn):
    converted, args = lt.convert(fn, where=everything), (integers(16, 16), integers(4, 16))
    assert len(replaced(converted, *args)) == 1 and not notes(converted, *args)
    assert_same(converted(*args), jax.jit(fn)(*args))


@pytest.mark.parametrize("optimize_remat", [False, True])
def test_a_rule_has_one_value_with_and_without_grad(optimize_remat):
    product, w, x = with_own_vjp(optimize_remat=optimize_remat), normal(512, 512), normal(8, 512)
    converted = lt.convert(jax.checkpoint(product), "fp8_row")
    for value in converted(w, x), with_gradient(converted, 1)(w, x)[0]:
        np.testing.assert_allclose(value, lt.linear(x, w, recipe="fp8_row"), atol=1e-3)


def test_a_custom_vjp_can_be_mapped_and_then_differentiated():
    def mapped(fn):
        return with_gradient(jax.vmap(fn, (None, 0)), 0)(integers(8, 8), integers(2, 4, 8))

    assert_same(mapped(lt.convert(with_own_vjp(), where=everything)), mapped(with_own_vjp()))


def test_a_custom_vjp_can_write_to_a_reference():
    def backward(saved, cotangent):
        w, total = saved
        total[...] += cotangent.sum()
        return None, cotangent @ w.T, None

    product = jax.custom_vjp(lambda w, x, total: x @ w)
    product.defvjp(lambda w, x, total: (x @ w, (w, total)), backward)
    w, x, total = integers(8, 8), integers(4, 8), jax.new_ref(jnp.zeros(()))
    converted = lt.convert(product, where=everything)
    found = jax.grad(lambda x: converted(w, x, total).sum())(x)
    np.testing.assert_array_equal(found, np.ones((4, 8)) @ w.T)
    assert total[...] == 32


def test_a_checkpoint_keeps_its_policy():
    def count(policy):
        layer = jax.checkpoint(lambda w, x: jnp.sin(x @ w).sum(), policy=policy)
        step = jax.value_and_grad(lt.convert(layer, where=everything))
        return len(replaced(step, spec(8, 8), spec(4, 8)))

    assert (count(None), count(jax.checkpoint_policies.dots_saveable)) == (3, 2)


def test_effects_and_references_are_kept():
    seen, total = [], jax.new_ref(jnp.zeros(()))

    def fn(w, x, total):
        def step(x, w):
            jax.debug.callback(lambda y: seen.append(float(y)), x.sum(), ordered=True)
            total[...] += 1
            return x @ w, None

        return lax.scan(step, x, w)[0]

    w, x = integers(2, 4, 4), integers(3, 4)
    lt.convert(fn, where=everything)(w, x, total)
    jax.effects_barrier()
    assert seen == [x.sum(), (x @ w[0]).sum()] and total[...] == 2


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint])
def test_layers_share_a_trace_only_if_they_are_converted_alike(wrap):
    layer = wrap(lambda x, w: jnp.tanh(x @ w))

    def fn(weights, x):
        return functools.reduce(layer, weights, x)

    converted = lt.convert(fn, "fp8_row", where=lambda product: product.weight != "[0][1]")
    args = [spec(8, 8)] * 4, spec(4, 8)
    bodies = [id(eqn.params["jaxpr"]) for eqn in jax.make_jaxpr(converted)(*args).eqns]
    assert bodies[0] == bodies[2] == bodies[3] != bodies[1]
    assert len(replaced(converted, *args)) == 3


def test_a_construct_that_cannot_be_entered_is_reported():
    def fn(w, x):
        return lax.custom_linear_solve(lambda y: y @ w, x, lambda _, y: y @ w.T) @ w

    args = lt.convert(fn, where=everything), integers(4, 4), integers(2, 4)
    assert notes(*args) == ["left alone: it is inside a construct that convert cannot enter"]
    assert_same(args[0](*args[1:]), fn(*args[1:]))


def sharded_model(kind, mesh):
    def automatic(params, x):
        w = lax.with_sharding_constraint(params["up"], NamedSharding(mesh, P(None, "model")))
        down = jax.jit(
            functools.partial(jnp.einsum, "tnh,nhd->td"),
            out_shardings=NamedSharding(mesh, P("data")),
        )
        return down(jnp.einsum("td,dnh->tnh", x, w), params["down"])

    def explicit(params, x):
        hidden = jnp.einsum("td,dnh->tnh", x, params["up"])
        dimensions = ((0, 1), (1, 2)), ((), ())
        return lax.dot_general(params["down"], hidden, dimensions, out_sharding=P(None, "data")).T

    @jax.shard_map(mesh=mesh, in_specs=(SPECS, P("data")), out_specs=P("data"))
    def manual(params, x):
        hidden = jnp.einsum("td,dnh->tnh", x, params["up"])
        return lax.psum(jnp.einsum("tnh,nhd->td", hidden, params["down"]), "model")

    return {"automatic": automatic, "explicit": explicit, "manual": manual}[kind]


SPECS = {"up": P(None, "model"), "down": P("model")}


@pytest.mark.parametrize("kind", ["automatic", "explicit", "manual"])
def test_on_a_mesh_values_and_shardings_are_kept(kind):
    types = (AxisType.Explicit if kind == "explicit" else AxisType.Auto,) * 2
    mesh = jax.make_mesh((2, 2), ("data", "model"), types, devices=jax.devices("cpu")[:4])
    fn = sharded_model(kind, mesh)
    # Each group spans -8 to 7, so that int4 holds it exactly.
    params = {"up": integers(16, 2, 128), "down": integers(2, 128, 16)}
    params["up"][:2], params["down"][:, :2] = np.array([-8, 7])[:, None, None], [[-8], [7]]
    with jax.set_mesh(mesh):
        params, x = jax.device_put((params, integers(4, 16)), (SPECS, P("data")))
        want = with_gradient(fn, 0)(params, x)
        found = with_gradient(lt.convert(fn, where=everything), 0)(params, x)
        stored = lt.quantize_weights(fn, params, x, format="int4")
        served = lt.convert(fn)(stored, x)
        assert not notes(lt.convert(fn), stored, x)
    assert_same((found, served), (want, want[0]))
    for y, z in zip(
        jax.tree.leaves((found, served)), jax.tree.leaves((want, want[0])), strict=True
    ):
        assert y.sharding.is_equivalent_to(z.sharding, y.ndim)
    for leaf in jax.tree.leaves(stored):
        assert leaf.addressable_shards[0].data.size == leaf.size // 2


def test_a_weight_that_is_gathered_for_a_later_reduction_stays_one():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:2])

    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    def fn(w, x):
        return x @ lax.all_gather(w, "data", tiled=True, to="reduced")

    with jax.set_mesh(mesh):
        w, x = jax.device_put((integers(32, 8), integers(4, 32)), P("data"))
        converted = lt.convert(fn, where=everything)
        assert len(replaced(converted, w, x)) == 1
        assert_same(with_gradient(converted, 0)(w, x), with_gradient(fn, 0)(w, x))


def test_a_constraint_that_would_cut_groups_is_reported():
    mesh = jax.make_mesh((2,), ("model",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])
    converted = lt.convert(lambda w, x: x @ lax.with_sharding_constraint(w, P("model")))
    (w, values), x = packed((48, 8), group_size=16), integers(4, 48)
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(converted(w, x), x @ values)
        assert any("drops the constraint" in y.reason for y in lt.explain(converted, w, x))


@pytest.mark.parametrize("transfer", ["all_gather", "device_put"])
def test_a_weight_stays_one_when_it_is_transferred(transfer):
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu")[:2])

    @jax.shard_map(mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    def gathered(w, x):
        return x @ lax.all_gather(w, "data", tiled=True)

    def placed(w, x):
        return jnp.matmul(*jax.device_put((x, w), NamedSharding(mesh, P())))

    fn = gathered if transfer == "all_gather" else placed
    converted, x = lt.convert(fn, where=everything), integers(4, 32)
    frozen, w = quantized((32, 8))
    w = w.astype(np.float32)
    with jax.set_mesh(mesh):
        assert len(replaced(converted, w, x)) == 1
        assert_same(with_gradient(converted, 0)(w, x), with_gradient(fn, 0)(w, x))
        np.testing.assert_array_equal(converted(frozen, x), x @ w)
        with pytest.warns(UserWarning, match="transferred"):
            assert lt.quantize_weights(fn, w, x, format="int8") is w
