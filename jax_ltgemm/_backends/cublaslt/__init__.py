"""The cuBLASLt back end."""

from jax_ltgemm._backends.backend import Backend
from jax_ltgemm._backends.cublaslt import describe, execute, plan

CUBLASLT = Backend(
    ("cublaslt", "cuda"), plan.declines, plan.plan, execute.execute, describe.describe
)
