"""In JAX 0.10.2 and 0.11.2, `(a @ jnp.ones(...)).sum()` gives garbage on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_ltgemm as lt

M, N, K = 384, 128, 512
OUT_DTYPES = {
    **dict.fromkeys(["float32", "bfloat16", "float16", "float8_e4m3fn"], "float32"),
    "float64": "float64",
    "complex64": "complex64",
    "int8": "int32",
}


@pytest.mark.parametrize("dtype", OUT_DTYPES)
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_sum_of_a_product_with_ones(dtype, axis):
    def summed(a):
        return lt.gemm(a, jnp.ones((K, N), dtype), out_dtype=OUT_DTYPES[dtype]).sum(axis)

    a = np.random.default_rng(0).integers(-2, 3, (M, K))
    with jax.enable_x64(dtype == "float64"):
        found = jax.jit(summed)(a.astype(dtype))
    np.testing.assert_array_equal(found, (a @ np.ones((K, N))).sum(axis))
