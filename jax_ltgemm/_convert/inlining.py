"""Inlines a `jit` that has the output head but not its loss. A site cannot span two programs."""

from collections.abc import Sequence

import jax

from jax_ltgemm._convert import constructs, roles
from jax_ltgemm._convert.emit import Emitter
from jax_ltgemm._convert.graph import Node
from jax_ltgemm._convert.origins import Origin
from jax_ltgemm._convert.plan import Analysis, Inline, analyse
from jax_ltgemm._convert.reasons import Reason


def bring_heads_to_losses(analysis: Analysis, weights: Sequence[Origin | None]) -> Analysis:
    """The analysis of an equivalent program, or this one if no `jit` is in the way."""
    plan = tuple((index, Inline()) for index in _calls_in_the_way(analysis))
    if not plan:
        return analysis
    program = analysis.graph.program
    inlined = jax.make_jaxpr(lambda *inputs: Emitter().run(program, plan, *inputs))
    return bring_heads_to_losses(analyse(inlined(*program.in_avals), weights), weights)


def _calls_in_the_way(analysis: Analysis) -> set[int]:
    """The indices of the outermost ones. We take the next `exp` after a head to be its loss's."""
    nested = (site for site in analysis.sites if site.nodes[0].parent)
    heads = {x.nodes[0] for x in nested if analysis.roles.get(roles.key(x)) is Reason.OUTPUT_HEAD}
    found, waiting = set(), list[Node]()
    for node in analysis.graph.walk() if heads else ():
        if node in heads and all(constructs.is_plain_jit(x.eqn) for x in node.enclosing()[:-1]):
            waiting.append(node)
        elif node.name == "exp":
            found |= {x.enclosing()[0].index for x in waiting if x.parent not in node.enclosing()}
            waiting.clear()
    return found
