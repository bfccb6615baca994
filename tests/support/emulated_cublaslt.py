"""An emulator of the FFI call: refuses what cuBLASLt 13.1 refuses on an H100, computes the rest.

It also refuses what cuBLASLt accepts but documents as unsupported, runs slowly or gets wrong.
It lets a CPU run the planner. It proves nothing about cuBLASLt itself.
"""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

from tests.support.oracle import (
    BF16,
    C64,
    C128,
    E4M3,
    E5M2,
    F16,
    F32,
    F64,
    I8,
    I32,
    gelu,
    gelu_derivative,
)

_FLOAT32_COMPUTES = {"32F", "32F_FAST_TF32", "32F_FAST_16F", "32F_FAST_16BF"}
# (x and w, d): compute types
_KERNELS = {
    (F16, F16): {"16F", "32F"},
    (F16, F32): {"32F"},
    (BF16, BF16): {"32F"},
    (BF16, F32): {"32F"},
    (F32, F32): _FLOAT32_COMPUTES,
    (C64, C64): _FLOAT32_COMPUTES,
    (F64, F64): {"64F"},
    (C128, C128): {"64F"},
    (I8, I32): {"32I"},
}
_ROUNDING = {"32F_FAST_16F": F16, "32F_FAST_16BF": BF16}


def launch(call, operands):
    buffers, attributes = operands, vars(call)
    _refuse({**buffers, **call.results}, attributes)

    # As bytes, because a callback would narrow 64-bit types on a thread that has them off.
    def compute(raw):
        arrays = {n: np.asarray(raw[n]).view(b.dtype).reshape(b.shape) for n, b in buffers.items()}
        results = _compute(np, arrays, call.results["d"], attributes)
        return {name: np.ravel(results[name]).view(np.uint8) for name in wanted}

    wanted = {name: spec for name, spec in call.results.items() if name != "workspace"}
    as_bytes = {
        name: jax.ShapeDtypeStruct((spec.size * spec.dtype.itemsize,), np.uint8)
        for name, spec in wanted.items()
    }
    raw = {name: array.ravel().view(np.uint8) for name, array in buffers.items()}
    results = jax.pure_callback(compute, as_bytes, raw)
    return {n: results[n].view(spec.dtype).reshape(spec.shape) for n, spec in wanted.items()}


def launch_traced(call, operands):
    """The same without a callback, which partitioning and export refuse. It compiles slowly."""
    _refuse({**operands, **call.results}, vars(call))
    with jax.enable_x64(True), jax.numpy_rank_promotion("allow"):
        results = _compute(jnp, dict(operands), call.results["d"], vars(call))
    return {n: results[n].reshape(s.shape) for n, s in call.results.items() if n != "workspace"}


def _sizes(buffers, attributes):
    m, n = buffers["d"].shape[-2:]
    return m, n, buffers["x"].shape[-2 if attributes["x_transposed"] else -1]


def _refuse(buffers, attributes):
    x, w, d = buffers["x"], buffers["w"], buffers["d"]
    m, n, k = _sizes(buffers, attributes)
    assert 0 not in (*d.shape, k)
    assert x.shape[-2:] == ((k, m) if attributes["x_transposed"] else (m, k))
    assert w.shape[-2:] == ((n, k) if attributes["w_transposed"] else (k, n))
    assert ("bias" in buffers) == attributes["epilogue"].endswith("bias")
    assert ("alpha" in buffers) == ("beta" in buffers)
    assert "c" not in buffers or buffers["c"].shape[-2:] == (m, n)
    assert "bias" not in buffers or buffers["bias"].shape[-2:] == (1, n)
    assert ("aux" in buffers) == attributes["epilogue"].startswith(("gelu_aux", "dgelu"))
    if "aux" in buffers:
        assert buffers["aux"].shape[-2:] == (m, n) and n % 8 == 0
        assert buffers["aux"].dtype == d.dtype == x.dtype and d.dtype in (BF16, F16, F32)

    axis = attributes["strided_axis"]
    for name, buffer in buffers.items():
        if name != "workspace":
            assert buffer.ndim == d.ndim
            assert np.broadcast_shapes(buffer.shape[:-2], d.shape[:-2]) == d.shape[:-2]
            assert (
                axis < 0 or name in ("x", "w", "c", "d", "bias", "aux") or buffer.shape[axis] == 1
            )
    batched = axis >= 0 and d.shape[axis] > 1

    if x.dtype.itemsize == 1:
        assert not attributes["x_transposed"] and attributes["w_transposed"], "8 bits need TN"
    if x.dtype in (E4M3, E5M2):
        _refuse_fp8(buffers, attributes, batched)
        return
    assert x.dtype == w.dtype and attributes["compute"] in _KERNELS[x.dtype, d.dtype]
    assert not buffers.keys() & {"x_scale", "w_scale", "d_scale", "amax"}
    assert not attributes["fast_accumulation"]
    aligned = all(each.shape[-1] * each.dtype.itemsize % 16 == 0 for each in (x, w, d))
    assert aligned or d.dtype.itemsize > 2 or attributes["epilogue"] == "default"
    assert "relu" not in attributes["epilogue"] or (aligned and attributes["compute"] != "16F")
    assert all(buffers[name].dtype == d.dtype for name in buffers.keys() & {"c", "bias"})
    if d.dtype in (C64, C128, I32):
        assert attributes["epilogue"] == "default"
    if x.dtype == I8:
        assert k % 4 == 0 and n % 4 == 0 and not batched
        assert min(m, attributes["max_rows"]) <= 65536


