"""Products run for the first time, and so are tuned, while the GPU has no memory left."""

import contextlib
import ctypes
import os

os.environ |= {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"}

import jax
import numpy as np
import pytest

import jax_ltgemm as lt
from tests.support.choices import choices_for
from tests.support.oracle import BF16, F32, assert_right, bias_of, check, operands


@contextlib.contextmanager
def leaving(spare_bytes):
    """Takes all other memory that XLA's pool does not have."""
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    assert cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert cuda.cuCtxSetCurrent(context) == 0

    def take(size):
        block = ctypes.c_uint64()
        return None if cuda.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size)) else block

    spare, blocks = take(spare_bytes) if spare_bytes else None, []
    for size in (2**30, 2**25, 2**21):
        while block := take(size):
            blocks.append(block)
    assert spare is None or cuda.cuMemFree_v2(spare) == 0
    yield
    assert [cuda.cuMemFree_v2(block) for block in blocks] == [0] * len(blocks)


def prepare(**arguments):
    """A function that runs and checks the product, which is compiled but has never run."""
    arrays = jax.device_put({k: x for k, x in arguments.items() if isinstance(x, np.ndarray)})
    compiled = jax.jit(lambda arrays: lt.gemm(**arguments | arrays)).lower(arrays).compile()
    return lambda: assert_right(compiled(arrays), **arguments)


check(lt.gemm, **operands(64, 64, 64, BF16))

# There is room for kernels, but not to flush the L2 cache or for the result of a product in place.
plain = prepare(**operands(512, 520, 528, BF16))
in_place = prepare(**operands(4096, 8192, 16, BF16), c=bias_of(8192), out_dtype=F32)
with leaving(2**26):
    plain()
    in_place()
origins = [origin for _, origin in choices_for(512, 520, 528) + choices_for(4096, 8192, 16)]
assert origins == ["timed", "first"], origins

# With none at all, a kernel or a graph may fail to load. The call is right or it raises.
starved = prepare(**operands(1000, 1008, 1016, F32))
with leaving(0):
    for run in [starved, plain] * 20:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            run()
for run in (starved, plain, in_place):
    run()

with pytest.raises(Exception, match="RESOURCE_EXHAUSTED"):
    lt.gemm(**operands(2**16, 2**16, 8, BF16)).block_until_ready()
plain()
