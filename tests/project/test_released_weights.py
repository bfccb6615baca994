"""Frozen weights that a3af96e stored, with that release's defaults, must keep opening.

`tests/fixtures/release_a3af96e/make.py` shows what each file holds.
"""

import functools
import pickle
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx, serialization

import jax_ltgemm as lt
from jax_ltgemm import linen as lt_linen
from jax_ltgemm import nnx as lt_nnx
from tests.fixtures.release_a3af96e import models
from tests.fixtures.release_a3af96e.models import KERNELS, LinenModel, NnxModel, X, plain

ocp = pytest.importorskip("orbax.checkpoint")

FOLDER = Path(models.__file__).parent
FORMATS = "int4", "int8", "fp8_row"
STEP = r"where=lambda path, _: True"
each_library = pytest.mark.parametrize("library", ["orbax", "msgpack", "pickle"])


@pytest.fixture(autouse=True)
def on_the_cpu():
    """The stored outputs come from the CPU. A GPU rounds differently."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def everything(*_):
    return True


def restore(name, library, target=None):
    path = FOLDER / f"{name}.{library}"
    if library == "pickle":
        return pickle.loads(path.read_bytes())
    if library == "msgpack":
        return serialization.from_bytes(target, path.read_bytes())
    sharding = jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])
    target = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), target
    )
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(path, target)


def assert_as_released(found, name):
    with np.load(FOLDER / "outputs.npz") as outputs:
        np.testing.assert_allclose(found, outputs[name], rtol=0, atol=1e-5)


def traced_target(**options):
    def quantize(kernels):
        quantize = functools.partial(lt.quantize_weights, plain, kernels, X, **options)
        return {format: quantize(format=format) for format in FORMATS[:2]}

    return jax.eval_shape(quantize, KERNELS)


@functools.cache
def linen_target(**options):
    def quantize():
        variables = LinenModel().init(jax.random.key(0), X)
        return {x: lt_linen.quantize_weights(variables, x, **options) for x in FORMATS}

    return jax.eval_shape(quantize)


@functools.cache
def nnx_target(**options):
    return nnx.eval_shape(
        lambda: {x: lt_nnx.quantize_weights(NnxModel(), x, **options) for x in FORMATS}
    )


def restore_nnx(library, targets):
    if library == "pickle":
        return restore("nnx", library)
    states = {format: nnx.state(model) for format, model in targets.items()}
    if library == "msgpack":
        states = {format: nnx.to_pure_dict(state) for format, state in states.items()}
    targets = nnx.clone(targets)
    for format, state in restore("nnx", library, states).items():
        nnx.update(targets[format], state)
    return targets


def as_zeros(target):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), target)


@each_library
def test_packed_weights(library):
    from tests.fixtures.release_a3af96e.make import make_packed  # It needs Orbax.

    weights = restore("packed", library, jax.eval_shape(make_packed))
    assert len(weights) == 6
    for kind, weight in weights.items():
        assert_as_released(weight.dequantize(), f"packed_{kind}")


converted = jax.jit(lt.convert(plain))


@each_library
def test_where_restores_the_leaves_of_the_traced_quantize_weights(library):
    restored = restore("traced", library, traced_target(where=everything))
    for format in FORMATS[:2]:
        assert_as_released(converted(restored[format], X), f"traced_{format}")


apply_linen = jax.jit(LinenModel().apply)


@each_library
@pytest.mark.filterwarnings("ignore:Most of the model's weights")
def test_where_and_keep_metadata_restore_linen_parameters(library):
    restored = restore("linen", library, linen_target(where=everything, keep_metadata=False))
    for format in FORMATS:
        with lt_linen.substitute(format if format == "fp8_row" else None, einsum=False):
            assert_as_released(apply_linen(restored[format], X), f"linen_{format}")


@each_library
def test_where_restores_an_nnx_model(library):
    restored = restore_nnx(library, nnx_target(where=everything))
    for format in FORMATS:
        assert_as_released(restored[format](X), f"nnx_{format}")


def test_flax_serialization_names_the_steps():
    with pytest.raises(ValueError, match=f"lm_head/kernel.*{STEP}"):
        restore("linen", "msgpack", linen_target(keep_metadata=False))
    with pytest.raises(ValueError, match=r"up/kernel.*keep_metadata=False"):
        restore("linen", "msgpack", linen_target(where=everything))
    with pytest.raises(ValueError, match=STEP):
        restore("linen", "msgpack", linen_target())
    with pytest.raises(ValueError, match=f"lm_head/kernel.*{STEP}"):
        restore_nnx("msgpack", nnx_target())


@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_names_the_step_if_the_target_held_arrays(format):
    variables = restore("linen", "msgpack", as_zeros(linen_target(keep_metadata=False)))[format]
    head = {"params": variables["params"]["lm_head"]}
    for use in (
        lambda: lt_linen.substitute()(LinenModel().apply)(variables, X),
        lambda: lt_linen.substitute(where=lambda *_: False)(nn.Dense(24, False).apply)(head, X),
        lambda: lt_linen.Dense(24, False).apply(head, X),
        lambda: lt_linen.quantize_weights(variables, format),
    ):
        with pytest.raises(ValueError, match=STEP):
            use()

    model = nnx.clone(nnx_target()[format])
    target = {x: as_zeros(nnx.to_pure_dict(nnx.state(m))) for x, m in nnx_target().items()}
    nnx.update(model, restore("nnx", "msgpack", target)[format])
    with pytest.raises(ValueError, match=STEP):
        model(X)


def test_orbax_refuses_the_new_targets_and_names_the_layer():
    with pytest.raises(ValueError, match="lm_head"):
        restore("linen", "orbax", linen_target(keep_metadata=False))
    with pytest.raises(ValueError, match=r"up\.kernel"):
        restore("linen", "orbax", linen_target(where=everything))
    with pytest.raises(ValueError, match="lm_head"):
        restore_nnx("orbax", nnx_target())


@pytest.mark.parametrize("box", [nn.Partitioned, nn.LogicallyPartitioned])
def test_boxes_are_still_stored_as_flax_stores_them(box):
    boxed = box(X, ("rows", None))
    assert serialization.to_bytes(boxed) == serialization.to_bytes({"value": X})
    restored = serialization.from_bytes(
        jax.eval_shape(lambda: boxed), serialization.to_bytes(boxed)
    )
    assert type(restored) is box and restored.names == boxed.names
    np.testing.assert_array_equal(restored.value, X)