def _refuse_fp8(buffers, attributes, batched):
    x, w, d = buffers["x"], buffers["w"], buffers["d"]
    m, n, k = _sizes(buffers, attributes)
    assert {x.dtype, w.dtype} in ({E4M3}, {E4M3, E5M2}) and attributes["compute"] == "32F"
    assert d.dtype in (BF16, F16, F32, x.dtype, w.dtype)
    assert k % 16 == 0 and n * d.dtype.itemsize % 16 == 0
    assert "bias" not in buffers or (n % 8 == 0 and "amax" not in buffers)

    addends = {name: buffers[name].dtype for name in buffers.keys() & {"c", "bias"}}
    if d.dtype.itemsize == 1:
        assert set(addends.values()) in (set(), {BF16}, {F16})
        assert "c" in buffers or "beta" not in buffers, "a beta on the device needs a C"
    else:
        assert not buffers.keys() & {"d_scale", "amax"}
        assert addends.get("c", d.dtype) == d.dtype
        assert "bias" not in addends or addends["bias"] == (BF16 if d.dtype == F32 else d.dtype)

    modes = attributes["x_scale_mode"], attributes["w_scale_mode"]
    blocks = -(-k // 128)
    for name, mode, outer in zip(("x_scale", "w_scale"), modes, (m, n), strict=True):
        if name in buffers or mode != "scalar":
            shapes = {
                "scalar": (1, 1),
                "vector": (1, -(-outer // 4) * 4),
                "1x128": (blocks, outer),
                "128x128": (-(-outer // 128), -(-blocks // 4) * 4),
            }
            assert buffers[name].dtype == F32 and buffers[name].shape[-2:] == shapes[mode]
    if modes != ("scalar", "scalar"):
        assert d.dtype.itemsize > 1 and not batched
    if "vector" in modes and "bias" in buffers and attributes["fast_accumulation"]:
        assert m * n >= 2**22
    if modes not in (("scalar", "scalar"), ("vector", "vector")):
        assert set(modes) in ({"1x128"}, {"1x128", "128x128"})
        assert m % 4 == 0 and not attributes["fast_accumulation"]


def _scale_by_block(scale, mode, outer, k):
    """A scale in cuBLASLt's layout, as [..., outer, blocks of K]."""
    if mode == "scalar":
        return scale
    rows, blocks = np.arange(outer)[:, None], np.arange(-(-k // 128))[None, :]
    index = {
        "vector": (0 * rows, rows),
        "1x128": (blocks, rows),
        "128x128": (rows // 128, blocks),
    }[mode]
    return scale[..., index[0], index[1]]


def _compute(xp, arrays, d, attributes):
    def wide(x):
        return xp.asarray(x).astype(C128 if xp.iscomplexobj(x) else F64)

    m, n, k = _sizes({**arrays, "d": d}, attributes)
    compute = attributes["compute"]
    x, w = arrays["x"], arrays["w"]
    if compute in _ROUNDING and x.dtype == F32:
        x, w = x.astype(_ROUNDING[compute]), w.astype(_ROUNDING[compute])
    x = wide(x).swapaxes(-1, -2) if attributes["x_transposed"] else wide(x)
    w = wide(w) if attributes["w_transposed"] else wide(w).swapaxes(-1, -2)
    one = np.ones((1, 1))
    x_scale = _scale_by_block(arrays.get("x_scale", one), attributes["x_scale_mode"], m, k)
    w_scale = _scale_by_block(arrays.get("w_scale", one), attributes["w_scale_mode"], n, k)

    scalar = {"16F": F16, "32I": I32}.get(compute, d.dtype if d.dtype.itemsize >= 8 else F32)
    alpha, beta = attributes["host_scalars"].view(scalar).reshape(2, -1)[:, 0]
    if "alpha" in arrays:
        assert arrays["alpha"].dtype == arrays["beta"].dtype == scalar
        alpha, beta = arrays["alpha"], arrays["beta"]
    assert "c" in arrays or xp is jnp or not np.any(beta)

    with np.errstate(all="ignore"):
        count = x_scale.shape[-1]
        k_blocks = [slice(128 * i, 128 * (i + 1) if i + 1 < count else None) for i in range(count)]
        y = wide(alpha) * sum(
            (x[..., k_block] @ w[..., k_block].swapaxes(-1, -2))
            * x_scale[..., :, None, block]
            * w_scale[..., None, :, block]
            for block, k_block in enumerate(k_blocks)
        )
        y = y + xp.where(beta != 0, wide(beta) * wide(arrays.get("c", 0)), 0)
        y = z = y + wide(arrays.get("bias", 0))
        if attributes["epilogue"] == "dgelu":
            y = y * gelu_derivative(wide(arrays["aux"]), xp)
        if attributes["epilogue"].startswith("relu"):
            y = xp.maximum(y, 0)
        if attributes["epilogue"].startswith("gelu"):
            y = gelu(y, xp)
        out = y * wide(arrays.get("d_scale", 1))
        if d.dtype in (E4M3, E5M2):
            largest = float(ml_dtypes.finfo(d.dtype).max)
            out = xp.clip(out, -largest, largest)
        return {
            "d": out.astype(d.dtype),
            "aux": z.astype(d.dtype),
            "amax": abs(y).max().astype(F32),
        }
