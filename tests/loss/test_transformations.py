"""`linear_cross_entropy` under JAX's transformations and on meshes."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax import P

import jax_ltgemm as lt
from tests.support import meshes
from tests.support.converted import relative_error
from tests.support.loss_oracle import assert_right, both_passes, problem
from tests.support.oracle import BF16, F32, normal

pytestmark = pytest.mark.one_plain_case


def by_definition(x, w, labels, reduction="mean", chunk_size=None):
    z = jnp.dot(x, w, precision="highest", preferred_element_type=F32)
    losses = -jnp.take_along_axis(jax.nn.log_softmax(z), labels[..., None], -1)[..., 0]
    return losses.mean() if reduction == "mean" else losses


def gradient(f):
    return jax.grad(lambda *arrays: jnp.sin(f(*arrays)).sum(), (0, 1))


def tangent(f):
    return lambda x, w, y: jax.jvp(lambda x, w: f(x, w, y), (x, w), (x[::-1], w[::-1]))


def scanned(f):
    return lambda x, w, y: jax.lax.scan(lambda _, xy: (None, f(xy[0], w, xy[1])), None, (x, y))[1]


def with_a_head_each(f):
    return lambda x, w, y: jax.vmap(f)(x, jnp.stack([w, -w, w / 2]), y)


def squared_gradient(f):
    return lambda *arrays: sum(jnp.square(x.astype(F32)).sum() for x in gradient(f)(*arrays))


TRANSFORMATIONS = {
    "vmap": lambda f: gradient(jax.vmap(f, (0, None, 0))),
    "a gradient for each example": lambda f: jax.vmap(gradient(f), (0, None, 0)),
    "vmap over heads": lambda f: gradient(with_a_head_each(f)),
    "vmap over labels": lambda f: lambda x, w, y: jax.vmap(f, (None, None, 0))(x[0], w, y),
    "scan": lambda f: gradient(scanned(f)),
    "checkpoint": lambda f: gradient(jax.checkpoint(f)),
    "jvp": tangent,
    "forward over reverse": lambda f: tangent(gradient(f)),
    "reverse over reverse": lambda f: jax.grad(squared_gradient(f), (0, 1)),
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize(
    "options", [{}, {"reduction": "none"}, {"reduction": "none", "chunk_size": 8}], ids=str
)
def test_it_transforms_like_its_definition(way, transformation, options):
    arrays = problem((3, 20), 16, 72).values()
    transform = TRANSFORMATIONS[transformation]
    got = jax.jit(transform(functools.partial(lt.linear_cross_entropy, **options)))(*arrays)
    x, w, labels = arrays
    want = jax.jit(transform(functools.partial(by_definition, **options)))(
        x.astype(F32), w.astype(F32), labels
    )
    for mine, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert relative_error(mine, theirs) < 0.02


def test_it_exports_with_any_number_of_tokens():
    x, w, labels = problem((300,), dtype=F32).values()
    (tokens,) = jax.export.symbolic_shape("tokens")
    types = [jax.ShapeDtypeStruct((tokens, *y.shape[1:]), y.dtype) for y in (x, labels)]
    with jax.default_device(jax.devices("cpu")[0]):
        step = jax.jit(gradient(lt.linear_cross_entropy))
        exported = jax.export.export(step, platforms=["cpu"])(types[0], w, types[1])
        assert relative_error(exported.call(x, w, labels), step(x, w, labels)) < 1e-5


# Those of x[batch, time, width] and w[width, classes].
SHARDINGS = {
    "tokens": (P("x", "y"), P()),
    "classes": (P(), P(None, ("x", "y"))),
    "both": (P("x"), P(None, "y")),
    "FSDP": (P("x"), P("x")),
}


@meshes.both_kinds
@pytest.mark.parametrize("shardings", SHARDINGS)
def test_meshes_move_no_logits(on_host_devices, kind, shardings):
    of_x, of_w = SHARDINGS[shardings]
    arrays = problem((4, 22), 16, 320, extras=["bias"])
    arrays["labels"][1, :5], arrays["x"][2] = -100, arrays["x"][2] * 32
    mesh, specs = meshes.mesh_of(kind), (of_x, of_w, of_x, P(*of_w[1:]))
    options = {"z_loss": 1e-3} | ({"reduction": "none"} if shardings != "both" else {})
    cotangent = normal((4, 22)) if "reduction" in options else 2

    with jax.set_mesh(mesh):
        placed = dict(zip(arrays, meshes.put(mesh, arrays.values(), specs), strict=True))
        step = jax.jit(functools.partial(both_passes, cotangent=cotangent, **options))
        compiled = step.lower(placed).compile()
        assert_right(compiled(placed), arrays, cotangent, largest_logit=256, **options)
    whole_logits = ("[4,22,320]", "[88,320]")
    assert not any(shape in compiled.as_text() for shape in whole_logits)
    assert shardings == "FSDP" or not meshes.collectives(compiled)["all-gather"]


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_under_shard_map(on_host_devices, reduction):
    mesh, arrays = meshes.mesh_of(meshes.AUTO), problem((4, 22), 16, 320, BF16)

    def loss(x, w, labels):
        def of_shard(*shards):
            return jax.lax.pmean(
                lt.linear_cross_entropy(*shards, reduction=reduction, chunk_size=16).mean(), "x"
            )

        specs = {"in_specs": (P("x"), P(), P("x")), "out_specs": P()}
        return jax.shard_map(of_shard, mesh=mesh, **specs)(x, w, labels)

    assert_right(both_passes(arrays, loss=loss), arrays)
