"""The element types that `gemm` knows, and the casts between them."""

import jax
import jax.numpy as jnp
import numpy as np

F64, F32 = np.dtype("float64"), np.dtype("float32")
BF16, F16 = np.dtype(jnp.bfloat16), np.dtype("float16")
C128, C64 = np.dtype("complex128"), np.dtype("complex64")
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
E8M0 = np.dtype(jnp.float8_e8m0fnu)  # Only for scales.
I32, I8 = np.dtype("int32"), np.dtype("int8")
U32, U8 = np.dtype("uint32"), np.dtype("uint8")
I4, U4, E2M1 = np.dtype(jnp.int4), np.dtype(jnp.uint4), np.dtype(jnp.float4_e2m1fn)

FP8 = (E4M3, E5M2)
EIGHT_BIT = (*FP8, I8)
SIXTEEN_BIT = (BF16, F16)
COMPLEX = (C64, C128)
OPERAND_TYPES = (F64, F32, *SIXTEEN_BIT, *COMPLEX, *EIGHT_BIT)
RESULT_TYPES = (*OPERAND_TYPES, I32)
CODE_TYPES = (I4, U4, I8, U8, E2M1)  # Of a `Packed` weight.

FLOAT16_MAX = 65504.0


def at_least_f32(*dtypes: np.dtype) -> np.dtype:
    """Promotes the types to one of float32, float64, complex64 and complex128."""
    return np.result_type(F32, *(dtype for dtype in dtypes if dtype in (F64, *COMPLEX)))


def can_represent(target: np.dtype, source: np.dtype) -> bool:
    """Whether the floating type `target` holds every value of type `source` exactly."""
    if source in EIGHT_BIT:
        return target == source or target not in EIGHT_BIT
    if source in SIXTEEN_BIT:
        return target == source or target.itemsize > 2
    return target not in (*EIGHT_BIT, BF16) and np.can_cast(source, target)


def saturating_cast(y: jax.Array, dtype: np.dtype) -> jax.Array:
    """Rounds to nearest even. FP8 and integer types saturate; NaN stays in FP8 and is 0 in ints."""
    if dtype in FP8:
        largest = float(jnp.finfo(dtype).max)
        # On a GPU, XLA would cancel this cast against a later one back, and lose the rounding.
        return jax.lax.optimization_barrier(jnp.clip(y, -largest, largest).astype(dtype))
    if dtype in (I8, I32) and y.dtype != dtype:
        y = jnp.round(y)  # XLA's own conversion then saturates.
    return y.astype(dtype)


def as_weakly_typed(x: jax.Array) -> jax.Array:
    """Marks the array as weakly typed, so that it promotes as a Python number does."""
    return jax.lax.convert_element_type_p.bind(x, new_dtype=x.dtype, weak_type=True, sharding=None)
