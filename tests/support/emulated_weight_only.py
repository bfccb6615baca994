"""An emulator of the weight-only FFI call. It checks the buffers as the handler does."""

import types

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._core.activations import parse_activation
from tests.support.oracle import BF16, E4M3, F16, F32, I32

_FLOATS = F32, BF16, F16
_OF_WEIGHT = "codes", "scale", "zero", "factor", "bias", "index", "bias_index"


def launch(call, buffers):
    call = types.SimpleNamespace(**{"has_norm": False, "is_gated": False, **vars(call)})
    suffixes = [x for x in ("", ".1", ".2") if f"codes{x}" in buffers]
    weights = [{x: buffers[x + y] for x in _OF_WEIGHT if x + y in buffers} for y in suffixes]
    outs = [call.results["out" if call.is_gated else f"out{x}"] for x in suffixes]
    _check_shared(call, buffers, weights, outs)
    for weight, out in zip(weights, outs, strict=True):
        _check_weight(call, buffers, weight, out)

    x, row_factors = _input(call, buffers)
    sums = [
        _multiply(call, x, row_factors, w, out.shape[2])
        for w, out in zip(weights, outs, strict=True)
    ]
    residual = buffers["residual"].astype(F32)[None] if "residual" in buffers else 0
    activation = parse_activation(None if call.activation == "none" else call.activation)
    activate = activation or (lambda z: z)
    if call.is_gated:
        row_factor = buffers["row_factor"][None, :, None] if "row_factor" in buffers else 1
        results = [sums[0] * activate(sums[1]) * row_factor]
    else:
        results = [activate(z + residual) for z in sums]

    bounds, row = buffers.get("bounds", np.array([0, len(x)])), np.arange(len(x))[None]
    member = (bounds[:-1, None] <= row) & (row < bounds[1:, None])

    def store(y, out):
        y = _rounded(jnp.where(member[..., None], y, 0).sum(0, keepdims=True), out.dtype)
        return jnp.pad(y.astype(out.dtype), [(out.shape[0] - 1, 0), (0, 0), (0, 0)])

    return {
        name: store(y, out) for (name, out), y in zip(call.results.items(), results, strict=True)
    }


def _rounded(x, dtype):
    return lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant)


def _picked(stack, index):
    return stack if index is None or len(stack) == 1 else lax.dynamic_index_in_dim(stack, index)


def _input(call, buffers):
    """What is multiplied, and the factors that a norm leaves to the epilogue."""
    x, dtype = buffers["x"].astype(F32), buffers["x"].dtype
    if not call.has_norm:
        return x, 1
    row_factors = lax.rsqrt(jnp.mean(x * x, 1, keepdims=True) + call.epsilon)
    if "gain" in buffers:
        gain = _picked(buffers["gain"], buffers.get("gain_index")).astype(F32) + call.gain_offset
        x = _rounded(x * _rounded(gain, dtype), dtype)
    return x, row_factors[None]


def _multiply(call, x, row_factors, weight, n):
    """The activation's argument for each group, in all rows."""
    k = x.shape[1]
    own = {
        name: _picked(weight[name], weight.get("index"))
        for name in _OF_WEIGHT[:4]
        if name in weight
    }

    def spread(array):
        array = array.astype(F32).mT if call.layout == "k_last" else array.astype(F32)
        along_k, along_n = np.arange(k) // (call.scale_k or k), np.arange(n) // (call.scale_n or n)
        return array[:, along_k][:, :, along_n]

    values = _codes(call, own["codes"])[:, :k]
    values = values - spread(own["zero"]) if "zero" in own else values
    values = values * spread(own["scale"]) if "scale" in own else values
    if call.scale_k and (call.tile_rows > 16 or call.scale_k < 32):
        info = jnp.finfo(call.operands["x"].dtype)
        values = lax.reduce_precision(values, info.nexp, info.nmant)
    z = jnp.einsum("mk,ekn->emn", x, values, precision="highest") * row_factors
    z = z * own["factor"][:, None, None] if "factor" in own else z
    if "bias" in weight:
        z += _picked(weight["bias"], weight.get("bias_index")).astype(F32)[:, None]
    return z


