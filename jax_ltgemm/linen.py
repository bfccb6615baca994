"""Flax linen: a `Dense` that runs in cuBLASLt, and `substitute` for models that use Flax's own."""

import contextlib
import dataclasses
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jax_ltgemm._api.formats import parse_format
from jax_ltgemm._api.options import check_options
from jax_ltgemm._core.activations import ActivationLike, parse_activation
from jax_ltgemm._core.checks import check_flags
from jax_ltgemm._flax import coverage, layers
from jax_ltgemm._flax.spared import Judge, Matrix
from jax_ltgemm._fp8.recipe import Recipe, RecipeLike, parse_recipe
from jax_ltgemm._quantize import older_checkpoints
from jax_ltgemm._quantize.frozen import Frozen

try:
    import flax.linen as nn
    from flax import traverse_util
except ModuleNotFoundError as error:
    raise ImportError('jax_ltgemm.linen needs Flax: pip install "jax_ltgemm[flax]"') from error

from jax_ltgemm._flax import linen_weights  # It imports Flax.

__all__ = ["Dense", "quantize_weights", "substitute"]


# Flax names parameters after the class, so under another name checkpoints would not load.
class Dense(nn.Dense):
    """`flax.linen.Dense` with the bias and an activation fused into the product.

    It has the same parameters and initial values, and takes the same arguments but for
    `dot_general` and `dot_general_cls`.

    Attributes:
        activation: Applied to the result, as for `jax_ltgemm.gemm`.
        recipe: Runs the product and its gradients in FP8, as for `jax_ltgemm.linear`.
    """

    activation: ActivationLike = None
    recipe: RecipeLike = None

    def __post_init__(self) -> None:
        layers.refuse_own_product(lambda name: getattr(self, name, None))
        parse_activation(self.activation)
        parse_recipe(self.recipe)
        super().__post_init__()

    @nn.compact
    def __call__(self, inputs: Any) -> jax.Array:
        return _apply(self, None, inputs)


@contextlib.contextmanager
def substitute(
    recipe: RecipeLike = None, where: layers.Where | None = None, *, einsum: bool = True
) -> Iterator[None]:
    """Runs a model's own `Dense`, `DenseGeneral` and `Einsum` layers through this library.

    It is a context manager and a decorator, and acts while the model is traced. A jitted function
    is traced anew for each set of arguments, so define `where` once and not in a loop.
    The innermost `substitute` alone applies.

    Args:
        recipe: For the picked layers, as for `jax_ltgemm.linear`. It overrules a layer's own.
        where: `where(path, module)` picks layers, `path` being the tuple of names from the root.
            `None` picks all, but keeps the recipe from output heads, routers and low-rank adapters,
            which it tells by name and shape, unless their kernels are frozen.
        einsum: Whether `Einsum` layers can be picked.

    Warns:
        UserWarning: If no layer is picked, or most of the weights are in layers of other kinds.
            Also for each layer that is skipped because it has its own `dot_general` or
            `dot_general_cls`.
    """
    check_flags(einsum=einsum)
    layers.check_where(where)
    if not isinstance(where, Hashable):
        raise TypeError(f"where is {where!r}, but jax.jit must hash it. Wrap it in a function.")
    block = _Block(parse_recipe(recipe), where, einsum)
    with _current_block(block), nn.intercept_methods(_intercept):
        yield

    # A jit cache hit skips the interceptor. Do not warn if these modules matched before.
    matched = _matched_modules(where, einsum)
    if block.picked:
        matched |= block.modules
    elif not (matched and block.modules <= matched):
        warnings.warn(
            "substitute picked no layer. Check `where`, and that the model is called inside it.",
            stacklevel=3,
        )
        return
    if block.complaint:
        warnings.warn(block.complaint, stacklevel=3)


