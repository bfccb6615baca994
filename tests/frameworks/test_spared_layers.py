"""By default, the Flax functions spare output heads, routers and low-rank adapters."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, traverse_util

import jax_ltgemm as lt
from jax_ltgemm import linen as lt_linen
from jax_ltgemm import nnx as lt_nnx
from tests.support.flax_models import KEY, Model, X, make
from tests.support.lowered import spec
from tests.support.oracle import F32, wide

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# The inputs and outputs of each layer of a model. A star marks those to spare.
MODELS = {
    "heads": {
        **{f"{x}*": (64, 10) for x in ("lm_head", "logits_dense", "unembed", "classifier", "head")},
        "output": (64, 10),
        "overhead": (64, 10),
        "multi_head_attention/out": (64, 64),
        "LMHead_0/dense": (64, 64),
        "LMHead_0/decoder*": (64, 100),
        **{f"Head_0/{x}": (64, 16) for x in ("query", "key", "value")},
    },
    "wide layers": {
        "output*": (8192, 32000),
        "a/Dense_0": (2048, 16384),
        "a/Dense_1": (16384, 2048),
        "a/Dense_2*": (2048, 256000),
        "b/fused": (2048, 32768),
        "b/back": (16384, 2048),
        "c/qkv": (8192, 24576),
        "c/o": (16384, 16384),
        "mlp/w1": (4096, 16384),
    },
    "routers": {
        "a/router*": (2048, 512),
        "b/Router_0/Dense_0*": (64, 8),
        "c/gate*": (2048, 512),
        "c/shared_expert_gate*": (2048, 1),
        "c/expert/gate": (2048, 512),
        "c/expert/up": (2048, 512),
        "c/expert/down": (512, 2048),
        "d/gate_proj": (2048, 512),
        "e/gate": (64, 256),
        "MoE_0/Dense_0*": (64, 8),
    },
    "adapters": {
        "q/lora_a*": (64, 32),
        "q/loraB*": (32, 64),
        "k/lora_A/default*": (64, 4),
        "adapter/down*": (64, 16),
        "adapter/up*": (16, 64),
        "LoRADense_0/Dense_0": (64, 256),
        "LoRADense_0/Dense_1*": (64, 8),
        "LoRADense_0/Dense_2*": (8, 256),
        "lora/base": (64, 512),
        "flora": (64, 4),
    },
}
each_model = pytest.mark.parametrize("model", MODELS)


def layers_of(model):
    """Each layer's shape by path, and the paths to spare."""
    paths = {name: tuple(name.rstrip("*").split("/")) for name in MODELS[model]}
    shapes = {paths[name]: shape for name, shape in MODELS[model].items()}
    return shapes, {path for name, path in paths.items() if name.endswith("*")}


def call_all(tree, x):
    """Calls a linen layer for each shape in the tree."""
    for name, each in tree.items():
        if isinstance(each, dict):
            Model(functools.partial(call_all, each), name=name)(x)
        else:
            nn.Dense(each[1], use_bias=False, name=name)(jnp.zeros((1, each[0])))


def linen_parameters(shapes):
    kernels = {(*path, "kernel"): spec(shape, F32) for path, shape in shapes.items()}
    return {"params": traverse_util.unflatten_dict(kernels)}


def nnx_model(shapes):
    def build(tree):
        if isinstance(tree, dict):
            return nnx.Dict({name: build(each) for name, each in tree.items()})
        return make(nnx.Linear, *tree, use_bias=False, kernel_init=nnx.initializers.zeros)

    return build(traverse_util.unflatten_dict(shapes))


def linear_layers(model):
    return {path: x for path, x in nnx.iter_graph(model) if isinstance(x, nnx.Linear)}


@each_model
def test_linen_freezes_the_other_kernels(model):
    shapes, spared = layers_of(model)
    quantize = functools.partial(lt_linen.quantize_weights, recipe="int8")
    served = traverse_util.flatten_dict(jax.eval_shape(quantize, linen_parameters(shapes)))
    assert {path[1:-1] for path, w in served.items() if type(w) is not lt.Quantized} == spared


