"""`einsum`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ltgemm._api.deferred import deferrable
from jax_ltgemm._api.dot_general import dot_general, select_axes
from jax_ltgemm._api.options import check_options
from jax_ltgemm._core.checks import as_array
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._core.shapes import Shape
from jax_ltgemm._fp8.recipe import RecipeLike
from jax_ltgemm._quantize.frozen import Frozen


@deferrable("operands")
def einsum(
    subscripts: str,
    *operands: ArrayLike | Frozen,
    recipe: RecipeLike = None,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`jnp.einsum`, with each of its products made by `dot_general`.

    Args:
        operands: Under a recipe there are two: the activations, and then the weight. A weight may
            be frozen, as for `dot_general`, and then too there are two.
        recipe: As for `linear`.
        implementation: As for `gemm`. It applies to each product.
    """
    check_options(
        recipe=recipe, precision=precision, out_sharding=out_sharding, implementation=implementation
    )
    shared: dict[str, Any] = {
        "precision": precision,
        "preferred_element_type": preferred_element_type,
        "out_sharding": out_sharding,
    }
    if recipe is None and not any(isinstance(each, Frozen) for each in operands):
        return jnp.einsum(subscripts, *operands, _dot_general=_hook(implementation), **shared)

    # jnp.einsum takes only arrays, and may swap them before it calls its hook. So when it matters
    # which is the weight, we use its parser alone.
    if len(operands) != 2 or not isinstance(subscripts, str):
        first = repr(subscripts) if isinstance(subscripts, str) else "no string"
        raise ValueError(
            "With a recipe or a frozen weight, einsum takes a string and two operands, but it got "
            f"{first} and {len(operands)}. Make one call for each product."
        )
    x, w = (each if isinstance(each, Frozen) else as_array("An operand", each) for each in operands)
    x_axes, w_axes, out_axes = parse(subscripts, x.shape, w.shape)
    if isinstance(x, Frozen) and recipe is None:
        x, w, x_axes, w_axes = w, x, w_axes, x_axes
    if isinstance(x, Frozen):
        raise TypeError(
            f"The first operand is a {type(x).__name__}. Pass the activations first, as an array, "
            "and the weight second."
        )
    if preferred_element_type is None and not isinstance(w, Frozen):
        shared["preferred_element_type"] = jnp.result_type(x, w)
    with jax.named_scope(subscripts):
        x, x_axes = _reduce(x, x_axes, dict(zip(w_axes, w.shape, strict=True)), out_axes)
        w, w_axes = _reduce(w, w_axes, dict(zip(x_axes, x.shape, strict=True)), out_axes)
        axes = x_axes, w_axes, out_axes
        return _multiply(x, w, *axes, recipe=recipe, implementation=implementation, **shared)


def parse(subscripts: str, *shapes: Shape) -> list[str]:
    """The labels of each operand and of the result, with any ellipsis or omission spelled out."""
    # A symbolic length stands in as 1, which fits any other.
    sizes = ([size if isinstance(size, int) else 1 for size in shape] for shape in shapes)
    _, parsed = jnp.einsum_path(subscripts, *(np.broadcast_to(0, each) for each in sizes))
    return [*parsed.input_subscripts.split(","), parsed.output_subscript]


# jnp.einsum keys its traces on the hook, so it must get the same one each time.
@functools.cache
def _hook(implementation: Implementation | None) -> Callable[..., jax.Array]:
    return functools.partial(dot_general, implementation=implementation)


def _reduce(operand: Any, axes: str, other: dict[str, Any], out_axes: str) -> tuple[Any, str]:
    """Takes diagonals, and removes the axes that broadcast or that only this operand sums over."""

    def is_kept(label: str, size: Any) -> bool:
        return (size != 1 or other[label] == 1) if label in other else label in out_axes

    sizes = dict(zip(axes, operand.shape, strict=True))
    kept = "".join(label for label, size in sizes.items() if is_kept(label, size))
    if kept == axes:
        return operand, axes
    if isinstance(operand, Frozen):
        raise ValueError(
            f"The {type(operand).__name__} has shape {operand.shape} and the labels {axes!r}, but "
            "a frozen weight cannot have an axis that is repeated, broadcast or summed on its "
            "own. Index it first, or pass its dequantize()."
        )
    return jnp.einsum(f"{axes}->{kept}", operand), kept


def _multiply(
    x: Any, w: Any, x_axes: str, w_axes: str, out_axes: str, *, out_sharding: Any, **options: Any
) -> jax.Array:
    summed = [label for label in x_axes if label not in out_axes]
    batch = [label for label in x_axes if label in w_axes and label in out_axes]
    dimensions = [
        [[axes.index(label) for label in kind] for axes in (x_axes, w_axes)]
        for kind in (summed, batch)
    ]
    order = batch + [label for label in x_axes + w_axes if label not in summed + batch]
    out_sharding = select_axes(out_sharding, map(out_axes.index, order))
    out = dot_general(x, w, dimensions, out_sharding=out_sharding, **options)
    return out.transpose([order.index(label) for label in out_axes])
