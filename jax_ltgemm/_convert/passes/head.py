"""Fuses an output head with its softmax cross-entropy, as `linear_cross_entropy` does.

Losses are spelled in too many ways for patterns. So the pass follows the logits forward, works out
what each value means (`_convert/loss/`), and fuses the head if every value that the rest of the
program reads can be had without the logits.
"""

import dataclasses
import heapq
from collections.abc import Container, Iterable

from jax_ltgemm._backends import devices
from jax_ltgemm._convert.constructs import RULES
from jax_ltgemm._convert.equations import PRODUCTS
from jax_ltgemm._convert.graph import Node, Value
from jax_ltgemm._convert.loss.call import CrossEntropy, inputs_of
from jax_ltgemm._convert.loss.forms import Form, Term
from jax_ltgemm._convert.loss.reader import Reader
from jax_ltgemm._convert.moves import IN_PLACE
from jax_ltgemm._convert.products import Multiply
from jax_ltgemm._convert.reasons import Reason
from jax_ltgemm._convert.sites import Site
from jax_ltgemm._core.dtypes import BF16, F16

# With fewer logits, the fused head's small launches cost more than XLA's passes over the logits.
_MANY_LOGITS = 2**24
# It also makes more passes over `x`, so a token's logits must be this many times as long.
_CLASSES_PER_WIDTH = 4


def fuse_heads(sites: list[Site]) -> list[Site]:
    taken, fused = {node for site in sites for node in site.nodes}, []
    for site in sites:
        is_head = site.role is Reason.OUTPUT_HEAD and not site.is_backward
        found = _fused(site, taken) if is_head and len(site.nodes) == 1 else None
        fused.append(found if isinstance(found, Site) else dataclasses.replace(site, note=found))
        taken.update(fused[-1].nodes)
    return fused


def _fused(site: Site, taken: Container[Node]) -> Site | Reason | None:
    """The fused site, or why there is none. A head with no softmax needs no reason."""
    call, axes = site.call, site.weight_axes
    if not isinstance(call, Multiply) or axes.batch or axes.groups or len(axes.free) != 1:
        return None
    reader = Reader(site.result, call.columns[0] - site.result.aval.ndim)
    nodes = _follow(reader, site.result)
    made = (x for node in (*site.nodes, *nodes) for x in node.results)
    logits_leave = any(x.is_result and reader.needs_logits(x) for x in made)
    if not _has_exponentials(nodes):
        return Reason.LOSS_ELSEWHERE if logits_leave and site.nodes[0].parent else None
    readers = [node for node in nodes if any(map(reader.needs_logits, node.operands))]
    if logits_leave or any(map(_must_stay, readers)):
        return _why_logits_must_exist(reader, site, readers)

    # The call drops the nodes that give only logits. It repeats the others up to the loss's last,
    # and also returns what the rest of the program reads from those before it.
    dead = [node for node in nodes if all(map(reader.needs_logits, node.results))]
    live = [node for node in nodes if node not in dead]
    ends = [i for i, node in enumerate(live) if _is_algebra(reader, node)]
    if not ends:
        return None
    live = live[: ends[-1] + 1]
    absorbed = {*live, *dead}
    read = [x for node in live for x in node.results if x.is_result or set(x.users) - absorbed]
    exposed = [x for x in read if x.producer is not live[-1]]
    fused = _call(reader, site, [*live[-1].results, *exposed], absorbed)
    if not isinstance(fused, CrossEntropy):
        return fused
    if any(node in taken or _must_stay(node) for node in absorbed):
        return Reason.LOGITS_NEEDED
    if reason := _why_no_faster(site, fused):
        return reason
    inputs = {name: value for value, name in fused.inputs.items()}
    site = site.absorbing(*dead, *live, call=fused, **inputs)
    return dataclasses.replace(site, exposed=tuple(exposed), is_faster=True)


def _follow(reader: Reader, logits: Value) -> list[Node]:
    """Reads the nodes that depend on the logits, in order, until no form is left to read."""
    nodes, pending = list[Node](), sorted((node.index, node) for node in set(logits.users))
    seen, wanted = set(logits.users), set(logits.users)
    while wanted:
        _, node = heapq.heappop(pending)
        reader.read(node)
        nodes.append(node)
        wanted.discard(node)
        for result in filter(reader.meaning, node.results):
            if reader.needs_logits(result) or isinstance(reader.meaning(result), Form):
                wanted.update(result.users)
            for user in set(result.users) - seen:
                heapq.heappush(pending, (user.index, user))
            seen.update(result.users)
    return nodes