@each_model
def test_substitute_gives_its_recipe_to_the_other_layers(model):
    (shapes, spared), in_fp8 = layers_of(model), {}

    def note_types(proceed, args, kwargs, context):
        if not isinstance(context.module, nn.Dense):
            return proceed(*args, **kwargs)
        in_fp8[context.module.path] = "f8_e4m3" in str(jax.make_jaxpr(proceed)(*args))
        return None

    module = Model(functools.partial(call_all, traverse_util.unflatten_dict(shapes)))
    with lt_linen.substitute("fp8_row"), nn.intercept_methods(note_types):
        jax.eval_shape(module.apply, linen_parameters(shapes), None)
    assert in_fp8 == {path: path not in spared for path in shapes}


@each_model
def test_nnx_freezes_the_other_kernels_and_gives_them_its_recipe(model):
    shapes, spared = layers_of(model)
    served = nnx.eval_shape(lambda: lt_nnx.quantize_weights(nnx_model(shapes), "int8"))
    kernels = {path: x.kernel.get_value() for path, x in linear_layers(served).items()}
    assert {path for path, w in kernels.items() if type(w) is not lt.Quantized} == spared
    converted = linear_layers(lt_nnx.convert(nnx.eval_shape(lambda: nnx_model(shapes)), "fp8_row"))
    assert {path for path, layer in converted.items() if layer.recipe is None} == spared
    assert {type(layer) for layer in converted.values()} == {lt_nnx.Linear}


def is_exact(y, kernel):
    """Whether `y` is `X @ kernel` to far better than FP8's precision."""
    return np.allclose(y, wide(X) @ wide(kernel), rtol=0, atol=1e-4)


def test_where_and_a_frozen_kernel_bring_a_linen_head_under_the_recipe():
    model = Model(lambda x: nn.Dense(8, False, precision="highest", name="lm_head")(x))
    variables = model.init(KEY, X)
    kernel = variables["params"]["lm_head"]["kernel"]
    assert is_exact(lt_linen.substitute("fp8_row")(model.apply)(variables, X), kernel)
    picked = lt_linen.substitute("fp8_row", lambda *_: True)(model.apply)(variables, X)
    assert not is_exact(picked, kernel)
    served = lt_linen.quantize_weights(variables, "fp8_row", lambda *_: True)
    frozen = lt_linen.substitute("fp8_row")(model.apply)(served, X)
    np.testing.assert_allclose(frozen, picked, atol=1e-5)


def test_where_and_a_frozen_kernel_bring_an_nnx_head_under_the_recipe():
    model = nnx.Dict(lm_head=make(nnx.Linear, 16, 8, use_bias=False))
    kernel = model.lm_head.kernel[...]
    assert is_exact(lt_nnx.convert(model, "fp8_row").lm_head(X), kernel)
    picked = lt_nnx.convert(model, "fp8_row", lambda *_: True).lm_head(X)
    assert not is_exact(picked, kernel)
    model.lm_head.kernel = lt_nnx.quantize_weights(model.lm_head, "fp8_row").kernel
    np.testing.assert_allclose(lt_nnx.convert(model, "fp8_row").lm_head(X), picked, atol=1e-5)


@pytest.mark.parametrize(("outputs", "in_fp8"), [(16384, False), (8, True)])
def test_an_einsum_may_be_a_head(outputs, in_fp8):
    subscripts, shape = "...d,vd->...v", (outputs, 16)
    model = Model(lambda x: nn.Einsum(shape, subscripts, False)(x))
    with lt_linen.substitute("fp8_row"):
        programs = [jax.make_jaxpr(model.apply)(jax.eval_shape(model.init, KEY, X), X)]
    converted = lt_nnx.convert(nnx.Sequential(make(nnx.Einsum, subscripts, shape)), "fp8_row")
    programs.append(jax.make_jaxpr(lambda x: converted(x))(X))
    assert ["f8_e4m3" in str(program) for program in programs] == [in_fp8] * 2


def test_a_lora_linear_has_its_base_frozen_and_its_factors_spared():
    model = nnx.Dict(lora=make(nnx.LoRALinear, 16, 128, lora_rank=2))
    served = lt_nnx.quantize_weights(model, "int4").lora
    assert type(served.kernel.get_value()) is lt.Packed
    np.testing.assert_array_equal(served.lora.lora_a[...], model.lora.lora.lora_a[...])
