"""Runs the stages between tracing and emitting, and writes their decisions down as a `Plan`."""

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from jax_ltgemm._api.deferred import call_p
from jax_ltgemm._convert import passes, roles
from jax_ltgemm._convert.constructs import RULES
from jax_ltgemm._convert.equations import PRODUCTS
from jax_ltgemm._convert.graph import Graph, Node, build_graph
from jax_ltgemm._convert.joined import Joined
from jax_ltgemm._convert.origins import Origin, Origins, follow_weights
from jax_ltgemm._convert.passes import recompute
from jax_ltgemm._convert.policy import Policy, is_decoding
from jax_ltgemm._convert.reasons import Reason
from jax_ltgemm._convert.sites import Site, find_sites


@dataclasses.dataclass(frozen=True)
class Replace:
    """Runs a site's call, in the name scope of its products.

    Attributes:
        products: The indices of their equations.
        early: The indices of later equations that are to run first.
        in_place: The names of the arguments that the call would like to get as `Located`.
        arrays, weights, exposed: The call's inputs and further results, as variables.
        identity: Stands for those in comparisons, because a literal has no hash.
    """

    call: Callable[..., Any]
    products: tuple[int, ...]
    early: tuple[int, ...]
    in_place: frozenset[str] = dataclasses.field(compare=False)
    notes: tuple[Reason | None, ...]
    arrays: Mapping[str, Any] = dataclasses.field(compare=False)
    weights: Mapping[str, Any] = dataclasses.field(compare=False)
    exposed: Sequence[Any] = dataclasses.field(compare=False)
    identity: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Skip:
    """Leaves out an equation that a later `Replace` has absorbed."""


@dataclasses.dataclass(frozen=True)
class Resume:
    """Makes a call of this library that was deferred."""


@dataclasses.dataclass(frozen=True)
class Inline:
    """Puts a `jit`'s equations in its place, as they are."""


@dataclasses.dataclass(frozen=True)
class Leave:
    """Leaves a product as it is, or a whole construct."""

    reason: Reason
    weight_is_lhs: bool = False
    note: Reason | None = None


@dataclasses.dataclass(frozen=True)
class Enter:
    """Rebuilds a construct.

    Attributes:
        replan: Plans a program with the same inputs, and more results.
        recomputes: It is a scan whose backward pass is to recompute the cheap work.
    """

    bodies: tuple[tuple[Any, "Plan"], ...]
    replan: Callable[[Any], "Plan"] = dataclasses.field(compare=False)
    recomputes: bool


Step = Replace | Skip | Resume | Inline | Leave | Enter
# A step for some of a program's equations, by index. Equal plans rewrite a program alike.
Plan = tuple[tuple[int, Step], ...]


class Analysis(NamedTuple):
    """What is found in a program, whatever the options."""

    graph: Graph
    origins: Origins
    sites: list[Site]
    others: dict[Node, Reason]  # The products that are no sites.
    roles: roles.Roles


def analyse(program: Any, weights: Sequence[Origin | None]) -> Analysis:
    """`weights` has the origin of each of the program's inputs that is a weight."""
    graph = build_graph(program)
    origins = follow_weights(graph, weights)
    sites, others = find_sites(graph, origins)
    return Analysis(graph, origins, sites, others, roles.find_roles(graph, sites))


def make_plan(analysis: Analysis, policy: Policy) -> tuple[Plan, bool]:
    """Also says whether the recipe and `where` picked any product."""
    sites = [policy.with_recipe(x, analysis.roles.get(roles.key(x))) for x in analysis.sites]
    is_any_picked = any(site.reason in (None, Reason.COTANGENT) for site in sites)
    refused = [site for site in sites if site.reason is Reason.NOT_PICKED]
    sites = [
        dataclasses.replace(
            site, is_replaced=not policy.why_left_to_xla(site), is_decoding=is_decoding(site)
        )
        for site in sites
        if site.reason is not Reason.NOT_PICKED
    ]
    scans = recompute.choose_scans(sites) if policy.fuse else set()
    for fuse in passes.PASSES if policy.fuse else ():
        sites = fuse(sites)

    steps: dict[Node, Step] = {node: Leave(reason) for node, reason in analysis.others.items()}
    for site in sites + refused:
        if reason := policy.why_left_to_xla(site):
            steps[site.nodes[0]] = Leave(reason, site.side == 0, site.note)
        else:
            steps |= dict.fromkeys(site.nodes, Skip()) | {site.nodes[-1]: _replace(site)}
    return _Writer(analysis, policy, steps, scans).plan_of(analysis.graph), is_any_picked


def _replace(site: Site) -> Replace:
    arrays, weights = ({name: x.var for name, x in y.items()} for y in (site.arrays, site.weights))
    products = tuple(sorted(node.index for node in site.nodes if node.name in PRODUCTS))
    exposed = [x.var for x in site.exposed]
    identity = tuple(map(id, (*arrays.values(), *weights.values(), *exposed)))
    early, notes = tuple(sorted(node.index for node in site.early)), (site.reason, site.note)
    found = map(site.origins.get, site.weights.values() if isinstance(site.call, Joined) else ())
    in_place = frozenset(origin.name for origin in found if origin and not origin.is_frozen)
    return Replace(site.call, products, early, in_place, notes, arrays, weights, exposed, identity)


def read_in_place(plan: Plan) -> set[str]:
    """The names of the arguments that some call would like to get as `Located`."""
    steps = [step for _, step in plan]
    inner = (read_in_place(x) for step in steps if isinstance(step, Enter) for _, x in step.bodies)
    return set().union(*(step.in_place for step in steps if isinstance(step, Replace)), *inner)


class _Writer(NamedTuple):
    """Adds a step for each construct that holds one."""

    analysis: Analysis
    policy: Policy
    steps: Mapping[Node, Step]
    recomputing: Container[Node]

    def plan_of(self, graph: Graph) -> Plan:
        return tuple((node.index, step) for node in graph.nodes if (step := self._step(node)))

    def _step(self, node: Node) -> Step | None:
        if node.eqn.primitive is call_p:
            return Resume()
        if node in self.steps or not node.bodies:
            return self.steps.get(node)
        plans = list(map(self.plan_of, node.bodies))
        steps = [step for plan in plans for _, step in plan]
        weights = list(map(self.analysis.origins.get, node.operands))
        recomputes = node in self.recomputing
        if not (recomputes or any(origin and origin.is_frozen for origin in weights)):
            if not steps:
                return None
            # With nothing to replace, the construct is entered only to tell reasons apart.
            if all(isinstance(x, Leave) for x in steps) and (
                len(set(steps)) == 1 or node.name in RULES
            ):
                return steps[0]
        policy, known_roles, scope = self.policy, self.analysis.roles, node.scope

        def replan(program: Any) -> Plan:
            """Its products keep the roles and the scope that they have in the whole program."""
            inner = analyse(program, weights)
            sites = [_inside(scope, site) for site in inner.sites]
            return make_plan(inner._replace(sites=sites, roles=known_roles), policy)[0]

        programs = (body.program for body in node.bodies)
        return Enter(tuple(zip(programs, plans, strict=True)), replan, recomputes)


def _inside(scope: str, site: Site) -> Site:
    joined = "/".join(filter(None, (scope, site.product.scope)))
    return dataclasses.replace(site, product=dataclasses.replace(site.product, scope=joined))
