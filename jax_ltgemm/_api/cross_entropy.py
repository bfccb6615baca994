"""`linear_cross_entropy`: an output head and its loss, as one operation."""

import dataclasses
import functools
import math
import numbers
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_ltgemm._api.linear import check_layer
from jax_ltgemm._api.options import check_options
from jax_ltgemm._api.run import SCOPE
from jax_ltgemm._backends.exponentials import ALIGNMENT
from jax_ltgemm._core.checks import as_array, check_quantizable
from jax_ltgemm._core.dtypes import I32, at_least_f32
from jax_ltgemm._core.precision import under_recipe
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._head import primitive, products
from jax_ltgemm._head.head import Head
from jax_ltgemm._quantize.frozen import Frozen
from jax_ltgemm._sharding import meshes

Reduction = Literal["mean", "sum", "none"]

_FAST_ALIGNMENT = 64  # Rows of logits then fill whole cache lines.


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike | Frozen,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ignore_index: int | None = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    chunk_size: int | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """The softmax cross-entropy of the logits `x @ w + bias`, faster and in far less memory.

    For `x[..., D]`, `w[D, V]` and `bias[V]`, each token has this loss, in float32 or float64::

        z = x @ w + bias                      # Not rounded to the type of x.
        z = soft_cap * tanh(z / soft_cap)     # If there is a cap.
        L = logsumexp(z)
        weights * (L - (1 - label_smoothing) * z[label] - label_smoothing * mean(z) + z_loss * L**2)

    Gradients flow to `x`, `w`, `bias` and `weights`. Without a cap or smoothing, a bias of `-inf`
    masks a class. On a mesh, the tokens and the classes may be sharded.

    Args:
        w: For a tied embedding, pass `table.T`, which moves no data. It may be frozen.
        labels: Integers, with the shape of `x` but for its last axis. One outside `[0, V)` makes
            its token's loss NaN.
        weights: A real number for each token.
        ignore_index: A token with this label has a loss of 0 and reaches no gradient, even if its
            row of `x` is NaN.
        reduction: `"none"` gives each token's loss, and `"sum"` their sum. `"mean"` divides that by
            the sum of the weights of the tokens that are not ignored, and is 0 if that is.
        chunk_size: The most tokens on a device whose logits exist at once. With `None`, they take
            at most 16 bits each and 6 GiB in all. Chunks cost little time, except under `"none"`,
            whose backward pass must then compute the logits again.
        implementation: As for `gemm`.
    """
    options = check_options(implementation=implementation)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction is {reduction!r}. Pass "mean", "sum" or "none".')
    smoothing = _check_number("label_smoothing", label_smoothing, 0, 1)
    head = Head(
        smoothing=smoothing,
        mean_share=smoothing,
        z_loss=_check_number("z_loss", z_loss, 0),
        soft_cap=None if soft_cap is None else _check_number("soft_cap", soft_cap, 2.0**-100),
        chunk_size=_check_integer("chunk_size", chunk_size, least=1),
        precision=under_recipe(options.precision),
        implementation=implementation,
    )
    x = as_array("x", x)
    check_quantizable("x", x, "for a loss")
    w, bias = check_layer(x.shape, w, bias, options)
    w = w.dequantize(x.dtype) if isinstance(w, Frozen) else w
    check_quantizable("w", w, "for a loss")
    if w.shape[1] == 0:
        raise ValueError(f"w has shape {w.shape}, but a loss needs at least one class.")
    labels = _check_by_token("labels", labels, x)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels has type {labels.dtype}. Pass the index of each token's class.")
    weights = None if weights is None else _check_by_token("weights", weights, x)
    for name, array in ("bias", bias), ("weights", weights):
        if array is not None and jnp.iscomplexobj(array):
            raise TypeError(f"{name} has type {array.dtype}. Pass real numbers.")
    ignored = _check_integer("ignore_index", ignore_index)
    # Behind a `jit` of our own, the lowering could not see that `w` is a transposed table.
    loss = _loss if isinstance(w, jax.core.Tracer) else _jitted_loss
    return loss(head, ignored, reduction, x, w, bias, labels, weights)