def _why_logits_must_exist(reader: Reader, site: Site, readers: list[Node]) -> Reason:
    """`readers` are the nodes that need them."""
    if "jvp(" in site.product.scope:
        return Reason.GRADIENT_INSIDE
    closed = [node for node in readers if node.bodies and not reader.inputs.is_transparent(node)]
    if any(node.name in RULES for node in closed):
        return Reason.LOSS_HAS_A_RULE
    forms = [x for x in reader.meanings.values() if isinstance(x, Form)]
    if any(x.is_computable and x.labels and x.has_logsumexp for x in forms):
        return Reason.LOGITS_NEEDED
    if any(x.is_exponential for x in forms):
        return Reason.UNKNOWN_LOSS
    return Reason.LOSS_ELSEWHERE if _has_exponentials(closed) else Reason.OTHER_LOGITS


def _has_exponentials(nodes: Iterable[Node]) -> bool:
    inner = (x for node in nodes for body in node.bodies for x in body.walk())
    return any(node.name == "exp" for node in (*nodes, *inner))


def _must_stay(node: Node) -> bool:
    inner = [node, *(x for body in node.bodies for x in body.walk())]
    return bool(node.eqn.effects) or any(x.is_ours or x.name in PRODUCTS for x in inner)


def _is_algebra(reader: Reader, node: Node) -> bool:
    has_a_form = any(isinstance(reader.meaning(x), Form) for x in node.results)
    return has_a_form or any(map(reader.needs_logits, node.operands))


def _call(
    reader: Reader, site: Site, results: list[Value], absorbed: Container[Node]
) -> CrossEntropy | Reason:
    """Finds the forms and the inputs that the results are computed from."""
    program, forms, inputs = site.nodes[0].parent, dict[Value, Form](), dict[Value, str]()
    seen = set[Value]()

    def visit(value: Value) -> None:
        value = reader.inputs.outside(value)
        node, meaning = value.producer, reader.meaning(value)
        is_written = value.written is not None
        if value in seen or is_written or reader.needs_logits(value):
            return
        seen.add(value)
        if isinstance(meaning, Form):
            forms[value] = meaning
        elif not node or (node.parent is program and node not in absorbed):
            inputs[value] = f"input_{len(inputs)}"
        else:
            for each in value.sources if reader.inputs.is_transparent(node) else node.operands:
                visit(each)

    for value in results:
        visit(value)
    logits, labels = {x.logits for x in forms.values()}, {x.labels for x in forms.values()} - {None}
    has_a_total = any(form.has_logsumexp for form in forms.values())
    if len(logits) != 1 or len(labels) > 1 or not has_a_total:
        return Reason.UNKNOWN_LOSS
    head = logits.pop(), next(iter(labels), None)
    if any(map(reader.meaning, inputs_of(forms.values()))):
        return Reason.UNKNOWN_LOSS
    if head[0].cap and any(form.of(Term.SUM) for form in forms.values()):
        return Reason.SMOOTHED_CAP
    for value in inputs_of(forms.values()):
        visit(value)
    assert isinstance(site.call, Multiply)
    return CrossEntropy(site.call, _is_a_table(site), reader, *head, forms, inputs, results)


def _is_a_table(site: Site) -> bool:
    """Whether the weight has a row for each class in memory, as a tied embedding does."""
    is_table, node = site.weight_axes.free < site.weight_axes.summed, site.weights["w"].producer
    while node and node.name in ("transpose", *IN_PLACE):
        is_table, node = is_table != (node.name == "transpose"), node.operands[0].producer
    return is_table


def _why_no_faster(site: Site, call: CrossEntropy) -> Reason | None:
    product = site.product
    if call.product.recipe:
        return Reason.HEAD_HAS_A_RECIPE
    is_large = product.m * product.n >= _MANY_LOGITS and product.n >= _CLASSES_PER_WIDTH * product.k
    # Without the kernel, 16-bit operands would get float32 logits, which XLA does not write.
    dtype = site.arrays["x"].aval.dtype
    is_faster = is_large and dtype != F16 and (dtype != BF16 or devices.current_device().is_hopper)
    return None if is_faster or site.is_picked else Reason.HEAD_AS_FAST
