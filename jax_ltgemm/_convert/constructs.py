"""Reads constructs: the equations that hold other programs, such as `jit` and `scan`."""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, jaxprs_in_params

from jax_ltgemm._convert.equations import Equation, is_reference, name_of

_Operand = TypeVar("_Operand")

RULES = ("custom_jvp_call", "custom_vjp_call")
# These mean no more than their programs. `remat_opt` must not stay, because it falls back on an
# unconverted program if nothing reads its residuals.
INLINE = ("closed_call", "eval_jaxpr", "remat_opt")


def kind_of(eqn: Equation) -> str:
    """The primitive's name if JAX has a function to rebuild it with, or `"inline"` or `"call"`."""
    name = name_of(eqn)
    if name == "jit" and any((*eqn.params["in_layouts"], *eqn.params["out_layouts"])):
        return "call"
    if name in ("jit", "remat2", "scan", "while", "cond", "shard_map", *RULES):
        return name
    return "inline" if name in INLINE else "call"


def is_plain_jit(eqn: Equation) -> bool:
    """Whether it is a `jit` that means no more than its program."""
    if kind_of(eqn) != "jit":
        return False
    shardings = *eqn.params["in_shardings"], *eqn.params["out_shardings"]
    return not any(isinstance(x, jax.sharding.Sharding) for x in shardings)


def params_of(eqn: Equation) -> dict[str, Any]:
    return eqn.params["_prim"].params if "_prim" in eqn.params else eqn.params


def bodies_of(eqn: Equation) -> Sequence[Any]:
    """The programs inside a construct that can be rebuilt around new ones, or nothing."""
    params = params_of(eqn)
    match kind_of(eqn):
        case "jit" | "remat2" | "scan" | "shard_map":
            return [params["jaxpr"]]
        case "while":
            return [params["cond_jaxpr"], params["body_jaxpr"]]
        case "cond":
            return params["branches"]
        case "custom_jvp_call" | "custom_vjp_call" | "inline" if "_prim" in eqn.params:
            return [_expanded(eqn)]
    name = called_parameter(eqn)
    return [params[name]] if name else []


def called_parameter(eqn: Equation) -> str | None:
    """The parameter that holds an equation's only program, if it has the equation's own type."""
    names = [name for name, x in eqn.params.items() if isinstance(x, ClosedJaxpr)]
    # On a mesh, a partitioning rule runs its own program in place of this one.
    if len(names) != 1 or eqn.primitive.name == "custom_partitioning":
        return None
    inner, _ = opened(eqn.params[names[0]])

    def shapes(each: Any) -> list[Any]:
        return [[getattr(x.aval, "shape", ()) for x in xs] for xs in (each.invars, each.outvars)]

    has_no_references = sum(map(is_reference, inner.invars)) == sum(map(is_reference, eqn.invars))
    return names[0] if shapes(inner) == shapes(eqn) and has_no_references else None


def programs_in(eqn: Equation) -> Sequence[Any]:
    """All the jaxprs inside an equation, whether or not it can be rebuilt."""
    if "_prim" in eqn.params:
        return [opened(x)[0] for x in bodies_of(eqn) or [_expanded(eqn)]]
    return list(jaxprs_in_params(eqn.params))


def opened(program: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr and its constants. Before JAX 0.11, only some of the bodies are closed."""
    return getattr(program, "jaxpr", program), getattr(program, "consts", ())


def inputs_of_bodies(eqn: Equation, operands: Sequence[_Operand]) -> list[Sequence[_Operand]]:
    """For each body, the operands that its inputs come from."""
    match name_of(eqn):
        case "while":
            for_test, for_body, carried = (operands[x] for x in while_parts(eqn))
            return [[*for_test, *carried], [*for_body, *carried]]
        case "cond":
            return [operands[1:]] * len(eqn.params["branches"])
    return [operands]


def carried_inputs(eqn: Equation) -> range:
    """The inputs of a loop's last body that its first results come back to."""
    match name_of(eqn):
        case "scan":
            return range(len(eqn.invars))[scan_parts(eqn)[1]]
        case "while":
            return range(eqn.params["body_nconsts"], eqn.params["body_nconsts"] + len(eqn.outvars))
    return range(0)


def scan_parts(eqn: Equation) -> tuple[slice, slice, slice]:
    """Which operands of a scan are constant, carried and scanned. Scanned ones lose an axis."""
    body, _ = opened(eqn.params["jaxpr"])

    def count_whole(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ((getattr(x.aval, "ndim", 0) for x in each) for each in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    whole, carried = count_whole(eqn.invars, body.invars), count_whole(eqn.outvars, body.outvars)
    return slice(whole - carried), slice(whole - carried, whole), slice(whole, None)


def while_parts(eqn: Equation) -> tuple[slice, slice, slice]:
    """Which operands of a loop are the condition's constants, the body's, and carried."""
    first = eqn.params["cond_nconsts"]
    second = first + eqn.params["body_nconsts"]
    return slice(first), slice(first, second), slice(second, None)


def passed_through(eqn: Equation) -> dict[int, int]:
    """The results of a construct that are one of its operands, untouched, and that operand.

    NNX's transformations return all of a model's state in this way.
    """
    if name_of(eqn) in RULES or not (bodies := bodies_of(eqn)):
        return {}
    inner = _unchanged(bodies[-1])
    match name_of(eqn):
        case "scan":
            _, carried, scanned = scan_parts(eqn)
            count = carried.stop - carried.start
            return {
                i: j
                for i, j in inner.items()
                if (j == carried.start + i if i < count else j >= scanned.start)
            }
        case "while":
            for_test, for_body, carried = while_parts(eqn)
            first = for_body.stop - for_test.stop
            return {i: carried.start + i for i, j in inner.items() if j == first + i}
        case "cond":
            others = list(map(_unchanged, bodies[:-1]))
            return {i: j + 1 for i, j in inner.items() if all(x.get(i) == j for x in others)}
        case "shard_map":
            ins, outs = eqn.params["in_specs"], eqn.params["out_specs"]
            return {i: j for i, j in inner.items() if outs[i] == ins[j]}
    return inner


def _unchanged(program: Any) -> dict[int, int]:
    jaxpr, _ = opened(program)
    sources = {id(var): index for index, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        reads_an_input = any(id(var) in sources for var in eqn.invars)
        for i, j in passed_through(eqn).items() if reads_an_input else ():
            if id(eqn.invars[j]) in sources:
                sources[id(eqn.outvars[i])] = sources[id(eqn.invars[j])]
    return {i: sources[id(var)] for i, var in enumerate(jaxpr.outvars) if id(var) in sources}


def _expanded(eqn: Equation) -> Any:
    """The program that a high-level primitive stands for."""
    operation = eqn.params["_prim"]

    def expand(*inputs: Any) -> list[Any]:
        return jax.tree.leaves(operation.expand(*operation.in_tree.unflatten(inputs)))

    return jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))
