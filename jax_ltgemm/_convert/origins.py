"""Follows each weight from the arguments, through moves and constructs, to wherever it goes."""

import collections
import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_ltgemm._convert import constructs, moves
from jax_ltgemm._convert.graph import Graph, Node, Value
from jax_ltgemm._convert.layout import Layout, NoLayout, size


class Origin(NamedTuple):
    """The argument that a weight comes from.

    Attributes:
        layout: Where the weight lies in the argument, or `None` if strides cannot describe that.
        parts: Each axis of the argument that a loop or a mesh divides, and into how many parts.
        is_cast: Whether its type has changed on the way.
    """

    name: str
    is_frozen: bool
    layout: Layout | None
    parts: tuple[tuple[int, int], ...] = ()
    is_cast: bool = False


# The origin of each value that is a weight.
Origins = dict[Value, Origin]


def follow_weights(graph: Graph, given: Sequence[Origin | None]) -> Origins:
    """`given` has the origin of each of the graph's inputs that is a weight."""
    origins = Origins()
    _follow(graph, given, origins)
    return origins


def _follow(graph: Graph, given: Sequence[Origin | None], origins: Origins) -> list[Origin | None]:
    """Adds to `origins`, and returns those of the graph's results."""
    origins.update((x, origin) for x, origin in zip(graph.inputs, given, strict=True) if origin)
    for node in graph.nodes:
        operands = list(map(origins.get, node.operands))
        if not any(operands):
            continue
        results: Sequence[Origin | None] = ()
        if moves.is_move(node.eqn) and operands[0]:
            results = _moved(node, operands[0])
        elif node.name in moves.TRANSFERS:
            # A frozen weight is dequantised for a transfer, so only an array stays a weight.
            results = [None if x and x.is_frozen else _opaque(x) for x in operands]
        elif node.bodies:
            results = _through_construct(node, operands, origins)
        origins.update(
            (x, origin) for x, origin in zip(node.results, results, strict=False) if origin
        )
    return list(map(origins.get, graph.results))


def _through_construct(
    node: Node, operands: list[Origin | None], origins: Origins
) -> list[Origin | None]:
    eqn, untouched = node.eqn, constructs.passed_through(node.eqn)
    inner = list(operands)
    if node.name in ("scan", "while"):
        parts = constructs.scan_parts(eqn) if node.name == "scan" else constructs.while_parts(eqn)
        carried = parts[1 if node.name == "scan" else 2]
        # A carried value is a weight only if the loop never changes it.
        inner[carried] = [x if i in untouched else None for i, x in enumerate(inner[carried])]
    if node.name == "scan":
        inner[parts[2]] = [_part(x, lambda layout: layout.pick(0, 0)) for x in inner[parts[2]]]
    if node.name == "shard_map":
        pairs = zip(operands, node.bodies[0].inputs, strict=True)
        inner = [_part(x, functools.partial(_shard, value.aval)) for x, value in pairs]

    given = constructs.inputs_of_bodies(eqn, inner)
    found = [_follow(*pair, origins) for pair in zip(node.bodies, given, strict=True)]
    results = found[-1]
    if node.name == "cond":
        results = [xs[0] if all(xs) else None for xs in zip(*found, strict=True)]
    if node.name in ("scan", "while", "cond", "shard_map"):
        count = len(constructs.carried_inputs(eqn))
        results = [*[None] * count, *map(_opaque, results[count:])]
    return [operands[untouched[i]] if i in untouched else x for i, x in enumerate(results)]


def _moved(node: Node, origin: Origin) -> list[Origin | None]:
    def layouts(layout: Layout) -> list[Layout]:
        return moves.follow(layout, node.eqn, [0] * len(node.operands))

    if node.results[0].aval.dtype != node.operands[0].aval.dtype:
        origin = origin._replace(is_cast=True)
    is_repeated = any(x.name in ("scan", "while", "shard_map") for x in node.enclosing())
    if node.name == "dynamic_slice" and is_repeated:
        return [_part(origin, lambda layout: layouts(layout)[0])]
    with contextlib.suppress(NoLayout):
        if origin.layout:
            return [origin._replace(layout=layout) for layout in layouts(origin.layout)]
    return [_opaque(origin)] * len(node.results)


def _part(origin: Origin | None, cut: Callable[[Layout], Layout]) -> Origin | None:
    """The part of a weight that one step of a loop, or one device, gets."""
    if not (origin and origin.layout):
        return origin
    try:
        layout = cut(origin.layout)
    except NoLayout:
        return _opaque(origin)
    before, after = map(_lengths, (origin.layout, layout))
    parts = ((axis, length // after.get(axis, 1)) for axis, length in before.items())
    return origin._replace(layout=layout, parts=(*origin.parts, *parts))


def _lengths(layout: Layout) -> dict[int, int]:
    """How much of each axis of the source is in view."""
    by_axis = collections.defaultdict(list)
    for factor in layout.factors:
        by_axis[factor.axis].append(factor)
    lengths = {axis: size(factors) for axis, factors in by_axis.items()}
    return {axis: x for axis, x in lengths.items() if isinstance(x, int) and x}


def _shard(aval: Any, layout: Layout) -> Layout:
    for axis, length in enumerate(aval.shape):
        layout = layout.slice(axis, 0, length)
    return layout


def _opaque(origin: Origin | None) -> Origin | None:
    return origin and origin._replace(layout=None)
