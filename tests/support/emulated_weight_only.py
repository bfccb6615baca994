"""An emulator of the weight-only FFI call. It checks the buffers as the handler does."""

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._core.activations import parse_activation
from tests.support.oracle import BF16, E4M3, F16, F32, I32


def launch(call, buffers):
    _check(call, buffers)
    (splits, m, n), k = call.results["out"].shape, buffers["x"].shape[1]

    def spread(array):
        array = array.astype(F32).mT if call.layout == "k_last" else array.astype(F32)
        along_k, along_n = np.arange(k) // (call.scale_k or k), np.arange(n) // (call.scale_n or n)
        return array[:, along_k][:, :, along_n]

    values = _codes(call, buffers["codes"])[:, :k]
    values = values - spread(buffers["zero"]) if "zero" in buffers else values
    values = values * spread(buffers["scale"])
    if call.scale_k and (call.tile_rows > 16 or call.scale_k < 32):
        info = jnp.finfo(buffers["x"].dtype)
        values = lax.reduce_precision(values, info.nexp, info.nmant)
    z = jnp.einsum(
        "mk,ekn->emn", _input(call, buffers["x"].astype(F32)), values, precision="highest"
    )
    z = z * buffers["factor"][:, None, None] if "factor" in buffers else z
    z = z + buffers["bias"].astype(F32)[:, None] if "bias" in buffers else z
    y = z if call.activation == "none" else parse_activation(call.activation)(z)
    bounds, row = buffers.get("bounds", np.array([0, m])), np.arange(m)[None]
    member = (bounds[:-1, None] <= row) & (row < bounds[1:, None])
    y = jnp.where(member[..., None], y, 0).sum(0, keepdims=True)
    y = lax.reduce_precision(y, 8, jnp.finfo(call.results["out"].dtype).nmant).astype(
        call.results["out"].dtype
    )
    return {"out": jnp.pad(y, [(splits - 1, 0), (0, 0), (0, 0)])}


def _codes(call, codes):
    """The values [E, K, N], with any padding."""
    if call.layout != "words":
        return codes.astype(F32).mT if call.layout == "k_last" else codes.astype(F32)
    bits = 4 if "4" in call.code_type else 8
    shifts = [half + low for low in range(0, 16, bits) for half in (0, 16)]
    fields = jnp.stack([(codes >> shift) & (2**bits - 1) for shift in shifts], 2)
    table = np.arange(2**bits, dtype=np.uint8).view(getattr(jnp, call.code_type)).astype(F32)
    return jnp.asarray(table)[lax.collapse(fields, 1, 3)]


def _input(call, x):
    if call.x_scales == "unscaled":
        return x
    length = 128 if call.x_scales == "by_block" else x.shape[1]
    parts = []
    for part in jnp.split(x, list(range(length, x.shape[1], length)), 1):
        largest = abs(part).max(None if call.x_scales == "whole" else 1, keepdims=True)
        scale = jnp.where(largest < 2.0**-110, 1, largest / 448)
        rounded = lax.optimization_barrier(jnp.clip(part / scale, -448, 448).astype(E4M3))
        parts.append(rounded.astype(F32) * scale)
    return jnp.concatenate(parts, 1)


def _check(call, buffers):
    x, codes, scale = buffers["x"], buffers["codes"], buffers["scale"]
    (splits, m, n), k, groups = call.results["out"].shape, x.shape[1], len(codes)
    order = -1 if call.layout == "k_last" else 1
    per_row = 1 if call.layout != "words" else 8 if "4" in call.code_type else 4
    assert (
        x.shape == (m, k)
        and x.dtype in (BF16, F16)
        and call.results["out"].dtype in (BF16, F16, F32)
    )
    assert codes.shape[1:] == (-(-k // per_row), n)[::order]
    assert codes.dtype == (np.uint32 if call.layout == "words" else getattr(jnp, call.code_type))
    counts = -(-k // (call.scale_k or k)), -(-n // (call.scale_n or n))
    assert scale.shape[1:] == counts[::order] and len(scale) in (1, groups)
    assert scale.dtype in (F32, BF16, F16, E4M3, jnp.float8_e8m0fnu)
    optional = {
        "zero": (scale.shape, (I32, np.int8, np.uint8)),
        "factor": ((groups,), (F32,)),
        "bias": ((groups, n), (F32, BF16, F16)),
        "bounds": ((groups + 1,), (I32,)),
    }
    for name in buffers.keys() - {"x", "codes", "scale"}:
        assert buffers[name].shape == optional[name][0] and buffers[name].dtype in optional[name][1]
    assert "bounds" in buffers or groups == 1
    assert call.x_scales == "unscaled" or call.code_type == "float8_e4m3fn"
    if call.tile_rows in (8, 16):
        assert splits == 1
    else:
        assert call.tile_rows in (64, 128) and call.x_scales == "unscaled" and call.scale_k != 1
        assert all(each.shape[-1] * each.dtype.itemsize % 16 == 0 for each in (x, codes))
        assert splits == 1 or (
            buffers.keys().isdisjoint({"bias", "bounds"}) and splits <= -(-k // 128)
        )
