"""Flax NNX: a `Linear` that runs in cuBLASLt, and `convert` for models that use Flax's own."""

import collections
import functools
import math
import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

import jax

from jax_ltgemm._api.formats import Format, parse_format, recipe_of
from jax_ltgemm._api.options import check_options
from jax_ltgemm._core.activations import ActivationLike, parse_activation
from jax_ltgemm._core.checks import check_flags
from jax_ltgemm._flax import coverage, kernels, layers
from jax_ltgemm._flax.kernels import Ranks
from jax_ltgemm._flax.spared import Judge, Matrix, Path
from jax_ltgemm._fp8.recipe import Recipe, RecipeLike, parse_recipe
from jax_ltgemm._quantize import older_checkpoints
from jax_ltgemm._quantize.frozen import Frozen, Weight

try:
    from flax import nnx
except ModuleNotFoundError as error:
    raise ImportError('jax_ltgemm.nnx needs Flax: pip install "jax_ltgemm[flax]"') from error

__all__ = ["Linear", "convert", "quantize_weights"]

_Model = TypeVar("_Model")
_LINEAR: tuple[type, ...] = nnx.Linear, nnx.LinearGeneral
_KINDS = (*_LINEAR, nnx.Einsum)


class Linear(nnx.Linear):
    """`flax.nnx.Linear` with the bias and an activation fused into the product.

    It has the same state and initial values, and takes the same arguments but for `dot_general`.

    Args:
        activation: Applied to the result, as for `jax_ltgemm.gemm`.
        recipe: Runs the product and its gradients in FP8, as for `jax_ltgemm.linear`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        activation: ActivationLike = None,
        recipe: RecipeLike = None,
        **options: Any,
    ) -> None:
        layers.refuse_own_product(options.get)
        parse_activation(activation)
        super().__init__(in_features, out_features, **options)
        self.activation, self.recipe = activation, parse_recipe(recipe)

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        return _apply(self, inputs, out_sharding, self.recipe, activation=self.activation)


def convert(
    model: _Model,
    recipe: RecipeLike = None,
    where: layers.Where | None = None,
    *,
    einsum: bool = True,
) -> _Model:
    """A copy of `model` that runs its `Linear`, `LinearGeneral` and `Einsum` layers here.

    The copy has variables and arrays of its own, so either model can be donated. Whatever the model
    shares within itself stays shared.

    Args:
        model: A module, or any other graph of modules.
        recipe: For the picked layers, as for `jax_ltgemm.linear`. It overrules a layer's own.
        where: `where(path, module)` picks layers, `path` being the tuple of attribute names and
            list indices from the root. `None` picks all, but keeps the recipe from output heads,
            routers and low-rank adapters, which it tells by name and shape, unless their kernels
            are frozen.
        einsum: Whether `Einsum` layers can be picked.

    Warns:
        UserWarning: If no layer is picked, or most of the weights are in layers of other kinds.
            Also for each layer that is skipped because it has its own `dot_general`,
            `dot_general_cls` or `einsum_op`.
    """
    check_flags(einsum=einsum)
    recipe, kinds = parse_recipe(recipe), _KINDS if einsum else _LINEAR
    model, picked = _convert(model, where, kinds)
    if not picked:
        warnings.warn("convert picked no layer. Check `where`.", stacklevel=2)
    elif complaint := coverage.complaint("convert", *_missed(model, kinds)):
        warnings.warn(complaint, stacklevel=2)
    if recipe:
        _give_recipe(model, picked, recipe, spares=where is None)
    _copy_arrays(model)
    return model


def quantize_weights(
    model: _Model,
    recipe: Recipe | str,
    where: layers.Where | None = None,
    *,
    group_size: int | None = None,
) -> _Model:
    """What `convert` gives, with the kernel of each picked linear layer frozen in 8 or 4 bits.

    Such a kernel is a variable that holds a `Quantized` or `Packed` matrix, or a stack of them. One
    that is shared with anything but other picked layers stays as it is, and so by default does that
    of an output head, a router or a low-rank adapter. The variable keeps its metadata, whose
    `out_sharding` names the axes `[..., K, N]`, as `jax_ltgemm.device_put` takes them.

    `recipe` may also be `"int4"`, `"int8"`, `"mxfp4"` or `"nvfp4"`. The picked layers then run with
    no recipe, even if they had one. These formats and `group_size` are those of
    `jax_ltgemm.quantize_weights`, which also takes a model, and can calibrate it.
    """
    format = parse_format("recipe", recipe, group_size)
    older_checkpoints.watch_flax_restores()
    model, picked = _convert(model, where, _LINEAR)
    readers = collections.defaultdict(list)
    for layer in _give_recipe(model, picked, recipe_of(format), spares=where is None):
        readers[id(layer.kernel)].append((layer, layer.kernel))
        layer.kernel = nnx.data(None)
    if not readers:
        warnings.warn("quantize_weights picked no layer. Check `where`.", stacklevel=2)
    still_held = {id(node) for _, node in nnx.iter_graph(model, graph=True)}
    _copy_arrays(model)  # The kernels that are about to be replaced are not in it.

    for key, pairs in readers.items():
        kernel = pairs[0][1]
        ranks, *others = {_ranks(layer) for layer, _ in pairs}
        if key not in still_held and not others:
            _check_stack(pairs[0][0], kernel)
            kernel = _quantize(kernel, ranks, format)
        for layer, _ in pairs:
            layer.kernel = kernel
        if kernel is pairs[0][1] and key not in still_held:
            _copy_arrays(kernel)
    return model


def _convert(
    model: _Model, where: layers.Where | None, kinds: tuple[type, ...]
) -> tuple[_Model, dict[Path, Any]]:
    """Returns a clone that is converted with no recipe, and its picked layers."""
    layers.check_where(where)
    model = nnx.clone(model, graph=True)
    picked: dict[Path, Any] = {
        path: node
        for path, node in nnx.iter_graph(model, graph=True)
        if isinstance(node, kinds) and layers.picks(where, path, node)
    }
    for layer in picked.values():
        cls: Any = type(layer)
        if cls is nnx.Linear:
            layer.activation = None
        if _converted(cls) is not cls:
            _set_recipe(layer, None)
        object.__setattr__(layer, "__class__", _converted(cls))
    return model, picked


def _give_recipe(
    model: Any, picked: Mapping[Path, Any], recipe: Recipe | None, spares: bool
) -> list[Any]:
    """Returns the layers that are not spared.

    The others follow the recipe only if a frozen kernel is put in, as an older checkpoint's is.
    """
    chosen = _unless_spared(model, picked) if spares else list(picked.values())
    for layer in picked.values():
        layer._ltgemm_recipe_if_frozen = recipe
    for layer in chosen:
        del layer._ltgemm_recipe_if_frozen
        _set_recipe(layer, recipe)
    return chosen


def _recipe(layer: Any, own: Recipe | None) -> Recipe | None:
    is_frozen = isinstance(layer.kernel.get_raw_value(), Frozen)
    return getattr(layer, "_ltgemm_recipe_if_frozen", own) if is_frozen else own


def _unless_spared(model: Any, picked: Mapping[Path, Any]) -> list[Any]:
    nodes = nnx.iter_graph(model, graph=True)
    judge = Judge({path: _matrix(node) for path, node in nodes if isinstance(node, _KINDS)})

    def is_spared(path: Path, layer: Any) -> bool:
        if isinstance(layer.kernel.get_value(), Frozen):
            return False
        if isinstance(layer.kernel, nnx.LoRAParam):
            return True
        # A `LoRALinear`'s own kernel is the one that is adapted.
        return judge.spares(path, _matrix(layer), not isinstance(layer, nnx.LoRALinear))

    return [layer for path, layer in picked.items() if not is_spared(path, layer)]


def _matrix(layer: Any) -> Matrix:
    if isinstance(layer, nnx.Einsum):
        return layers.einsum_matrix(layer.einsum_str, layer.kernel_shape)
    sizes = layer.in_features, layer.out_features
    return Matrix(*(int(math.prod(layers.as_tuple(each))) for each in sizes))


def _copy_arrays(node: Any) -> None:
    """Donating an array deletes it for every model that holds it."""

    def copy(x: Any) -> Any:
        is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        return jax.device_put(x, may_alias=False) if is_concrete else x

    nnx.update(node, jax.tree.map(copy, nnx.state(node, graph=True)))


def _check_stack(layer: nnx.Linear | nnx.LinearGeneral, kernel: nnx.Variable[Any]) -> None:
    weight = _read(kernel)
    own = layers.as_tuple(layer.in_features) + layers.as_tuple(layer.out_features)
    is_stack = not isinstance(weight, Frozen) and weight.ndim > len(own)
    if is_stack and weight.shape[-len(own) :] != own:
        raise ValueError(
            f"A stack of kernels of shape {own} has shape {weight.shape}, but its own axes must "
            "come first. Stack along axis 0, or use jax_ltgemm.quantize_weights."
        )


def _quantize(kernel: nnx.Variable[Any], ranks: Ranks, format: Format) -> nnx.Variable[Any]:
    weight = _read(kernel)
    frozen = kernels.quantize_kernel(weight, *ranks, format)
    if isinstance(weight, Frozen):
        return kernel
    # Hooks act on an array, and so does `nnx.eval_shape` on a variable that has a mesh.
    dropped = "on_get_value", "on_set_value", "on_create_value", "mesh"
    metadata = {name: x for name, x in kernel.get_metadata().items() if name not in dropped}
    if sharding := metadata.get("out_sharding"):
        names = getattr(sharding, "spec", sharding)
        metadata["out_sharding"] = kernels.joined_names(names, frozen, ranks)
    return type(kernel).from_metadata(frozen, metadata | {"ref": False})


def _set_recipe(layer: Any, recipe: Recipe | None) -> None:
    cls: Any = type(layer)
    setattr(layer, "recipe" if issubclass(_converted(cls), Linear) else "_ltgemm_recipe", recipe)


def _missed(model: Any, kinds: tuple[type, ...]) -> tuple[dict[Path, int], int]:
    """The size of each parameter that no layer of these kinds has, and the size of them all."""
    nodes = list(nnx.iter_graph(model, graph=True))
    covered = {id(getattr(node, "kernel", None)) for _, node in nodes if isinstance(node, kinds)}
    # Looking rows up is no product.
    tables = {id(node.embedding) for _, node in nodes if isinstance(node, nnx.Embed)} - covered
    missed, total = {}, 0
    for path, node in nodes:
        if isinstance(node, nnx.Param) and id(node) not in tables:
            total += (size := coverage.count_weights(node))
            if id(node) not in covered:
                missed[path] = size
    return missed, total


class _LinearBase(nnx.Linear):
    """Unlike `Linear`, it leaves the names `activation` and `recipe` to the subclass above it."""

    _ltgemm_recipe: Recipe | None

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        return _apply(self, inputs, out_sharding, self._ltgemm_recipe)


class _LinearGeneral(nnx.LinearGeneral):
    _ltgemm_recipe: Recipe | None

    def __call__(self, inputs: Any, out_sharding: Any = None) -> jax.Array:
        axes: dict[str, Any] = {"axis": self.axis, "batch_rank": len(self.batch_axis)}
        return _apply(self, inputs, out_sharding, self._ltgemm_recipe, **axes)


class _Einsum(nnx.Einsum):
    _ltgemm_recipe: Recipe | None

    def __call__(
        self, inputs: Any, einsum_str: str | None = None, out_sharding: Any = None
    ) -> jax.Array:
        return layers.project_einsum(
            self.einsum_str if einsum_str is None else einsum_str,
            inputs,
            _read(self.kernel),
            None if self.bias is None else self.bias[...],
            kernel_shape=self.kernel_shape,
            promote=lambda *arrays: self.promote_dtype(arrays, dtype=self.dtype),
            recipe=_recipe(self, self._ltgemm_recipe),
            precision=self.precision,
            preferred_element_type=self.preferred_element_type,
            out_sharding=out_sharding,
        )


_OURS = {nnx.Linear: _LinearBase, nnx.LinearGeneral: _LinearGeneral, nnx.Einsum: _Einsum}


@functools.cache
def _converted(cls: type) -> type:
    """Our class for `cls`. A subclass keeps its methods, and its `super().__call__` is ours."""
    if issubclass(cls, (Linear, *_OURS.values())):
        return cls
    if cls in _OURS:
        return Linear if cls is nnx.Linear else _OURS[cls]
    base = next(ours for stock, ours in _OURS.items() if issubclass(cls, stock))

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle looks classes up by name, and this one has none of its own.
        return _blank, (cls,), *object.__reduce_ex__(layer, max(protocol, 2))[2:]

    return type(cls.__name__, (cls, base), {"__module__": __name__, "__reduce_ex__": reduce})


def _blank(cls: type) -> Any:
    """Makes an empty converted layer for unpickling. Stored pickles name this function."""
    return object.__new__(_converted(cls))


def _ranks(layer: nnx.Linear | nnx.LinearGeneral) -> Ranks:
    return len(layers.as_tuple(layer.in_features)), len(layers.as_tuple(layer.out_features))


def _read(kernel: nnx.Variable[Any]) -> Weight:
    value = kernel.get_value()
    if isinstance(value, Mapping):
        older_checkpoints.refuse_fields("A layer's kernel", value)
    return value if isinstance(value, Frozen) else kernel[...]


def _apply(
    layer: nnx.Linear | nnx.LinearGeneral,
    inputs: Any,
    out_sharding: Any,
    recipe: Recipe | None,
    activation: ActivationLike = None,
    **axes: Any,
) -> jax.Array:
    recipe = _recipe(layer, recipe)
    options = check_options(
        activation=activation, recipe=recipe, precision=layer.precision, out_sharding=out_sharding
    )
    return layers.project(
        inputs,
        _read(layer.kernel),
        None if layer.bias is None else layer.bias[...],
        options,
        promote=lambda *arrays: layer.promote_dtype(arrays, dtype=layer.dtype),
        features=layers.as_tuple(layer.out_features),
        product_dtype=layer.preferred_element_type,
        **axes,
    )
