"""Frozen weights that a3af96e stored, with that release's defaults, must keep opening.

`tests/fixtures/release_a3af96e/make.py` shows what each file holds.
"""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import core, nnx, serialization

import jax_ltgemm as lt
from jax_ltgemm import linen as lt_linen
from jax_ltgemm import nnx as lt_nnx
from tests.fixtures.release_a3af96e import models
from tests.fixtures.release_a3af96e.models import KERNELS, LinenModel, NnxModel, X, plain

ocp = pytest.importorskip("orbax.checkpoint")

FOLDER = Path(models.__file__).parent
FORMATS = "int4", "int8", "fp8_row"
STEP = r"where=lambda path, _: True"
TRACED_STEP = "where=lambda product: True"
each_library = pytest.mark.parametrize("library", ["orbax", "msgpack", "pickle"])


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    """The stored outputs come from the CPU. A GPU rounds differently."""
    # With no target, Orbax looks among these for the device that saved a checkpoint.
    monkeypatch.setattr(jax, "local_devices", functools.partial(jax.local_devices, backend="cpu"))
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


@functools.cache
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


@pytest.mark.parametrize("format", FORMATS)
def test_a_pickled_state_restores_whole_into_the_new_nnx_model(format):
    model = nnx.clone(nnx_target()[format])
    nnx.update(model, nnx.state(restore("nnx", "pickle")[format]))
    assert_as_released(model(X), f"nnx_{format}")


def abstract(target):
    return target


def in_numpy(target):
    return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), target)


def on_device(target):
    return jax.device_put(in_numpy(target))


def frozen_dict(target):
    return core.freeze(target)


@pytest.mark.parametrize("kind", [abstract, in_numpy, on_device, frozen_dict])
def test_flax_serialization_names_the_steps(kind):
    states = {x: nnx.to_pure_dict(nnx.state(model)) for x, model in nnx_target().items()}
    for name, target, message in [
        ("traced", traced_target(), f"lm_head.*{TRACED_STEP}"),
        ("linen", linen_target(), f"{STEP}.*keep_metadata=False"),
        ("linen", linen_target(keep_metadata=False), f"lm_head/kernel.*{STEP}"),
        ("linen", linen_target(where=everything), "up/kernel.*keep_metadata=False"),
        ("nnx", states, f"lm_head/kernel.*{STEP}"),
    ]:
        with pytest.raises(ValueError, match=message):
            restore(name, "msgpack", kind(target))


def test_the_traced_step_is_named_without_our_flax_modules():
    program = f"""
from flax import serialization
import jax_ltgemm as lt
from tests.fixtures.release_a3af96e.models import KERNELS, X, jax, plain
target = jax.eval_shape(lambda w: lt.quantize_weights(plain, w, X, format="int4"), KERNELS)
serialization.from_bytes(dict(int4=target), open({str(FOLDER / "traced.msgpack")!r}, "rb").read())
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    options = {"cwd": FOLDER.parents[2], "env": environment, "capture_output": True, "text": True}
    assert TRACED_STEP in subprocess.run([sys.executable, "-c", program], **options).stderr


def test_flax_serialization_looks_into_lists_and_boxes():
    frozen = traced_target(where=everything)["int8"]["up"]
    old = serialization.to_bytes([nn.Partitioned(in_numpy(frozen), (None, None))])
    with pytest.raises(ValueError, match=f"/0 should be an array.*{TRACED_STEP}"):
        serialization.from_bytes([nn.Partitioned(KERNELS["up"], (None, None))], old)
    with pytest.raises(ValueError, match=r"quantised weight at \./0.*`where` that leaves"):
        serialization.from_bytes((frozen,), serialization.to_bytes([KERNELS["up"]]))


def without_target(name, library):
    if library == "msgpack":
        return restore(name, library)
    with ocp.StandardCheckpointer() as checkpointer:
        return jax.device_get(checkpointer.restore(FOLDER / f"{name}.orbax"))


@pytest.mark.parametrize("library", ["orbax", "msgpack"])
@pytest.mark.parametrize("format", FORMATS[:2])
def test_the_first_use_names_the_step_if_there_was_no_target(library, format):
    kernels = without_target("traced", library)[format]
    model = nnx.Dict(lm_head=nnx.Param(kernels["lm_head"]))
    for use in (
        lambda: lt.convert(plain)(kernels, X),
        lambda: lt.convert(lambda x, kernels: plain(kernels, x))(X, kernels=kernels),
        lambda: lt.convert(lambda model, x: x @ model.lm_head[...])(model, X),
        lambda: lt.quantize_weights(plain, kernels, X, format=format),
    ):
        with pytest.raises(ValueError, match=TRACED_STEP):
            use()

    variables = without_target("linen", library)[format]
    head = {"params": variables["params"]["lm_head"]}
    model = nnx.clone(nnx_target()[format])
    nnx.update(model, without_target("nnx", library)[format])
    uses = [
        lambda: lt_linen.substitute()(LinenModel().apply)(variables, X),
        lambda: lt_linen.substitute(where=lambda *_: False)(nn.Dense(24, False).apply)(head, X),
        lambda: lt_linen.Dense(24, False).apply(head, X),
        lambda: model(X),
    ]
    if (library, format) != ("orbax", "int8"):  # Only a layer knows what `data` and `scale` are.
        uses.append(lambda: lt_linen.quantize_weights(variables, format))
        uses.append(lambda: lt.convert(LinenModel().apply)(variables, X))
    for use in uses:
        with pytest.raises(ValueError, match=STEP):
            use()


def restore_in_part(name, target):
    """What Orbax's own error suggests."""
    args = ocp.args.PyTreeRestore(target, partial_restore=True)
    return ocp.PyTreeCheckpointer().restore(FOLDER / f"{name}.orbax", args)


def test_orbax_refuses_the_new_targets_and_names_the_layer():
    for name, target, layer in [
        ("traced", traced_target(), "lm_head"),
        ("linen", linen_target(keep_metadata=False), "lm_head"),
        ("linen", linen_target(where=everything), r"up\W+kernel"),
        ("nnx", {x: nnx.state(model) for x, model in nnx_target().items()}, "lm_head"),
    ]:
        with pytest.raises(ValueError, match=layer):
            restore(name, "orbax", target)
        with pytest.raises(TypeError, match=f"{layer}|lora_|router"):
            restore_in_part(name, target)


def test_watching_restores_leaves_other_uses_of_flax_serialization_alone():
    class Scaled(nn.Module):
        like: jax.ShapeDtypeStruct
        factors: np.ndarray

        def __call__(self, x):
            return x.astype(self.like.dtype) * self.factors[1]

    linen_target()
    model = nn.jit(Scaled)(jax.ShapeDtypeStruct((), np.float32), np.arange(2.0))
    np.testing.assert_array_equal(model.apply({}, X), X)
    state = {"batch": {"data": X, "scale": X}}
    assert serialization.from_state_dict({"batch": X}, state)["batch"] is state["batch"]
