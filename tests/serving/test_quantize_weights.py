"""Flax's `quantize_weights`: the integer formats, `axes` and `keep_metadata`."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx, serialization, struct
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jax_ltgemm as lt
from jax_ltgemm import equinox as lt_equinox
from jax_ltgemm import linen as lt_linen
from jax_ltgemm import nnx as lt_nnx
from tests.support.flax_models import KEY, Model, assert_same, from_numpy, keyed, make
from tests.support.lowered import spec
from tests.support.oracle import F32, I8, normal, wide

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

each_format = pytest.mark.parametrize("format", ["int4", "int8"])
X, W, BIAS = normal((4, 200)), normal((200, 2, 8), seed=1), normal((2, 8), seed=2)
GENERAL = Model(lambda x: nn.DenseGeneral((2, 8), precision="highest")(x))


def in_linen(format):
    """A served model's function, state and kernel."""
    variables = {"params": {"DenseGeneral_0": {"kernel": W, "bias": BIAS}}}
    served = lt_linen.quantize_weights(variables, format)
    apply = lt_linen.substitute()(GENERAL.apply)
    return apply, served, served["params"]["DenseGeneral_0"]["kernel"]


def in_nnx(format):
    layer = make(nnx.LinearGeneral, 200, (2, 8))
    layer.kernel, layer.bias = nnx.Param(jax.numpy.asarray(W)), nnx.Param(jax.numpy.asarray(BIAS))
    # It has a recipe, which an integer format must replace.
    served = lt_nnx.quantize_weights(lt_nnx.convert(layer, "fp8_row"), format)
    graph, state = nnx.split(served)
    apply = lambda state, x: nnx.merge(graph, state)(x)  # noqa: E731
    return apply, nnx.to_pure_dict(state), served.kernel.get_value()


each_framework = pytest.mark.parametrize("serve", [in_linen, in_nnx])


@each_format
def test_a_model_runs_on_integer_kernels(way, format):
    matrix = W.reshape(200, 16)
    for serve in (in_linen, in_nnx):
        apply, state, kernel = serve(format)
        if format == "int4":
            assert_same(kernel, lt.pack(matrix), tolerance=0)
        else:
            assert kernel.transposed and (kernel.data.shape, kernel.data.dtype) == ((16, 200), I8)
            np.testing.assert_allclose(kernel.scale, abs(matrix).max(0)[:, None] / 127, 1e-6)
            assert (abs(kernel.dequantize() - matrix) <= 0.501 * kernel.scale.T).all()
        want = (wide(X) @ wide(kernel.dequantize())).reshape(4, 2, 8) + BIAS[None]
        assert_same(jax.jit(apply)(state, X), want.astype(F32))


@each_format
@each_framework
def test_a_checkpoint_round_trips(format, serve, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    apply, state, _ = serve(format)
    target, apply = jax.eval_shape(lambda: serve(format)[1]), jax.jit(apply)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "model", state)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "model", target)
    for loaded in (from_orbax, serialization.from_bytes(target, serialization.to_bytes(state))):
        assert_same((loaded, apply(loaded, X)), (state, apply(state, X)), tolerance=0)


@each_format
def test_a_quantised_kernel_is_kept_only_in_its_own_format(format):
    _, served, _ = in_linen(format)
    assert_same(lt_linen.quantize_weights(served, format), served, tolerance=0)
    for other in {"int4", "int8", "fp8_row"} - {format}:
        with pytest.raises(ValueError, match="already quantised"):
            lt_linen.quantize_weights(served, other)


def test_an_unknown_format_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'int2'.*fp8_row.*int4"):
        lt_linen.quantize_weights({"kernel": W}, "int2")


def attention(box=nn.with_partitioning):
    def layer(name, features, axis, names):
        init = box(keyed, names)
        return nn.DenseGeneral(features, axis, (), False, kernel_init=init, name=name)

    def body(x):
        x = layer("q_proj", (4, 64), -1, (None, "heads", None))(x)
        return layer("o_proj", 200, (-2, -1), ("heads", None, None))(x)

    return Model(body)


def by_name(path, kernel):
    return {"q_proj": -3, "o_proj": (1, 0)}.get(path[-1])


def quantize(variables, format, **options):
    return lt_linen.quantize_weights(variables, format, axes=by_name, **options)


def kernel_shapes(params):
    return {name: layer["kernel"].shape for name, layer in nn.unbox(params).items()}