def quantize_weights(
    params: Mapping[str, Any],
    recipe: Recipe | str,
    where: Callable[[tuple[str, ...], Any], bool] | None = None,
    *,
    group_size: int | None = None,
    axes: linen_weights.Axes | None = None,
    keep_metadata: bool = True,
) -> Any:
    """Parameters for inference, under `substitute` or with our `Dense`, with kernels in few bits.

    Each picked kernel becomes a `Quantized` or `Packed` matrix, or a stack of them. A kernel that
    is the same array as a parameter which is not picked stays as it is.

    Args:
        params: The `"params"` collection, or all the variables.
        recipe: The one that the model will run with. It may also run with none, and must for
            `"int4"`, `"int8"`, `"mxfp4"` and `"nvfp4"`.
        where: `where(path, kernel)` picks kernels, `path` being the layer's, as for `substitute`.
            `None` picks all but output heads, routers and low-rank adapters, as `substitute` does.
            Those of layers that are named as convolutions or einsums are always left.
        group_size: As for `jax_ltgemm.quantize_weights`, which can also calibrate.
        axes: `axes(path, kernel)` gives the axis or the adjacent axes of a picked kernel that its
            layer contracts. Those before them are a stack's, and those after them are features.
            If it is or returns `None`, they are guessed from names and shapes.
        keep_metadata: Whether to keep partitioning boxes. Each leaf of a quantised kernel then has
            its own, with the names of the axes as they are stored. Such a kernel loses a box that
            has no `names`.

    Warns:
        UserWarning: If no kernel is picked, for each whose axes cannot be told apart, and if any is
            only guessed to be a stack.
    """
    layers.check_where(where)
    check_flags(keep_metadata=keep_metadata)
    if axes is not None and not callable(axes):
        raise TypeError(f"axes is {axes!r}. Pass a function of (path, kernel), or None.")
    format = parse_format("recipe", recipe, group_size)
    older_checkpoints.check_restored(params)
    older_checkpoints.watch_flax_restores()
    return linen_weights.quantize_kernels(params, format, where, axes, keep_metadata)


@dataclasses.dataclass(unsafe_hash=True)
class _Block:
    """One use of `substitute`. Two that are equal share their traces."""

    recipe: Recipe | None
    where: layers.Where | None
    einsum: bool
    picked: bool = dataclasses.field(default=False, compare=False)
    modules: set[str] = dataclasses.field(default_factory=set, compare=False)
    # While a model runs, the class of each of its modules that has been called, by path.
    classes: dict[tuple[str, ...], type] = dataclasses.field(default_factory=dict, compare=False)
    complaint: str | None = dataclasses.field(default=None, compare=False)
    # Of the model that runs, if the recipe is to spare some of its layers.
    judge: Judge | None = dataclasses.field(default=None, compare=False)

    def recipe_for(self, layer: nn.Module, kernel: Any, matrix: Matrix) -> Recipe | None:
        if self.judge is None or isinstance(kernel, Frozen):
            return self.recipe
        if not isinstance(layer, nn.Einsum):
            matrix = self.judge.matrices.get(layer.path, matrix)  # As `quantize_weights` sees it.
        return None if self.judge.spares(layer.path, matrix) else self.recipe

    @property
    def kinds(self) -> tuple[type, ...]:
        """The layers that it can take over."""
        return (
            (nn.Dense, nn.DenseGeneral, nn.Einsum) if self.einsum else (nn.Dense, nn.DenseGeneral)
        )


# JAX's caches know nothing of Flax's interceptors, but they are keyed on this.
_current_block = jax.make_user_context(None)


@functools.lru_cache
def _matched_modules(where: layers.Where | None, einsum: bool) -> set[str]:
    """The classes of module that have run in a block in which `where` picked a layer.

    Callers add to the set. The cache bounds how many `where` functions we keep alive.
    """
    return set()


# Subclasses and lifted layers have a `__call__` of their own, which must run and may lead to these.
_STOCK = [inspect.unwrap(layer.__call__) for layer in (nn.Dense, nn.DenseGeneral, nn.Einsum)]
_METHODS = [*_STOCK, inspect.unwrap(Dense.__call__)]


