"""Fuses the gate of `activation(x @ w_gate) * (x @ w_up)`, as `gated_mlp` and `moe` do.

The two projections may also be the halves of one product, and casts may stand between the steps.
With no recipe, one kernel makes both and gates them, unless a derivative needs them apart. Under a
recipe they share the FP8 copies of `x`, the backward pass's quantiser applies the gate's
derivative, and a following product's quantiser applies the gate. With few rows, `decoding.py` takes
the site over.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._api.run import run
from jax_ltgemm._convert.graph import Node, Value
from jax_ltgemm._convert.patterns import match_activation
from jax_ltgemm._convert.products import Multiply
from jax_ltgemm._convert.sites import Site, identity_of, with_changes
from jax_ltgemm._core.activations import Activation
from jax_ltgemm._core.axes import Labelled
from jax_ltgemm._core.dtypes import BF16, F32, SIXTEEN_BIT
from jax_ltgemm._gemm.derivatives import jvp_of_nonzero

# From this many rows and gated values on, our kernel beats XLA's products and its pass over them.
_MANY_ROWS, _MANY_OUTPUTS = 2048, 2**24


class _Half(NamedTuple):
    """A slice along one axis of a product's result, as `lax.slice_in_dim` takes it."""

    start: int
    limit: int
    stride: int
    axis: int


class _Projection(NamedTuple):
    """A product or half of one. `nodes` lead from the product's result to `value`."""

    site: Site
    value: Value
    nodes: tuple[Node, ...] = ()
    half: _Half | None = None


def fuse_gates(sites: list[Site]) -> list[Site]:
    bare = [site for site in sites if _is_bare(site)]
    projections = {each.value: each for site in bare for each in _projections(site)}
    gates = (_fuse(gate, projections) for gate in projections.values())
    changes: dict[Node, Site | None] = {}
    quantized: dict[Value, Site] = {}  # The gated values whose projections are exposed.
    for site in filter(None, gates):
        changes |= dict.fromkeys(site.nodes) | {site.nodes[0]: site}
        quantized |= {site.result: site} if site.exposed else {}
    for site in bare:
        gated = quantized.get(site.arrays["x"])
        if gated and site.nodes[0] not in changes:
            changes[site.nodes[0]] = _gating_its_input(site, gated)
    return with_changes(sites, changes)


@dataclasses.dataclass(frozen=True)
class Gated:
    """Gives the gated value and, under a recipe, the projections `up` and `gate`.

    Attributes:
        multiply: The product that makes a projection, or both if there are `halves`.
        halves: Those that are `up` and `gate`.
        dtypes: The types in which the program has `up` and `gate` when it gates them.
        shape: The gated value's.
        is_replaced: The products run in this library even where the gate cannot be fused.
    """

    multiply: Multiply
    activation: Activation
    halves: tuple[_Half, ...]
    dtypes: tuple[np.dtype, np.dtype]
    shape: tuple[Any, ...]
    is_replaced: bool

    def __call__(self, **inputs: jax.Array) -> Sequence[jax.Array]:
        results = self.fused(inputs) if self.multiply.recipe else _fused_forward(self, inputs)
        return [result.reshape(self.shape) for result in results]

    def fused(self, inputs: Mapping[str, jax.Array]) -> list[jax.Array]:
        multiply, (weights, others) = self.multiply, _separate_weights(inputs)
        if self.halves:
            axis = self.halves[0].axis
            w_axis = multiply.w_axes.free[multiply.columns.index(axis)]
            weights = [lax.slice_in_dim(weights[0], *x._replace(axis=w_axis)) for x in self.halves]
            shape = list(multiply.out_type.shape)
            shape[axis] //= 2
            multiply = dataclasses.replace(multiply, out_type=multiply.out_type.update(shape=shape))
        up, gate = (multiply.product(w=w, **others) for w in weights)
        operands = {**up.operands, "b_gate": gate.operands["b"]}
        if "bounds" in operands:  # A grouped gate always takes a factor for each row.
            operands["out_scale"] = Labelled(jnp.ones((len(inputs["x"]), 1), F32), "m_")
        both = dataclasses.replace(up, operands=operands)
        return list(map(multiply.finish, run(both.with_problem(hidden_activation=self.activation))))

    def apart(self, inputs: Mapping[str, jax.Array]) -> list[jax.Array]:
        """The steps that the program had, so that XLA treats them as it would have."""
        multiply: Callable[..., Any] = self.multiply if self.is_replaced else self.multiply.in_xla
        weights, others = _separate_weights(inputs)
        projections = [multiply(w=w, **others) for w in weights]
        if self.halves:
            projections = [lax.slice_in_dim(projections[0], *half) for half in self.halves]
        up, gate = map(lax.convert_element_type, projections, self.dtypes)
        hidden = self.activation.function(gate).astype(up.dtype) * up
        return [hidden.astype(self.multiply.out_type.dtype)]


