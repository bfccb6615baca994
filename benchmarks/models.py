"""The layers that are raced under a recipe. Each makes its products with `dense(x, w)`.

Those with a SwiGLU MLP run it as three of those, unless they are given a `fused` one.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

Dense = Callable[[jax.Array, jax.Array], jax.Array]
Mlp = Callable[..., jax.Array] | None

WIDTH, HIDDEN = 4096, 14336
SEQUENCE, HEAD, QUERY_HEADS, KEY_HEADS = 4096, 128, 32, 8

SWIGLU_SHAPES = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
BLOCK_SHAPES = [(WIDTH, (QUERY_HEADS + 2 * KEY_HEADS) * HEAD), (WIDTH, WIDTH), *SWIGLU_SHAPES]


def linear(dense: Dense, x: jax.Array, w: jax.Array) -> jax.Array:
    return dense(x, w)


def swiglu(dense: Dense, x: jax.Array, *weights: jax.Array, fused: Mlp = None) -> jax.Array:
    if fused:
        return fused(x, *weights)
    gate, up, down = weights
    return dense(jax.nn.silu(dense(x, gate)) * dense(x, up), down)


def llama_block(
    dense: Dense, x: jax.Array, qkv: jax.Array, out: jax.Array, *mlp: jax.Array, fused: Mlp = None
) -> jax.Array:
    """Llama 3 8B's, without RoPE or the norms' gains."""
    heads = dense(rms_norm(x), qkv).reshape(-1, SEQUENCE, QUERY_HEADS + 2 * KEY_HEADS, HEAD)
    q, k, v = jnp.split(heads, [QUERY_HEADS, QUERY_HEADS + KEY_HEADS], axis=2)
    mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation="cudnn")
    x += dense(mixed.reshape(x.shape), out)
    return x + swiglu(dense, rms_norm(x), *mlp, fused=fused)


def rms_norm(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-5)).astype(x.dtype)
