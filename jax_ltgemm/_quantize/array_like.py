"""`Frozen`: what `Quantized`, `Packed` and `StoredWeight` share."""

import functools
import json
import sys
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import GetAttrKey
from jax.typing import DTypeLike

from jax_ltgemm._core.shapes import Shape
from jax_ltgemm._sharding import meshes


class Frozen:
    """A weight in a few bits, which stands for an array and is not one.

    Each kind is also a named tuple, because `flax.serialization` handles those without our
    importing Flax. Its first `_children` fields are the pytree's children, and the others are
    static. As a sequence, though, it holds the layers of a stack, so everything that a named tuple
    does by iterating over itself is defined again here.
    """

    _fields: ClassVar[tuple[str, ...]]
    _children: ClassVar[int]

    @property
    def shape(self) -> Shape:
        """The shape of the array that it stands for."""
        raise NotImplementedError

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Self:
        """The transpose of a matrix. It moves no data."""
        if self.ndim > 2:
            raise ValueError(
                f"This {type(self).__name__} is a stack of shape {self.shape}, whose axes .T would "
                "all reverse. Use .mT to swap the last two."
            )
        return self.mT if self.ndim == 2 else self

    @property
    def mT(self) -> Self:
        """Swaps the last two axes. It moves no data."""
        if self.ndim < 2:
            raise ValueError(f".mT needs two axes, but the shape is {self.shape}.")
        return self._transpose()

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Computes the array that it stands for."""
        raise NotImplementedError

    def astype(self, dtype: DTypeLike) -> jax.Array:
        """The same as `dequantize(dtype)`. A product needs no such cast, and is faster without."""
        return self.dequantize(dtype)

    def _checked(self, name: str) -> Any:
        """A valid `Quantized` or `Packed` of this value, with JAX arrays and no gradient."""
        raise NotImplementedError

    def _transpose(self) -> Self:
        raise NotImplementedError

    def _take(self, index: Any) -> Self:
        """Indexes the first axis of a stack."""
        raise NotImplementedError

    # As a sequence of layers.

    def __len__(self) -> int:
        if self.ndim < 3:
            raise TypeError(
                f"A {type(self).__name__} of shape {self.shape} cannot be indexed or iterated "
                "over: only the leading axes of a stack can. Use its dequantize(), or read its "
                "fields by name."
            )
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        # These rebuild any named tuple by iterating over it, as linen does a module's attributes.
        if is_called_by("flax.linen", "orbax", "dataclasses"):
            return iter(self._values())
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Self:
        name, length = type(self).__name__, Frozen.__len__(self)
        is_number = isinstance(index, int | np.integer | np.ndarray | jax.Array)
        is_integer = is_number and jnp.issubdtype(jnp.result_type(index), jnp.integer)
        if not (is_integer or isinstance(index, slice)):
            raise TypeError(
                f"The index of a {name} is {index!r}. Pass an integer, an array of them or a slice."
            )
        if isinstance(index, int | np.integer) and not -length <= index < length:
            raise IndexError(f"Index {index} is out of range for a {name} of shape {self.shape}.")
        return self._take(index)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"A {type(self).__name__} is not an array and has no arithmetic. Pass it to "
            "jax_ltgemm.convert(fn) as an argument or to jax_ltgemm.linear as the weight, or call "
            "its dequantize(). A Flax model with quantised weights must run under "
            "jax_ltgemm.linen.substitute, or come from jax_ltgemm.nnx.quantize_weights."
        )

    # Otherwise a tuple's operators would repeat, join or search its fields.
    __add__ = __radd__ = __mul__ = __rmul__ = __matmul__ = __rmatmul__ = _refuse
    __contains__ = __array__ = __jax_array__ = _refuse
    __array_ufunc__ = None  # NumPy then defers to those.

    # As a named tuple.

    def _values(self) -> tuple[Any, ...]:
        return tuple.__getitem__(self, slice(None))  # type: ignore[call-overload]

    @classmethod
    def _make(cls, values: Any) -> Self:
        return cls(*values)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self._values(), strict=True))

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**(self._asdict() | changes))

    __replace__ = _replace

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._values()

    # As a pytree.

    @functools.cached_property
    def _flat(self) -> tuple[tuple[Any, ...], Any]:
        """The children and the static data. Each call of a jitted model asks every weight."""
        return self._values()[: self._children], self._static()

    def _static(self) -> Any:
        return self._values()[self._children :]

    @classmethod
    def _unflatten(cls, static: Any, children: Any) -> Self:
        return cls(*children, *static)

    def _keys(self) -> list[Any]:
        return [GetAttrKey(name) for name in self._fields[: self._children]]


def register(
    cls: Any,
    serialize: Callable[[Any], bytes] = lambda static: json.dumps([*static]).encode(),
    deserialize: Callable[[bytes], Any] = lambda stored: tuple(json.loads(stored)),
) -> None:
    """Makes a kind of frozen weight a pytree, whose static data exports store in this way."""

    def flatten_with_keys(weight: Frozen) -> tuple[list[Any], Any]:
        children, static = weight._flat
        return list(zip(weight._keys(), children, strict=True)), static

    jax.tree_util.register_pytree_with_keys(
        cls, flatten_with_keys, cls._unflatten, lambda weight: weight._flat
    )
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jax_ltgemm.{cls.__name__}",
        serialize_auxdata=serialize,
        deserialize_auxdata=deserialize,
    )


def is_called_by(*packages: str) -> bool:
    """Whether the nearest caller outside this folder and JAX is in one of these packages."""
    frame: Any = sys._getframe()
    while frame:
        module = f"{frame.f_globals.get('__name__')}."
        if not module.startswith(("jax.", f"{__package__}.")):
            return module.startswith(tuple(f"{name}." for name in packages))
        frame = frame.f_back
    return False


def compute_sharded(
    spec: PartitionSpec, function: Callable[..., jax.Array], *args: Any
) -> jax.Array:
    """Calls a function that gathers or repeats, which JAX refuses along an explicit mesh axis.

    On such a mesh XLA shards the function's steps, and its result has `spec`.
    """
    mesh = meshes.explicit_mesh(map(jax.typeof, jax.tree.leaves(args)))
    return meshes.with_automatic_axes(function, mesh, spec)(*args)
