"""Runs a traced program under a plan, and rebuilds its constructs with JAX's own functions."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend import source_info_util
from jax.extend.core import Literal
from jax.sharding import Sharding

from jax_ltgemm._convert import equations, left_alone, products, values
from jax_ltgemm._convert.equations import Equation
from jax_ltgemm._convert.layout import NoLayout, is_move
from jax_ltgemm._convert.left_alone import Reason
from jax_ltgemm._convert.plan import Enter, Leave, Plan, Replace, Step
from jax_ltgemm._convert.values import as_array
from jax_ltgemm._convert.view import View

# An array, or a View of a frozen weight.
Value = Any
# The name of the jitted function around each replaced product, which `explain` hides.
PRODUCT_NAME = "ltgemm_converted"


class Rewriter:
    def __init__(self) -> None:
        # Equal products share a trace. So do layers under `jit`, as long as their plans are equal.
        self._jitted: dict[Any, Callable[..., Any]] = {}

    def run(self, program: Any, plan: Plan, *inputs: Value) -> list[Value]:
        jaxpr, constants = equations.opened(program)
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))
        steps, outer = dict(plan), source_info_util.current_name_stack()

        def read(var: Any) -> Value:
            return var.val if isinstance(var, Literal) else known[var]

        for index, eqn in enumerate(jaxpr.eqns):
            source = eqn.source_info
            names = outer + source.name_stack
            with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
                results = self._apply(eqn, steps.get(index), list(map(read, eqn.invars)))
            known.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

    def run_to_arrays(self, program: Any, plan: Plan, *inputs: Value) -> list[jax.Array]:
        results = self.run(program, plan, *inputs)
        return _as_arrays(results, equations.opened(program)[0].outvars, "a result")

    def _apply(self, eqn: Equation, step: Step | None, operands: list[Value]) -> Sequence[Value]:
        name = eqn.primitive.name
        if isinstance(step, Replace):
            return [self._product(eqn, step, operands)]
        if isinstance(step, Enter):
            rebuild = self._rule if name in equations.RULES else getattr(self, f"_{name}")
            results, untouched = rebuild(eqn, step, operands), _untouched_views(eqn, operands)
            return [untouched.get(index, x) for index, x in enumerate(results)]
        if operands and isinstance(operands[0], View):
            with contextlib.suppress(NoLayout):
                if is_move(eqn):
                    return values.move(eqn, *operands)
                if name == "gather":
                    return [values.gather_rows(eqn, *operands)]
        operands = _as_arrays(operands, eqn.invars, name)
        if isinstance(step, Leave):
            with left_alone.scope(step.reason, step.weight_is_lhs):
                return _bind(eqn, operands)
        return _bind(eqn, operands)

    def _product(self, eqn: Equation, step: Replace, operands: list[Value]) -> jax.Array:
        """Under `jit`, JAX differentiates and lowers it once for all the layers that have it."""
        types = tuple(var.aval for var in (*eqn.invars, *eqn.outvars))
        key = eqn.primitive, tuple(eqn.params.items()), types, step
        if key not in self._jitted:

            def product(*operands: Value) -> jax.Array:
                return _multiply(eqn, step, operands)

            product.__name__ = PRODUCT_NAME
            self._jitted[key] = jax.jit(product)
        return self._jitted[key](*operands)

    def _jit(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        params = eqn.params
        ins, outs = (
            tuple(x if isinstance(x, Sharding) else None for x in params[name])
            for name in ("in_shardings", "out_shardings")
        )
        ins = tuple(None if isinstance(x, View) else y for x, y in zip(operands, ins, strict=True))
        key = params["jaxpr"], params["name"], params["inline"], step, ins, outs
        if key not in self._jitted:

            def body(*inputs: Value) -> tuple[Value, ...]:
                run = self.run_to_arrays if any(outs) else self.run
                return tuple(run(params["jaxpr"], step.plans[0], *inputs))

            body.__name__ = params["name"]
            shardings: dict[str, Any] = {"in_shardings": ins, "out_shardings": outs}
            given = {name: x for name, x in shardings.items() if any(x)}
            self._jitted[key] = jax.jit(body, inline=params["inline"], **given)
        return self._jitted[key](*operands)

    def _remat2(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        params = eqn.params
        body = functools.partial(self.run, params["jaxpr"], step.plans[0])
        if params["differentiated"]:
            # This is a backward pass already. Only a barrier keeps it apart from the forward one.
            return body(
                *(lax.optimization_barrier(operands) if params["prevent_cse"] else operands)
            )
        options = {"prevent_cse": params["prevent_cse"], "policy": params["policy"]}
        return jax.checkpoint(body, **options)(*operands)

    def _scan(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        """A frozen weight is not scanned: the body gets its whole stack, and the step's index."""
        constant, carried, scanned = equations.scan_parts(eqn)
        program, carry = eqn.params["jaxpr"], _Carry(eqn, operands, carried)
        stacks = [
            x if isinstance(x, View) and _can_pick(x) else as_array(x, var.aval, "scan")
            for x, var in zip(operands[scanned], eqn.invars[scanned], strict=True)
        ]
        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        has_views = any(isinstance(x, View) for x in stacks)
        indices = lax.iota(jnp.int32, options["length"]) if has_views else None

        def body(state: list[Value], pair: Any) -> tuple[list[Value], list[Value]]:
            index, items = pair
            items = [
                x.moved(x.layout.pick(0, index)) if isinstance(x, View) else item
                for x, item in zip(stacks, items, strict=True)
            ]
            inputs = *operands[constant], *carry.fill(state), *items
            results, count = self.run(program, step.plans[0], *inputs), len(state)
            stacked = equations.opened(program)[0].outvars[count:]
            return carry.strip(results[:count]), _as_arrays(results[count:], stacked, "a result")

        arrays = [None if isinstance(x, View) else x for x in stacks]
        state, stacked = lax.scan(body, carry.first, (indices, arrays), **options)
        return [*state, *stacked]

    def _while(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        for_test, for_body, carried = equations.while_parts(eqn)
        test, body = zip(equations.bodies_of(eqn), step.plans, strict=True)
        carry = _Carry(eqn, operands, carried)
        return lax.while_loop(
            lambda state: self.run_to_arrays(*test, *operands[for_test], *carry.fill(state))[0],
            lambda state: carry.strip(self.run(*body, *operands[for_body], *carry.fill(state))),
            carry.first,
        )

    def _cond(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        branches = self._bodies(eqn, step)
        if platforms := eqn.params.get("branches_platforms"):
            pairs = zip(platforms, branches, strict=True)
            by_name = {name: branch for names, branch in pairs for name in names or ["default"]}
            return lax.platform_dependent(*operands[1:], **by_name)
        return lax.switch(operands[0], branches, *operands[1:])

    def _shard_map(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        params = eqn.params
        inputs, specs, layouts = list(operands), list(params["in_specs"]), {}
        for index, (x, var) in enumerate(zip(operands, eqn.invars, strict=True)):
            if isinstance(x, View):
                try:
                    view = x.compact()
                    specs[index], layouts[index] = view.split(specs[index], params["mesh"])
                    inputs[index] = view.weight
                except NoLayout:
                    inputs[index] = as_array(x, var.aval, "shards that cut its groups")

        def body(*shards: Any) -> tuple[jax.Array, ...]:
            views = (View(x, layouts[i]) if i in layouts else x for i, x in enumerate(shards))
            return tuple(self.run_to_arrays(params["jaxpr"], step.plans[0], *views))

        return jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=tuple(specs),
            out_specs=tuple(params["out_specs"]),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(*inputs)

    def _rule(self, eqn: Equation, step: Enter, operands: list[Value]) -> Sequence[Value]:
        """Keeps a `custom_jvp` or a `custom_vjp`: linearises it, and converts the forward half."""
        if all(isinstance(x, View) for x in operands):
            return self.run(eqn.params["call_jaxpr"], step.plans[0], *operands)
        converted = jax.custom_jvp(self._bodies(eqn, step)[0])

        @functools.partial(converted.defjvp, symbolic_zeros=True)
        def _(primals: Sequence[Value], tangents: Sequence[Any]) -> tuple[Any, Any]:
            moving = [i for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero | View)]

            def forward(*inputs: jax.Array) -> tuple[Any, Any]:
                def original(*arrays: jax.Array) -> Sequence[jax.Array]:
                    given = dict(zip(moving, arrays, strict=True))
                    return list(_bind(eqn, [given.get(i, x) for i, x in enumerate(inputs)]))

                return jax.linearize(original, *(inputs[i] for i in moving))

            trace = jax.make_jaxpr(forward, return_shape=True)
            program, shapes = trace(*(var.aval for var in eqn.invars))
            leaves = self.run_to_arrays(program, step.replan(program), *primals)
            results, derivative = jax.tree.unflatten(jax.tree.structure(shapes), leaves)
            with left_alone.scope(Reason.OWN_RULE):
                return results, derivative(*(tangents[i] for i in moving))

        return converted(*operands)

    def _bodies(self, eqn: Equation, step: Enter) -> list[Callable[..., list[jax.Array]]]:
        pairs = zip(equations.bodies_of(eqn), step.plans, strict=True)
        return [lambda *xs, pair=pair: self.run_to_arrays(*pair, *xs) for pair in pairs]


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


def _untouched_views(eqn: Equation, operands: Sequence[Value]) -> dict[int, View]:
    """The construct's results that are frozen operands. Their dequantised copies are dead code."""
    if not any(isinstance(x, View) for x in operands):
        return {}
    pairs = equations.passed_through(eqn).items()
    return {i: operands[j] for i, j in pairs if isinstance(operands[j], View)}


def _multiply(eqn: Equation, step: Replace, operands: Sequence[Value]) -> jax.Array:
    aval, recipe = eqn.outvars[0].aval, step.recipe
    if isinstance(operands[step.side], View):
        with contextlib.suppress(NoLayout):
            with_view = functools.partial(products.with_view, eqn, step.side, recipe)
            return values.compute_as(aval, with_view, operands)
        recipe = None
    operands = _as_arrays(operands, eqn.invars, "a product that cuts its groups")
    return values.typed_as(aval, products.with_array(eqn, step.side, recipe, operands))


def _bind(eqn: Equation, operands: Sequence[Any]) -> Sequence[jax.Array]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def _as_arrays(operands: Sequence[Value], variables: Sequence[Any], use: str) -> list[jax.Array]:
    return [as_array(x, var.aval, use) for x, var in zip(operands, variables, strict=True)]


def _can_pick(view: View) -> bool:
    try:
        return len(view.layout.axes()[0]) <= 1
    except NoLayout:
        return False
