"""Runs a traced program under a plan, and rebuilds its constructs with JAX's own functions."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import Literal
from jax.sharding import Sharding

from jax_ltgemm._convert import constructs, reasons, rules, values
from jax_ltgemm._convert.equations import Equation, bind, name_of
from jax_ltgemm._convert.layout import NoLayout
from jax_ltgemm._convert.located import Located
from jax_ltgemm._convert.moves import is_move
from jax_ltgemm._convert.passes import recompute
from jax_ltgemm._convert.plan import Enter, Inline, Leave, Plan, Replace, Resume, Skip, Step
from jax_ltgemm._convert.values import as_array, without_location
from jax_ltgemm._convert.view import View

# An array, which may be `Located`, or a `View` of a frozen weight.
Value = Any
# The name of the jitted function around each replaced site, which `explain` hides.
PRODUCT_NAME = "ltgemm_converted"


class Emitter:
    def __init__(self) -> None:
        # JAX traces, differentiates and lowers a function once, however often it is called. Equal
        # sites share a function, and so do layers under `jit` or `checkpoint` with equal plans.
        self._shared: dict[Hashable, Callable[..., Any]] = {}

    def run(self, program: Any, plan: Plan, *inputs: Value) -> list[Value]:
        jaxpr, constants = constructs.opened(program)
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))
        steps, outer = dict(plan), source_info_util.current_name_stack()

        def read(var: Any) -> Value:
            return var.val if isinstance(var, Literal) else known[var]

        for index in _running_order(len(jaxpr.eqns), steps):
            eqn, step = jaxpr.eqns[index], steps.get(index)
            own = [jaxpr.eqns[i] for i in step.products] if isinstance(step, Replace) else [eqn]
            traceback, names = own[0].source_info.traceback, outer + _joint_name_stack(own)
            with source_info_util.user_context(traceback, name_stack=names), own[0].ctx.manager:
                if isinstance(step, Replace):
                    variables, results = [*eqn.outvars, *step.exposed], self._site(step, read)
                else:
                    variables = eqn.outvars
                    results = self._apply(eqn, step, list(map(read, eqn.invars)))
            known.update(zip(variables, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def run_to_arrays(self, program: Any, plan: Plan, *inputs: Value) -> list[jax.Array]:
        results = self.run(program, plan, *inputs)
        return _as_arrays(results, constructs.opened(program)[0].outvars, "a result")

    def _site(self, step: Replace, read: Callable[[Any], Value]) -> Sequence[Value]:
        def site(inputs: dict[str, Value]) -> Sequence[jax.Array]:
            return jax.tree.leaves(step.call(**inputs))

        site.__name__ = PRODUCT_NAME
        if step.call not in self._shared:
            self._shared[step.call] = jax.jit(site)
        inputs = {name: as_array(read(x), x.aval, "an operand") for name, x in step.arrays.items()}
        weights = {name: read(x) for name, x in step.weights.items()}
        inputs |= {x: y if step.in_place else without_location(y) for x, y in weights.items()}
        with reasons.noted(*step.notes):
            return self._shared[step.call](inputs)

    def _apply(self, eqn: Equation, step: Step | None, operands: list[Value]) -> Sequence[Value]:
        if isinstance(step, Enter):
            results = getattr(self, f"_{constructs.kind_of(eqn)}")(eqn, step, operands)
            untouched = _untouched_views(eqn, operands)
            return [untouched.get(index, x) for index, x in enumerate(results)]
        if isinstance(step, Inline):
            with jax.named_scope(f"jit({eqn.params['name']})"):
                return self.run(eqn.params["jaxpr"], (), *operands)
        if isinstance(step, Resume):
            return values.resume(eqn, operands)
        if operands and isinstance(operands[0], Located) and is_move(eqn):
            first, *indices = _as_arrays(operands, eqn.invars, name_of(eqn))
            return operands[0].moved(eqn, indices, bind(eqn, [first, *indices]))
        if operands and isinstance(operands[0], View):
            with contextlib.suppress(NoLayout):
                if is_move(eqn):
                    return values.move(eqn, *operands)
                if eqn.primitive.name == "gather":
                    return [values.gather_rows(eqn, *operands)]
        operands = _as_arrays(operands, eqn.invars, name_of(eqn))
        if isinstance(step, Leave):
            with reasons.left_alone(step.reason, step.weight_is_lhs), reasons.noted(step.note):
                return bind(eqn, operands)
        return bind(eqn, operands)

    def _jit(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        params = eqn.params
        ins, outs = (
            tuple(x if isinstance(x, Sharding) else None for x in params[name])
            for name in ("in_shardings", "out_shardings")
        )
        operands = (
            operands if constructs.is_plain_jit(eqn) else list(map(without_location, operands))
        )
        ins = tuple(None if isinstance(x, View) else y for x, y in zip(operands, ins, strict=True))
        key = step, params["name"], params["inline"], ins, outs
        if key not in self._shared:

            def body(*inputs: Value) -> tuple[Value, ...]:
                run = self.run_to_arrays if any(outs) else self.run
                return tuple(run(*step.bodies[0], *inputs))

            body.__name__ = params["name"]
            shardings: dict[str, Any] = {"in_shardings": ins, "out_shardings": outs}
            given = {name: x for name, x in shardings.items() if any(x)}
            self._shared[key] = jax.jit(body, inline=params["inline"], **given)
        return self._shared[key](*operands)

    def _remat2(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        params = {"prevent_cse": True, "differentiated": False, **constructs.params_of(eqn)}
        body = self._shared.setdefault(step, functools.partial(self.run, *step.bodies[0]))
        if params["differentiated"]:
            # This is a backward pass already. Only a barrier keeps it apart from the forward one.
            return body(
                *(lax.optimization_barrier(operands) if params["prevent_cse"] else operands)
            )
        options: dict[str, Any] = {name: params[name] for name in ("prevent_cse", "policy")}
        return jax.checkpoint(body, **options)(*operands)

    def _inline(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        return self.run(*step.bodies[0], *operands)

    def _call(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        """Keeps a primitive that we know nothing else about, and swaps the program in it."""
        types = (var.aval for var in constructs.opened(step.bodies[0][0])[0].invars)
        program = jax.make_jaxpr(self._bodies(step)[0])(*types)
        operands = _as_arrays(operands, eqn.invars, name_of(eqn))
        return bind(eqn, operands, **{str(constructs.called_parameter(eqn)): program})

    def _scan(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        """A frozen weight is not scanned: the body gets its whole stack, and the step's index."""
        constant, carried, scanned = constructs.scan_parts(eqn)
        operands = [x.held_constant() if isinstance(x, Located) else x for x in operands]
        program, carry = eqn.params["jaxpr"], _Carry(eqn, operands, carried)
        stacks = [
            x if _can_pick(x) else as_array(x, var.aval, "scan")
            for x, var in zip(operands[scanned], eqn.invars[scanned], strict=True)
        ]
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        has_views = any(isinstance(x, View | Located) for x in stacks)
        indices = lax.iota(jnp.int32, options["length"]) if has_views else None

        def body(state: list[Value], pair: Any) -> tuple[list[Value], list[Value]]:
            index, items = pair
            items = [_item_of(x, index, item) for x, item in zip(stacks, items, strict=True)]
            inputs = *operands[constant], *carry.fill(state), *items
            results, count = self.run(*step.bodies[0], *inputs), len(state)
            stacked = constructs.opened(program)[0].outvars[count:]
            return carry.strip(results[:count]), _as_arrays(results[count:], stacked, "a result")

        arrays = [None if isinstance(x, View) else without_location(x) for x in stacks]
        step_of_scan = recompute.saving_costly_results(body) if step.recomputes else body
        state, stacked = lax.scan(step_of_scan, carry.first, (indices, arrays), **options)
        return [*state, *stacked]

    def _while(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        for_test, for_body, carried = constructs.while_parts(eqn)
        test, body = step.bodies
        carry = _Carry(eqn, operands, carried)
        return lax.while_loop(
            lambda state: self.run_to_arrays(*test, *operands[for_test], *carry.fill(state))[0],
            lambda state: carry.strip(self.run(*body, *operands[for_body], *carry.fill(state))),
            carry.first,
        )

    def _cond(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        branches = self._bodies(step)
        if platforms := eqn.params.get("branches_platforms"):
            pairs = zip(platforms, branches, strict=True)
            by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
            return lax.platform_dependent(*operands[1:], **by_name)
        return lax.switch(operands[0], branches, *operands[1:])

    def _shard_map(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        params = eqn.params
        inputs, specs, layouts = list(map(without_location, operands)), list(params["in_specs"]), {}
        for index, (x, var) in enumerate(zip(operands, eqn.invars, strict=True)):
            if isinstance(x, View):
                try:
                    view = x.compact()
                    specs[index], layouts[index] = view.split(specs[index], params["mesh"])
                    inputs[index] = view.weight
                except NoLayout:
                    inputs[index] = as_array(x, var.aval, "shards that cut its groups")

        def body(*shards: Any) -> tuple[jax.Array, ...]:
            own: Iterable[Value] = (
                Located.whole(x) if isinstance(y, Located) else x
                for x, y in zip(shards, operands, strict=True)
            )
            views = (View(x, layouts[i]) if i in layouts else x for i, x in enumerate(own))
            return tuple(self.run_to_arrays(*step.bodies[0], *views))

        return jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=tuple(specs),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*inputs)

    def _custom_jvp_call(
        self, eqn: Equation, step: Enter, operands: list[Value]
    ) -> Sequence[Value]:
        if all(isinstance(x, View) for x in operands):
            return self._inline(eqn, step, operands)

        def run(program: Any, inputs: Sequence[Value]) -> list[jax.Array]:
            return self.run_to_arrays(program, step.replan(program), *inputs)

        keep = rules.keep_jvp if name_of(eqn) == "custom_jvp_call" else rules.keep_vjp
        return keep(eqn, self._bodies(step)[0], run)(*map(without_location, operands))

    _custom_vjp_call = _custom_jvp_call

    def _bodies(self, step: Enter) -> list[Callable[..., list[jax.Array]]]:
        return [lambda *xs, body=body: self.run_to_arrays(*body, *xs) for body in step.bodies]


class _Carry:
    """A loop's state. It has `None` for each frozen weight that the loop only passes on."""

    def __init__(self, eqn: Equation, operands: Sequence[Value], carried: slice) -> None:
        self._views, self._variables = _untouched_views(eqn, operands), eqn.invars[carried]
        self.first = self.strip(operands[carried])

    def strip(self, state: Sequence[Value]) -> list[Value]:
        changing = [None if index in self._views else x for index, x in enumerate(state)]
        return _as_arrays(changing, self._variables, "a loop")

    def fill(self, state: Sequence[Value]) -> list[Value]:
        return [self._views.get(index, x) for index, x in enumerate(state)]


def _joint_name_stack(equations: Sequence[Equation]) -> Any:
    """The scope of products that run as one call, such as `mlp/gate+up`."""
    first, *others = stacks = [eqn.source_info.name_stack for eqn in equations]
    if all(other == first for other in others):
        return first
    levels = zip(*(each.stack for each in stacks), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return first[:shared].extend("+".join(filter(None, (str(each[shared:]) for each in stacks))))


def _untouched_views(eqn: Equation, operands: Sequence[Value]) -> dict[int, View]:
    """The construct's results that are such operands. Any dequantised copies are dead code."""
    if not any(isinstance(x, View | Located) for x in operands):
        return {}
    pairs = constructs.passed_through(eqn).items()
    return {i: operands[j] for i, j in pairs if isinstance(operands[j], View | Located)}


def _as_arrays(operands: Sequence[Value], variables: Sequence[Any], use: str) -> list[jax.Array]:
    return [as_array(x, var.aval, use) for x, var in zip(operands, variables, strict=True)]


def _can_pick(value: Value) -> bool:
    try:
        return isinstance(value, View | Located) and len(value.layout.axes()[0]) <= 1
    except NoLayout:
        return False


def _item_of(stack: Value, index: jax.Array, scanned: Value) -> Value:
    if isinstance(stack, View):
        return stack.moved(stack.layout.pick(0, index))
    return stack.picked(scanned, index) if isinstance(stack, Located) else scanned


def _running_order(count: int, steps: Mapping[int, Step]) -> list[int]:
    """The indices of the equations that are run."""
    early = {index: step.early for index, step in steps.items() if isinstance(step, Replace)}
    order = dict.fromkeys(i for index in range(count) for i in (*early.get(index, ()), index))
    return [index for index in order if not isinstance(steps.get(index), Skip)]