def _codes(call, codes):
    """The values [E, K, N], with any padding."""
    if call.layout != "words":
        return codes.astype(F32).mT if call.layout == "k_last" else codes.astype(F32)
    bits = 4 if "4" in call.code_type else 8
    shifts = [half + low for low in range(0, 16, bits) for half in (0, 16)]
    fields = jnp.stack([(codes >> shift) & (2**bits - 1) for shift in shifts], 2)
    table = np.arange(2**bits, dtype=np.uint8).view(getattr(jnp, call.code_type)).astype(F32)
    return jnp.asarray(table)[lax.collapse(fields, 1, 3)]


def _check_pick(stack, index, groups):
    assert len(stack) == groups if index is None else (index.shape, index.dtype) == ((), I32)


def _check_shared(call, buffers, weights, outs):
    (splits, m, n), x = outs[0].shape, buffers["x"]
    k, groups = x.shape[1], len(weights[0]["codes"])
    assert x.shape == (m, k) and x.dtype in (BF16, F16) and outs[0].dtype in _FLOATS
    optional = {
        "bounds": ((groups + 1,), (I32,)),
        "residual": ((m, n), _FLOATS),
        "row_factor": ((m,), (F32,) * call.is_gated),
    }
    for name in buffers.keys() & optional:
        assert buffers[name].shape == optional[name][0] and buffers[name].dtype in optional[name][1]
    if "gain" in buffers:
        _check_pick(buffers["gain"], buffers.get("gain_index"), 1)
        assert (
            call.has_norm and buffers["gain"].shape[1:] == (k,) and buffers["gain"].dtype in _FLOATS
        )
    known = {"x", "gain", "gain_index", *optional, *_OF_WEIGHT}
    assert {name.partition(".")[0] for name in buffers} <= known
    if call.is_gated or buffers.keys() & {"bounds", "residual"}:
        assert len(weights) == 1 + call.is_gated and len(call.results) == 1
    for name in ("scale", "zero"):
        assert len({weight[name].dtype if name in weight else "none" for weight in weights}) == 1
    assert len({weight["bias"].dtype for weight in weights if "bias" in weight}) <= 1

    if call.tile_rows in (8, 16):
        assert splits == 1
    else:
        assert call.tile_rows in (64, 128) and call.scale_k != 1 and "scale" in buffers
        assert not (call.has_norm or call.is_gated or "residual" in buffers)
        rows = [x, *(weight["codes"] for weight in weights)]
        assert all(each.shape[-1] * each.dtype.itemsize % 16 == 0 for each in rows)
        has_addends = "bounds" in buffers or any("bias" in weight for weight in weights)
        assert splits == 1 or (not has_addends and splits <= -(-k // 128))


def _check_weight(call, buffers, weight, out):
    codes, (m, k), n = weight["codes"], buffers["x"].shape, out.shape[2]
    groups = len(buffers["bounds"]) - 1 if "bounds" in buffers else 1
    order = -1 if call.layout == "k_last" else 1
    per_row = 1 if call.layout != "words" else 8 if "4" in call.code_type else 4
    _check_pick(codes, weight.get("index"), groups)
    assert out.shape[:2] == call.results["out"].shape[:2] and out.shape[1] == m
    assert codes.shape[1:] == (-(-k // per_row), n)[::order]
    assert codes.dtype == (np.uint32 if call.layout == "words" else getattr(jnp, call.code_type))
    if "scale" in weight:
        scale, counts = (
            weight["scale"],
            (-(-k // (call.scale_k or k)), -(-n // (call.scale_n or n))),
        )
        assert scale.shape[1:] == counts[::order] and len(scale) in (1, len(codes))
        assert scale.dtype in (*_FLOATS, E4M3, jnp.float8_e8m0fnu)
    else:
        assert codes.dtype == buffers["x"].dtype and not call.scale_k
    if "zero" in weight:
        assert weight["zero"].shape == scale.shape and weight["zero"].dtype in (
            I32,
            np.int8,
            np.uint8,
        )
    if "factor" in weight:
        assert (weight["factor"].shape, weight["factor"].dtype) == ((len(codes),), F32)
    if "bias" in weight:
        _check_pick(weight["bias"], weight.get("bias_index"), groups)
        assert weight["bias"].shape[1:] == (n,) and weight["bias"].dtype in _FLOATS
