"""`pack`, which rounds a weight to 4 or 8 bits."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._core.axes import pad_axis
from jax_ltgemm._core.checks import as_array, check_quantizable
from jax_ltgemm._core.dtypes import (
    BF16,
    CODE_TYPES,
    E2M1,
    E4M3,
    E8M0,
    F32,
    FP8,
    I8,
    I32,
    U4,
    U8,
    saturating_cast,
)
from jax_ltgemm._core.packing import Packing
from jax_ltgemm._quantize.packed import Packed, check_group_size, count_groups
from jax_ltgemm._quantize.reference import NEGLIGIBLE


class Scheme(NamedTuple):
    """A kind of `Packed` weight.

    Attributes:
        scale_type: E8M0, or E4M3, which comes with a factor for each matrix. With `None`, scales
            are bfloat16 if the weight is, and otherwise float32.
    """

    dtype: np.dtype
    group_size: int
    scale_type: np.dtype | None = None


MXFP4, NVFP4 = Scheme(E2M1, 32, E8M0), Scheme(E2M1, 16, E4M3)


class Grid(NamedTuple):
    """The values that each group can hold. The arrays are float32, shaped as in `Packed`."""

    scale: jax.Array
    zero: jax.Array | None = None
    factor: jax.Array | None = None

    @property
    def step(self) -> jax.Array:
        return self.scale if self.factor is None else self.scale * self.factor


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
    return pack_as(w, Scheme(np.dtype(dtype), check_group_size(group_size)))


def pack_as(w: jax.Array, scheme: Scheme) -> Packed:
    """`pack`, for a checked weight."""
    sharding: Any = jax.typeof(w).sharding if isinstance(w, jax.core.Tracer) else w.sharding
    if not isinstance(sharding, NamedSharding) or not any(sharding.spec):
        return _pack(w, scheme)

    def whole_along(*axes: int) -> NamedSharding:
        spec = (None if axis - w.ndim in axes else x for axis, x in enumerate(sharding.spec))
        return sharding.update(spec=PartitionSpec(*spec))

    unit = Packing(scheme.dtype).per_word if scheme.group_size == -1 else scheme.group_size
    sharding = whole_along(-2) if sharding.shard_shape(w.shape)[-2] % unit else sharding
    place = jax.sharding.reshard if sharding.mesh.are_all_axes_explicit else jax.device_put
    return jax.tree.map(
        lambda x: place(x, whole_along(*(axis for axis in (-2, -1) if x.shape[axis] == 1))),
        _pack(place(w, sharding), scheme),
    )


@functools.partial(jax.jit, static_argnums=1, inline=True)
def _pack(w: jax.Array, scheme: Scheme) -> Packed:
    groups = in_groups(lax.stop_gradient(w).astype(F32), scheme.group_size)
    scale_type = scheme.scale_type or (BF16 if w.dtype == BF16 else F32)
    scheme = scheme._replace(scale_type=scale_type)
    low, high = ranges_of(groups)
    grid = grid_for(low, high, scheme, _factor(low, high) if scale_type == E4M3 else None)
    codes = round_groups(groups, grid, scheme.dtype)
    is_one_group = scheme.group_size == -1
    codes = codes[..., 0, :, :] if is_one_group else lax.collapse(codes, -3, -1)
    return assemble(codes[..., : w.shape[-2], :], grid, scheme)


def in_groups(w: jax.Array, group_size: int) -> jax.Array:
    """`[..., groups, group_size, N]`, with zeros to fill the last group."""
    *stack, k, n = w.shape
    if group_size == -1:
        return w[..., None, :, :]
    count = count_groups(k, group_size)
    return pad_axis(w, -2, count * group_size).reshape(*stack, count, group_size, n)


def ranges_of(groups: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each group's least and greatest value, or 0. The latter is NaN if any is not finite."""
    high = jnp.where(jnp.isfinite(groups).all(-2), groups.max(-2, initial=0), jnp.nan)
    return groups.min(-2, initial=0), high


def grid_for(low: jax.Array, high: jax.Array, scheme: Scheme, factor: jax.Array | None) -> Grid:
    """The grid that spans these ranges, with scales that the scheme's type holds exactly."""
    least, most = _limits(scheme.dtype)
    scale = high / most - low / most if least == 0 else jnp.maximum(high, -low) / most
    scale = jnp.where(scale < NEGLIGIBLE, 1 if factor is None else 0, scale)
    if scheme.scale_type == BF16:
        scale = _round_up(scale, 0xFFF8, 16)  # An excess of a few float32 ulps is ignored.
    elif scheme.scale_type == E8M0:
        # Clipping 7 to 6 is no worse than rounding 5, and spares the rest a step twice as long.
        scale = _round_up(scale * (6 / 7), 2**23 - 1, 23)
    elif factor is not None:
        smallest = float(jnp.finfo(E4M3).smallest_subnormal)
        scale = saturating_cast(jnp.maximum(scale / factor, smallest), E4M3).astype(F32)
    zero = jnp.clip(jnp.nan_to_num(jnp.round(-low / scale)), 0, most) if least == 0 else None
    return Grid(scale, zero, factor)


def nearest_codes(
    w: jax.Array, step: jax.Array, zero: jax.Array | None, dtype: np.dtype
) -> jax.Array:
    """The codes of this type that are nearest to `w`, in float32."""
    codes = w / step
    if dtype in FP8:
        return saturating_cast(codes, dtype).astype(F32)
    if dtype == E2M1:
        spacing = jnp.where(abs(codes) < 2, 0.5, jnp.where(abs(codes) < 4, 1, 2))
        codes = jnp.round(codes / spacing) * spacing
    else:
        codes = jnp.round(codes)
    return jnp.clip(codes if zero is None else codes + zero, *_limits(dtype))


def round_groups(groups: jax.Array, grid: Grid, dtype: np.dtype) -> jax.Array:
    """`nearest_codes`, for the result of `in_groups`."""
    zero = None if grid.zero is None else grid.zero[..., None, :]
    return nearest_codes(groups, grid.step[..., None, :], zero, dtype)


def assemble(codes: jax.Array, grid: Grid, scheme: Scheme) -> Packed:
    """The weight with these codes `[..., K, N]`. Only a scale can hold a NaN."""
    zero = None if grid.zero is None else grid.zero.astype(I8 if scheme.dtype == U4 else U8)
    codes, scale = jnp.nan_to_num(codes).astype(scheme.dtype), grid.scale.astype(scheme.scale_type)
    packed = Packed.from_codes(codes, scale, zero, group_size=scheme.group_size)
    return packed._replace(factor=grid.factor)


def _limits(dtype: np.dtype) -> tuple[float, float]:
    info = jnp.finfo(dtype) if dtype in (E2M1, *FP8) else jnp.iinfo(dtype)
    return float(info.min), float(info.max)


def _factor(low: jax.Array, high: jax.Array) -> jax.Array:
    """NVFP4's scale for each matrix, which makes its largest group's scale the largest of E4M3."""
    largest = jnp.nan_to_num(jnp.maximum(high, -low)).max((-2, -1), keepdims=True, initial=0)
    return jnp.where(largest < NEGLIGIBLE, 1, largest / (_limits(E2M1)[1] * _limits(E4M3)[1]))


def _round_up(scale: jax.Array, increment: int, dropped_bits: int) -> jax.Array:
    """Rounding down would clip a group's extremes."""
    rounded = ((scale.view(I32) + increment) & -(2**dropped_bits)).view(F32)
    return jnp.where(jnp.isnan(scale), scale, rounded)
