"""Finds the products that few bits would harm: output heads, routers and low-rank adapters."""

import collections
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from jax_ltgemm._convert import moves
from jax_ltgemm._convert.equations import PRODUCTS
from jax_ltgemm._convert.graph import Graph, Node, Value, search_upstream
from jax_ltgemm._convert.layout import NoLayout, join
from jax_ltgemm._convert.reasons import Reason
from jax_ltgemm._convert.sites import Site

# The reason to spare a product, by its `key`.
Roles = Mapping[tuple[str, frozenset[Any]], Reason]

_VOCABULARY = 16384
# Two layers with nothing between them are an adapter, even on their own, if they narrow this much.
_LOW_RANK = 8
_CHOICES = ("argmax", "argmin", "top_k", "approx_top_k", "sort")


def key(site: Site) -> tuple[str, frozenset[Any]]:
    """A product shares its role with its transpose, and with its twin in a derivative rule."""
    return site.product.weight, frozenset((site.product.n, site.product.k))


def find_roles(graph: Graph, sites: Sequence[Site]) -> Roles:
    nodes = list(graph.walk())
    sites = [x for x in sites if not x.is_backward and x.product.has_known_widths]
    layers = [x.nodes[0] for x in sites] + [node for node in nodes if node.is_ours]
    # Integers end a path, so that a head is one even if its tokens go round a decoding loop.
    feeds_a_layer = search_upstream((x for node in layers for x in node.operands), _is_real)
    is_chosen_from = search_upstream(
        _scores(nodes), lambda value: _is_real(value) and not _is_product(value.producer)
    )
    last = [site for site in sites if site.result not in feeds_a_layer]
    heads = [site for site in last if site.result in is_chosen_from] + _vocabularies(last)
    in_heads = {site.result for site in heads}
    found = {
        Reason.ADAPTER: _adapters([site for site in sites if site.result not in in_heads], nodes),
        Reason.ROUTER: (site for site in sites if site.result in is_chosen_from),
        Reason.CACHE: filter(_weighs_by_softmax, sites),
        Reason.OUTPUT_HEAD: heads,
    }
    return {key(site): role for role, each in found.items() for site in each}


def _scores(nodes: Sequence[Node]) -> Iterator[Value]:
    """The arguments of every softmax, however it is spelled, and of every choice."""
    for node in nodes:
        if node.name in _CHOICES:
            yield node.operands[0]
        elif node.name == "reduce_sum" and (power := _producer(node.operands[0], "exp")):
            yield power.operands[0]


def _vocabularies(last: Sequence[Site]) -> list[Site]:
    """Those whose outputs, with the other chunks and shards of the same head, are very many."""
    heads = collections.defaultdict(list)
    for site in last:
        joined = (x for x in site.result.users if x.name == "concatenate")
        heads[next(joined, site.product.weight)].append(site)

    def outputs(chunks: Sequence[Site]) -> int:
        places = {(x.product.weight, x.origin.layout and x.origin.layout.starts): x for x in chunks}
        return sum(x.product.n * _count_parts(x) for x in places.values())

    return [x for chunks in heads.values() if outputs(chunks) >= _VOCABULARY for x in chunks]


def _count_parts(site: Site) -> int:
    """Into how many parts loops and meshes divide the weight, other than along K."""
    try:
        factors = site.origin.layout.axes() if site.origin.layout else None
    except NoLayout:
        factors = None
    axes = site.weight_axes
    free, others = (
        {x.axis for x in join(factors[axis] for axis in kind)} if factors else set()
        for kind in (axes.free, axes.summed + axes.batch + axes.groups)
    )
    return math.prod(count for axis, count in site.origin.parts if axis not in others - free)


def _adapters(sites: Sequence[Site], nodes: Sequence[Node]) -> Iterator[Site]:
    """Both factors of each `x @ a @ b` that narrows and widens again."""
    by_result = {site.result: site for site in sites}
    terms = [list(map(_source, node.operands)) for node in nodes if node.name == "add"]
    beside_a_layer = {x for pair in terms for x, y in (pair, pair[::-1]) if _is_a_layer(y)}
    for b in sites:
        a = by_result.get(_source(b.arrays["x"]))
        if a and a.product.n == b.product.k:
            rank, width = b.product.k, min(a.product.k, b.product.n)
            if rank * _LOW_RANK <= width or (rank < width and b.result in beside_a_layer):
                yield from (a, b)


def _is_a_layer(value: Value) -> bool:
    """Whether it is a product, perhaps with a bias."""
    total = _producer(value, "add")
    return any(_is_product(_source(x).producer) for x in (total.operands if total else [value]))


def _weighs_by_softmax(site: Site) -> bool:
    """Whether the "weight" is attention's values, as a cache among the parameters would be."""
    ratio = _producer(site.arrays["x"], "div")
    return bool(ratio and _producer(ratio.operands[0], "exp"))


def _producer(value: Value, name: str) -> Node | None:
    node = _source(value).producer
    return node if node and node.name == name else None


def _source(value: Value) -> Value:
    """Looks behind moves, the edges of constructs, factors that are scalars, and masks."""
    while True:
        node, behind = value.producer, value.sources
        if node and not behind and not node.is_ours:
            if moves.is_move(node.eqn):
                behind = node.operands[:1]
            elif node.name in ("mul", "div", "select_n"):
                operands = node.operands[node.name == "select_n" :]
                behind = [x for x in operands if not _is_scalar(x)]
        if len(behind) != 1:
            return value
        (value,) = behind


def _is_scalar(value: Value) -> bool:
    """Whether it has one element, or is a broadcast of one."""
    node = value.producer
    if node and node.name in ("broadcast_in_dim", *moves.IN_PLACE):
        return _is_scalar(node.operands[0])
    return _is_scalar(value.sources[0]) if len(value.sources) == 1 else value.aval.size == 1


def _is_product(node: Node | None) -> bool:
    return bool(node and (node.is_ours or node.name in (*PRODUCTS, "conv_general_dilated")))


def _is_real(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and _is_inexact(value.aval.dtype)


@functools.cache
def _is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)
