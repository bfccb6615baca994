"""Flax NNX: a `Linear` that runs in cuBLASLt, and `convert` for models that use Flax's own."""

import functools
import warnings
from typing import Any, TypeVar

import jax

from jax_ltgemm import _flax

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ImportError('jax_ltgemm.nnx needs Flax: pip install "jax_ltgemm[flax]"') from error

__all__ = ["Linear", "convert"]

_Model = TypeVar("_Model")


class Linear(nnx.Linear):
    """`flax.nnx.Linear` with the bias and an activation fused into the product.

    It has the same state and initial values, and takes the same arguments but for `dot_general`.

    Args:
        activation: `"relu"`, `"gelu"` or an elementwise function, as for `jax_ltgemm.gemm`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: _flax.Activation = None,
        **options: Any,
    ) -> None:
        _flax.refuse_own_product(options.get)
        super().__init__(in_features, out_features, **options)
        self.activation = activation

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        return _apply(self, inputs, out_sharding=out_sharding, activation=self.activation)


def convert(model: _Model, *, where: _flax.Where | None = None) -> _Model:
    """A copy of `model` whose `Linear` and `LinearGeneral` layers run through this library.

    As with `flax.nnx.clone`, the copy has variables of its own that start with the same arrays,
    and whatever the model shares within itself stays shared.

    Args:
        model: A module, or any other graph of modules.
        where: `where(path, module)` picks layers, `path` being the tuple of attribute names and
            list indices from the root. `None` picks all.

    Warns:
        UserWarning: If no layer is picked, and for each that is skipped because it has its own
            `dot_general` or `dot_general_cls`.
    """
    _flax.check_where(where)
    model = nnx.clone(model, graph=True)
    layers: list[Any] = []
    for path, node in nnx.iter_graph(model, graph=True):
        if isinstance(node, nnx.Linear | nnx.LinearGeneral) and _flax.picks(where, path, node):
            layers.append(node)
    if not layers:
        warnings.warn(
            "convert picked no Linear or LinearGeneral layer. Check `where`.", stacklevel=2
        )
    for layer in layers:
        cls: Any = type(layer)
        if cls is nnx.Linear:
            layer.activation = None
        object.__setattr__(layer, "__class__", _converted(cls))
    return model


class _LinearBase(nnx.Linear):
    """Unlike `Linear`, it leaves the name `activation` to the subclass that it is put under."""

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        return _apply(self, inputs, out_sharding=out_sharding)


class _LinearGeneral(nnx.LinearGeneral):
    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        axes = {"axis": self.axis, "batch_rank": len(self.batch_axis)}
        return _apply(self, inputs, out_sharding=out_sharding, **axes)


@functools.cache
def _converted(cls: type) -> type:
    """Our class for `cls`. A subclass keeps its methods, and its `super().__call__` is ours."""
    if issubclass(cls, Linear | _LinearBase | _LinearGeneral):
        return cls
    if cls in (nnx.Linear, nnx.LinearGeneral):
        return Linear if cls is nnx.Linear else _LinearGeneral
    base = _LinearBase if issubclass(cls, nnx.Linear) else _LinearGeneral

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle looks classes up by name, and this one has none of its own.
        return _blank, (cls,), *object.__reduce_ex__(layer, max(protocol, 2))[2:]

    return type(cls.__name__, (cls, base), {"__module__": __name__, "__reduce_ex__": reduce})


def _blank(cls: type) -> Any:
    return object.__new__(_converted(cls))


def _apply(layer: nnx.Linear | nnx.LinearGeneral, inputs: Any, **options: Any) -> jax.Array:
    bias = None if layer.bias is None else layer.bias[...]
    inputs, kernel, bias = layer.promote_dtype((inputs, layer.kernel[...], bias), dtype=layer.dtype)
    return _flax.project(
        inputs,
        kernel,
        bias,
        product_dtype=layer.preferred_element_type,
        precision=layer.precision,
        **options,
    )
