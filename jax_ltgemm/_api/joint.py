"""Builds a `Joint` from checked weights, and runs it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_ltgemm._api.options import Options
from jax_ltgemm._api.product import make_product
from jax_ltgemm._api.run import SCOPE
from jax_ltgemm._core.activations import Activation
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.dtypes import SIXTEEN_BIT
from jax_ltgemm._core.joint import Joint, Member, has_few_rows
from jax_ltgemm._core.reference import expose_to_checkify
from jax_ltgemm._core.weight import weight_of
from jax_ltgemm._gemm import joint as primitive
from jax_ltgemm._quantize.frozen import Frozen, Weight, with_weight
from jax_ltgemm._quantize.packed import Packed
from jax_ltgemm._sharding import meshes


def can_join(x: jax.Array, weights: Sequence[Weight], options: Options) -> bool:
    """Whether a `Joint` can stand for these products. The kernel may still refuse it."""
    types = list(map(jax.typeof, jax.tree.leaves((x, weights))))
    return (
        x.dtype in SIXTEEN_BIT
        and not jax.typeof(x).weak_type
        and isinstance(options.activation, Activation | None)
        and options.implementation in (None, "cuda")
        and options.tuning is None
        and not any(isinstance(w, Packed) and w.order is not None for w in weights)
        and not (meshes.explicit_mesh(types) or any(map(meshes.is_partial_sum, types)))
    )


def can_join_gate(x: jax.Array, up: Weight, gate: Weight, options: Options, rows: Any) -> bool:
    """Whether they are frozen matrices or stacks of them, and have few rows to multiply."""
    groups = up.shape[0] if len(up.shape) == 3 else 1
    are_frozen = isinstance(up, Frozen) and isinstance(gate, Frozen)
    return are_frozen and has_few_rows(rows, groups) and can_join(x, [up, gate], options)


def make_joint(
    x: jax.Array, stacks: Sequence[tuple[Weight, str]], options: Options, **others: Any
) -> Joint:
    """Takes `x[M, K]`, and each member's stack of weights with its labels."""
    factors = [with_weight(Labelled(x, "mk"), *each) for each in stacks]
    problem = make_product(factors[0], "mn", dataclasses.replace(options, recipe=None)).problem
    members = tuple(Member(weight_of(each)) for each in factors)
    return Joint(problem, x, members, has_recipe=bool(options.recipe), **others)


def run_joint(
    joint: Joint, apart: Callable[..., Sequence[jax.Array]], *args: Any
) -> list[jax.Array]:
    """`apart(*args)` is the definition. Its results are those of `joint`, in any shape."""
    with jax.named_scope(SCOPE):
        return list(map(expose_to_checkify, primitive.bind(joint, apart, *args)))
