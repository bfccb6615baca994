"""The checkpoints in `tests/fixtures/checkpoints`, and copies of them that a test can alter."""

import dataclasses
import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

FIXTURES = Path(__file__).parents[1] / "fixtures" / "checkpoints"
LAYER = "model.layers.0.mlp.down_proj"
_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F8_E4M3": "float8_e4m3fn"}
_TYPES |= {"I64": "int64", "I32": "int32", "I8": "int8", "U8": "uint8"}
_TYPES |= {"F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
# The writers of these divide by the inverse of the scale that we multiply by.
_DIVIDED = {"modelopt_fp8_row", "modelopt_fp8_block", "modelopt_mixed", "modelopt_int4"}
_DIVIDED |= {"gptqmodel_fp8_row", "gptqmodel_fp8_tensor", "gptqmodel_fp8_block"}


def writers_values(name):
    """The weight, as the library that wrote it dequantises it."""
    with np.load(FIXTURES / name / "dequantized.npz") as stored:
        return stored["values"].astype(getattr(jnp, str(stored["dtype"])))


def assert_is_writers(weight, name):
    want = writers_values(name)
    # NVFP4 has two scales, which each library rounds in its own order.
    is_exact = "nvfp4" not in name and name not in _DIVIDED
    rtol = 0 if is_exact else 2 * float(jnp.finfo(want.dtype).eps)
    found = np.asarray(weight.dequantize(want.dtype), np.float64)
    assert found.shape == want.shape and len(np.unique(found)) > 10
    np.testing.assert_allclose(found, want.astype(np.float64), rtol=rtol)


def _as_array(data, dtype, shape):
    return np.frombuffer(data, getattr(jnp, _TYPES[dtype])).reshape(shape)


def save_tensors(path, tensors):
    safetensors.numpy.save_file({k: np.asarray(x, order="C") for k, x in tensors.items()}, path)


@dataclasses.dataclass
class Checkpoint:
    """`tensors` are named by what follows the layer's name."""

    settings: dict
    tensors: dict

    @staticmethod
    def of(name):
        config = json.loads((FIXTURES / name / "config.json").read_text())
        stored = safetensors.deserialize((FIXTURES / name / "model.safetensors").read_bytes())
        tensors = {key.removeprefix(LAYER): _as_array(**x) for key, x in stored}
        return Checkpoint(config["quantization_config"], tensors)

    @property
    def weights(self):
        """The settings of compressed-tensors for the weights."""
        return self.settings["config_groups"]["group_0"]["weights"]

    def named(self, layer=LAYER):
        return {layer + suffix: x for suffix, x in self.tensors.items()}

    def save(self, folder, others=None, **config):
        config["quantization_config"] = self.settings
        (folder / "config.json").write_text(json.dumps(config))
        save_tensors(folder / "model.safetensors", self.named() | (others or {}))
        return folder
