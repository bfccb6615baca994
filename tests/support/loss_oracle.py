"""`linear_cross_entropy` and its gradients in NumPy at double precision, and problems for it."""

import jax
import numpy as np

import jax_ltgemm as lt
from tests.support.oracle import BF16, F16, F32, F64, normal, wide

DIFFERENTIABLE = ("x", "w", "bias", "weights")
# How far a token's or a class's gradient may be off. It takes three roundings in a row.
TOLERANCES = {BF16: 3 * 2**-8, F16: 3 * 2**-11, F32: 1e-4, F64: 1e-11}


def problem(tokens=(3, 50), width=40, classes=296, dtype=BF16, seed=0, extras=()):
    """The array arguments. The logits have a deviation of 2."""
    rng = np.random.default_rng(seed)
    arrays = {
        "x": normal((*tokens, width), dtype, seed),
        "w": (normal((width, classes), seed=seed + 1) * 2 / width**0.5).astype(dtype),
        "labels": rng.integers(0, classes, tokens, np.int32),
        "bias": normal((classes,), seed=seed + 2),
        "weights": rng.uniform(0.5, 2, tokens).astype(F32),
    }
    return {name: arrays[name] for name in ("x", "w", "labels", *extras)}


def oracle(x, w, labels, bias=None, weights=None, cotangent=1, **options):
    """The loss, and by name the gradients and the sizes of the terms that each row of them sums."""
    smoothing, z_loss = options.get("label_smoothing", 0), options.get("z_loss", 0)
    cap, reduction = options.get("soft_cap"), options.get("reduction", "mean")
    counts = (labels != options.get("ignore_index", -100)).ravel()
    rows = np.where(counts[:, None], wide(x).reshape(-1, len(w)), 0)
    z = rows @ wide(w) + (0 if bias is None else wide(bias))
    z = cap * np.tanh(z / cap) if cap else z
    is_label = np.arange(z.shape[1]) == np.where(counts, labels.ravel(), 0)[:, None]

    total = np.logaddexp.reduce(z, 1)
    others = np.logaddexp.reduce(np.where(is_label, -np.inf, z), 1)
    with np.errstate(invalid="ignore"):
        losses = np.logaddexp(0, others - z[is_label]) + z_loss * total**2
    losses = np.where(counts, losses + (smoothing and smoothing * (z[is_label] - z.mean(1))), 0)
    slopes = np.exp(z - total[:, None])
    slopes = np.where(is_label, -np.exp(others - total)[:, None], slopes) + (
        2 * z_loss * total[:, None] * slopes + smoothing * (is_label - 1 / z.shape[1])
    )

    shares = counts * (1 if weights is None else wide(weights).ravel())
    divisor = (shares.sum() or np.inf) if reduction == "mean" else 1
    each = shares * losses / divisor
    factors = np.ravel(cotangent) / divisor
    slopes *= (factors * shares)[:, None] * (1 - (z / cap) ** 2 if cap else 1)
    gradients = {
        "x": (slopes @ wide(w).T).reshape(x.shape),
        "w": rows.T @ slopes,
        "bias": slopes.sum(0),
        "weights": (factors * counts * (losses - (reduction == "mean") * each.sum())),
    }
    sizes = {
        "x": (np.abs(slopes) @ np.abs(wide(w).T)).reshape(x.shape),
        "w": np.abs(rows.T) @ np.abs(slopes),
        "bias": np.abs(slopes).sum(0),
        "weights": np.abs(factors) * counts * (np.abs(losses) + np.abs(each).sum()),
    }
    for found in gradients, sizes:
        found["weights"] = found["weights"].reshape(labels.shape)
    return each.reshape(labels.shape) if reduction == "none" else each.sum(), gradients, sizes


def both_passes(arrays, cotangent=1, tied=False, loss=lt.linear_cross_entropy, **options):
    """The loss and its gradients, under `jit`. A tied head is passed as a transposed table."""

    def step(varied, labels):
        def function(varied):
            w = varied["w"].T if tied else varied["w"]
            return loss(**varied | {"w": w}, labels=labels, **options)

        value, backward = jax.vjp(function, varied)
        return value, backward(
            np.asarray(cotangent, value.dtype) + 0 * jax.numpy.zeros_like(value)
        )[0]

    varied = {name: arrays[name] for name in DIFFERENTIABLE if name in arrays}
    value, gradients = jax.jit(step)(
        varied | {"w": arrays["w"].T} if tied else varied, arrays["labels"]
    )
    return value, gradients | {"w": gradients["w"].T} if tied else gradients


def assert_right(found, arrays, cotangent=1, largest_logit=16, **options):
    """Every element is within a rounding of the terms that it sums. Logits are float32."""
    (value, gradients), dtype = found, arrays["x"].dtype
    want, want_gradients, sizes = oracle(**arrays, cotangent=cotangent, **options)
    assert value.dtype == (F64 if dtype == F64 else F32)
    of_logits = 8 * largest_logit * np.finfo(value.dtype).eps
    is_signed = options.get("label_smoothing") or options.get("z_loss")
    np.testing.assert_allclose(value, want, rtol=of_logits, atol=of_logits if is_signed else 1e-25)
    for name, got in gradients.items():
        assert got.dtype == arrays[name].dtype
        # Smoothing is subtracted afterwards, and a cap's slope has only an absolute precision.
        floor = sizes[name].max(initial=0) if is_signed or options.get("soft_cap") else 1e-20
        slack = (TOLERANCES[dtype] + of_logits) * (sizes[name] + floor / 4)
        if options.get("reduction") != "none" and np.frexp(abs(cotangent))[0] != 0.5:
            slack *= 4 / 3  # A sum's gradients are finished first, and then scaled and rounded.
        slack += 2**-24 if got.dtype == F16 else 0
        wrong = ~(np.abs(wide(got) - want_gradients[name]) <= slack)
        assert not wrong.any(), (
            f"{wrong.sum()} of {wrong.size} are wrong for {name}, as at {np.argwhere(wrong)[0]}: "
            f"got {wide(got)[wrong][:5]}, want {want_gradients[name][wrong][:5]}"
        )


def check(arrays, cotangent=1, tied=False, largest_logit=16, **options):
    """float32 operands are multiplied in full, so that a GPU can meet their tolerance."""
    with jax.default_matmul_precision("highest"):
        found = both_passes(arrays, cotangent, tied, **options)
    assert_right(found, arrays, cotangent, largest_logit, **options)
    return found