def test_a_guessed_stack_warns_and_axes_settle_it():
    params = jax.eval_shape(attention().init, KEY, X)["params"]
    guess = functools.partial(lt_linen.quantize_weights, recipe="fp8_row")
    with pytest.warns(UserWarning, match=r"2 of the kernels are stacks.*o_proj.*`axes`"):
        guessed = jax.eval_shape(guess, params)
    assert kernel_shapes(guessed) == {"q_proj": (200, 4, 64), "o_proj": (4, 64, 200)}

    params |= {"Dense_0": {"kernel": spec((3, 8, 16), F32)}}
    told = jax.eval_shape(functools.partial(guess, axes=by_name), params)
    assert kernel_shapes(told) == {
        "q_proj": (200, 256),
        "o_proj": (256, 200),
        "Dense_0": (3, 8, 16),
    }


@pytest.mark.parametrize("axes", [2, (0, 2), (0, 0), (), 3, 0.0, "k"], ids=repr)
def test_impossible_axes_are_refused(axes):
    with pytest.raises(ValueError, match=r"axes gave .* \('q',\), of shape \(200, 2, 8\)"):
        lt_linen.quantize_weights({"q": {"kernel": W}}, "int8", axes=lambda *_: axes)


@pytest.mark.parametrize(
    ("format", "q_proj", "o_proj"),
    [
        ("int8", [P("heads", None)] * 2, [P(None, "heads"), P(None, None)]),
        ("int4", [P(None, "heads")] * 3, [P("heads", None), P(None, None), P(None, None)]),
    ],
)
def test_kept_metadata_shards_the_stored_arrays(format, q_proj, o_proj):
    model = attention()
    variables = jax.jit(model.init)(KEY, X)
    boxed = jax.jit(functools.partial(quantize, format=format))(variables)
    plain = jax.jit(functools.partial(quantize, format=format, keep_metadata=False))(variables)
    assert_same(nn.unbox(boxed), plain, tolerance=0)
    specs = nn.get_partition_spec(boxed)["params"]
    assert [jax.tree.leaves(specs[name]) for name in ("q_proj", "o_proj")] == [q_proj, o_proj]
    loaded = serialization.from_bytes(boxed, serialization.to_bytes(boxed))

    apply = jax.jit(lt_linen.substitute()(model.apply))
    with jax.default_matmul_precision("highest"):
        want = apply(plain, X)
        mesh = Mesh(jax.devices("cpu")[:4], ("heads",), axis_types=(AxisType.Auto,))
        with jax.set_mesh(mesh):
            found = apply(jax.device_put(loaded, nn.get_sharding(loaded, mesh)), X)
    assert_same(found, want)


def test_kept_metadata_follows_a_scan_and_logical_names():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            box = functools.partial(nn.with_logical_partitioning, keyed)
            return nn.Dense(200, kernel_init=box(("in", "out")), bias_init=box(("out",)))(x), None

    lifts = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
    model = nn.scan(Layer, metadata_params={nn.PARTITION_NAME: "layers"}, **lifts)()
    served = jax.eval_shape(lambda: quantize(model.init(KEY, X, None), "int8"))
    layer = served["params"]["Dense_0"]
    assert type(layer["kernel"].data) is nn.LogicallyPartitioned
    assert layer["kernel"].data.names == ("layers", "out", "in")
    assert layer["bias"].names == ("layers", "out")
    with lt_linen.substitute():
        assert jax.eval_shape(model.apply, served, X, None)[0].shape == X.shape


class Tagged(struct.PyTreeNode, nn.meta.AxisMetadata):
    """A box that has no axis names."""

    content: jax.Array

    def unbox(self):
        return self.content

    def replace_boxed(self, value):
        return self.replace(content=value)

    def add_axis(self, index, params):
        return self

    remove_axis = add_axis


def test_only_a_quantised_kernel_loses_a_box_without_names():
    params = {"DenseGeneral_0": {"kernel": Tagged(W), "bias": Tagged(BIAS)}}
    served = lt_linen.quantize_weights({"params": params}, "int8")
    apply, want, _ = in_linen("int8")
    layer = served["params"]["DenseGeneral_0"]
    assert (type(layer["kernel"]), type(layer["bias"])) == (lt.Quantized, Tagged)
    assert_same(jax.jit(apply)(served, X), jax.jit(apply)(want, X), tolerance=0)


def test_boxes_do_not_hide_a_tie():
    mesh = Mesh(jax.devices("cpu")[:2], ("heads",), axis_types=(AxisType.Auto,))
    table = jax.device_put(W[:, 0], jax.NamedSharding(mesh, P()))
    box = functools.partial(nn.Partitioned, table, (None, "heads"))
    params = {"a": {"kernel": box()}, "embedding": box(), "b": {"kernel": W[:, 1]}}
    with jax.set_mesh(mesh):
        served = lt_linen.quantize_weights(params, "int8")
    assert served["a"]["kernel"].value is table


def heads_mesh():
    return Mesh(jax.devices("cpu")[:2], ("heads",), axis_types=(AxisType.Auto,))


def specs_of(tree):
    return [leaf.sharding.spec for leaf in jax.tree.leaves(tree)]


