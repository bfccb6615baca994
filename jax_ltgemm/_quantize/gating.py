"""The elementwise work of a gated MLP, which the quantiser can do on its way."""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from jax_ltgemm._core.dtypes import widen
from jax_ltgemm._core.reference import gelu, gelu_slope

Function = Callable[[jax.Array], jax.Array]

# Each activation that the kernels know, and its slope.
ACTIVATIONS: dict[str, tuple[Function, Function]] = {
    "silu": (jax.nn.silu, lambda z: lax.logistic(z) * (1 + z * lax.logistic(-z))),
    "gelu": (gelu, gelu_slope),
    "relu": (jax.nn.relu, lambda z: (z > 0).astype(z.dtype)),
}


def count_outputs(inputs: Sequence[object]) -> int:
    return max(1, len(inputs) - 1)


def outputs(activation: str | None, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """What the quantiser makes copies of, in the type of its inputs.

        (x,)             x
        (x, gate)        x * f(gate)
        (x, gate, up)    x * f(gate) and x * up * f'(gate)

    With `up` as `x`, the second is the hidden array. With its cotangent, the third gives the
    cotangents of `up` and of `gate`.
    """
    if activation is None or len(inputs) == 1:
        return list(inputs)
    function, slope = ACTIVATIONS[activation]
    x, gate, *ups = (each.astype(widen(each.dtype)) for each in inputs)
    wide = [x * function(gate), *(x * up * slope(gate) for up in ups)]
    return [each.astype(inputs[0].dtype) for each in wide]
