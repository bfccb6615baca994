"""Small random programs of products and elementwise work, for the passes of `convert`.

A program is a list of blocks, each of which maps `x[ROWS, WIDTH]` to an array of that shape. A new
pass adds the patterns that it fuses, and their near misses, to `AFTER`, `LAYERS` or `BLOCKS`.
"""

import functools
import math
import random

import jax
import jax.numpy as jnp
from jax import lax

# Equal, so that a bias along the wrong axis is still a valid program.
ROWS = WIDTH = 16

_straight_through = jax.custom_jvp(jax.nn.relu)
_straight_through.defjvp(lambda primals, tangents: (jax.nn.relu(*primals), *tangents))


def _almost_gelu(z):
    return z * (0.5 * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (z + 0.2 * z**3))))


def _loss(z, axis):
    labels = jnp.expand_dims(jnp.arange(ROWS) * 5 % WIDTH, axis)
    return -jnp.take_along_axis(jax.nn.log_softmax(z, axis), labels, axis) / 4


# Each takes the input and a weight `w[WIDTH, WIDTH]`.
PRODUCTS = {
    "matmul": lambda x, w: x @ w,
    "weight first": lambda x, w: (w @ x.T).T,
    "mapped": lambda x, w: jax.vmap(lambda row: w @ row)(x),
    "heads": lambda x, w: jnp.einsum("td,dnh->tnh", x, w.reshape(WIDTH, 2, -1)).reshape(x.shape),
    "joined": lambda x, w: jnp.einsum(
        "tnh,nhd->td", x.reshape(ROWS, 2, -1), w.reshape(2, -1, WIDTH)
    ),
    "batched": lambda x, w: (x.reshape(2, ROWS, -1) @ w.reshape(2, -1, WIDTH)[..., :8]).reshape(
        x.shape
    ),
    "grouped": lambda x, w: lax.ragged_dot(x, jnp.expand_dims(w, 0), jnp.array([ROWS - 3])),
}


def _gated_experts(x, w, other_sizes=False):
    sizes, stack = jnp.array([5, ROWS - 7]), w.reshape(2, -1, WIDTH)
    gate = lax.ragged_dot(x[:, :8], stack, sizes[::-1] if other_sizes else sizes)
    return jax.nn.silu(gate) * lax.ragged_dot(x[:, :8], w.T.reshape(stack.shape), sizes)


