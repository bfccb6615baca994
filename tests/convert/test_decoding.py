"""Under `convert`, a layer with few rows is four launches, which read their weights in place."""

import functools
import re
from unittest import mock

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from jax_ltgemm._convert import policy
from tests.support.converted import everything, normal, notes, relative_error, replaced, spec
from tests.support.lowered import lower
from tests.support.other_gpus import is_hopper

pytestmark = pytest.mark.one_plain_case

BF16, F32 = jnp.bfloat16, jnp.float32
WIDTH, KEYS, HIDDEN, LAYERS = 128, 32, 160, 2
SHAPES = {"q": WIDTH, "k": KEYS, "v": KEYS, "out": WIDTH, "gate": HIDDEN, "up": HIDDEN}


@pytest.fixture(autouse=True, scope="module")
def small_weights_count():
    """Not through `monkeypatch`, which would clear JAX's caches around each emulated case."""
    with mock.patch.object(policy, "_LARGE_WEIGHT", 2**10):
        yield


def drawn(*shape, deviation=0.1, seed=0):
    return jnp.asarray(normal(*shape, deviation=deviation, seed=seed), BF16)


def mean_square(x):
    return jnp.mean(jnp.square(x.astype(F32)), -1, keepdims=True)


def times(x, gain):
    return x * lax.broadcast_to_rank(gain, x.ndim)


def rms_norm(x, gain):
    return times((x * lax.rsqrt(mean_square(x) + 0.5)).astype(x.dtype), gain)