_fused_forward = jax.custom_jvp(Gated.fused, nondiff_argnums=(0,))


@functools.partial(_fused_forward.defjvp, symbolic_zeros=True)
def _fused_forward_jvp(call: Gated, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """The backward pass needs both projections, so the products run where they would unfused."""
    return jvp_of_nonzero(call.apart, primals, tangents)


def _separate_weights(inputs: Mapping[str, jax.Array]) -> tuple[list[jax.Array], dict[str, Any]]:
    others = dict(inputs)
    return [others.pop(name) for name in ("w", "w_gate") if name in inputs], others


def _is_bare(site: Site) -> bool:
    """Under a recipe, experts are left out: their quantiser cannot apply a gate."""
    call = site.call
    if not isinstance(call, Multiply) or len(site.nodes) > 1:
        return False
    if site.origin.is_frozen:
        return site.is_decoding
    return not (call.recipe and (call.w_axes.batch or call.w_axes.groups))


def _projections(site: Site) -> Iterator[_Projection]:
    """The product or its two halves, each with the casts that follow it."""
    whole, before = _after_casts(site.result)
    halves = [each for node in dict.fromkeys(whole.users) for each in _halves(node)]
    if not halves:
        yield _Projection(site, whole, before)
    elif len(halves) == 2 and len({x.producer for x, _ in halves}) == len(whole.users):
        for value, half in () if whole.is_result else halves:
            assert value.producer
            nodes, node = (*before, value.producer), value.only_user
            if node and node.name == "squeeze" and node.eqn.params["dimensions"] == (half.axis,):
                value, nodes = node.results[0], (*nodes, node)
            value, after = _after_casts(value)
            yield _Projection(site, value, nodes + after, half)


def _halves(node: Node) -> list[tuple[Value, _Half]]:
    """The node's results, if each is half of its operand."""
    if node.name not in ("split", "unstack", "slice"):
        return []
    shape, params = node.operands[0].aval.shape, node.eqn.params
    lengths = node.results[0].aval.shape
    cut = [i for i, length in enumerate(lengths) if length != shape[i]]
    axis = params.get("axis", cut[0] if len(cut) == 1 else None)
    if axis is None or not isinstance(shape[axis], int):
        return []
    half = shape[axis] // 2
    if (1 if node.name == "unstack" else lengths[axis]) * 2 != shape[axis]:
        return []
    if node.name != "slice":
        starts = zip(node.results, (0, half), strict=False)
        found = [(x, _Half(start, start + half, 1, axis)) for x, start in starts]
        return found if len(node.results) == 2 else []
    start, limit = (params[name][axis] for name in ("start_indices", "limit_indices"))
    stride = params["strides"][axis] if params["strides"] else 1
    return [(node.results[0], _Half(start, limit, stride, axis))]


def _after_casts(value: Value) -> tuple[Value, tuple[Node, ...]]:
    nodes: tuple[Node, ...] = ()
    while (node := value.only_user) and node.name == "convert_element_type":
        value, nodes = node.results[0], (*nodes, node)
    return value, nodes


def _fuse(gate: _Projection, projections: Mapping[Value, _Projection]) -> Site | None:
    """The site of the whole gate, if this projection is the argument of its activation."""
    if not (match := match_activation(gate.value)):
        return None
    activation, applying = match
    factor, casts = _after_casts(applying[-1].results[0])
    if not (product := factor.only_user) or product.name != "mul":
        return None
    (other,) = (x for x in product.operands if x is not factor)
    up = projections.get(other)
    if not (up and other.only_user and other.aval == factor.aval and _are_alike(up, gate)):
        return None
    # A cast after the gate is taken only if it narrows, as after a gate in float32.
    hidden, last = product.results[0], [product]
    cast = hidden.only_user if hidden.aval.dtype == F32 else None
    if cast and cast.name == "convert_element_type" and cast.results[0].aval.dtype in SIXTEEN_BIT:
        hidden, last = cast.results[0], [product, cast]
    steps = *up.site.nodes, *gate.site.nodes, *up.nodes, *gate.nodes, *applying, *casts, *last
    site, nodes = up.site, tuple(dict.fromkeys(steps))
    if not (_types_allow(site, nodes) and _pays(site, is_halved=bool(up.half))):
        return None

    assert isinstance(site.call, Multiply)
    out_type = site.call.out_type.update(dtype=hidden.aval.dtype)
    multiply = dataclasses.replace(site.call, out_type=out_type)
    halves = tuple(x.half for x in (up, gate) if x.half)
    dtypes = up.value.aval.dtype, gate.value.aval.dtype
    return dataclasses.replace(
        site,
        nodes=nodes,
        call=Gated(multiply, activation, halves, dtypes, hidden.aval.shape, site.is_replaced),
        weights=site.weights if halves else {**site.weights, "w_gate": gate.site.weights["w"]},
        is_faster=True,
        exposed=(up.value, gate.value) if multiply.recipe and not site.is_decoding else (),
    )


def _are_alike(up: _Projection, gate: _Projection) -> bool:
    """Whether they differ only in their weights, or in their columns of one weight."""
    call = up.site.call
    assert isinstance(call, Multiply)
    if up.half and gate.half:
        axis = up.half.axis
        is_column = axis == gate.half.axis and axis in call.columns
        is_whole = not any(call.w_type.sharding.spec.partitions[i] for i in call.w_axes.free)
        is_whole = is_whole and not call.out_type.sharding.spec.partitions[axis]
        return up.site is gate.site and is_column and is_whole
    if up.half or gate.half or (call, up.site.reason) != (gate.site.call, gate.site.reason):
        return False
    first, second = (
        (site.origin.is_frozen, site.is_decoding, [*map(identity_of, site.arrays.values())])
        for site in (up.site, gate.site)
    )
    return first == second


def _types_allow(site: Site, nodes: Sequence[Node]) -> bool:
    """Whether the projections can have the gated value's type, with no new loss or overflow."""
    own, dtype = site.result.aval, nodes[-1].results[0].aval.dtype
    operands = {x.aval.dtype for x in site.nodes[0].operands[:2]}
    if operands != {dtype} or dtype not in (F32, *SIXTEEN_BIT):
        return False
    types = [x.aval for node in nodes for x in node.results]
    return (own.dtype == dtype or dtype == BF16) and all(
        x.dtype in (dtype, F32) and not x.weak_type and x.manual_axis_type == own.manual_axis_type
        for x in types
    )


def _pays(site: Site, is_halved: bool) -> bool:
    """Halves are copied out of their weight, which costs as much as gating `k` rows."""
    assert isinstance(site.call, Multiply)
    if site.is_decoding and (site.origin.is_frozen or not is_halved):
        return not is_halved
    if site.call.recipe or (site.is_replaced and not is_halved):
        return True
    m, n, k = site.product.m, site.product.n // (1 + is_halved), site.product.k
    if not isinstance(m * n * k * site.product.batch, int):
        return False
    if site.is_replaced:
        return bool(m >= k * (site.product.batch if site.weight_axes.groups else 1))
    is_large = m >= max(_MANY_ROWS, 4 * k * is_halved) and m * n >= _MANY_OUTPUTS
    return is_large and site.arrays["x"].aval.dtype in SIXTEEN_BIT


def _gating_its_input(site: Site, gated: Site) -> Site:
    """The product after the gate. Under a recipe, it quantises the projections in place of `x`."""
    assert isinstance(site.call, Multiply)
    assert isinstance(gated.call, Gated)
    if not site.call.recipe or site.origin.is_frozen:
        return site
    call = dataclasses.replace(site.call, gate=gated.call.activation)
    return site.absorbing(call=call, x_up=gated.exposed[0], x_gate=gated.exposed[1])
