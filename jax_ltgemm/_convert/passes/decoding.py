"""Makes one launch of up to three products of few rows that share their input, such as q, k and v.

A launch also does the RMSNorm before its products, and reads their weights where they lie in a
stack. It keeps what the earlier passes have fused: biases, an activation, a residual or a gate.

The norm's equations are not absorbed. They still give the products' input wherever the launch
cannot be used, as in a derivative, and are otherwise dead code.
"""

import dataclasses
from collections.abc import Container, Hashable, Sequence

from jax_ltgemm._convert.graph import Node, Value, search_upstream
from jax_ltgemm._convert.joined import Joined, Part
from jax_ltgemm._convert.layout import NoLayout, in_source_order, join
from jax_ltgemm._convert.norms import RmsNorm, find_norm
from jax_ltgemm._convert.passes.gate import Gated
from jax_ltgemm._convert.products import Multiply
from jax_ltgemm._convert.sites import Site, identity_of, with_changes
from jax_ltgemm._core.joint import MOST_MEMBERS


def join_decoding(sites: list[Site]) -> list[Site]:
    families: dict[Hashable, list[Site]] = {}
    for site in map(_summing_in_order, filter(_can_join, sites)):
        families.setdefault(_family_of(site), []).append(site)
    taken = {node for site in sites for node in site.nodes} if families else set()
    given = {x for site in sites for x in (site.result, *site.exposed)} if families else set()
    hidden = {x for node in taken for x in node.results} - given
    changes: dict[Node, Site | None] = {}
    for family in families.values():
        for siblings in _in_launches(family, taken):
            changes |= dict.fromkeys(site.nodes[0] for site in siblings)
            changes[siblings[0].nodes[0]] = _join(siblings, hidden)
    return with_changes(sites, changes)


def _can_join(site: Site) -> bool:
    call = site.call
    is_plain = isinstance(call, Multiply) and not call.gate
    return site.is_decoding and (is_plain or (isinstance(call, Gated) and not call.halves))


def _summing_in_order(site: Site) -> Site:
    """`einsum` orders the contracted axes by their letters, but a kernel reads them as they lie."""
    call, layout = site.call, site.origin.layout
    if not (isinstance(call, Multiply) and layout and len(call.w_axes.summed) > 1):
        return site
    try:
        factors = layout.axes()
    except NoLayout:
        return site
    stored = in_source_order(join(factors))
    pairs = zip(call.x_axes.summed, call.w_axes.summed, strict=True)
    ordered = sorted(pairs, key=lambda pair: list(map(stored.index, factors[pair[1]])))
    of_x, of_w = zip(*ordered, strict=True)
    x_axes, w_axes = call.x_axes._replace(summed=of_x), call.w_axes._replace(summed=of_w)
    return dataclasses.replace(site, call=dataclasses.replace(call, x_axes=x_axes, w_axes=w_axes))


def _family_of(site: Site) -> Hashable:
    """Equal for the sites that one launch can run."""
    call = site.call
    if not isinstance(call, Multiply) or "c" in site.arrays:
        return site.nodes[0]
    options = call.x_axes, call.out_type.dtype, call.precision, call.recipe, call.activation
    return identity_of(site.arrays["x"]), options, site.reason, site.origin.is_frozen


def _in_launches(family: list[Site], taken: Container[Node]) -> list[list[Site]]:
    """A launch runs where the first of its sites ends, so all its inputs must be ready there."""
    launches: list[list[Site]] = []
    for site in sorted(family, key=_end):
        last = launches[-1] if launches and len(launches[-1]) < MOST_MEMBERS else None
        if last and all(_may_run_early(node, taken) for node in _pending(site, _end(last[0]))):
            last.append(site)
        else:
            launches.append([site])
    return launches


def _end(site: Site) -> int:
    return site.nodes[-1].index


def _pending(site: Site, index: int) -> list[Node]:
    """The nodes that make the site's inputs, and do not come before this place in the program."""

    def is_pending(value: Value) -> bool:
        node = value.producer
        return bool(node and node.parent is site.nodes[0].parent and node.index >= index)

    inputs = search_upstream([*site.arrays.values(), *site.weights.values()], is_pending)
    return [value.producer for value in inputs if value.producer and is_pending(value)]


def _may_run_early(node: Node, taken: Container[Node]) -> bool:
    return not (node in taken or node.bodies or node.is_ours or node.eqn.effects)


def _join(siblings: Sequence[Site], hidden: Container[Value]) -> Site:
    """`hidden` are the values within sites, which the converted program no longer makes."""
    first, call = siblings[0], siblings[0].call
    arrays, weights, parts = {"x": first.arrays["x"]}, dict[str, Value](), list[Part]()
    for site in siblings:
        multiply = call.multiply if isinstance(call, Gated) else site.call
        assert isinstance(multiply, Multiply)
        is_replaced = site.is_replaced or (site.is_faster and not isinstance(call, Gated))
        dtype = multiply.out_type.dtype if isinstance(call, Gated) else site.product.dtype
        for w in site.weights.values():
            # A bias goes with the weights, so that it too is read in its stack.
            weights |= {f"w{len(parts)}": w, **_numbered(site, "bias", len(parts))}
            arrays |= _numbered(site, "c", len(parts))
            parts.append(Part(multiply, dtype, is_replaced))
    if norm := _norm_before(first, parts[0].multiply, hidden):
        arrays["before_norm"] = norm.x
        weights |= {"gain": norm.gain} if norm.gain else {}

    joined = Joined(
        tuple(parts),
        (call.activation, call.shape) if isinstance(call, Gated) else None,
        (norm.epsilon, norm.offset) if norm else None,
        tuple((name, x.aval) for name, x in weights.items() if not name.startswith("w")),
    )
    # The other sites' results are exposed, and their nodes go before the one that gives `result`.
    early = {node for site in siblings[1:] for node in _pending(site, _end(first))}
    return dataclasses.replace(
        first,
        nodes=tuple(node for site in [*siblings[1:], first] for node in site.nodes),
        call=joined,
        arrays=arrays,
        weights=weights,
        is_faster=True,
        exposed=tuple(site.result for site in siblings[1:]),
        early=tuple(early),
    )


def _numbered(site: Site, name: str, which: int) -> dict[str, Value]:
    return {f"{name}{which}": site.arrays[name]} if name in site.arrays else {}


def _norm_before(site: Site, call: Multiply, hidden: Container[Value]) -> RmsNorm | None:
    x = site.arrays["x"]
    norm = find_norm(x) if call.x_axes.summed == (x.aval.ndim - 1,) else None
    return None if norm and (norm.x in hidden or norm.gain in hidden) else norm