def layer(x, w):
    normed = rms_norm(x, w["first"])
    # q is used before the weight of k is transposed.
    q = jnp.tanh(normed @ w["q"] + lax.broadcast_to_rank(w["bias"], x.ndim))
    mixed = jnp.einsum("...k,kn->...n", normed, w["k"]) * (normed @ w["v"].T.T)
    x += (q + jnp.tile(mixed, WIDTH // KEYS)) @ w["out"]
    normed = rms_norm(x, w["second"])
    return x + (jax.nn.silu(normed @ w["gate"]) * (normed @ w["up"])) @ w["down"].T


def stacks():
    shapes = {name: (WIDTH, n) for name, n in SHAPES.items()} | {"down": (WIDTH, HIDDEN)}
    matrices = {name: drawn(LAYERS, *x, seed=i) for i, (name, x) in enumerate(shapes.items())}
    vectors = enumerate(["first", "second", "bias"])
    return matrices | {name: drawn(LAYERS, WIDTH, deviation=1, seed=i) for i, name in vectors}


def item(w, index):
    return jax.tree.map(lambda stack: stack[index], w)


def scanned(w, x, layer=layer):
    return lax.scan(lambda x, w: (layer(x, w), None), x, w)[0]


MODELS = {
    "scanned": scanned,
    "checkpointed": functools.partial(scanned, layer=jax.checkpoint(jax.jit(layer))),
    "sliced": lambda w, x: functools.reduce(layer, [item(w, i) for i in range(LAYERS)], x),
    "indexed": lambda w, x: lax.fori_loop(0, LAYERS, lambda i, x: layer(x, item(w, i)), x),
    "carried": lambda w, x: lax.while_loop(
        lambda state: state[0] < 1, lambda state: (1, state[1], scanned(*state[1:])), (0, w, x)
    )[2],
}
LAUNCHES = [
    (WIDTH + 2 * KEYS, ("rms_norm", "bias")),
    (WIDTH, ("c",)),
    (HIDDEN, ("rms_norm", "b_gate", "silu")),
    (WIDTH, ("c",)),
]


def launches(fn, *args):
    records = replaced(fn, *args)
    assert {record.implementation for record in records} <= {"kernel"}
    return [(x.n, tuple(y for y in x.fused if y not in ("b_scale", "b_zero"))) for x in records]


def stored(model, format, x):
    """The weights, and the arrays that they stand for."""
    w = stacks()
    if format is None:
        return w, w
    w = lt.quantize_weights(model, w, x, format=format, where=everything)
    return w, {name: x.dequantize(BF16) if hasattr(x, "dequantize") else x for name, x in w.items()}


@pytest.mark.parametrize(
    ("model", "format"),
    [
        *((model, None) for model in MODELS),
        ("scanned", "fp8_row"),
        ("checkpointed", "int4"),
        ("sliced", "int4"),
        ("carried", "int4"),
    ],
)
def test_a_layer_is_four_launches(way, model, format):
    model, x = MODELS[model], drawn(3, 1, WIDTH, deviation=1)
    w, values = stored(model, format, x)
    converted = lt.convert(
        model, *[format] * (format == "fp8_row"), **{"where": everything} if format else {}
    )
    assert relative_error(converted(w, x), model(values, x)) < 0.02
    assert launches(converted, w, x) == LAUNCHES * (LAYERS if model is MODELS["sliced"] else 1)


@pytest.mark.parametrize("format", [None, "int4"])
def test_each_launch_gets_whole_stacks(format):
    x = drawn(1, WIDTH)
    text = lower(lt.convert(scanned), stored(scanned, format, x)[0], x).text
    calls = [line.rpartition(" : (")[2] for line in text.splitlines() if "@ltgemm_kernel" in line]
    operands = [re.findall(r"tensor<(\d+)x", call.partition("->")[0])[1:] for call in calls]
    # After `x` come the stacks, and any residual.
    assert len(calls) == 4 and [each.count("1") for each in operands] == [0, 1, 0, 1]
    assert all(set(each) <= {"1", str(LAYERS)} for each in operands)


@pytest.mark.gpu
@pytest.mark.parametrize("format", [None, "int4"])
def test_xla_copies_no_weight(format):
    x = drawn(1, WIDTH)
    w, _ = stored(scanned, format, x)
    text = jax.jit(lt.convert(scanned)).lower(w, x).compile().as_text()
    assert (
        not re.search(r"(bf16|u32)\[[\d,]*\]\S* (dynamic-slice|transpose)\(", text)
        and "rsqrt" not in text
    )


def test_fuse_false_joins_nothing():
    x = drawn(1, WIDTH)
    assert len(replaced(lt.convert(scanned, fuse=False), stored(scanned, "int4", x)[0], x)) == 7


@pytest.mark.parametrize("format", [None, "int4"])
def test_derivatives_use_the_definition(way, format):
    x = drawn(2, WIDTH, deviation=1)
    w, values = stored(scanned, format, x)

    def gradients(model, w):
        return jax.jit(
            jax.grad(lambda *args: model(*args).astype(F32).sum(), 1 if format else (0, 1))
        )(w, x)

    assert relative_error(gradients(lt.convert(scanned), w), gradients(scanned, values)) < 0.03


@pytest.mark.parametrize("argument", [0, 1])
def test_a_linear_function_transposes(argument):
    def model(w, x):
        return x @ w[0], x @ w[1]

    arguments = [drawn(2, WIDTH, KEYS), drawn(3, WIDTH)]

    def transposed(f):
        def of_one(y):
            return f(*arguments[:argument], y, *arguments[argument + 1 :])

        return jax.linear_transpose(of_one, arguments[argument])(model(*arguments))

    assert relative_error(transposed(lt.convert(model)), transposed(model)) < 0.01


@pytest.mark.parametrize(("examples", "count"), [(5, 4), (70, 0)])
def test_vmap_adds_rows_to_the_launches(way, examples, count):
    w, x = stacks(), drawn(WIDTH, examples, deviation=1)
    mapped, want = (jax.vmap(f, (None, 1)) for f in (lt.convert(scanned), scanned))
    assert relative_error(jax.jit(mapped)(w, x), want(w, x)) < 0.02
    assert launches(mapped, w, x) == LAUNCHES[:count]


def test_vmap_over_a_symbolic_batch_exports_for_a_gpu():
    mapped = jax.vmap(lt.convert(lambda w, x: x @ w[1]), (None, 0))
    x = spec(*jax.export.symbolic_shape("batch"), WIDTH)
    exported = jax.export.export(jax.jit(mapped), platforms=["cuda"])(spec(2, WIDTH, KEYS), x)
    assert exported.out_avals[0].shape == (x.shape[0], KEYS)


def test_vmap_over_models(way):
    w, x = jax.tree.map(lambda y: jnp.stack([y, -y]), stacks()), drawn(2, WIDTH, deviation=1)
    found, want = (jax.vmap(f, (0, None))(w, x) for f in (lt.convert(scanned), scanned))
    assert relative_error(found, want) < 0.02


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_on_a_mesh(on_host_devices, kind):
    types = (getattr(jax.sharding.AxisType, kind.replace("Manual", "Explicit")),)
    mesh = jax.make_mesh((2,), ("x",), types, devices=jax.devices("cpu")[:2])
    w, x, model = stacks(), drawn(4, WIDTH, deviation=1), scanned
    if kind == "Manual":
        model = jax.shard_map(scanned, mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"))
    placed = jax.device_put((w, x), (NamedSharding(mesh, P()), NamedSharding(mesh, P("x"))))
    with jax.set_mesh(mesh):
        found = jax.jit(lt.convert(model))(*placed)
        assert launches(lt.convert(model), *placed) == (LAUNCHES if kind == "Manual" else [])
    assert relative_error(found, scanned(w, x)) < 0.02


# ---- Which products are joined.


@pytest.mark.parametrize(
    "model",
    [
        lambda w, x: x @ w["float32"].astype(BF16),  # XLA reads it without a copy.
        lambda w, x: x @ w["small"],
        lambda w, x: x @ w["plain"][:, :64],
        lambda w, x: jnp.tile(x, (9, 1)) @ w["plain"],
    ],
)
def test_xla_keeps_what_it_runs_as_fast(model):
    w = {
        "float32": spec(WIDTH, WIDTH, dtype=F32),
        "small": spec(WIDTH, 4),
        "plain": spec(WIDTH, WIDTH),
    }
    converted, x = lt.convert(model), spec(2, WIDTH)
    assert not replaced(converted, w, x) and len(notes(converted, w, x)) == 1


SIBLINGS = {
    "five": (lambda w, x: [x @ each for each in w], [3, 2]),
    "one on the left": (lambda w, x: [w[0].T @ x.T, x @ w[1]], [1, 1]),
    "all on the left": (lambda w, x: [(w[i].T @ x[0]) for i in range(2)], [2]),
    "heads": (
        lambda w, x: [jnp.einsum("bd,dhk->hbk", x, y.reshape(WIDTH, 2, -1)) for y in w[:2]],
        [2],
    ),
    "a bias from a sibling": (lambda w, x: [y := x @ w[0], x @ w[1] + y[:1] * 2], [1, 1]),
    "a residual from a sibling": (lambda w, x: x @ w[0] + x @ w[1], [1, 1]),
    "unlike activations": (lambda w, x: [jax.nn.relu(x @ w[0]), x @ w[1]], [1, 1]),
    "unlike types": (lambda w, x: [jnp.dot(x, w[0], preferred_element_type=F32), x @ w[1]], [1, 1]),
}


@pytest.mark.parametrize("name", SIBLINGS)
def test_siblings(way, name):
    (model, counts), x = SIBLINGS[name], drawn(3, WIDTH, deviation=1)
    w = [drawn(WIDTH, KEYS, seed=seed) for seed in range(5)]
    found, want = lt.convert(model)(w, x), model(w, x)
    assert jax.eval_shape(lambda: found) == jax.eval_shape(lambda: want)
    assert relative_error(found, want) < 0.01
    if is_hopper():  # Only there are plain weights joined.
        assert [n // KEYS for n, _ in launches(lt.convert(model), w, x)] == counts


@pytest.mark.parametrize("format", [None, "int4"])
def test_heads_are_summed_in_the_order_of_the_weight(way, format):
    def model(w, x):
        return x.reshape(3, WIDTH) + jnp.einsum("bnh,nhd->bd", x, w)

    w = values = drawn(4, WIDTH // 4, WIDTH)
    x = drawn(3, 4, WIDTH // 4, deviation=1)
    if format:
        w = lt.quantize_weights(model, w, x, format=format, where=everything)
        values = w.dequantize(BF16)
    assert relative_error(lt.convert(model)(w, x), model(values, x)) < 0.01
    if format or is_hopper():
        assert launches(lt.convert(model), w, x) == [(WIDTH, ("c",))]


def test_an_inner_convert_leaves_frozen_weights_to_the_outer():
    x = drawn(1, WIDTH)
    twice, (w, _) = lt.convert(lt.convert(scanned)), stored(scanned, "int4", x)
    assert not notes(twice, w, x) and launches(twice, w, x) == LAUNCHES


def test_weights_of_unlike_formats_run_apart(way):
    def model(w, x):
        return x @ w[0], x @ w[1]

    x, values = drawn(3, WIDTH, deviation=1), drawn(WIDTH, KEYS)
    w = lt.pack(values), lt.pack(values, group_size=32)
    assert relative_error(lt.convert(model)(w, x), model([y.dequantize(BF16) for y in w], x)) < 0.01
    assert len(replaced(lt.convert(model), w, x)) == 2


# ---- Norms.


def in_flax(x, gain):
    return nn.RMSNorm(0.5, dtype=x.dtype).apply({"params": {"scale": gain.astype(F32)}}, x)


def in_nnx(x, gain):
    norm = nnx.RMSNorm(WIDTH, epsilon=0.5, dtype=x.dtype, param_dtype=x.dtype, rngs=nnx.Rngs(0))
    norm.scale[...] = gain
    return norm(x)


def in_equinox(x, gain):
    norm = eqx.tree_at(lambda y: y.weight, eqx.nn.RMSNorm(WIDTH, 0.5, use_bias=False), gain)
    return jax.vmap(jax.vmap(norm))(x)


def scaled(x, variance, gain):
    return times(x * lax.rsqrt(variance + 0.5), gain).astype(x.dtype)


NORMS = {
    "Llama": rms_norm,
    "Flax": in_flax,
    "NNX": in_nnx,
    "Equinox": in_equinox,
    "Gemma": lambda x, g: times(
        x * lax.rsqrt(jnp.mean(jnp.square(x), -1, keepdims=True) + 0.5), 1 + g
    ),
    "under jit": jax.jit(rms_norm),
    "a quotient": lambda x, g: times(x / jnp.sqrt((x * x).mean(-1)[..., None] + 0.5), g),
    "a reciprocal": lambda x, g: times(x, g) * (1 / jnp.sqrt(0.5 + (x**2).mean(-1, keepdims=True))),
    "powers": lambda x, g: x * (((x**2.0).sum(-1, keepdims=True) * (1 / WIDTH)) ** -0.5),
    "of a product": lambda x, g: rms_norm(x * 3, g),
    "reshaped": lambda x, g: rms_norm(x, g).reshape(-1, WIDTH),
}
NEAR_MISSES = {
    "LayerNorm": lambda x, g: nn.LayerNorm(dtype=BF16).apply(
        {"params": {"scale": g, "bias": g}}, x
    ),
    "a sum": lambda x, g: scaled(x, mean_square(x) * WIDTH, g),
    "another axis": lambda x, g: scaled(x, jnp.mean(x * x, 1, keepdims=True), g),
    "another input": lambda x, g: scaled(x, mean_square(x + 1), g),
    "exchanged rows": lambda x, g: scaled(x, mean_square(x).swapaxes(0, 1), g),
    "epsilon outside": lambda x, g: times(x / (jnp.sqrt(mean_square(x)) + 0.5), g).astype(BF16),
    "no root": lambda x, g: times(x / (mean_square(x) + 0.5), g).astype(BF16),
    "a gain for each row": lambda x, g: rms_norm(x, g) * x[..., :1],
    "a divisor": lambda x, g: rms_norm(x, g) / lax.broadcast_to_rank(3 + abs(g), 3),
    "twice the input": lambda x, g: x * scaled(x, mean_square(x), g),
    "each head": lambda x, g: rms_norm(x.reshape(2, 2, 2, -1), g[:64]).reshape(x.shape),
    "a float32 input": lambda x, g: rms_norm(x.astype(F32) * 1.1, g).astype(BF16),
}


@pytest.mark.parametrize("name", NORMS | NEAR_MISSES)
@pytest.mark.parametrize(
    "way", ["emulated", pytest.param("cublaslt", marks=pytest.mark.gpu)], indirect=True
)
def test_norms(way, name):
    def model(w, x):
        normed = (NORMS | NEAR_MISSES)[name](x, w["gain"])
        return normed @ w["w"], normed

    w = {"gain": drawn(WIDTH, deviation=1), "w": drawn(WIDTH, KEYS)}
    x = drawn(2, 2, WIDTH, deviation=1) * np.array([[[1], [2]], [[4], [0.5]]], BF16)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        assert relative_error(lt.convert(model)(w, x)[0], model(w, x)[0]) < 0.015
        if is_hopper():
            assert launches(lt.convert(model), w, x) == [(KEYS, ("rms_norm",) * (name in NORMS))]


def test_a_gain_from_within_another_launch(way):
    def model(w, x):
        gain = jax.nn.relu((x[:1] @ w[0]).astype(F32)).astype(BF16)
        return rms_norm(x, 1 + gain) @ w[1]

    w, x = drawn(2, WIDTH, WIDTH), drawn(2, WIDTH, deviation=1)
    assert relative_error(lt.convert(model)(w, x), model(w, x)) < 0.015