def _intercept(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    block, module, method = _current_block.value, context.module, context.orig_method.func
    block.modules.add(type(module).__qualname__)
    is_known = isinstance(module, block.kinds)
    if is_known and method in _METHODS and layers.picks(block.where, module.path, module):
        block.picked = True
        apply = _apply_einsum if isinstance(module, nn.Einsum) else _apply
        # Returning a result here would skip later interceptors, and Flax has no hook for replacing
        # the method that they all end in. So we redirect that `functools.partial` itself.
        context.orig_method.__setstate__((apply, (module, block), None, None))
    elif method in _STOCK or not is_known:
        _refuse_quantized_kernel(module)
    if module.scope is None or context.method_name == "setup":
        return proceed(*args, **kwargs)
    with _watch_coverage(block, module):
        return proceed(*args, **kwargs)


@contextlib.contextmanager
def _watch_coverage(block: _Block, module: nn.Module) -> Iterator[None]:
    """Notes the module's class. When the outermost module returns, weighs what was missed.

    Only that module sees whole stacks. One that a cached trace hides does not count as missed.
    """
    is_outermost = not block.classes
    if is_outermost and block.recipe and block.where is None:
        block.judge = linen_weights.judge(module.variables.get("params", {}), module.path)
    block.classes[module.path] = type(module)
    try:
        yield
    finally:
        classes = block.classes
        if is_outermost:
            block.classes = {}
    if not is_outermost:
        return
    params = module.variables.get("params", {})
    missed, total = {}, 0
    for path, value in traverse_util.flatten_dict(params).items():
        owner = classes.get(module.path + path[:-1])
        if owner and issubclass(owner, nn.Embed):
            continue  # Looking rows up is no product.
        total += (size := coverage.count_weights(linen_weights.without_boxes(value)))
        if owner and not issubclass(owner, block.kinds):
            missed[module.path + path] = size
    complaint = coverage.complaint("substitute", missed, total)
    block.complaint = block.complaint or complaint


def _refuse_quantized_kernel(module: nn.Module) -> None:
    stock = type(module).__module__.startswith("flax.") and module.scope is not None
    if stock and isinstance(kernel := _stored(module, "kernel"), Frozen):
        raise TypeError(
            f"The {type(module).__name__} at {module.path} has a {type(kernel).__name__} kernel, "
            "but substitute does not take it over. Leave it out of quantize_weights with `where`."
        )


def _stored(layer: nn.Module, name: str) -> Any:
    """The layer's parameter without its boxes, or `None` if it has none yet."""
    value = linen_weights.without_boxes(layer.get_variable("params", name))
    if isinstance(value, Mapping):
        older_checkpoints.refuse_fields(f"The {name} at {layer.path}", value)
    return value


def _apply(layer: nn.Dense | nn.DenseGeneral, block: _Block | None, inputs: Any) -> jax.Array:
    general = isinstance(layer, nn.DenseGeneral)
    axis, batch_dims = (layer.axis, layers.as_tuple(layer.batch_dims)) if general else (-1, ())
    if sorted(batch_dims) != list(range(len(batch_dims))):
        raise ValueError(f"batch_dims is {batch_dims}, but must be the leading axes: 0, 1, ...")
    shape = jnp.shape(inputs)
    batch = shape[: len(batch_dims)]
    fan_in = batch + tuple(shape[each] for each in layers.input_axes(axis, len(shape)))
    features = layers.as_tuple(layer.features)

    kernel = _stored(layer, "kernel")
    matrix = Matrix(math.prod(fan_in[len(batch) :]), math.prod(features))
    # Flax would refuse the flattened array that `convert` puts in a frozen kernel's place.
    if not getattr(kernel, "shape", None) == batch + matrix != fan_in + features:
        kernel = _parameter(layer, "kernel", layer.kernel_init, fan_in, features)
    bias = _parameter(layer, "bias", layer.bias_init, batch + features) if layer.use_bias else None
    recipe = block and block.recipe_for(layer, kernel, matrix)
    own_recipe, activation = (
        (layer.recipe, layer.activation) if isinstance(layer, Dense) else (None, None)
    )
    return layers.project(
        inputs,
        kernel,
        bias,
        check_options(
            activation=activation, recipe=recipe or own_recipe, precision=layer.precision
        ),
        promote=functools.partial(layer.promote_dtype, dtype=layer.dtype),
        features=features,
        axis=axis,
        batch_rank=len(batch),
    )


def _apply_einsum(
    layer: nn.Einsum, block: _Block, inputs: Any, einsum_str: str | None = None
) -> jax.Array:
    subscripts = nn.merge_param("einsum_str", layer.einsum_str, einsum_str)
    kernel = _parameter(layer, "kernel", layer.kernel_init, *((size,) for size in layer.shape))
    bias = None
    if layer.use_bias:
        sizes = layers.einsum_bias_sizes(subscripts, jnp.shape(inputs), layer.shape)
        bias = _parameter(layer, "bias", layer.bias_init, *((x,) for x in sizes if x is not None))
    return layers.project_einsum(
        subscripts,
        inputs,
        kernel,
        bias,
        kernel_shape=layer.shape,
        promote=functools.partial(layer.promote_dtype, dtype=layer.dtype),
        recipe=block.recipe_for(layer, kernel, layers.einsum_matrix(subscripts, layer.shape)),
        precision=layer.precision,
        preferred_element_type=layer.preferred_element_type,
    )


def _parameter(
    layer: nn.Dense | nn.DenseGeneral | nn.Einsum,
    name: str,
    init: Callable[..., Any],
    *groups: tuple[int, ...],
) -> Any:
    """A parameter with the axes of all `groups`. As in Flax, `init` sees each group as one axis."""
    if isinstance(stored := _stored(layer, name), Frozen):
        return stored  # Flax would check its leaves against the shape that `init` gives.
    shape = sum(groups, ())
    flat = tuple(math.prod(group) for group in groups)

    def init_flat(key: jax.Array) -> Any:
        # The value may be boxed with partitioning metadata.
        value = init(key, flat, layer.param_dtype)
        return value if flat == shape else jax.tree.map(lambda leaf: leaf.reshape(shape), value)

    return layer.param(name, init_flat)
