"""The problems, their targets, and how jax_ltgemm and XLA each spell them."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import jax_ltgemm as lt

BF16, F16, F32, E4M3 = jnp.bfloat16, jnp.float16, jnp.float32, jnp.float8_e4m3fn
FAST = "ANY_F8_ANY_F8_F32_FAST_ACCUM"
LAYERS = "bf16 layer"

Spelling = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Race:
    """One problem. Each spelling takes the inputs as keywords, named as `gemm` names them.

    Attributes:
        target: The least that XLA's best time over ours should be.
        torch_target: The same for PyTorch's time.
        options: `gemm`'s static arguments.
        extras: The shapes of the inputs besides `a` and `b`.
        copies: How many products, on distinct inputs, share one jit. By default, enough to hide
            the cost of calling it.
        asides: Spellings that are timed and shown, but are not the peer of the target.
    """

    name: str
    shape: tuple[int, int, int]
    dtype: Any
    xla: dict[str, Spelling]
    target: float | None = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    extras: dict[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    copies: int | None = None
    asides: dict[str, Spelling] = dataclasses.field(default_factory=dict)
    torch_target: float | None = None

    @property
    def flops(self) -> int:
        m, n, k = self.shape
        return 2 * m * n * k

    @property
    def transpose_b(self) -> bool:
        return self.options.get("transpose_b", False)

    def ours(self, **inputs: jax.Array) -> jax.Array:
        return lt.gemm(**inputs, **self.options, implementation="cuda")


def _dot_t(a: jax.Array, b: jax.Array, dtype: Any, precision: Any = None) -> jax.Array:
    return lax.dot_general(a, b, (((1,), (1,)), ((), ())), precision, dtype)


def _padded_by_hand(a: jax.Array, b: jax.Array) -> jax.Array:
    k, n = b.shape
    a, b = jnp.pad(a, ((0, 0), (0, -k % 8))), jnp.pad(b, ((0, -k % 8), (0, -n % 8)))
    return jnp.dot(a, b)[:, :n]


def _dequantized(x: jax.Array, scale: jax.Array) -> jax.Array:
    tiles = x.reshape(scale.shape[0], -1, scale.shape[1], 128).astype(F32)
    return (tiles * scale[:, None, :, None]).astype(BF16).reshape(x.shape)


_DOT: dict[str, Spelling] = {"jnp.dot": lambda a, b: jnp.dot(a, b)}
_BIAS_GELU: dict[str, Spelling] = {
    "gelu(dot + bias)": lambda a, b, bias: jax.nn.gelu(jnp.dot(a, b) + bias),
}
_PER_TENSOR: dict[str, Spelling] = {
    "dot * bf16 scale": lambda a, b, a_scale, b_scale: (
        _dot_t(a, b, BF16) * (a_scale * b_scale).astype(BF16)
    ),
    "scaled operands": lambda a, b, a_scale, b_scale: _dot_t(
        a.astype(BF16) * a_scale.astype(BF16), b.astype(BF16) * b_scale.astype(BF16), BF16
    ),
}
_PER_ROW: dict[str, Spelling] = {
    f"{jnp.dtype(dtype)} dot * scales": lambda a, b, a_scale, b_scale, dtype=dtype: (
        _dot_t(a, b, dtype, "highest") * a_scale * b_scale.T
    ).astype(BF16)
    for dtype in (BF16, F32)
}
_PER_BLOCK: dict[str, Spelling] = {
    "dequantise first": lambda a, b, a_scale, b_scale: _dot_t(
        _dequantized(a, a_scale), _dequantized(b, b_scale), BF16
    ),
}
_INT8: dict[str, Spelling] = {"dot": lambda a, b: _dot_t(a, b, jnp.int32)}
_SCALED_INT8: dict[str, Spelling] = {
    "dot * scales": lambda a, b, a_scale, b_scale: (
        _dot_t(a, b, jnp.int32) * a_scale * b_scale.T
    ).astype(BF16)
}

_LAYER_SHAPES = [
    # Llama 3 8B: the MLP from decoding to training, then attention.
    (16, 14336, 4096),
    (128, 4096, 14336),
    (512, 14336, 4096),
    (2048, 4096, 14336),
    (8192, 14336, 4096),
    (1, 4096, 4096),
    (64, 6144, 4096),
    (4096, 4096, 4096),
    # GPT-2's MLP, BERT-large's, and Llama 3 70B's.
    (8192, 3072, 768),
    (8192, 768, 3072),
    (4096, 4096, 1024),
    (1024, 28672, 8192),
]
_LLAMA, _GPT2 = (8192, 14336, 4096), (8192, 3072, 768)
_TN = {"transpose_b": True}
_BY_HAND = {"padded by hand": _padded_by_hand}

RACES = [
    *(
        Race(
            LAYERS,
            shape,
            BF16,
            _DOT,
            0.95,
            torch_target=0.95 if math.prod(shape) >= 2**36 else None,
        )
        for shape in _LAYER_SHAPES
    ),
    Race("bf16, 32 in one jit", (256, 256, 256), BF16, _DOT, 0.8, copies=32),
    Race("bf16, alone in a jit", (1024, 1024, 1024), BF16, _DOT, 0.85, copies=1),
    Race("bias + GELU", _GPT2, BF16, _BIAS_GELU, 1.5, {"activation": "gelu"}, {"bias": (3072,)}),
    Race("bf16, misaligned", (8192, 50257, 768), BF16, _DOT, 1.45, asides=_BY_HAND),
    Race("bf16, misaligned", (4095, 4097, 4099), BF16, _DOT, 2.3, asides=_BY_HAND),
    Race(
        "FP8 per tensor, fast",
        _LLAMA,
        E4M3,
        _PER_TENSOR,
        0.95,
        _TN | {"precision": FAST},
        {"a_scale": (), "b_scale": ()},
        torch_target=0.93,
    ),
    Race(
        "FP8 per row, precise",
        _GPT2,
        E4M3,
        _PER_ROW,
        1.5,
        _TN,
        {"a_scale": (8192, 1), "b_scale": (3072, 1)},
        torch_target=0.93,
    ),
    Race(
        "FP8 128-blocks",
        _LLAMA,
        E4M3,
        _PER_BLOCK,
        1.6,
        _TN,
        {"a_scale": (8192, 32), "b_scale": (112, 32)},
    ),
    Race("int8 to int32", _LLAMA, jnp.int8, _INT8, 0.95, _TN),
    *(
        Race(
            "int8 with row scales",
            (m, n, k),
            jnp.int8,
            _SCALED_INT8,
            1.15,
            options=_TN | {"out_dtype": BF16},
            extras={"a_scale": (m, 1), "b_scale": (n, 1)},
        )
        for m, n, k in (_LLAMA, _GPT2)
    ),
]


def sweep(step: int) -> Iterator[Race]:
    """Square float16 products. Layouts have cuBLAS's names: TN has K last in both operands.

    XLA refuses 16-bit accumulation on an H100, so `jnp.dot` has its default throughout.
    """
    dots = {"NN": _DOT, "TN": {"jnp.dot": lambda a, b: jnp.dot(a, b.T)}}
    for size in range(step, 16384 + 1, step):
        for layout, dot in dots.items():
            for bits, precision in ((16, "F16_F16_F16"), (32, None)):
                options = {"transpose_b": layout == "TN", "precision": precision}
                name = f"{layout}, {bits}-bit accumulation"
                yield Race(name, (size, size, size), F16, dot, options=options)
