"""`Options`: the arguments of a public product that are not arrays, checked once."""

import dataclasses
from typing import Any, get_args

from jax.sharding import NamedSharding, PartitionSpec

from jax_ltgemm._core.activations import Activation, Elementwise, parse_activation
from jax_ltgemm._core.checks import check_flags
from jax_ltgemm._core.precision import Precision, parse_precision
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._core.tuning import Tuning
from jax_ltgemm._fp8.recipe import Recipe, parse_recipe


@dataclasses.dataclass(frozen=True)
class Options:
    """The fields are `gemm`'s and `linear`'s arguments of the same names.

    Attributes:
        activation: A row of the table, or a caller's own function.
        out_dtype: Still as the caller gave it, because what is allowed depends on the operands.
        precision: Never `None`: JAX's default is read at once, as a derivative may be traced
            outside `jax.default_matmul_precision`.
    """

    activation: Activation | Elementwise | None
    recipe: Recipe | None
    out_dtype: Any
    precision: Precision
    out_sharding: NamedSharding | PartitionSpec | None
    implementation: Implementation | None
    tuning: Tuning | None
    return_amax: bool

    def for_hidden_layer(self) -> "Options":
        """The options of an MLP's first layer, which has the activation."""
        return dataclasses.replace(self, out_dtype=None, out_sharding=None)

    def without_activation(self) -> "Options":
        return dataclasses.replace(self, activation=None)


def check_options(
    activation: Any = None,
    recipe: Any = None,
    out_dtype: Any = None,
    precision: Any = None,
    out_sharding: Any = None,
    implementation: Any = None,
    tuning: Any = None,
    return_amax: Any = False,
) -> Options:
    """Checks the arguments, which come in the order that `linear` has them."""
    check_flags(return_amax=return_amax)
    if implementation not in (None, *get_args(Implementation)):
        raise ValueError(
            f'implementation is {implementation!r}. Pass None, "cuda", "cublaslt" or "xla".'
        )
    if not isinstance(tuning, Tuning | None):
        raise TypeError(f"tuning is {tuning!r}. Pass a jax_ltgemm.Tuning, or None.")
    if not isinstance(out_sharding, NamedSharding | PartitionSpec | None):
        raise TypeError(
            f"out_sharding is {out_sharding!r}. Pass a NamedSharding, a PartitionSpec or None."
        )
    activation, recipe = parse_activation(activation), parse_recipe(recipe)
    precision = parse_precision(precision)
    return Options(
        activation, recipe, out_dtype, precision, out_sharding, implementation, tuning, return_amax
    )