def _gated_halves(z, cut):
    gate, up = cut(z)
    return jnp.tile(jax.nn.silu(gate) * up, (ROWS // len(up), WIDTH // up.shape[1]))


def _gate_and_more(x, w, pick):
    gate, up = x @ w, x @ w.T
    factor = jax.nn.gelu(gate)
    return factor * up + pick(gate, factor, up)


def _normed(x, w, axis=1):
    return x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + 0.5) * (1 + w[:1])


def _siblings(x, w):
    """The first result is used before the other weights are made."""
    return (
        jnp.tanh(x @ w) * (x @ w.T + w[1:2])
        - (w @ x.T).T / 2
        - x @ w.reshape(2, -1).reshape(w.shape) / 2
    )


# Several products with work between them. They take what `PRODUCTS` take.
LAYERS = {
    "gate first": lambda x, w: jax.nn.silu(x @ w) * (x @ w.T),
    "gate last": lambda x, w: (x @ w) * jax.nn.gelu(x @ w.T),
    "gate of mapped rows": lambda x, w: jax.vmap(lambda x: jax.nn.relu(w @ x) * (w.T @ x))(x),
    "gate, weights first": lambda x, w: jax.nn.silu(w @ x) * (w.T @ x),
    "gated experts": _gated_experts,
    "split": lambda x, w: _gated_halves(x @ w, lambda z: jnp.split(z, 2, 1)),
    "slices": lambda x, w: _gated_halves(x @ w, lambda z: (z[:, 8:], z[:, :8])),
    "interleaved": lambda x, w: _gated_halves(
        x @ w, lambda z: [lax.slice_in_dim(z, i, None, 2, 1) for i in (0, 1)]
    ),
    "unstacked": lambda x, w: _gated_halves(
        jnp.einsum("td,dgh->tgh", x, w.reshape(WIDTH, 2, -1)), lambda z: jnp.unstack(z, axis=1)
    ),
    "two layers": lambda x, w: jax.nn.gelu(x @ w) @ w.T,
    "two layers, transposed": lambda x, w: w @ jax.nn.gelu((x @ w).T + x[0][:, None]),
    "siblings": _siblings,
    "normed siblings": lambda x, w: _siblings(_normed(x, w), w),
    "normed gate": lambda x, w: jax.nn.silu((y := _normed(x, w)) @ w) * (y @ w.T) + y,
    # Near misses.
    "gate of two inputs": lambda x, w: jax.nn.silu(x @ w) * (x.T @ w),
    "gate of other axes": lambda x, w: jax.nn.silu(x @ w) * jnp.einsum("td,nd->tn", x, w),
    "gate with a stopped input": lambda x, w: jax.nn.silu(lax.stop_gradient(x) @ w) * (x @ w.T),
    "stopped gate": lambda x, w: lax.stop_gradient(jax.nn.silu(x @ w)) * (x @ w.T),
    "gate with erf": lambda x, w: jax.nn.gelu(x @ w, approximate=False) * (x @ w.T),
    "shared gate": functools.partial(_gate_and_more, pick=lambda gate, factor, up: gate),
    "shared factor": functools.partial(_gate_and_more, pick=lambda gate, factor, up: factor),
    "shared projection": functools.partial(_gate_and_more, pick=lambda gate, factor, up: up),
    "experts of other sizes": functools.partial(_gated_experts, other_sizes=True),
    "halves of the rows": lambda x, w: _gated_halves(x @ w, lambda z: jnp.split(z, 2)),
    "quarters": lambda x, w: _gated_halves(x @ w, lambda z: jnp.split(z, 4, 1)[1:3]),
    "normed along rows": lambda x, w: _normed(x, w, 0) @ w,
    "normed, and summed along rows": lambda x, w: jnp.einsum("dt,dn->tn", _normed(x, w), w),
    "a sibling's bias": lambda x, w: (y := x @ w) * (x @ w.T + y[:1]),
    "shared hidden layer": lambda x, w: (hidden := jax.nn.gelu(x @ w)) @ w.T + hidden,
}
FUSABLE_LAYERS = list(LAYERS)[: list(LAYERS).index("gate of two inputs")]

# Each takes the value so far, a vector, and an earlier value of the program.
AFTER = {
    "bias": lambda z, b, earlier: z + b[None],
    "bias first": lambda z, b, earlier: jnp.broadcast_to(b, z.shape) + z,
    "bias by head": lambda z, b, earlier: (z.reshape(2, -1, 2, 8) + b.reshape(1, 1, 2, 8)).reshape(
        z.shape
    ),
    "residual": lambda z, b, earlier: earlier + z,
    "relu": lambda z, b, earlier: jax.nn.relu(z),
    "gelu": lambda z, b, earlier: jax.nn.gelu(z),
    "silu": lambda z, b, earlier: jax.nn.silu(z),
    "jitted gelu": lambda z, b, earlier: jax.jit(jax.nn.gelu)(z),
    "transpose": lambda z, b, earlier: z.T,
    "loss": lambda z, b, earlier: earlier * _loss(z, 1),
    "capped loss": lambda z, b, earlier: earlier * _loss(2 * jnp.tanh(z / 2), 1),
    # Near misses.
    "bias along rows": lambda z, b, earlier: z + b[:, None],
    "loss along rows": lambda z, b, earlier: earlier * _loss(z, 0),
    "part of a bias": lambda z, b, earlier: (z.reshape(-1, 8) + b[None, :8]).reshape(z.shape),
    "minus bias": lambda z, b, earlier: z - b[None],
    "doubled": lambda z, b, earlier: z + z,
    "gate": lambda z, b, earlier: z * earlier,
    "erf": lambda z, b, earlier: jax.nn.gelu(z, approximate=False),
    "other constant": lambda z, b, earlier: _almost_gelu(z),
    "silu of two values": lambda z, b, earlier: earlier * jax.nn.sigmoid(z),
    "own derivative": lambda z, b, earlier: _straight_through(z),
    "stop_gradient": lambda z, b, earlier: lax.stop_gradient(z),
}
_FUSABLE = list(AFTER)[: list(AFTER).index("bias along rows")]

# Each runs a layer, which takes its parameters and `x`.
BLOCKS = {
    "in line": lambda layer, params, x: layer(params, x),
    "jit": lambda layer, params, x: jax.jit(layer)(params, x),
    "checkpoint": lambda layer, params, x: jax.checkpoint(layer)(params, x),
    "scan": lambda layer, params, x: lax.scan(lambda x, _: (layer(params, x), None), x, length=2)[
        0
    ],
    "scan of normed layers": lambda layer, params, x: lax.scan(
        lambda x, _: (x + layer(params, jax.nn.standardize(x)), None), x, length=2
    )[0],
    "cond": lambda layer, params, x: lax.cond(jnp.isnan(x[0, 0]), lambda _, x: x, layer, params, x),
}


def random_program(seed):
    """A function of a list of `(w, b)` and of `x`, the length of that list, and a description."""
    rng = random.Random(seed)

    def random_layer():
        steps = []
        for _ in range(rng.randint(1, 2)):
            after = [
                rng.choice(rng.choice([_FUSABLE, list(AFTER)])) for _ in range(rng.randint(1, 4))
            ]
            kinds = ["matmul"], list(PRODUCTS), FUSABLE_LAYERS, list(LAYERS)
            steps += [rng.choice(rng.choice(kinds)), *after]
        # Each step may read an earlier value, and one of those may also be part of the result.
        reading = [(name, rng.randint(0, index)) for index, name in enumerate(steps)]
        return reading, rng.randint(0, 8)

    blocks = [(rng.choice(list(BLOCKS)), *random_layer()) for _ in range(rng.randint(1, 2))]

    def program(params, x):
        for own, (block, steps, also) in zip(params, blocks, strict=True):
            x = BLOCKS[block](functools.partial(_layer, steps, also), own, x)
        return x

    return program, len(blocks), blocks


def _layer(steps, also, params, x):
    (w, b), values = params, [x]
    for name, earlier in steps:
        z, multiply = values[-1], (PRODUCTS | LAYERS).get(name)
        values.append(multiply(z, w) if multiply else AFTER[name](z, b, values[earlier]))
    return values[-1] - values[also] / 2 if also < len(steps) else values[-1]
