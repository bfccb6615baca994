"""Matrix products for JAX in cuBLASLt, with scales, bias and activation fused."""

from jax_ltgemm._gemm import gemm
from jax_ltgemm._tuning import Tuning

__all__ = ["Tuning", "gemm"]
