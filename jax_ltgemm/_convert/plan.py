"""Finds the weight of each product in a traced program, and plans what to do with each equation.

It walks the program once and builds a graph of its values. Decisions come afterwards, because
whether a product is an output head depends on what follows it.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Literal, jaxprs_in_params

from jax_ltgemm._api.run import OWN_SCOPES
from jax_ltgemm._convert import equations
from jax_ltgemm._convert.equations import PRODUCTS, RULES, Equation, axes_of, opened, size_of
from jax_ltgemm._convert.layout import Layout, NoLayout, follow, is_move
from jax_ltgemm._convert.left_alone import Reason
from jax_ltgemm._convert.policy import Policy, Product
from jax_ltgemm._fp8.recipe import Recipe


class Origin(NamedTuple):
    """The argument that a weight comes from. `layout` is `None` if strides cannot describe it."""

    name: str
    is_frozen: bool
    layout: Layout | None


@dataclasses.dataclass(frozen=True)
class Replace:
    """Runs a product in this library. `side` is 0 if the weight is the left operand, or else 1."""

    side: int
    recipe: Recipe | None


@dataclasses.dataclass(frozen=True)
class Leave:
    """Leaves a product as it is, or a whole construct."""

    reason: Reason
    weight_is_lhs: bool = False


@dataclasses.dataclass(frozen=True)
class Enter:
    """Rebuilds a construct. `replan` plans a program with the same inputs, and more results."""

    plans: tuple["Plan", ...]
    replan: Callable[[Any], "Plan"] = dataclasses.field(compare=False)


Step = Replace | Leave | Enter
# A step for some of a program's equations, by index. Equal plans rewrite a program alike.
Plan = tuple[tuple[int, Step], ...]


class Use(NamedTuple):
    """A product that has a weight."""

    origin: Origin
    axes: equations.Axes
    is_picked: bool


class Findings(NamedTuple):
    plan: Plan
    uses: list[Use]
    results: list[Origin | None]
    passed_to_library: set[str]  # The weights that reach a call of this library.


def make_plan(
    program: Any,
    origins: Sequence[Origin | None],
    policy: Policy,
    scope: str = "",
    results_feed: Sequence[bool] = (),
) -> Findings:
    """`results_feed` says which of the first results go on to feed a product with a weight."""
    planner = _Planner(policy)
    results, draft = planner.walk(program, [_Value(origin) for origin in origins], scope)
    planner.factors += [x for x, feeds in zip(results, results_feed, strict=False) if feeds]
    _mark_as_feeding(planner.factors)
    return Findings(
        _decide(draft), planner.uses, [x.origin for x in results], planner.passed_to_library
    )


@dataclasses.dataclass(eq=False, slots=True)
class _Value:
    origin: Origin | None = None
    inputs: Sequence["_Value"] = ()
    feeds_a_product: bool = False


_Draft = dict[int, Callable[[], Step | None]]


class _Planner:
    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.factors: list[_Value] = []  # The operands of products that have a weight.
        self.uses: list[Use] = []
        self.passed_to_library: set[str] = set()
        self.has_products = functools.cache(self._has_products)

    def walk(
        self, program: Any, inputs: Sequence[_Value], scope: str
    ) -> tuple[list[_Value], _Draft]:
        jaxpr, _ = opened(program)
        values, draft = dict(zip(jaxpr.invars, inputs, strict=True)), _Draft()

        def read(var: Any) -> _Value:
            return _Value() if isinstance(var, Literal) else values.get(var) or _Value()

        for index, eqn in enumerate(jaxpr.eqns):
            operands, name = list(map(read, eqn.invars)), eqn.primitive.name
            has_weight = any(x.origin for x in operands)
            results = [_Value(None, operands if _is_real(x) else ()) for x in eqn.outvars]
            inner = jaxprs_in_params(eqn.params)
            has_products = name in PRODUCTS or any(map(self.has_products, inner))
            if has_weight and is_move(eqn):
                results = _moved(eqn, operands[0])
            elif _is_ours(eqn):
                self.factors += operands
                self.passed_to_library.update(_matrices_among(eqn, operands))
            elif has_weight and name in equations.TRANSFERS:
                results = list(map(_transferred, operands))
            elif name in PRODUCTS:
                draft[index] = self._product(eqn, operands, results[0], _inside(scope, eqn))
            elif (has_products or has_weight) and equations.bodies_of(eqn):
                results, draft[index] = self._construct(eqn, operands, _inside(scope, eqn))
            elif has_products:
                draft[index] = functools.partial(Leave, Reason.NOT_ENTERED)
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars)), draft

    def _has_products(self, jaxpr: Any) -> bool:
        return any(
            eqn.primitive.name in PRODUCTS
            or eqn.primitive.name.startswith("ltgemm")
            or any(map(self.has_products, jaxprs_in_params(eqn.params)))
            for eqn in jaxpr.eqns
        )

    def _product(
        self, eqn: Equation, operands: Sequence[_Value], result: _Value, scope: str
    ) -> Callable[[], Step]:
        origins = {side: x.origin for side, x in enumerate(operands[:2]) if x.origin}
        origins = {side: x for side, x in origins.items() if x.is_frozen} or origins
        if len(origins) != 1:
            return functools.partial(Leave, Reason.TWO_WEIGHTS if origins else Reason.NO_WEIGHT)
        ((side, origin),) = origins.items()
        self.factors += operands
        if not equations.is_supported(eqn, side):
            return functools.partial(Leave, Reason.OPTIONS, side == 0)

        shape, axes = eqn.invars[side].aval.shape, axes_of(eqn, side)
        m = size_of(eqn.invars[1 - side].aval.shape, axes_of(eqn, 1 - side).free)
        n, k, batch = (
            size_of(shape, x) for x in (axes.free, axes.summed, axes.batch + axes.groups)
        )
        product = Product(origin.name, scope, m, n, k, batch, eqn.outvars[0].aval.dtype)

        def decide() -> Step:
            reason = self.policy.why_not_picked(product, result.feeds_a_product)
            self.uses.append(Use(origin, axes, reason is None))
            if origin.is_frozen:
                return Replace(side, None if reason else self.policy.recipe)
            if not (reason or axes.groups) and self.policy.prefers_xla(product):
                reason = Reason.AS_FAST
            return Leave(reason, side == 0) if reason else Replace(side, self.policy.recipe)

        return decide

    def _construct(
        self, eqn: Equation, operands: Sequence[_Value], scope: str
    ) -> tuple[list[_Value], Callable[[], Step | None]]:
        untouched = {i: operands[j] for i, j in equations.passed_through(eqn).items()}
        results, drafts = self._walk_bodies(eqn, operands, untouched, scope)
        results = [untouched.get(index, x) for index, x in enumerate(results)]
        origins, policy = [x.origin for x in operands], self.policy

        def replan(program: Any) -> Plan:
            feed = [x.feeds_a_product for x in results]
            return make_plan(program, origins, policy, scope, feed).plan

        def decide() -> Step | None:
            plans = tuple(map(_decide, drafts))
            steps = [step for plan in plans for _, step in plan]
            if not any(origin and origin.is_frozen for origin in origins):
                if not steps:
                    return None
                # With nothing to replace, the construct is entered only to tell reasons apart.
                is_uniform = len(set(steps)) == 1 or eqn.primitive.name in RULES
                if is_uniform and all(isinstance(step, Leave) for step in steps):
                    return steps[0]
            return Enter(plans, replan)

        return results, decide

    def _walk_bodies(
        self, eqn: Equation, operands: Sequence[_Value], untouched: Container[int], scope: str
    ) -> tuple[list[_Value], list[_Draft]]:
        bodies = equations.bodies_of(eqn)
        match eqn.primitive.name:
            case "scan":
                constants, carried, scanned = (operands[x] for x in equations.scan_parts(eqn))
                carry = _open_loop(carried, untouched)
                items = [_with_layout(x, lambda layout: layout.pick(0, 0)) for x in scanned]
                results, draft = self.walk(bodies[0], [*constants, *carry, *items], scope)
                return _close_loop(carry, results) + _opaque(results[len(carry) :]), [draft]
            case "while":
                for_test, for_body, carried = (operands[x] for x in equations.while_parts(eqn))
                carry = _open_loop(carried, untouched)
                _, test = self.walk(bodies[0], [*for_test, *carry], scope)
                results, draft = self.walk(bodies[1], [*for_body, *carry], scope)
                return _close_loop(carry, results), [test, draft]
            case "cond":
                branches = [self.walk(body, operands[1:], scope) for body in bodies]
                choices = zip(*(results for results, _ in branches), strict=True)
                results = [
                    _Value(xs[0].origin if all(x.origin for x in xs) else None, xs)
                    for xs in choices
                ]
                return _opaque(results), [draft for _, draft in branches]
            case "shard_map":
                pairs = zip(operands, opened(bodies[0])[0].invars, strict=True)
                shards = [_with_layout(x, functools.partial(_shard, var.aval)) for x, var in pairs]
                results, draft = self.walk(bodies[0], shards, scope)
                return _opaque(results), [draft]
        results, draft = self.walk(bodies[0], operands, scope)
        return results, [draft]


def _is_ours(eqn: Equation) -> bool:
    """Whether the equation is part of a call of this library."""
    return any(getattr(x, "name", None) in OWN_SCOPES for x in eqn.source_info.name_stack.stack)


def _matrices_among(eqn: Equation, operands: Sequence[_Value]) -> list[str]:
    """The names of the weights among the operands, without vectors such as biases."""
    return [
        x.origin.name
        for x, var in zip(operands, eqn.invars, strict=True)
        if x.origin and (x.origin.is_frozen or sum(size != 1 for size in var.aval.shape) > 1)
    ]


def _decide(draft: _Draft) -> Plan:
    return tuple((index, step) for index, decide in draft.items() if (step := decide()))


def _mark_as_feeding(values: Iterable[_Value]) -> None:
    pending = list(values)
    while pending:
        value = pending.pop()
        if not value.feeds_a_product:
            value.feeds_a_product = True
            pending += value.inputs


def _is_real(var: Any) -> bool:
    """Integers end a path, so that a head is one even if its tokens go round a decoding loop."""
    return hasattr(var.aval, "dtype") and jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _inside(scope: str, eqn: Equation) -> str:
    call = f"jit({eqn.params['name']})" if eqn.primitive.name == "jit" else ""
    return "/".join(filter(None, (scope, str(eqn.source_info.name_stack), call)))


def _moved(eqn: Equation, value: _Value) -> list[_Value]:
    if not (origin := value.origin):
        return [_Value(None, [value]) for _ in eqn.outvars]
    layouts: Sequence[Layout | None] = [None] * len(eqn.outvars)
    if origin.layout:
        with contextlib.suppress(NoLayout):
            layouts = follow(origin.layout, eqn, [0] * len(eqn.invars))
    return [_Value(origin._replace(layout=layout)) for layout in layouts]


def _transferred(value: _Value) -> _Value:
    """A frozen weight is dequantised for a transfer, so only an array stays a weight."""
    return _Value(None, [value]) if value.origin and value.origin.is_frozen else _opaque([value])[0]


def _with_layout(value: _Value, change: Callable[[Layout], Layout]) -> _Value:
    if not (value.origin and value.origin.layout):
        return value
    try:
        return _Value(value.origin._replace(layout=change(value.origin.layout)))
    except NoLayout:
        return _opaque([value])[0]


def _opaque(values: Sequence[_Value]) -> list[_Value]:
    """The same values, but any weight among them no longer has a layout."""
    return [_Value(x.origin and x.origin._replace(layout=None), [x]) for x in values]


def _shard(aval: Any, layout: Layout) -> Layout:
    for axis, length in enumerate(aval.shape):
        layout = layout.slice(axis, 0, length)
    return layout


def _open_loop(carried: Sequence[_Value], untouched: Container[int]) -> list[_Value]:
    """A carried value is a weight only if the loop never changes it."""
    return [_Value(x.origin if i in untouched else None, [x]) for i, x in enumerate(carried)]


def _close_loop(carry: list[_Value], results: Sequence[_Value]) -> list[_Value]:
    for value, result in zip(carry, results, strict=False):
        value.inputs = [*value.inputs, result]
    return carry
