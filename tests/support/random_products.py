"""Draws the arguments of `gemm`, such that every compute type sums the product exactly.

Operands are independent integers from -2 to 2, so partial sums stay within a few times 2 sqrt(K).
That is far below the 2^13 up to which FP8's fast accumulation is exact, and below float16's 2^11
for the K that it gets. Scales have five bits, so TF32 and bfloat16 hold an operand times its scale.
"""

import contextlib
import dataclasses
import math

import jax
import numpy as np

from jax_ltgemm import Tuning
from tests.support.lowered import spec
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
    bias_of,
    distinct,
    integers,
)
from tests.support.seeded import Draw, padding

# Only pairs that cuBLASLt has a kernel for.
_OPERAND_TYPES = {
    (BF16, BF16): 22,
    (F16, F16): 12,
    (F32, F32): 14,
    (F64, F64): 4,
    (C64, C64): 4,
    (C128, C128): 2,
    (BF16, F32): 1,
    (F16, BF16): 1,
    (F32, C64): 1,
    (E4M3, E4M3): 20,
    (E4M3, E5M2): 5,
    (E5M2, E4M3): 5,
    (I8, I8): 8,
}
# With `implementation=None`, users also get the pairs that only XLA multiplies.
_DEFAULT_OPERAND_TYPES = {pair: 2 * odds for pair, odds in _OPERAND_TYPES.items()} | {
    (I8, I8): 48,
    (E5M2, E5M2): 2,
    (BF16, I8): 2,
    (BF16, E4M3): 2,
    (F16, I8): 1,
    (F32, I8): 1,
    (I8, BF16): 1,
    (E4M3, F16): 1,
    (E5M2, F32): 1,
    (E4M3, I8): 1,
}
_PRESETS = [
    "F16_F16_F16",
    "F16_F16_F32",
    "BF16_BF16_BF16",
    "BF16_BF16_F32",
    "BF16_BF16_F32_X3",
    "TF32_TF32_F32",
    "F32_F32_F32",
    "F64_F64_F64",
]
_FP8 = E4M3, E5M2
_MOST_ELEMENTS = 3_500_000  # Keeps the oracle cheap.


@dataclasses.dataclass(frozen=True)
class Product:
    """One call of `gemm`.

    Attributes:
        sizes: M, N and K.
        specs: The arguments that are arrays, with their mapped axes.
        options: The other arguments.
        vmaps: The length of each, outermost first, and the axis that it maps in each array.
    """

    sizes: tuple[int, int, int]
    specs: dict
    options: dict
    vmaps: list
    padded: bool

    def __str__(self):
        parts = [f"{name}={each.dtype}{list(each.shape)}" for name, each in self.specs.items()]
        parts += [f"{name}={value}" for name, value in self.options.items() if value]
        return " ".join([*parts, f"vmaps={self.vmaps} padded={self.padded}"])

    @property
    def needs_x64(self):
        dtypes = {each.dtype for each in self.specs.values()} | {self.options.get("out_dtype")}
        return bool(dtypes & {F64, C128})

    @contextlib.contextmanager
    def context(self):
        with jax.enable_x64(self.needs_x64), padding(self.padded):
            yield

    def function(self, gemm, **changes):
        """Takes the arrays as one dictionary."""

        def function(arrays):
            return gemm(**arrays, **self.options | changes)

        for _, axes in reversed(self.vmaps):
            function = jax.vmap(function, (dict.fromkeys(self.specs) | axes,))
        return function

    def arrays(self):
        return {name: _fill(name, each.shape, each.dtype) for name, each in self.specs.items()}

    def examples(self, arrays):
        """The index of each example in the results, and gemm's arguments for it."""
        for index in np.ndindex(*(length for length, _ in self.vmaps)):
            example = dict(arrays)
            for i, (_, axes) in zip(index, self.vmaps, strict=True):
                example |= {name: np.take(example[name], i, axis) for name, axis in axes.items()}
            yield index, example | self.options


def _fill(name, shape, dtype):
    seed = int.from_bytes(name.encode())
    if name in ("a", "b", "c"):
        return integers(shape, dtype, seed)
    if name == "bias":
        return bias_of(*shape, dtype=dtype)
    if name in ("a_scale", "b_scale"):
        return np.asarray(np.random.default_rng([seed, *shape]).integers(8, 24, shape) / 16, dtype)
    return np.asarray(distinct(shape, seed), dtype)


