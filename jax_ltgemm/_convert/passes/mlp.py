"""Joins two layers with GELU between, so that the backward pass fuses its derivative as in `mlp`.

It runs after the pass for epilogues, which has given each layer its bias, the first one GELU, and
the second one any residual.
"""

import dataclasses
from typing import Any

import jax

from jax_ltgemm._api.mlp import can_fuse_derivative, with_fused_derivative
from jax_ltgemm._convert.graph import Node
from jax_ltgemm._convert.products import Multiply
from jax_ltgemm._convert.sites import Site, with_changes

_SECOND = "second_"  # Starts the names of the second layer's inputs.


def fuse_mlps(sites: list[Site]) -> list[Site]:
    layers = {site.nodes[0]: site for site in sites if _is_a_dense_layer(site)}
    changes: dict[Node, Site | None] = {}
    for first in layers.values():
        user = first.result.only_user
        second = layers.get(user) if user else None
        if second and (joined := _join(first, second)):
            changes |= {first.nodes[0]: joined, second.nodes[0]: None}
    return with_changes(sites, changes)


@dataclasses.dataclass(frozen=True)
class _TwoLayers:
    first: Multiply
    second: Multiply

    def __call__(self, **inputs: Any) -> jax.Array:
        out = with_fused_derivative(
            lambda given: self.first.product(**given),
            lambda hidden, given: self.second.product(self.first.finish(hidden), **given),
            {name: x for name, x in inputs.items() if not name.startswith(_SECOND)},
            {name[len(_SECOND) :]: x for name, x in inputs.items() if name.startswith(_SECOND)},
        )
        return self.second.finish(out)


def _is_a_dense_layer(site: Site) -> bool:
    call = site.call
    if not isinstance(call, Multiply) or call.recipe or site.origin.is_frozen:
        return False
    return not (call.w_axes.batch or call.w_axes.groups)


def _join(first: Site, second: Site) -> Site | None:
    assert isinstance(first.call, Multiply)
    assert isinstance(second.call, Multiply)
    if not first.call.activation or second.call.activation or first.reason != second.reason:
        return None
    types = first.arrays["x"].aval, first.call.w_type, second.call.w_type, second.call.out_type
    # Where the first layer beats XLA, `mlp` does too, or ties with it.
    is_wanted = first.is_faster or (first.is_replaced and second.is_replaced)
    if not (is_wanted and can_fuse_derivative(first.call.options(), *types)):
        return None
    others = {_SECOND + name: x for name, x in second.arrays.items() if name != "x"}
    site = first.absorbing(*second.nodes, call=_TwoLayers(first.call, second.call), **others)
    weights = {**first.weights, _SECOND + "w": second.weights["w"]}
    return dataclasses.replace(site, weights=weights, is_faster=True)
