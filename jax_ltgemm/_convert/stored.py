"""`StoredWeight`: what `quantize_weights` puts in a weight's place.

Pickles name this module, and checkpoints and exports hold these fields and `_key`, so none of
them may change.
"""

import json
import math
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import DictKey

from jax_ltgemm._convert.layout import Factor, Layout
from jax_ltgemm._core.shapes import Shape

VERSION = 1


# It is a named tuple because `flax.serialization` handles those without our importing Flax.
class StoredWeight(NamedTuple):
    """A weight in a few bits, for `convert`. Only `shape` and `dtype` are part of its interface."""

    frozen: Any  # A Quantized or a Packed, [..., K, N].
    original: str  # JSON: the original's shape and type, and its factors in `frozen`.
    version: int = VERSION

    @staticmethod
    def of(frozen: Any, layout: Layout, dtype: np.dtype) -> "StoredWeight":
        original = {"shape": layout.shape, "dtype": dtype.name, "factors": layout.factors}
        return StoredWeight(frozen, json.dumps(original))

    @property
    def shape(self) -> Shape:
        return tuple(json.loads(self.original)["shape"])

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(json.loads(self.original)["dtype"])

    def __repr__(self) -> str:
        return f"StoredWeight({self.dtype}{list(self.shape)}, as {self.frozen!r})"


def layout_of(name: str, stored: StoredWeight) -> Layout:
    """Checks a stored weight, and says how the original lies in `frozen`."""
    if stored.version != VERSION:
        raise ValueError(
            f"{name} has format version {stored.version}, but this release reads only {VERSION}. "
            "Upgrade jax_ltgemm."
        )
    factors = tuple(Factor(*each) for each in json.loads(stored.original)["factors"])
    shape = stored.frozen.shape
    lengths = [math.prod(x.length for x in factors if x.axis == i) for i in range(len(shape))]
    if tuple(lengths) != shape or math.prod(shape) != math.prod(stored.shape):
        raise ValueError(
            f"{name} was made by quantize_weights from an array of shape {stored.shape}, but its "
            "leaves have since been sliced, stacked or replaced. Slice, scan and shard it inside "
            "the converted function, and restore it into the tree that it was saved from."
        )
    return Layout(stored.shape, factors, (0,) * len(shape))


def _key(stored: StoredWeight) -> DictKey:
    """Spells out the version and the factors, because Orbax stores only leaves and their paths.

    Two layouts can have leaves of the same shapes, and neither may be restored into the other.
    """
    factors = ("x".join(map(str, each)) for each in json.loads(stored.original)["factors"])
    return DictKey(f"v{stored.version}_{'_'.join(factors)}")


def _refuse(*_: Any) -> NoReturn:
    raise TypeError(
        "A weight from quantize_weights is not an array. Pass it to jax_ltgemm.convert(fn) as an "
        "argument, not to fn itself."
    )


for _method in ("add", "radd", "mul", "rmul", "matmul", "rmatmul", "getitem", "jax_array"):
    setattr(StoredWeight, f"__{_method}__", _refuse)
setattr(StoredWeight, "__array_ufunc__", None)  # noqa: B010

jax.tree_util.register_pytree_with_keys(
    StoredWeight,
    lambda w: ([(_key(w), w.frozen)], (w.original, w.version)),
    lambda static, leaves: StoredWeight._make((*leaves, *static)),
    lambda w: ([w.frozen], (w.original, w.version)),
)
jax.export.register_pytree_node_serialization(
    StoredWeight,
    serialized_name="jax_ltgemm.StoredWeight",
    serialize_auxdata=lambda static: json.dumps(static).encode(),
    deserialize_auxdata=lambda stored: tuple(json.loads(stored)),
)