@functools.partial(jax.named_call, name=SCOPE)
def _loss(
    head: Head,
    ignore_index: int | None,
    reduction: Reduction,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    weights: jax.Array | None,
) -> jax.Array:
    wide = at_least_f32(*(each.dtype for each in (x, w, bias, weights) if each is not None))
    labels = like_tokens(labels, x)
    limits = jnp.iinfo(labels.dtype)
    can_occur = ignore_index is not None and limits.min <= ignore_index <= limits.max
    counts = labels != ignore_index if can_occur else jnp.ones_like(labels, bool)
    is_valid = counts & is_a_class(labels, w.shape[1])
    weights = jnp.where(counts, 1 if weights is None else like_tokens(weights, x), 0).astype(wide)
    if reduction == "mean":
        total = weights.sum()
        weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
    poison = jnp.where(counts & ~is_valid, jnp.nan, 0).astype(wide)

    x = jnp.where(is_valid[..., None], x, 0)
    x = x if at_least_f32(x.dtype) == wide else x.astype(wide)
    labels, weights = jnp.where(is_valid, labels.astype(I32), -1), jnp.where(is_valid, weights, 0)
    if reduction == "none":
        return primitive.weigh(head_loss(head, x, w, bias, labels), weights) + poison
    return head_loss(head, x, w, bias, labels, weights) + poison.sum()


_jitted_loss = jax.jit(_loss, static_argnums=(0, 1, 2))


def head_loss(
    head: Head,
    x: jax.Array,
    w: jax.Array,
    bias: jax.Array | None,
    labels: jax.Array,
    weights: jax.Array | None = None,
) -> jax.Array:
    """Each token's loss, or with `weights` their weighted sum. A label of -1 stands for none."""
    dtype = jnp.promote_types(x.dtype, w.dtype)
    operands = {"x": x.astype(dtype), "w": w.astype(dtype), "labels": labels}
    if bias is not None:
        operands["bias"] = bias.astype(at_least_f32(dtype))
    # Without a cap the mean logit is linear, so it needs no pass over the logits.
    mean_share = 0 if head.soft_cap else head.mean_share
    inner = dataclasses.replace(head, mean_share=head.mean_share - mean_share)
    inner, padded = _padded(inner, operands)
    if weights is None:
        loss = primitive.bind(inner, padded, "losses")["losses"]
    else:
        loss = primitive.total(inner, padded, weights)
    if not mean_share:
        return loss
    mean = primitive.sharded_like(jax.typeof(labels), mean_logit, operands)
    return loss - mean_share * (mean if weights is None else (weights * mean).sum())


def is_a_class(labels: jax.Array, classes: Any) -> jax.Array:
    fits = not isinstance(classes, int) or classes <= jnp.iinfo(labels.dtype).max
    return (labels >= 0) & (labels < classes) if fits else labels >= 0


def like_tokens(array: jax.Array, x: jax.Array) -> jax.Array:
    """Gives an array with a value for each token the explicit sharding that those have in `x`."""
    aval = jax.typeof(x)
    if mesh := meshes.explicit_mesh([aval, jax.typeof(array)]):
        spec = jax.P(*aval.sharding.spec[:-1])
        return jax.sharding.reshard(array, jax.NamedSharding(mesh, spec))
    return array


def mean_logit(operands: dict[str, jax.Array]) -> jax.Array:
    x, wide = operands["x"], at_least_f32(operands["x"].dtype)
    mean = products.inner(x, lax.broadcast_to_rank(operands["w"].mean(1, wide), x.ndim))
    return mean + operands["bias"].mean() if "bias" in operands else mean


def _padded(head: Head, operands: dict[str, jax.Array]) -> tuple[Head, dict[str, jax.Array]]:
    """Pads a vocabulary such as 50257, whose rows of logits no fast kernel could read or write."""
    of_classes = {name: operands[name] for name in ("w", "bias") if name in operands}
    classes = operands["w"].shape[1]
    is_sharded = any(jax.typeof(x).sharding.spec[-1] for x in of_classes.values())
    if is_sharded or not isinstance(classes, int) or classes % ALIGNMENT == 0:
        return head, operands
    padding = -classes % _FAST_ALIGNMENT
    for name, x in of_classes.items():
        widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, padding, 0)]
        operands = operands | {name: lax.pad(x, jnp.zeros((), x.dtype), widths)}
    return dataclasses.replace(head, padding=padding), operands


def _check_by_token(name: str, value: Any, x: jax.Array) -> jax.Array:
    array = as_array(name, value)
    if array.shape != x.shape[:-1]:
        raise ValueError(
            f"{name} has shape {array.shape}, but needs shape {x.shape[:-1]}: one entry for each "
            f"row of x, whose shape is {x.shape}."
        )
    return array


def _check_number(name: str, value: Any, least: float, most: float = 2.0**100) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(
            f"{name} is {value!r}. Pass a Python number. Under jax.jit, make it static."
        )
    if not least <= float(value) <= most:
        wanted = "from 0 to 1" if most == 1 else "above 0" if least else "of at least 0"
        raise ValueError(f"{name} is {value!r}. Pass a finite number {wanted}.")
    return float(value)


def _check_integer(name: str, value: Any, least: float = -math.inf) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {value!r}. Pass a Python integer, or None.")
    if int(value) < least:
        raise ValueError(f"{name} is {value}. Pass at least {least}, or None.")
    return int(value)
