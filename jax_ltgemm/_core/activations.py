"""The table of named activations, and the arithmetic that every one of them shares.

To add one, add a row to `ACTIVATIONS` and a function of the same name to
`cuda/kernels/activations.cuh`.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._core.dtypes import COMPLEX, I32, at_least_f32

Elementwise = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Activation:
    """One row of the table. Calling it applies the function, with `derivative` as its JVP.

    Attributes:
        name: What users pass, and the name of the device function.
        function: The definition. Users may pass it in place of the name.
        derivative: Must be finite for huge arguments, such as masks. If it returns booleans, they
            select among the tangents, so a NaN that is not selected goes no further.
        saves_result: `derivative` gives the same for the function's result as for its argument.
            The backward pass then saves the result, and needs no second array.
        keeps_integers: It maps integers to integers, so an int32 product stays exact.
        cublaslt_epilogue: cuBLASLt's name for it, if cuBLASLt has it.
        cublaslt_derivative: cuBLASLt's name for multiplying by its derivative, if it can.
    """

    name: str
    function: Elementwise
    derivative: Elementwise
    saves_result: bool = False
    keeps_integers: bool = False
    cublaslt_epilogue: str | None = None
    cublaslt_derivative: str | None = None

    def __repr__(self) -> str:
        return self.name  # It enters compilation cache keys, so it must hold no address.

    def __call__(self, z: jax.Array) -> jax.Array:
        return _activate(self, z)

    def times_derivative(self, tangent: jax.Array, z: jax.Array) -> jax.Array:
        """`tangent * derivative(z)`, computed in at least float32 and rounded once."""
        dtype = at_least_f32(tangent.dtype, z.dtype)
        derivative = self.derivative(z.astype(at_least_f32(z.dtype)))
        if derivative.dtype == bool:
            return jnp.where(derivative, tangent, 0)
        return (tangent.astype(dtype) * derivative.astype(dtype)).astype(tangent.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _activate(activation: Activation, z: jax.Array) -> jax.Array:
    return activation.function(z)


@_activate.defjvp
def _activate_jvp(
    activation: Activation, primals: Sequence[jax.Array], tangents: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    (z,), (tangent,) = primals, tangents
    return activation(z), activation.times_derivative(tangent, z)


def _clip(z: jax.Array, bound: float) -> jax.Array:
    return z if z.dtype in COMPLEX else jnp.clip(z, -bound, bound)


def _gelu_derivative(z: jax.Array) -> jax.Array:
    """Writes the tanh form as `z * sigmoid(u)`, whose derivative loses no digits in the tails."""
    z = _clip(z, 30.0)  # Beyond this the derivative is 0 or 1 even in float64.
    c = math.sqrt(8 / math.pi)
    u, du = c * z * (1 + 0.044715 * z**2), c * (1 + 3 * 0.044715 * z**2)
    return lax.logistic(u) + lax.logistic(u) * lax.logistic(-u) * z * du


def _silu_derivative(z: jax.Array) -> jax.Array:
    sigmoid = lax.logistic(z)  # Beyond the bound it is exactly 0 or 1, even in float64.
    return sigmoid * (1 + _clip(z, 1000.0) * (1 - sigmoid))


ACTIVATIONS = (
    Activation(
        name="relu",
        function=jax.nn.relu,
        derivative=lambda z: z > 0,
        saves_result=True,
        keeps_integers=True,
        cublaslt_epilogue="relu",
    ),
    Activation(
        name="gelu",
        function=jax.nn.gelu,
        derivative=_gelu_derivative,
        cublaslt_epilogue="gelu",
        cublaslt_derivative="dgelu",
    ),
    Activation(name="silu", function=jax.nn.silu, derivative=_silu_derivative),
)

# What users pass as `activation`.
ActivationLike = str | Elementwise | None


def parse_activation(activation: object) -> Activation | Elementwise | None:
    """The row that `activation` names. A function that has no row is returned as it is."""
    for row in ACTIVATIONS:
        if activation is row.function or (isinstance(activation, str) and activation == row.name):
            return row
    if activation is None or callable(activation):
        return activation
    names = ", ".join(f'"{row.name}"' for row in ACTIVATIONS)
    raise (ValueError if isinstance(activation, str) else TypeError)(
        f"activation is {activation!r}. Pass None, {names}, or an elementwise function such as "
        "jax.nn.mish."
    )


def gated(
    activation: Elementwise | None,
    up: jax.Array,
    gate: jax.Array,
    row_factor: jax.Array | None = None,
) -> jax.Array:
    """`activation(gate) * up * row_factor`, computed in at least float32 and rounded once."""
    dtype, out_dtype = at_least_f32(up.dtype, gate.dtype), jnp.result_type(up, gate)
    up, gate = up.astype(dtype), gate.astype(dtype)
    hidden = (activation(gate) if activation else gate) * up
    if row_factor is not None:
        hidden *= row_factor.astype(dtype)
    return hidden if out_dtype == I32 else hidden.astype(out_dtype)


def apply_gate(activation: Activation | None, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    """The elementwise work of a gated MLP, which the quantiser can do as it reads its inputs.

    With `f` as the activation, and results in the type of the inputs:

        (x,)             ->  x
        (x, gate)        ->  x * f(gate)
        (x, gate, up)    ->  x * f(gate),  x * up * f'(gate)

    With `up` as `x`, the second form gives the hidden array. With the hidden array's cotangent as
    `x`, the third gives the cotangents of `up` and of `gate`.
    """
    if activation is None or len(inputs) == 1:
        return list(inputs)
    outputs = [gated(activation, inputs[0], inputs[1])]
    x, gate, *ups = (each.astype(at_least_f32(each.dtype)) for each in inputs)
    outputs += [x * up * activation.derivative(gate).astype(x.dtype) for up in ups]
    return [each.astype(inputs[0].dtype) for each in outputs]


def count_gate_outputs(input_count: int) -> int:
    return max(1, input_count - 1)