def draw_product(seed, by_default=False):
    """`by_default` draws for every route, and half of the time at small and mostly odd sizes."""
    draw = Draw(f"default {seed}" if by_default else seed)
    dtypes = draw.weighted(_DEFAULT_OPERAND_TYPES if by_default else _OPERAND_TYPES)
    precision = _draw_precision(draw, dtypes)
    in_float16 = precision == "F16_F16_F16"
    # XLA aligns its buffers, so it takes a batch of unpadded odd matrices to misalign a pointer.
    # The fastest kernels want aligned rows, so an odd K reaches them only as the first axis.
    trap = (
        draw.weighted({"misaligned": 3, "odd split": 2, None: 5})
        if dtypes[0].itemsize > 1
        else None
    )
    # One option that cannot be fused leaves all the others to XLA, so most problems have none.
    fusable = draw.chance(0.7)

    unbatched = {"misaligned": 0, "odd split": 60, None: 20}[trap]
    batch = draw.weighted({(): unbatched, (2,): 2, (3,): 3, (11,): 1, (3, 2): 3, (2, 3, 2): 1})
    lengths = draw.weighted({(): 18, (2,): 2, (3,): 2, (2, 3): 2})
    m, n, k = _draw_sizes(draw, trap, math.prod(batch + lengths), 8192 if in_float16 else 32768)
    if by_default and draw.chance(0.5):
        m, n, k = (draw.small_size() for _ in "mnk")

    specs, options = {}, {"precision": precision, "tuning": draw.tuning()}
    if by_default:
        options["implementation"] = draw.weighted({None: 60, "xla": 8 if I8 in dtypes else 1})
        options["tuning"] = draw.weighted({None: 1, Tuning(autotune=False): 9})
        fusable = fusable and (dtypes != (I8, I8) or draw.chance(0.3))
    scales = _draw_scales(draw, dtypes[0], fusable, along_k=not in_float16)
    for name, outer, dtype, tile in zip("ab", (m, n), dtypes, scales, strict=True):
        k_first = trap == "odd split" or draw.chance(0.5)
        _draw_operand(draw, name, (*batch, outer, k), k_first, dtype, tile, specs, options)
    a, b = specs["a"].shape, specs["b"].shape
    matrix = [size for size, shape in ((m, a), (n, b)) if len(shape) > 1]
    shape = (*np.broadcast_shapes(a[:-2], b[:-2]), *matrix)
    if not (fusable and dtypes[0] == I8):
        _draw_epilogue(draw, shape, n, fusable, specs, options)
    vmaps = [(length, _draw_mapped_axes(draw, length, specs)) for length in lengths][::-1]
    return Product(
        (m, n, k), specs, options, vmaps, padded=by_default or (not trap and draw.chance(0.7))
    )


def _draw_precision(draw, dtypes):
    if {*dtypes} <= {*_FP8} and draw.chance(0.4):
        return draw.weighted({"ANY_F8_ANY_F8_F32_FAST_ACCUM": 4, "ANY_F8_ANY_F8_F32": 1})
    if dtypes[0] == F16 and draw.chance(0.2):
        return "F16_F16_F16"
    presets = draw.chance(0.4 if dtypes[0] == F32 else 0.12)
    return draw.choice(_PRESETS if presets else [None, None, None, "high", "highest"])


