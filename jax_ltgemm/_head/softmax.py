"""The losses and the slopes of one chunk of tokens, on one device's share of the classes.

A token's exponentials are `exp(z - offset)` for every class but its label. Summing the others apart
from the label keeps all digits of a tiny loss. They become the slopes as they are: only the label's
entry is written afterwards, and the division by their sum is left to the token's `factor`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._backends import exponentials
from jax_ltgemm._core.axes import Labelled, Size
from jax_ltgemm._core.dtypes import F32, I32
from jax_ltgemm._head.head import Head, type_of

# The kernel needs its offsets before it has seen any logits. We guess this much above the label's,
# and try again if a logit is this much above the guess. Both leave room in bfloat16's range for the
# sums, and for a factor times a cotangent.
_HEADROOM, _MOST_EXCESS = 20, 35
# The slopes are divided by the coefficient of `logsumexp`. This stands in for one of exactly 0.
_ALMOST_ZERO = 2**-40


class Classes(NamedTuple):
    """One device's columns of the head.

    Attributes:
        mesh_axes: The devices that have the other columns.
        logits_of: Multiplies tokens by `w` into float32, or is `None` if our kernel is to.
    """

    w: Labelled
    bias: jax.Array | None
    mesh_axes: tuple[str, ...]
    logits_of: Callable[[jax.Array], jax.Array] | None

    @property
    def first(self) -> jax.Array | int:
        return lax.axis_index(self.mesh_axes) * self.w.length("n") if self.mesh_axes else 0

    def count(self, head: Head) -> Size:
        """The number of classes on all devices."""
        shards = lax.axis_size(self.mesh_axes) if self.mesh_axes else 1
        return self.w.length("n") * shards - head.padding

    def sum(self, x: jax.Array) -> jax.Array:
        return lax.psum(x, self.mesh_axes) if self.mesh_axes else x

    def max(self, x: jax.Array) -> jax.Array:
        return lax.pmax(x, self.mesh_axes) if self.mesh_axes else x


def softmax(head: Head, classes: Classes, x: jax.Array, labels: jax.Array) -> dict[str, jax.Array]:
    """`losses`, `slopes` and `factor`, for `x[T, K]` and `labels[T]`."""
    columns = labels - classes.first
    is_here = (columns >= 0) & (columns < classes.w.length("n"))
    columns = jnp.where(is_here, columns, classes.w.length("n"))
    run = _in_xla if classes.logits_of else _in_the_kernel
    return run(head, classes, x, labels >= 0, columns)


def _in_xla(
    head: Head, classes: Classes, x: jax.Array, has_label: jax.Array, columns: jax.Array
) -> dict[str, jax.Array]:
    assert classes.logits_of
    z = classes.logits_of(x)
    z = head.capped(z if classes.bias is None else z + classes.bias[None])
    index = lax.broadcasted_iota(I32, z.shape, 1)
    is_label, is_class = index == columns[:, None], index + classes.first < classes.count(head)
    offset = classes.max(jnp.where(is_class, z, -jnp.inf).max(1))
    others = jnp.where(is_class & ~is_label, jnp.exp(z - offset[:, None]), 0)
    picked = classes.sum(jnp.where(is_label, z, 0).sum(1))
    losses, factor, at_label = _finish(head, has_label, picked, offset, classes.sum(others.sum(1)))
    slopes = jnp.where(is_label, at_label[:, None], others)
    if head.mean_share:
        share = head.mean_share / jnp.asarray(classes.count(head), z.dtype)
        losses -= share * classes.sum(jnp.where(is_class, z, 0).sum(1))
        slopes -= jnp.where(is_class, share / factor[:, None], 0)
    slopes = (slopes * _slope_of_cap(head, z)).astype(type_of("slopes", x.dtype))
    return {"losses": losses, "slopes": slopes, "factor": factor}


def _in_the_kernel(
    head: Head, classes: Classes, x: jax.Array, has_label: jax.Array, columns: jax.Array
) -> dict[str, jax.Array]:
    # Any logit will do as a guess for a token with no label, but a masked one would be a poor one.
    w, bias, is_here = classes.w, classes.bias, columns < classes.w.length("n")
    guessed = jnp.where(is_here, columns, 0 if bias is None else bias.argmax().astype(I32))
    rows = jnp.take(w.array, guessed, w.axes.index("n"), mode="clip")
    own = (x.astype(F32) * (rows if w.axes == "nk" else rows.T).astype(F32)).sum(1)
    own = head.capped(own if bias is None else own + bias[guessed])
    picked = classes.sum(jnp.where(is_here, own, 0))
    guess = jnp.where(has_label, picked, classes.max(own))
    guess = jnp.maximum(guess + _HEADROOM, jnp.finfo(F32).min)

    count = jnp.clip(classes.count(head) - classes.first, 0, w.length("n"))
    call = exponentials.Call(x, w, bias, columns, count, head.soft_cap)
    first = call.launch(guess)
    largest = classes.max(first.maxima)
    overflows = largest - guess > _MOST_EXCESS
    offset = jnp.where(overflows, largest, guess)
    found = call.launch_again(offset, first, overflows.any())

    losses, factor, at_label = _finish(head, has_label, picked, offset, classes.sum(found.sums))
    at_label = (at_label * _slope_of_cap(head, picked)).astype(found.values.dtype)
    entries = found.values.at[jnp.arange(len(x), dtype=I32), columns]
    slopes = entries.set(at_label, mode="drop", unique_indices=True, indices_are_sorted=True)
    return {"losses": losses, "slopes": slopes, "factor": factor}


def _finish(
    head: Head, has_label: jax.Array, picked: jax.Array, offset: jax.Array, others: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's loss, its factor and its label's slope.

    `picked` is the label's logit, which is at most `offset`. `others` is the exponentials' sum.
    """
    own = jnp.where(has_label, jnp.exp(picked - offset), 0)
    total = others + own
    logsumexp = offset + jnp.log(total)
    losses = jnp.where(others < own, jnp.log1p(others / own), offset - picked + jnp.log(total))
    losses += head.smoothing * picked if head.smoothing else 0
    losses = jnp.where(has_label, losses, head.unlabelled * logsumexp)
    losses += head.z_loss * logsumexp**2 if head.z_loss else 0

    of_z_loss = 2 * head.z_loss * logsumexp if head.z_loss else 0
    coefficient = jnp.where(has_label, 1, jnp.asarray(head.unlabelled, total.dtype)) + of_z_loss
    factor = jnp.where(coefficient == 0, _ALMOST_ZERO, coefficient) / total
    slope = of_z_loss + head.smoothing - coefficient * (others / total)
    return losses, factor, slope / factor


def _slope_of_cap(head: Head, z: jax.Array) -> jax.Array | int:
    return (1 - z / head.soft_cap) * (1 + z / head.soft_cap) if head.soft_cap else 1
