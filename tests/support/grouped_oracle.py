"""Grouped products and a mixture of experts in NumPy, one group or one token at a time."""

import numpy as np

from tests.support.oracle import F32, formula, silu, silu_derivative, wide


def slices(sizes, rows, offset=0, count=None):
    """The rows of each of `count` groups, from the index `offset` of `sizes` on."""
    ends = [0]
    for size in sizes:
        ends.append(min(ends[-1] + max(int(size), 0), rows))
    indices = range(offset, offset + (len(sizes) if count is None else count))
    return [slice(*ends[i : i + 2]) if 0 <= i < len(sizes) else slice(0, 0) for i in indices]


def ragged_dot(lhs, rhs, sizes, offset=0, bias=None, activation=None):
    out = np.zeros((len(lhs), rhs.shape[2]), wide(lhs[:0]).dtype)
    for e, rows in enumerate(slices(sizes, len(lhs), offset, len(rhs))):
        own_bias = None if bias is None else bias[e]
        out[rows] = formula(lhs[rows], rhs[e], bias=own_bias, activation=activation)[0]
    return out


def gradients(lhs, rhs, sizes, cotangent, offset=0):
    """Those of `lhs`, `rhs` and a bias, with no activation."""
    lhs, rhs, cotangent = map(wide, (lhs, rhs, cotangent))
    found = np.zeros_like(lhs), np.zeros_like(rhs), np.zeros_like(rhs[:, 0])
    for e, rows in enumerate(slices(sizes, len(lhs), offset, len(rhs))):
        found[0][rows] = cotangent[rows] @ rhs[e].T
        found[1][e], found[2][e] = lhs[rows].T @ cotangent[rows], cotangent[rows].sum(0)
    return found


def uneven_sizes(groups, rows, seed=0):
    rng = np.random.default_rng(seed)
    return rng.multinomial(rows, rng.dirichlet([1.0] * groups)).astype(np.int32)


def moe(x, experts, weights, w_gate, w_up, w_down, cotangent=None):
    """The result with SiLU and, given a cotangent, the gradients of all but `experts`."""
    x, weights, w_gate, w_up, w_down = map(wide, (x, weights, w_gate, w_up, w_down))
    g = np.zeros_like(x) if cotangent is None else wide(cotangent)
    out, dx, dweights, dgate, dup, ddown = map(np.zeros_like, (x, x, weights, w_gate, w_up, w_down))
    for *token, j in np.ndindex(experts.shape):
        t, e = tuple(token), experts[(*token, j)]
        if 0 <= e < len(w_gate):
            gate, up, weight = x[t] @ w_gate[e], x[t] @ w_up[e], weights[t][j]
            y = (silu(gate) * up) @ w_down[e]
            dh = weight * (w_down[e] @ g[t])
            dg, du = dh * up * silu_derivative(gate), dh * silu(gate)
            out[t] += weight * y
            dweights[t][j] = y @ g[t]
            dx[t] += w_gate[e] @ dg + w_up[e] @ du
            dgate[e] += np.outer(x[t], dg)
            dup[e] += np.outer(x[t], du)
            ddown[e] += np.outer(weight * silu(gate) * up, g[t])
    return out if cotangent is None else (out, dx, dweights, dgate, dup, ddown)


def assert_equal_once_rounded(got, want):
    """For sums of small integers, which are exact until the cast to the result's type."""
    for x, y in zip(got, want, strict=True):
        np.testing.assert_array_equal(np.asarray(x).astype(F32), y.astype(x.dtype).astype(F32))
