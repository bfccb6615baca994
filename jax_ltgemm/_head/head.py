"""`Head`: the options of an output head and its loss, the arrays it has, and its definition."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._core.axes import batch_labels
from jax_ltgemm._core.dtypes import BF16, at_least_f32
from jax_ltgemm._core.problem import Implementation

Arrays = Mapping[str, jax.Array]

# The most that the slopes of all tokens may take, unless the caller sets a chunk size.
MOST_BYTES = 6 * 2**30
PARAMETERS = ("x", "w", "bias")  # The operands that have derivatives.

# The axes of each operand and result. `*` stands for those of the tokens.
_AXES = {
    # The operands. Only `bias` is optional. A label of -1 means that the token has none.
    **{"x": "*k", "w": "kn", "bias": "n", "labels": "*"},
    # Each token's loss. Its derivative by the token's logits is `factor * slopes`.
    **{"losses": "*", "factor": "*", "slopes": "*n"},
    # Forward mode: from the tangents of some operands, that of the losses.
    **{"x_tangent": "*k", "w_tangent": "kn", "bias_tangent": "n", "tangent": "*"},
    # Reverse mode: from the cotangent of the losses, the gradients of some operands.
    **{"cotangent": "*", "x_gradient": "*k", "w_gradient": "kn", "bias_gradient": "n"},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Head:
    """With `z = soft_cap * tanh((x @ w + bias) / soft_cap)` and `L = logsumexp(z)`, a loss is

        L - (1 - smoothing) * z[label] + z_loss * L**2     for a token with a label,
        unlabelled * L + z_loss * L**2                     for one without,

    less `mean_share * mean(z)`.

    Attributes:
        padding: How many of the last columns of `w` are no classes.
        chunk_size: The most tokens on a device whose logits may exist at once. It may be infinite.
    """

    smoothing: float = 0.0
    mean_share: float = 0.0
    unlabelled: float = 1.0
    z_loss: float = 0.0
    soft_cap: float | None = None
    padding: int = 0
    chunk_size: float | None = None
    precision: lax.Precision = lax.Precision.DEFAULT
    implementation: Implementation | None = None

    @property
    def insists_on_a_kernel(self) -> bool:
        return self.implementation in ("cuda", "cublaslt")

    def capped(self, logits: jax.Array) -> jax.Array:
        return self.soft_cap * jnp.tanh(logits / self.soft_cap) if self.soft_cap else logits


def is_by_token(name: str) -> bool:
    return "*" in _AXES[name]


def axes_of(name: str, token_rank: int) -> str:
    return _AXES[name].replace("*", batch_labels(token_rank))


def type_of(name: str, operand_type: np.dtype) -> np.dtype:
    """A result's type. Slopes and gradients need float32's range, which bfloat16 has."""
    is_large = name in ("slopes", "x_gradient", "w_gradient")
    return BF16 if is_large and operand_type == BF16 else at_least_f32(operand_type)


def definition(head: Head, operands: Arrays) -> dict[str, Any]:
    """Every result, with all logits at once and a `factor` of 1. It serves higher derivatives."""
    labels, wide = operands["labels"], at_least_f32(operands["x"].dtype)
    given = {name: operands[name].astype(wide) for name in PARAMETERS if name in operands}

    def logits_of(arrays: Arrays) -> jax.Array:
        logits = jnp.tensordot(arrays["x"], arrays["w"], 1, precision=head.precision)
        return logits + jnp.broadcast_to(arrays.get("bias", 0), logits.shape)

    def losses_of(logits: jax.Array) -> jax.Array:
        z = head.capped(logits[..., : logits.shape[-1] - head.padding])
        total = jax.nn.logsumexp(z, -1)
        picked = jnp.take_along_axis(z, labels[..., None], -1, mode="clip")[..., 0]
        losses = jnp.where(
            labels < 0, head.unlabelled * total, total - (1 - head.smoothing) * picked
        )
        losses += head.z_loss * total**2 if head.z_loss else 0
        return losses - head.mean_share * z.mean(-1) if head.mean_share else losses

    logits, to_operands = jax.vjp(logits_of, given)
    losses, to_logits = jax.vjp(losses_of, logits)
    (slopes,) = to_logits(jnp.ones_like(losses))
    results = {"losses": losses, "slopes": slopes, "factor": jnp.ones_like(losses)}
    if "cotangent" in operands:
        (gradients,) = to_operands(slopes * operands["cotangent"][..., None])
        return results | {f"{name}_gradient": x for name, x in gradients.items()}
    tangents = {
        name: operands.get(f"{name}_tangent", jnp.zeros_like(x)).astype(wide)
        for name, x in given.items()
    }
    return results | {"tangent": (slopes * jax.jvp(logits_of, [given], [tangents])[1]).sum(-1)}
