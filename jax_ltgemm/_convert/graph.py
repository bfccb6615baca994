"""The graph of a traced program: each value knows what makes it and what uses it.

A construct such as `jit` or `scan` has a graph of its own for each body. A body that several
equations share is there once for each, since each may give it other weights.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.core import Tracer
from jax.extend.core import Literal

from jax_ltgemm._api.deferred import call_p
from jax_ltgemm._api.run import OWN_SCOPES
from jax_ltgemm._convert import constructs
from jax_ltgemm._convert.equations import Equation, name_of


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """One variable or literal of a program.

    Attributes:
        producer: `None` for an input or a constant.
        users: The nodes of the same program that read it, once for each operand that it is.
        is_result: Whether it also leaves that program.
        sources: For a body's input or a construct's result, what it is on the other side.
        constant: The array, if the program closes over it.
    """

    var: Any
    producer: "Node | None" = None
    users: list["Node"] = dataclasses.field(default_factory=list)
    is_result: bool = False
    sources: list["Value"] = dataclasses.field(default_factory=list)
    constant: Any = None

    @property
    def aval(self) -> Any:
        """Its shape and type."""
        return self.var.aval

    @property
    def literal(self) -> Any:
        """Its value if that is written in the program, and otherwise `None`."""
        return self.var.val if isinstance(self.var, Literal) else None

    @property
    def written(self) -> Any:
        """Its value if that is a literal or a constant that is not traced, and otherwise `None`."""
        is_known = self.constant is not None and not isinstance(self.constant, Tracer)
        return self.constant if is_known else self.literal

    @property
    def only_user(self) -> "Node | None":
        """The node that reads it, if nothing else needs it."""
        return self.users[0] if len(self.users) == 1 and not self.is_result else None

    @property
    def upstream(self) -> Sequence["Value"]:
        """The values that it is computed from in one step, which may enter or leave a construct."""
        return self.sources or (self.producer.operands if self.producer else ())


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """One equation.

    Attributes:
        name: The primitive's name, such as `"add"`.
        index: Its place in its program.
        parent: The construct that it is in.
        is_ours: It is a call of this library, or part of one.
        bodies: The graphs of a construct that can be rebuilt.
    """

    eqn: Equation
    name: str
    index: int
    parent: "Node | None"
    is_ours: bool
    operands: list[Value]
    results: list[Value] = dataclasses.field(default_factory=list)
    bodies: list["Graph"] = dataclasses.field(default_factory=list)

    def enclosing(self) -> list["Node"]:
        """The constructs around it from the outermost one, and then itself."""
        return [*(self.parent.enclosing() if self.parent else ()), self]

    @property
    def scope(self) -> str:
        """JAX's name stack."""
        names = []
        for node in self.enclosing():
            call = f"jit({node.eqn.params['name']})" if node.name == "jit" else ""
            names += [str(node.eqn.source_info.name_stack), call]
        return "/".join(filter(None, names))


class Graph(NamedTuple):
    program: Any
    inputs: list[Value]
    nodes: list[Node]
    results: list[Value]

    def walk(self) -> Iterator[Node]:
        """All its nodes in the program's order, with those of a construct after the construct."""
        for node in self.nodes:
            yield node
            for body in node.bodies:
                yield from body.walk()


def build_graph(program: Any) -> Graph:
    # Layers under `jit` or `checkpoint` share their body, whose equations are then read only once.
    return _build(program, None, functools.cache(_read_equations))


def _build(program: Any, parent: Node | None, read_equations: Callable[[Any], Any]) -> Graph:
    jaxpr, constants = constructs.opened(program)
    values = {var: Value(var) for var in (*jaxpr.constvars, *jaxpr.invars)}
    for var, constant in zip(jaxpr.constvars, constants, strict=True):
        values[var].constant = constant

    def read(var: Any) -> Value:
        return Value(var) if isinstance(var, Literal) else values[var]

    nodes = []
    for index, (eqn, name, is_ours, bodies) in enumerate(read_equations(jaxpr)):
        node = Node(eqn, name, index, parent, is_ours, list(map(read, eqn.invars)))
        node.results = [Value(var, node) for var in eqn.outvars]
        for operand in node.operands:
            operand.users.append(node)
        if bodies:
            node.bodies = [_build(body, node, read_equations) for body in bodies]
            _link_bodies(node)
        values.update(zip(eqn.outvars, node.results, strict=True))
        nodes.append(node)
    results = list(map(read, jaxpr.outvars))
    for result in results:
        result.is_result = True
    return Graph(program, list(map(read, jaxpr.invars)), nodes, results)


def search_upstream(starts: Iterable[Value], passes: Callable[[Value], bool]) -> set[Value]:
    """The values that these are computed from, and these. It looks behind those that it passes."""
    found, pending = set(), list(starts)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.upstream if passes(value) else ()
    return found


def before_broadcasts(value: Value) -> tuple[Value, list[int]]:
    """The value that this one repeats, and the axes of this one along which it varies."""
    axes = [axis for axis, length in enumerate(value.aval.shape) if length != 1]
    node = value.producer
    if not node or node.name not in ("broadcast_in_dim", "pvary"):
        return value, axes
    source, inner = before_broadcasts(node.operands[0])
    places = node.eqn.params.get("broadcast_dimensions", range(value.aval.ndim))
    return source, [places[axis] for axis in inner]


def _read_equations(jaxpr: Any) -> list[tuple[Equation, str, bool, Sequence[Any]]]:
    """Each equation, its name, whether it is ours, and its bodies."""
    pairs = ((eqn, _is_ours(eqn)) for eqn in jaxpr.eqns)
    return [(x, name_of(x), ours, () if ours else constructs.bodies_of(x)) for x, ours in pairs]


def _link_bodies(node: Node) -> None:
    given = constructs.inputs_of_bodies(node.eqn, node.operands)
    for body, operands in zip(node.bodies, given, strict=True):
        _link(body.inputs, operands)
    last = node.bodies[-1]
    for body in node.bodies if node.name == "cond" else [last]:
        _link(node.results, body.results)
    _link([last.inputs[i] for i in constructs.carried_inputs(node.eqn)], last.results)


def _link(values: Sequence[Value], sources: Sequence[Value]) -> None:
    for value, source in zip(values, sources, strict=False):
        value.sources.append(source)


def _is_ours(eqn: Equation) -> bool:
    names = eqn.source_info.name_stack.stack
    return eqn.primitive is call_p or any(getattr(x, "name", None) in OWN_SCOPES for x in names)
