"""Matrix products for JAX in cuBLASLt, with scales, bias and activation fused."""

from jax_ltgemm import _device
from jax_ltgemm._dot_general import dot_general
from jax_ltgemm._fp8.quantized import Quantized, quantize
from jax_ltgemm._fp8.recipe import Recipe
from jax_ltgemm._gemm import gemm
from jax_ltgemm._linear import linear, mlp
from jax_ltgemm._tuning import Tuning

__all__ = ["Quantized", "Recipe", "Tuning", "dot_general", "gemm", "linear", "mlp", "quantize"]

_device.register_early()
