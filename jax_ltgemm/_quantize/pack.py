"""`pack`, which rounds a weight to 4 or 8 bits."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._core.axes import pad_axis
from jax_ltgemm._core.checks import as_array, check_quantizable
from jax_ltgemm._core.dtypes import BF16, CODE_TYPES, E2M1, F32, I8, I32, U4, U8
from jax_ltgemm._core.packing import Packing
from jax_ltgemm._quantize.packed import Packed, check_group_size, count_groups
from jax_ltgemm._quantize.reference import NEGLIGIBLE


def pack(w: ArrayLike, dtype: DTypeLike = jnp.uint4, *, group_size: int = 128) -> Packed:
    """Rounds a weight to the nearest codes, with a scale for each group along K.

    The unsigned types span each group's range, widened to include 0, and have zero points. The
    others are symmetric about 0. So 0 is always exact. A NaN or an infinity makes NaN of its group.
    The result is sharded like `w`, but along K only if each shard has whole groups.

    Args:
        w: `[..., K, N]`, of a real floating type of 16 bits or more.
        dtype: uint4, int4, uint8, int8 or float4_e2m1fn.
        group_size: 16, 32, 64, 128 or 256, or -1 for all of K. The last group may be partial.
    """
    w = as_array("w", w)
    check_quantizable("w", w)
    if not any(dtype in (each, each.name, each.type) for each in CODE_TYPES):
        raise TypeError(f"dtype is {dtype!r}. Pass one of {[each.name for each in CODE_TYPES]}.")
    if w.ndim < 2:
        raise ValueError(f"w has shape {w.shape}, but needs shape (..., K, N).")
    dtype, group_size = np.dtype(dtype), check_group_size(group_size)

    sharding = jax.typeof(w).sharding if isinstance(w, jax.core.Tracer) else w.sharding
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
        return _pack(w, dtype, group_size)
    spec = [None if axis == w.ndim - 2 else names for axis, names in enumerate(sharding.spec)]
    whole_k = sharding.update(spec=PartitionSpec(*spec))
    unit = Packing(dtype).per_word if group_size == -1 else group_size
    sharding = whole_k if sharding.shard_shape(w.shape)[-2] % unit else sharding
    place = jax.sharding.reshard if sharding.mesh.are_all_axes_explicit else jax.device_put
    packed = _pack(place(w, sharding), dtype, group_size)
    return jax.tree.map(lambda x: place(x, whole_k if x.shape[-2] == 1 else sharding), packed)


@functools.partial(jax.jit, static_argnums=(1, 2), inline=True)
def _pack(w: jax.Array, dtype: np.dtype, group_size: int) -> Packed:
    *stack, k, n = w.shape
    count, length = count_groups(k, group_size), k if group_size == -1 else group_size
    groups = pad_axis(lax.stop_gradient(w).astype(F32), -2, count * length)
    groups = (
        groups[..., None, :, :] if group_size == -1 else groups.reshape(*stack, count, length, n)
    )
    info = jnp.finfo(dtype) if dtype == E2M1 else jnp.iinfo(dtype)
    least, most = float(info.min), float(info.max)
    low, high = groups.min(-2, initial=0), groups.max(-2, initial=0)
    scale = high / most - low / most if least == 0 else jnp.maximum(high, -low) / most
    scale = jnp.where(scale < NEGLIGIBLE, 1, scale)
    scale = jnp.where(jnp.isfinite(groups).all(-2), scale, jnp.nan)
    if w.dtype == BF16:
        scale = _round_up_to_bfloat16(scale)

    codes, zero = groups / scale[..., None, :], None
    if dtype != E2M1:
        codes = jnp.round(codes)
    if least == 0:
        zero = jnp.nan_to_num(jnp.round(-low / scale))
        codes += zero[..., None, :]
        zero = zero.astype(I8 if dtype == U4 else U8)
    codes = jnp.clip(jnp.nan_to_num(codes), least, most)
    codes = codes[..., 0, :, :] if group_size == -1 else lax.collapse(codes, -3, -1)[..., :k, :]
    scale = scale.astype(BF16 if w.dtype == BF16 else F32)
    return Packed.from_codes(codes.astype(dtype), scale, zero, group_size=group_size)


def _round_up_to_bfloat16(scale: jax.Array) -> jax.Array:
    """Rounding down would clip a group's extremes. An excess of a few float32 ulps is ignored."""
    rounded = ((scale.view(I32) + 0xFFF8) & ~0xFFFF).view(F32)
    return jnp.where(jnp.isnan(scale), scale, rounded)
