"""Applies an activation that has no row in the table, but is a function of the caller's."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._core.activations import Activation, Elementwise
from jax_ltgemm._core.dtypes import COMPLEX


def apply_function(activation: Elementwise, z: jax.Array) -> jax.Array:
    """Applies the function, checks that it is elementwise, and keeps the type of `z`."""
    y = activation(z)
    if not isinstance(y, jax.Array | np.ndarray) or y.shape != z.shape:
        raise ValueError(
            f"activation turned shape {z.shape} into {getattr(y, 'shape', type(y).__name__)}, but "
            "must be elementwise. Apply any other function to the result."
        )
    if y.dtype in COMPLEX and z.dtype not in COMPLEX:
        raise TypeError(f"activation returned {y.dtype}. Pass a complex out_dtype to keep it.")
    return jnp.asarray(y).astype(z.dtype)


def saving_little(
    activation: Elementwise | None, function: Callable[..., jax.Array], *arrays: jax.Array
) -> jax.Array:
    """Calls a function that uses the activation, under `jax.checkpoint` if that is safe and helps.

    The function works in float32, so its intermediates take twice the memory of plain JAX's.
    """
    is_traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
    if is_traced and is_known_pure(activation) and _checkpoint_helps(function, arrays):
        return jax.checkpoint(function, prevent_cse=False)(*arrays)
    return function(*arrays)


def is_known_pure(activation: Elementwise | None) -> bool:
    """Whether it is a named activation, or a function of JAX's with at most some options bound.

    `jax.checkpoint` traces a function on its own. A tracer would leak from any other function that
    stored one, as in a list or with Flax's `sow`.
    """
    if isinstance(activation, functools.partial):
        options = *activation.args, *activation.keywords.values()
        return is_known_pure(activation.func) and not any(map(callable, options))
    package = str(getattr(activation, "__module__", None)).partition(".")[0]
    return isinstance(activation, Activation | None) or package == "jax"


def _checkpoint_helps(function: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> bool:
    """Whether the backward pass would otherwise save more than the function's arguments."""
    try:
        saved = jax.make_jaxpr(lambda *arrays: jax.vjp(function, *arrays)[1])(*arrays)
    except NotImplementedError:
        return False  # JAX has no derivative for it, so there is no backward pass.
    without, with_it = (
        sum(x.size * x.dtype.itemsize for x in xs) for xs in (saved.out_avals, arrays)
    )
    return without > with_it
