"""Matrix products for JAX in cuBLASLt, with scales, bias and activation fused."""

import pkgutil

from jax_ltgemm._api.cross_entropy import linear_cross_entropy
from jax_ltgemm._api.dot_general import dot_general
from jax_ltgemm._api.einsum import einsum
from jax_ltgemm._api.gemm import gemm
from jax_ltgemm._api.linear import linear
from jax_ltgemm._api.mlp import gated_mlp, mlp
from jax_ltgemm._api.moe import moe
from jax_ltgemm._api.ragged_dot import ragged_dot
from jax_ltgemm._backends import devices
from jax_ltgemm._backends.ffi import FFI_TARGETS
from jax_ltgemm._convert.convert import convert
from jax_ltgemm._convert.device_put import device_put
from jax_ltgemm._convert.quantize_weights import quantize_weights
from jax_ltgemm._core.tuning import Tuning
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._inspect.explain import explain
from jax_ltgemm._inspect.profile import profile
from jax_ltgemm._quantize.pack import pack
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._quantize.quantized import Quantized, quantize
from jax_ltgemm._tuning.files import load_tuning, save_tuning

__version__ = "0.1.0"

__all__ = [
    "FFI_TARGETS",
    "Packed",
    "Quantized",
    "Recipe",
    "Tuning",
    "convert",
    "device_put",
    "dot_general",
    "einsum",
    "explain",
    "gated_mlp",
    "gemm",
    "linear",
    "linear_cross_entropy",
    "load_tuning",
    "mlp",
    "moe",
    "pack",
    "profile",
    "quantize",
    "quantize_weights",
    "ragged_dot",
    "save_tuning",
]

# A checkout in the working directory hides the installed package, and has no compiled extension.
# This lets it find the installed one.
__path__ = pkgutil.extend_path(__path__, __name__)

devices.register_early()
