"""What `Quantized` and `Packed` share: named tuples that stand for an array, and are not one."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jax_ltgemm._sharding import meshes


def transpose_matrix(weight: Any) -> Any:
    if weight.ndim > 2:
        raise ValueError(
            f"This {type(weight).__name__} is a stack of shape {weight.shape}, whose axes .T would "
            "all reverse. Use .mT to swap the last two."
        )
    return transpose_stack(weight) if weight.ndim == 2 else weight


def transpose_stack(weight: Any) -> Any:
    if weight.ndim < 2:
        raise ValueError(f".mT needs two axes, but the shape is {weight.shape}.")
    return weight._replace(transposed=not weight.transposed)


def check_index(weight: Any, index: Any) -> Any:
    """Returns an index that picks along the first axis of a stack, or raises."""
    name = type(weight).__name__
    if weight.ndim < 3:
        raise TypeError(
            f"A {name} of shape {weight.shape} cannot be indexed: only the leading axes of a stack "
            "can. Index its dequantize(), or read its fields by name."
        )
    if isinstance(index, slice):
        return index
    is_number = isinstance(index, int | np.integer | np.ndarray | jax.Array)
    if not is_number or not jnp.issubdtype(jnp.result_type(index), jnp.integer):
        raise TypeError(f"The index of a {name} is {index!r}. Pass an integer or an array of them.")
    if isinstance(index, int | np.integer) and not -weight.shape[0] <= index < weight.shape[0]:
        raise IndexError(f"Index {index} is out of range for a {name} of shape {weight.shape}.")
    return index


def compute_sharded(
    spec: PartitionSpec, function: Callable[..., jax.Array], *args: Any
) -> jax.Array:
    """Calls a function that gathers or repeats, which JAX refuses along an explicit mesh axis.

    On such a mesh XLA shards the function's steps, and its result has `spec`.
    """
    mesh = meshes.explicit_mesh(map(jax.typeof, jax.tree.leaves(args)))
    if not mesh:
        return function(*args)
    sharding = NamedSharding(mesh, spec)
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)
        return automatic(*args)


def refuse_arithmetic(cls: Any) -> None:
    """Otherwise a tuple's operators would repeat or join its fields, and `jnp` would stack them."""

    def refuse(*_: Any) -> NoReturn:
        raise TypeError(
            f"A {cls.__name__} is not an array and has no arithmetic. Pass it to jax_ltgemm.linear "
            "as the weight, or call its dequantize(). A Flax model with quantised weights must run "
            "under jax_ltgemm.linen.substitute, or come from jax_ltgemm.nnx.quantize_weights."
        )

    for method in ("add", "radd", "mul", "rmul", "matmul", "rmatmul", "jax_array"):
        setattr(cls, f"__{method}__", refuse)
    cls.__array_ufunc__ = None  # NumPy then defers to those.
