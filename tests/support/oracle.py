"""Test data, and gemm's formula in NumPy at double precision."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np

F64, F32, F16, BF16 = map(np.dtype, ("float64", "float32", "float16", jnp.bfloat16))
C64, C128, I8, I32 = map(np.dtype, ("complex64", "complex128", "int8", "int32"))
E4M3, E5M2 = np.dtype(jnp.float8_e4m3fn), np.dtype(jnp.float8_e5m2)
TRANSPOSES = [(False, False), (False, True), (True, False), (True, True)]


def integers(shape, dtype=F32, seed=0):
    """Entries from -2 to 2. Every type holds them and sums them exactly, so a lost term shows."""
    rng = np.random.default_rng([seed, *shape])
    values = rng.integers(-2, 3, shape, dtype=np.int8)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.integers(-2, 3, shape)
    return np.asarray(values).astype(dtype)


def normal(shape, dtype=F32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def distinct(shape, seed=0):
    """Scales from 0.5 to 1.5, no two alike."""
    count = int(np.prod(shape))
    order = np.random.default_rng([seed, *shape]).permutation(count)
    return (0.5 + (order + 0.25) / max(count, 1)).reshape(shape).astype(F32)


def bias_of(*shape, dtype=F32):
    """Entries that bfloat16 holds exactly, and that repeat only after 251."""
    return ((np.arange(np.prod(shape)) * 37 % 251 - 125) / 16).reshape(shape).astype(dtype)


def operands(m, n, k, dtype=F32, transposes=(False, False), b_dtype=None):
    """The keyword arguments for a product of small integers."""
    transpose_a, transpose_b = transposes
    return {
        "a": integers((k, m) if transpose_a else (m, k), dtype, seed=1),
        "b": integers((n, k) if transpose_b else (k, n), b_dtype or dtype, seed=2),
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
    }


def wide(x):
    x = np.asarray(x)
    return x.astype(C128 if x.dtype.kind == "c" else F64)


def gelu(x, xp=np):
    return 0.5 * x * (1 + xp.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def gelu_derivative(x, xp=np):
    tanh = xp.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))
    return 0.5 * (1 + tanh + x * (1 - tanh**2) * np.sqrt(2 / np.pi) * (1 + 0.134145 * x**2))


def sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def silu(x):
    return x * sigmoid(x)


def silu_derivative(x):
    return sigmoid(x) * (1 + x * sigmoid(-x))


def dequantize(x, scale, transposed):
    x = wide(x)
    if scale is not None and np.size(scale) == 1:
        x = x * wide(scale).reshape(())
    elif scale is not None:
        scale = wide(scale)
        for axis in (-2, -1):
            if scale.shape[axis] not in (1, x.shape[axis]):
                scale = np.take(scale, np.arange(x.shape[axis]) // 128, axis)
        x = x * scale
    return np.swapaxes(x, -1, -2) if transposed else x


def values_of(quantized):
    return dequantize(quantized.data, quantized.scale, quantized.transposed)


def formula(a, b, c=None, *, activation=None, alpha=1, beta=1, bias=None, **options):
    """`y`, before `out_scale` and the cast, and the size of the terms that were summed for it."""
    a = dequantize(a, options.get("a_scale"), options.get("transpose_a"))
    b = dequantize(b, options.get("b_scale"), options.get("transpose_b"))
    terms = [wide(alpha).reshape(()) * (a @ b)]
    magnitude = np.abs(wide(alpha).reshape(())) * (np.abs(a) @ np.abs(b))
    if c is not None:
        terms.append(wide(beta).reshape(()) * wide(c))
    if bias is not None:
        terms.append(wide(bias) if b.ndim > 1 else wide(bias)[0])
    magnitude = magnitude + sum(np.abs(term) for term in terms[1:])
    functions = {None: lambda z: z, "relu": lambda z: np.maximum(z, 0), "gelu": gelu, "silu": silu}
    return functions.get(activation, activation)(sum(terms)), magnitude


def assert_rounded(got, want, slack):
    """`got` is `want`, give or take `slack`, rounded once to its type and saturated."""
    got = np.asarray(got)
    assert got.shape == want.shape
    if got.dtype.kind == "i":
        info = np.iinfo(got.dtype)
        want, rounding = np.clip(want, info.min, info.max), 0.5
    else:
        info = ml_dtypes.finfo(got.dtype)
        if got.dtype in (E4M3, E5M2):
            want = np.clip(want, float(info.min), float(info.max))
        rounding = float(info.eps) / 2 * np.maximum(np.abs(want), float(info.smallest_normal))
    wrong = ~(np.abs(wide(got) - want) <= rounding + 2 * slack)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} are wrong, first at {np.argwhere(wrong)[0]}: "
        f"got {wide(got)[wrong][:5]}, want {want[wrong][:5]}"
    )


def assert_right(result, **arguments):
    """Checks what gemm returned for these arguments, whose `a` and `b` sum exactly."""
    y, magnitude = formula(**arguments)
    out, amax = result if arguments.get("return_amax") else (result, None)
    double = out.dtype in (F64, C128) and arguments["a"].dtype in (F64, C128)
    slack = magnitude * (2**-50 if double else 2**-22)
    if arguments.get("activation") == "gelu" and not double:
        slack = slack + GELU_ERROR * np.minimum(magnitude, 4)
    out_scale = arguments.get("out_scale")
    out_scale = wide(1 if out_scale is None else out_scale).reshape(())
    assert_rounded(out, y * out_scale, slack * np.abs(out_scale))
    if amax is not None:
        assert amax.dtype == F32
        assert_rounded(amax, np.asarray(np.abs(y).max(initial=0)), np.max(slack, initial=0))


def assert_exact(result, **arguments):
    """The same for arguments whose epilogue is exact too, so that only the cast may round."""
    y, _ = formula(**arguments)
    out, amax = result if arguments.get("return_amax") else (result, None)
    want = y * arguments.get("out_scale", 1)
    if out.dtype.kind == "i":
        want = np.rint(want).clip(np.iinfo(out.dtype).min, np.iinfo(out.dtype).max)
    elif out.dtype in (E4M3, E5M2):
        largest = float(ml_dtypes.finfo(out.dtype).max)
        want = want.clip(-largest, largest)
    assert_rounded(wide(out), wide(want.astype(out.dtype)), 0)
    if amax is not None:
        largest = np.asarray(np.abs(y).max())
        assert amax.dtype == F32
        assert_rounded(amax, largest, largest * 2**-22 if np.iscomplexobj(y) else 0)


# cuBLASLt's GELU uses the hardware's approximate tanh. The erf form is 100 times further off.
GELU_ERROR = 2e-6


def jitted(gemm, **arguments):
    """Calls gemm under jit, with the arrays among the arguments traced."""
    arrays = {k: v for k, v in arguments.items() if isinstance(v, np.ndarray | jax.Array)}
    return jax.jit(lambda traced: gemm(**arguments | traced))(arrays)


def check(gemm, **arguments):
    """Runs gemm under jit, checks it against the formula, and returns its result."""
    result = jitted(gemm, **arguments)
    assert_right(result, **arguments)
    return result
