"""`moe`: a layer of gated experts, from the router's choices to the weighted sum."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ltgemm._api.custom_activation import apply_function, is_known_pure
from jax_ltgemm._api.deferred import deferrable
from jax_ltgemm._api.joint import can_join_gate, make_joint, run_joint
from jax_ltgemm._api.options import Options, check_options
from jax_ltgemm._api.ragged_dot import as_integers, ragged_product, run_ragged
from jax_ltgemm._core import grouped
from jax_ltgemm._core.activations import Activation, ActivationLike
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.checks import as_array, check_quantizable
from jax_ltgemm._core.dtypes import BF16, COMPLEX, F16, at_least_f32
from jax_ltgemm._core.problem import Implementation
from jax_ltgemm._fp8.recipe import RecipeLike, check_weight
from jax_ltgemm._quantize.frozen import Frozen, Weight, as_weight
from jax_ltgemm._ragged import fp8, groups
from jax_ltgemm._ragged.permute import collect, permute, spread
from jax_ltgemm._sharding import meshes


@deferrable("w_gate", "w_up", "w_down")
def moe(
    x: ArrayLike,
    experts: ArrayLike,
    weights: ArrayLike,
    w_gate: ArrayLike | Frozen,
    w_up: ArrayLike | Frozen,
    w_down: ArrayLike | Frozen,
    *,
    activation: ActivationLike = "silu",
    recipe: RecipeLike = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """A mixture of gated experts, with the routing left to the caller. For each token it gives::

        sum over j of  weights[j] * gated_mlp(x, w_gate[e], w_up[e], w_down[e]),  e = experts[j]

    No token is dropped, and the same inputs give the same bits. Gradients flow to `x`, `weights`
    and the three matrices. The backward pass saves only the two projections and the routing, and
    with a recipe an FP8 copy of the matrices.

    Args:
        x: `[..., D]`, of a floating type. The result has its shape and type.
        experts: Integers `[..., k]`. An expert may be named twice. An index outside `[0, E)` adds
            nothing, so padding tokens can use -1.
        weights: `[..., k]`, the router's weight for each of those experts.
        w_gate, w_up: `[E, D, H]`. Each of the three may be a stacked `Quantized` or `Packed`.
        w_down: `[E, H, D]`.

    The other arguments and the errors are those of `ragged_dot`.
    """
    options = check_options(activation, recipe, implementation=implementation)
    x, weights = as_array("x", x), as_array("weights", weights)
    experts = as_integers("experts", experts)
    check_quantizable("x", x, "for moe")
    if weights.dtype in COMPLEX:
        raise TypeError(f"weights has type {weights.dtype}. Pass real numbers.")
    if (
        not x.ndim
        or experts.shape != weights.shape
        or experts.shape[:-1] != x.shape[:-1]
        or not experts.ndim
    ):
        raise ValueError(
            f"x has shape {x.shape}, experts {experts.shape} and weights {weights.shape}, but they "
            "need shapes (..., D), (..., k) and (..., k)."
        )
    named = {"w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    gate, up, down = (_check_matrices(name, w, options) for name, w in named.items())
    shapes = gate.shape, up.shape, down.shape
    count, width, hidden = gate.shape[0], x.shape[-1], gate.shape[2]
    if shapes != ((count, width, hidden), (count, width, hidden), (count, hidden, width)):
        raise ValueError(
            f"w_gate, w_up and w_down have shapes {shapes}, but for x of shape {x.shape} they need "
            f"shapes (E, {width}, H), (E, {width}, H) and (E, H, {width})."
        )

    arrays = x, experts, weights, gate, up, down
    layer = functools.partial(_moe, options)
    mesh = meshes.explicit_mesh(map(jax.typeof, jax.tree.leaves(arrays)))
    # Sorting tokens has no sharding in JAX's types, so XLA chooses the shardings within.
    return meshes.with_automatic_axes(layer, mesh, jax.typeof(x).sharding.spec)(*arrays)


def _check_matrices(name: str, w: ArrayLike | Frozen, options: Options) -> Weight:
    w = as_weight(name, w)
    if len(w.shape) != 3:
        raise ValueError(
            f"{name} has shape {w.shape}, but needs three axes, the first for experts."
        )
    if not isinstance(w, Frozen):
        check_quantizable(name, w, "for moe")
    if options.recipe:
        check_weight(name, w, options.recipe)
    return w


def _moe(
    options: Options, x: jax.Array, experts: jax.Array, weights: jax.Array, *matrices: Weight
) -> jax.Array:
    count = matrices[0].shape[0]
    experts = groups.clip_to_int32(experts, -1, count)
    valid = (experts >= 0) & (experts < count)
    sorting = groups.sort_by_group(jnp.where(valid, experts, count).ravel(), count)
    weights = jnp.where(valid, weights.astype(at_least_f32(x.dtype)), 0)
    # The sorted tokens and the hidden array are large and cheap, so the backward pass remakes them.
    policy = jax.checkpoint_policies.save_only_these_names(grouped.PROJECTION, fp8.WEIGHT_COPY)
    apply: Callable[..., jax.Array] = functools.partial(_apply_experts, options)
    if is_known_pure(options.activation):
        apply = jax.checkpoint(apply, policy=policy)
    return apply(sorting, x, weights, *matrices)


def _apply_experts(
    options: Options,
    sorting: groups.Sorting,
    x: jax.Array,
    weights: jax.Array,
    w_gate: Weight,
    w_up: Weight,
    w_down: Weight,
) -> jax.Array:
    """Gives each token a row for each of its experts, and sorts those rows by expert."""
    order, inverse, bounds = sorting
    fan = math.prod(x.shape[:-1]), weights.shape[-1]
    routing = order, inverse, fan, options.implementation
    rows = spread(x.reshape(fan[0], x.shape[-1]), *routing)

    # If the router's weight multiplies the hidden array, its gradient needs only that array, and
    # not the experts' outputs. But float16, or one FP8 scale for all rows, lacks the range for it.
    weight_first = x.dtype != F16 and not (options.recipe and options.recipe.scaling == "tensor")
    factors = weights if weight_first else jnp.ones_like(weights)
    row_factors = permute(factors.reshape(weights.size, 1), order, inverse)
    is_joint = can_join_gate(rows, w_up, w_gate, options, rows.shape[0])
    gate = _joint_gate if is_joint else _weighted_gate
    hidden = gate(options, rows, row_factors, bounds, w_gate, w_up)
    if options.recipe and x.dtype == BF16:
        # Float32 weights have promoted it, which would promote the gradient of `w_down` too.
        hidden = hidden.astype(BF16)
    out = run_ragged(ragged_product(hidden, w_down, bounds, options.without_activation()))
    if weight_first:
        return collect(out, *routing).reshape(x.shape).astype(x.dtype)
    outputs = permute(out, inverse, order).reshape(*weights.shape, x.shape[-1])
    return (outputs.astype(weights.dtype) * weights[..., None]).sum(-2).astype(x.dtype)


def _joint_gate(
    options: Options, rows: jax.Array, row_weights: jax.Array, bounds: jax.Array, *stacks: Weight
) -> jax.Array:
    """`_weighted_gate` as one launch."""
    others = {"row_factor": row_weights[:, 0], "bounds": bounds, "is_gated": True}
    joint = make_joint(rows, [(w, "ekn") for w in reversed(stacks)], options, **others)
    arrays = rows, row_weights, bounds, *stacks
    return run_joint(joint, lambda *given: [_weighted_gate(options, *given)], *arrays)[0]


def _weighted_gate(
    options: Options,
    rows: jax.Array,
    row_weights: jax.Array,
    bounds: jax.Array,
    w_gate: Weight,
    w_up: Weight,
) -> jax.Array:
    activation, plain = options.activation, options.without_activation()
    gate, up = (ragged_product(rows, w, bounds, plain) for w in (w_gate, w_up))
    alike = (
        isinstance(w_gate, jax.Array) and isinstance(w_up, jax.Array) and w_gate.dtype == w_up.dtype
    )
    if alike and isinstance(activation, Activation | None) and not options.recipe:
        more = {"b_gate": gate.operands["b"], "out_scale": Labelled(row_weights, "m_")}
        both = dataclasses.replace(up, operands={**up.operands, **more})
        return run_ragged(both.with_problem(hidden_activation=activation))
    function = activation and functools.partial(apply_function, activation)
    return grouped.weighted_gate(function, run_ragged(up), run_ragged(gate), row_weights)
