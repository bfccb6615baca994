"""Training steps: layers that are raced forward and backward, and their targets."""

import dataclasses
import functools
from collections.abc import Callable

import jax

import jax_ltgemm as lt

TOKENS = 8192

Layer = Callable[..., jax.Array]


@dataclasses.dataclass(frozen=True)
class Entry:
    """One way in which jax_ltgemm runs a step.

    Attributes:
        targets: For each peer, the least that its time over ours should be.
        tolerance: The most that a result or a gradient may differ from XLA's, relative to its norm.
    """

    layer: Layer
    targets: dict[str, float]
    tolerance: float = 0.02


@dataclasses.dataclass(frozen=True)
class Step:
    """A layer in bfloat16, as XLA runs it and as we do. `shapes` are those of its arguments."""

    name: str
    shapes: list[tuple[int, ...]]
    xla: Layer
    ours: dict[str, Entry]


XLA = "XLA"


def _linear(k: int, n: int) -> Step:
    ours = functools.partial(lt.linear, implementation="cublaslt")
    return Step(
        f"Linear {k} to {n}, with bias",
        [(TOKENS, k), (k, n), (n,)],
        lambda x, w, bias: x @ w + bias,
        {"linear": Entry(ours, {XLA: 0.97})},
    )


def _mlp(width: int, hidden: int) -> Step:
    ours = functools.partial(lt.mlp, implementation="cublaslt")
    return Step(
        f"GELU MLP {width}, {hidden}",
        [(TOKENS, width), (width, hidden), (hidden,), (hidden, width), (width,)],
        lambda x, w1, b1, w2, b2: jax.nn.gelu(x @ w1 + b1) @ w2 + b2,
        {"mlp": Entry(ours, {XLA: 1.03})},
    )


STEPS = [_linear(768, 3072), _linear(4096, 16384), _mlp(768, 3072), _mlp(4096, 16384)]