def _draw_sizes(draw, trap, count, longest_k):
    """For `count` products."""
    k = draw.long_size(longest_k) if trap == "odd split" or draw.chance(0.4) else draw.size()
    m = draw.choice([1, 1, 2, 3, 5, 7]) if draw.chance(0.3) else draw.size()
    n = draw.long_size(4096) if k < 2000 and draw.chance(0.1) else draw.size()
    if trap == "odd split":
        m, n = m + -m % 8, n + -n % 8
    if trap == "misaligned":
        m, n, k = (size | draw.chance(0.8) for size in (m, n, k))
    while count * (m * k + k * n + m * n) > _MOST_ELEMENTS:
        if max(m, n) <= 16:
            k = k // 2 | 1
        else:  # Halves the larger, and keeps it as aligned as it was.
            m, n = (size - size // 16 * 8 if size == max(m, n) else size for size in (m, n))
    return m, n, k


def _draw_scales(draw, dtype, fusable, along_k):
    """For each operand: none, a scalar, or how many rows and how much of K share one. 0 is all."""
    if draw.chance(0.1 if dtype in _FP8 else 0.6) or (fusable and dtype == I8):
        return None, None
    scalars, tiles = [None, "host", "device", "device"], [(0, 0), (1, 0), (128, 0)]
    arrays = dtype in _FP8 or not fusable
    odds = {
        "scalars": 4,
        "rows": 2 * arrays,
        "blocks": 2 * arrays * along_k,
        "any": 8 * (not fusable),
    }
    kind = draw.weighted(odds)
    if kind == "rows":
        return (1, 0), (1, 0)
    if kind == "blocks":
        return draw.sample([(1, 128), (1, 128), (128, 128)], 2)
    if along_k:
        tiles += [(rows, along_k) for rows in (0, 1, 128) for along_k in (1, 128)]
    return draw.choices(scalars if kind == "scalars" else scalars + tiles, k=2)


def _draw_operand(draw, name, shape, k_first, dtype, tile, specs, options):
    """Adds the operand and its scale. `shape` has K last."""
    *batch, outer, k = shape
    vector = outer == 1 and not isinstance(tile, tuple) and draw.chance(0.3)
    options[f"transpose_{name}"] = not vector and k_first == (name == "a")
    order, batch = -1 if k_first else 1, _draw_broadcast(draw, batch)
    specs[name] = spec((k,) if vector else (*batch, *(outer, k)[::order]), dtype)
    if tile == "host":
        options[f"{name}_scale"] = 0.5
    elif tile == "device":
        specs[f"{name}_scale"] = spec((), F32)
    elif tile:
        counts = [-(-size // (each or size)) for size, each in zip((outer, k), tile, strict=True)]
        batch = [draw.choice([1, size]) for size in batch]
        specs[f"{name}_scale"] = spec((*batch, *counts[::order]), F32)


def _draw_broadcast(draw, shape):
    shape = shape[draw.randint(0, len(shape)) :] if draw.chance(0.25) else shape
    return [size if draw.chance(0.75) else 1 for size in shape]


def _draw_result_type(draw, specs, fusable):
    dtype = specs["b"].dtype
    if dtype.kind == "c":
        return None if fusable else draw.choice([None, C64, C128])
    if not fusable:
        return draw.choice([None, None, None, F64, F32, BF16, F16, C64, *_FP8, I8, I32])
    if dtype in _FP8 and specs["a"].dtype in _FP8:
        scalars = not any(specs[name].ndim for name in specs.keys() & {"a_scale", "b_scale"})
        return draw.choice([None, F32, F16, *[E4M3, E4M3, dtype] * scalars])
    return draw.choice([None, None, F32]) if dtype.itemsize == 2 else None


def _draw_epilogue(draw, shape, n, fusable, specs, options):
    dtype, out = specs["b"].dtype, _draw_result_type(draw, specs, fusable)
    real = dtype.kind != "c"
    options["out_dtype"] = out
    options["return_amax"] = draw.chance(0.5 if out in _FP8 else 0 if fusable else 0.25)
    if real and out != C64:
        options["activation"] = draw.choice([None, "relu", "gelu"])
        if not fusable and draw.chance(0.15):
            options["activation"] = "silu"

    own = F16 if out == F16 else I32 if dtype == I8 else BF16 if dtype in _FP8 else dtype
    addends = [own] if fusable else [own, F32, BF16, F16]
    if draw.chance(0.4):
        specs["c"] = spec(_draw_broadcast(draw, shape), draw.choice(addends))
    if (real or not fusable) and draw.chance(0.5):
        specs["bias"] = spec((n,), draw.choice(addends))

    scalable = out in _FP8 or not (fusable and ("bias" in specs or options.get("activation")))
    odds = {"alpha": 0.35, "beta": 0.6 * ("c" in specs), "out_scale": 0.5 * scalable}
    for name in filter(lambda name: draw.chance(odds[name]), odds):
        if draw.chance(0.5):
            specs[name] = spec((), F32)
        else:
            options[name] = draw.choice([0.375, -2, 0.25 if real else 0.5 - 1j])


def _draw_mapped_axes(draw, length, specs):
    """Gives some of the arrays one more axis."""
    names = [name for name in specs if draw.chance(0.6 if name in ("a", "b") else 0.25)]
    axes = {}
    for name in names or [draw.choice(list(specs))]:
        shape = list(specs[name].shape)
        axes[name] = draw.choice([0, draw.randint(0, len(shape))])
        shape.insert(axes[name], length)
        specs[name] = spec(shape, specs[name].dtype)
    return axes
