"""Language models and their losses, written as by someone who has never heard of this library.

Weights are float32, and are cast to bfloat16 where they are used. Each head is the tied embedding.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.races import BF16, F32

Policy = Callable[..., bool]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Llama:
    """Llama 3, or with `norms_heads` Qwen3.

    Attributes:
        norms_heads: Each head of the queries and keys has an RMSNorm.
        policy: If there is one, each layer is under `jax.checkpoint` with it.
    """

    layers: int
    width: int
    hidden: int
    query_heads: int
    key_heads: int
    head: int
    vocabulary: int
    norms_heads: bool = False
    is_scanned: bool = True
    policy: Policy | None = None

    def init(self, key: jax.Array, tokens: jax.Array, dtype: Any = F32) -> Any:
        queries, keys = self.query_heads * self.head, self.key_heads * self.head
        matrices = {
            "q": (self.width, queries),
            "k": (self.width, keys),
            "v": (self.width, keys),
            "out": (queries, self.width),
            "gate": (self.width, self.hidden),
            "up": (self.width, self.hidden),
            "down": (self.hidden, self.width),
        }
        gains = dict.fromkeys(("attention_norm", "mlp_norm"), self.width)
        gains |= dict.fromkeys(("q_norm", "k_norm") if self.norms_heads else (), self.head)

        def draw(index: int, *shape: int) -> jax.Array:
            return 0.02 * jax.random.normal(jax.random.fold_in(key, index), shape, dtype)

        stacks = {name: jnp.ones((self.layers, length), dtype) for name, length in gains.items()}
        for index, (name, shape) in enumerate(matrices.items(), start=1):
            stacks[name] = draw(index, self.layers, *shape)
        apart = [{name: x[index] for name, x in stacks.items()} for index in range(self.layers)]
        return {
            "embedding": draw(0, self.vocabulary, self.width),
            "layers": stacks if self.is_scanned else apart,
            "norm": jnp.ones(self.width, dtype),
        }

    def loss(self, params: Any, tokens: jax.Array) -> jax.Array:
        def layer(x: jax.Array, w: dict[str, jax.Array]) -> jax.Array:
            q, k, v = self.project(x, w, jnp.arange(x.shape[1]))
            return self.finish(x, attend(q, k, v), w)

        if self.policy:
            layer = jax.checkpoint(layer, policy=self.policy, prevent_cse=not self.is_scanned)
        x = params["embedding"][tokens[:, :-1]].astype(BF16)
        if self.is_scanned:
            x, _ = lax.scan(lambda x, w: (layer(x, w), None), x, params["layers"])
        else:
            x = functools.reduce(layer, params["layers"], x)
        logits = rms_norm(x, params["norm"]) @ params["embedding"].astype(BF16).T
        return _mean_loss(logits, tokens)

    def project(self, x: jax.Array, w: Any, positions: jax.Array) -> tuple[jax.Array, ...]:
        """A layer up to its attention: the queries, keys and values."""
        normed = rms_norm(x, w["attention_norm"])
        q, k, v = (_dense(normed, w[name]).reshape(*x.shape[:2], -1, self.head) for name in "qkv")
        if self.norms_heads:
            q, k = rms_norm(q, w["q_norm"]), rms_norm(k, w["k_norm"])
        return _rotate(q, positions), _rotate(k, positions), v

    def finish(self, x: jax.Array, attended: jax.Array, w: Any) -> jax.Array:
        """A layer after its attention."""
        x += _dense(lax.collapse(attended, 2), w["out"])
        normed = rms_norm(x, w["mlp_norm"])
        hidden = jax.nn.silu(_dense(normed, w["gate"])) * _dense(normed, w["up"])
        return x + _dense(hidden, w["down"])


class _Gpt2Layer(nn.Module):
    heads: int

    @nn.compact
    def __call__(self, x: jax.Array, _: None) -> tuple[jax.Array, None]:
        dense = functools.partial(nn.Dense, dtype=BF16, kernel_init=nn.initializers.normal(0.02))
        width = x.shape[-1]
        projections = jnp.split(dense(3 * width)(nn.LayerNorm(dtype=BF16)(x)), 3, axis=-1)
        mixed = attend(*(each.reshape(*x.shape[:2], self.heads, -1) for each in projections))
        x += dense(width)(mixed.reshape(x.shape))
        hidden = nn.gelu(dense(4 * width)(nn.LayerNorm(dtype=BF16)(x)))
        return x + dense(width)(hidden), None


class Gpt2(nn.Module):
    """GPT-2 in Flax, with scanned layers. With a `policy`, each is under `nn.remat`."""

    layers: int
    width: int
    heads: int
    vocabulary: int
    policy: Policy | None = None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        table = functools.partial(
            nn.Embed, features=self.width, dtype=BF16, embedding_init=nn.initializers.normal(0.02)
        )
        embedding, inputs = table(self.vocabulary), tokens[:, :-1]
        x = embedding(inputs) + table(inputs.shape[1])(jnp.arange(inputs.shape[1])[None])
        layer: Any = _Gpt2Layer
        if self.policy:
            layer = nn.remat(layer, policy=self.policy, prevent_cse=False)
        stack = nn.scan(
            layer, variable_axes={"params": 0}, split_rngs={"params": True}, length=self.layers
        )
        x, _ = stack(self.heads, name="layers")(x, None)
        return _mean_loss(embedding.attend(nn.LayerNorm(dtype=BF16)(x)), tokens)

    @nn.nowrap
    def loss(self, params: Any, tokens: jax.Array) -> Any:
        return self.apply(params, tokens)


def attend(q: jax.Array, k: jax.Array, v: jax.Array, lengths: jax.Array | None = None) -> jax.Array:
    """It is causal, or looks at the first `lengths` keys of a cache."""
    implementation: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        is_causal=lengths is None,
        key_value_seq_lengths=lengths,
        implementation=implementation,
    )


def _dense(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w.astype(BF16)


def rms_norm(x: jax.Array, gain: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    wide *= lax.rsqrt(jnp.mean(jnp.square(wide), -1, keepdims=True) + 1e-6)
    return (wide * lax.broadcast_to_rank(gain, x.ndim)).astype(x.dtype)


def _rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """The rotary embedding of `x[batch, position, head, :]`."""
    first, second = jnp.split(x, 2, axis=-1)
    frequencies = 10_000.0 ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    angles = jnp.outer(positions, frequencies)[None, :, None]
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)


def _mean_loss(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(F32), tokens[:, 1:]).mean()