COLUMNS, ROWS, WHOLE = P(None, "heads"), P("heads", None), P(None, None)
# How the leaves of a kernel are sharded if its outputs are, and if its inputs are.
each_sharding = pytest.mark.parametrize(
    ("format", "by_output", "by_input"),
    [
        ("int4", [COLUMNS] * 3, [ROWS] * 3),
        ("int8", [ROWS] * 2, [COLUMNS, WHOLE]),
        ("fp8_block", [ROWS] * 2, [COLUMNS] * 2),
    ],
)


@each_sharding
def test_device_put_shards_boxed_kernels_as_the_originals(format, by_output, by_input):
    model, mesh = attention(), heads_mesh()
    variables = jax.jit(model.init)(KEY, X)
    served, apply = quantize(variables, format), jax.jit(lt_linen.substitute()(model.apply))
    sharded = lt.device_put(served, nn.get_sharding(variables, mesh))
    assert jax.tree.structure(sharded) == jax.tree.structure(served)
    assert specs_of(sharded) == by_input + by_output
    own = nn.get_sharding(served, mesh)
    assert specs_of(lt.device_put(served, own)) == specs_of(jax.device_put(served, own))
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(apply(sharded, X), apply(jax.device_get(served), X))


@each_sharding
def test_device_put_follows_nnx_metadata(format, by_output, by_input):
    def layer(inputs, outputs, axis, names):
        init = nnx.with_partitioning(from_numpy, names)
        return make(nnx.LinearGeneral, inputs, outputs, axis=axis, use_bias=False, kernel_init=init)

    with jax.default_device(jax.devices("cpu")[0]), jax.set_mesh(mesh := heads_mesh()):
        model = nnx.Sequential(
            layer(200, (4, 64), -1, (None, "heads", None)),
            layer((4, 64), 200, (-2, -1), ("heads", None, None)),
        )
        served = lt_nnx.quantize_weights(model, format)
        want = nnx.jit(lambda model: model(X))(served)
        graph, state = nnx.split(served)
        for source in (state, nnx.state(model)):
            sharded = lt.device_put(jax.device_get(state), nnx.get_named_sharding(source, mesh))
            assert specs_of(sharded) == by_output + by_input
        assert_same(jax.jit(lambda state: nnx.merge(graph, state)(X))(sharded), want)


def test_an_nnx_kernel_keeps_its_metadata_but_not_its_hooks():
    layer = make(nnx.LinearGeneral, 200, (2, 8))
    metadata = {"out_sharding": ("data", "heads", None), "tag": "mine", "eager_sharding": False}
    layer.kernel = nnx.Param(jax.numpy.asarray(W / 2), **metadata)
    layer.kernel.set_metadata(on_get_value=lambda _, w: 2 * w)  # It must act only once.
    served = lt_nnx.quantize_weights(layer, "int8")
    assert (served.kernel.out_sharding, served.kernel.tag) == (("data", "heads"), "mine")
    values = wide(served.kernel.get_value().dequantize())
    assert np.linalg.norm(values - W.reshape(200, 16)) < 0.02 * np.linalg.norm(values)


def test_an_nnx_stack_must_lie_along_the_first_axes():
    layer = make(nnx.Linear, 200, 8, use_bias=False)
    layer.kernel = nnx.Param(jax.numpy.asarray(W))
    with pytest.raises(ValueError, match=r"shape \(200, 2, 8\).*Stack along axis 0"):
        lt_nnx.quantize_weights(layer, "int8")


@pytest.mark.parametrize("format", ["int4", "fp8_row"])
def test_the_layers_take_the_leaves_of_the_traced_quantize_weights(format):
    model, recipe = attention(), None if format == "int4" else format
    variables = jax.jit(model.init)(KEY, X)
    served = lt.quantize_weights(model.apply, variables, X, format=format, where=lambda _: True)
    apply = jax.jit(lt_linen.substitute(recipe)(model.apply))
    assert_same(apply(served, X), apply(quantize(variables, format), X))
    assert_same(lt_linen.quantize_weights(served, format), served, tolerance=0)

    layer = make(nnx.LinearGeneral, 200, (2, 8))
    served = lt.quantize_weights(lambda m, x: m(x), layer, X, format=format, where=lambda _: True)
    assert_same(lt_nnx.convert(served, recipe)(X), lt_nnx.quantize_weights(layer, format)(X))

    layer = lt_equinox.Linear(200, 16, use_bias=False, key=KEY)
    served = lt.quantize_weights(
        lambda w, x: x @ w.T, layer.weight, X, format=format, where=lambda _: True
    )
    with jax.default_matmul_precision("highest"):
        found = jax.vmap(eqx.tree_at(lambda each: each.weight, layer, served))(X)
    assert_same(found, (wide(X) @ wide(served.dequantize()).T).astype(F32))
