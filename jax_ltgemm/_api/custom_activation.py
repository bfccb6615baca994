"""Applies an activation that has no row in the table, but is a function of the caller's."""

import contextlib
import dis
import functools
import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._core.activations import Activation, Elementwise
from jax_ltgemm._core.dtypes import COMPLEX

_STATELESS = Activation, jax.Array, np.ndarray, np.dtype, numbers.Number, str, type(None)
_STATELESS_PACKAGES = "jax", "jaxlib", "numpy", "math"
# With these instructions, a function could store a value where `is_stateless` does not look.
_OPAQUE = "STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "MAKE_FUNCTION", "IMPORT_NAME"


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
    if any(isinstance(array, jax.core.Tracer) for array in arrays):
        # Tracing fails if the function needs concrete values or has no derivative. Any other error
        # is raised again by the call below.
        with contextlib.suppress(Exception):
            if is_stateless(activation) and _checkpoint_helps(function, arrays):
                return jax.checkpoint(function, prevent_cse=False)(*arrays)
    return function(*arrays)


def is_stateless(value: Any, depth: int = 4) -> bool:
    """Whether a function can reach nothing but JAX, arrays and numbers. In doubt, it is not.

    `jax.checkpoint` traces a function on its own. A tracer would leak from that if the function
    stored one, as in a list or with Flax's `sow`.
    """
    module = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
    if isinstance(value, functools.partial):
        reached = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, _STATELESS) or str(module).partition(".")[0] in _STATELESS_PACKAGES:
        return True
    elif inspect.isfunction(value):
        instructions = list(dis.Bytecode(value))
        if any(each.opname in _OPAQUE for each in instructions):
            return False
        names = {each.argval for each in instructions if each.opname == "LOAD_GLOBAL"}
        reached = [value.__globals__[name] for name in names & value.__globals__.keys()]
        reached += [cell.cell_contents for cell in value.__closure__ or ()]
        reached += [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    else:
        return False
    return depth > 0 and all(is_stateless(each, depth - 1) for each in reached)


def _checkpoint_helps(function: Callable[..., jax.Array], arrays: Sequence[jax.Array]) -> bool:
    """Whether the backward pass would otherwise save more, and no effect would happen twice."""
    saved = jax.make_jaxpr(lambda *arrays: jax.vjp(function, *arrays)[1])(*arrays)
    without, with_it = (
        sum(x.size * x.dtype.itemsize for x in xs) for xs in (saved.out_avals, arrays)
    )
    return not saved.effects and without > with_it
