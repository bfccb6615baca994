"""Recognises the named activations in a graph, by comparing it with traces of their functions.

An elementwise computation is summarised as a *formula*: nested tuples of primitives, parameters and
constants, in which `jit` and the order of a sum's or a product's operands do not show.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from jax_ltgemm._convert import constructs
from jax_ltgemm._convert.graph import Graph, Node, Value, build_graph
from jax_ltgemm._core.activations import ACTIVATIONS, Activation

_ARGUMENT = "argument"


def match_activation(z: Value) -> tuple[Activation, list[Node]] | None:
    """The activation that is applied to `z`, and its nodes, if nothing else needs their values."""
    if z.is_result:
        return None
    patterns, longest = _patterns(z.aval.dtype)
    formulas: dict[Value, Hashable] = {z: _ARGUMENT}
    # We take the users of each value in the program's order, until one value is all that is left.
    nodes, pending = list[Node](), sorted((node.index, node) for node in set(z.users))
    while pending and len(nodes) < longest:
        _, node = pending.pop(0)
        operands = [formulas.get(x) or _constant(x) for x in node.operands]
        if not all(operands) or not _is_like(node.results, z):
            return None
        (result,), nodes = node.results, [*nodes, node]
        formulas[result] = _formula(node, operands)
        if not pending and formulas[result] in patterns:
            return patterns[formulas[result]], nodes
        if result.is_result:
            return None
        pending = sorted({*pending, *((user.index, user) for user in result.users)})
    return None


@functools.cache
def _patterns(dtype: np.dtype) -> tuple[dict[Hashable, Activation], int]:
    """Each activation by its formula, and the most nodes that any has."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        argument = jax.ShapeDtypeStruct((2,), dtype)
        graphs = {row: build_graph(jax.make_jaxpr(row.function)(argument)) for row in ACTIVATIONS}
    patterns = {_formula_of_body(graph, [_ARGUMENT]): row for row, graph in graphs.items()}
    return patterns, max(len(graph.nodes) for graph in graphs.values())


def _formula(node: Node, operands: Sequence[Hashable]) -> Hashable:
    if constructs.is_plain_jit(node.eqn):
        return _formula_of_body(node.bodies[0], operands)
    if node.name == "custom_jvp_call":
        # The same values with another derivative are another function, so we ask who defined it.
        params = constructs.params_of(node.eqn)
        parts = getattr(params.get("jvp_jaxpr_fun"), "debug_info", None), _debug_info(node)
        authors = tuple(getattr(part, "func_src_info", object()) for part in parts)
        return authors, _formula_of_body(node.bodies[0], operands)
    operands = sorted(operands, key=repr) if node.name in ("add", "mul") else operands
    return node.name, repr(node.eqn.params) if not node.bodies else object(), *operands


def _formula_of_body(body: Graph, operands: Sequence[Hashable]) -> Hashable:
    formulas = dict(zip(body.inputs, operands, strict=True))
    for node in body.nodes:
        inputs = [formulas.get(x) or _constant(x) or object() for x in node.operands]
        if node.eqn.effects or len(node.results) != 1:
            return object()
        formulas[node.results[0]] = _constant(node.results[0]) or _formula(node, inputs)
    return formulas.get(body.results[0], object())


def _constant(value: Value) -> Hashable:
    """The formula of a scalar that is written in the program, or `None`."""
    node = value.producer
    if node and node.name in ("pvary", "broadcast_in_dim"):
        return _constant(node.operands[0])
    is_scalar = value.literal is not None and not value.aval.shape
    return ("constant", np.asarray(value.literal).item()) if is_scalar else None


def _is_like(results: Sequence[Value], z: Value) -> bool:
    return [x.aval for x in results] == [z.aval]


def _debug_info(node: Node) -> Any:
    return constructs.opened(node.bodies[0].program)[0].debug_info
