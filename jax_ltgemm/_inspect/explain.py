"""`explain`: lowers a function for CUDA, and reads what lowering recorded."""

import dataclasses
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from jax_ltgemm._api.run import OWN_SCOPES
from jax_ltgemm._backends import devices
from jax_ltgemm._backends.record import ATTRIBUTE, Record, attach, read, reporter
from jax_ltgemm._convert import reasons
from jax_ltgemm._convert.emit import PRODUCT_NAME
from jax_ltgemm._inspect.table import Table, tabulate
from jax_ltgemm._sharding.automatic import OPERATION_ATTRIBUTE

_ARRAYS = jax.Array, np.ndarray, jax.ShapeDtypeStruct
# The attribute that names the function which an operation runs.
_CALLEES = {"func.call": "callee", "stablehlo.composite": "decomposition"}
_OWN_SCOPES = *OWN_SCOPES, f"jit({PRODUCT_NAME})"
_OWN_NAMES = re.compile(rf"\b(?:{'|'.join(map(re.escape, _OWN_SCOPES))})(?!\w)(\)*).*")


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Table[Record]:
    """How each product of this library in `fn(*args, **kwargs)` would run under `jax.jit`.

    Gradients are included and dead code is not. The body of a loop is listed once. On a mesh, the
    sizes of a product in cuBLASLt are those of one device. Nothing is run. Without a GPU, it
    describes an H100. Under `convert`, it also lists the products that were left alone, and each
    frozen weight that is dequantised, with an `m` of 0.

    Args:
        fn: Any function that can be jitted, or that is.
        args, kwargs: Its arguments. Arrays, which a `jax.ShapeDtypeStruct` can stand for, are
            traced. Other values are static.

    Returns:
        A tuple of records that prints as a table. They are in the program's order, but those that
        are sharded over an automatic mesh come last.
    """
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}. Pass a function, then its arguments.")
    leaves, structure = jax.tree.flatten((args, kwargs))
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)}

    # A new function, so that JAX lowers it anew and never runs what it lowers here.
    def explained(arrays: Mapping[int, jax.Array]) -> list[jax.Array]:
        traced = (arrays.get(i, leaf) for i, leaf in enumerate(leaves))
        args, kwargs = jax.tree.unflatten(structure, traced)
        outputs = fn(*args, **kwargs), args, kwargs  # NNX updates its arguments in place.
        return [x for x in jax.tree.leaves(outputs) if isinstance(x, jax.Array)]

    # It also needs a new name: after a hit in the persistent cache, XLA would not partition it.
    explained.__name__ += f"_{uuid.uuid4().hex}"
    device = devices.current_device()
    records = _lower_and_read(jax.jit(explained).trace(arrays))
    title = f"{len(records)} product{'' if len(records) == 1 else 's'} on {device}"
    if device.query_workspaces is None:
        title += " (JAX has no GPU here)"
    if why := device.why_no_kernels():
        title += f". XLA stands in for this library's own kernels: {why}"
    return tabulate(title, records, _cells)


def _lower_and_read(traced: jax.stages.Traced) -> list[Record]:
    reported: list[Record] = []

    def report(record: Record, results: list[jax.Array]) -> list[jax.Array]:
        reported.append(record)
        return attach(record, results)

    token = reporter.set(report)
    try:
        lowered = traced.lower(lowering_platforms=("cuda",))
    finally:
        reporter.reset(token)

    # JAX lowers equal products once, so only the program tells how many there are.
    module: Any = lowered.compiler_ir()
    functions = {op.name.value: op for op in module.body if op.operation.name == "func.func"}
    operations = list(_walk(functions["main"], functions, ""))
    with module.context:
        records = [record for op, scope in operations if (record := _record_of(op, scope))]
    # On an automatic mesh, products are planned when XLA's partitioner calls back.
    reported.clear()
    if any(OPERATION_ATTRIBUTE in _attributes(op) for op, _ in operations):
        devices.register_cpu_targets()
        lowered.compile()
    return records + reported


def _walk(parent: Any, functions: Mapping[str, Any], outer: str) -> Iterator[tuple[Any, str]]:
    """Yields each operation with its scope, following calls."""
    for op in (op for region in parent.regions for block in region for op in block):
        name = re.match(r'loc\((?:callsite\()?"([^"]*)"\(', str(op.location))
        scope = f"{outer}/{name[1]}" if name else outer
        yield op, scope
        kind = op.operation.name
        inner = functions[op.attributes[_CALLEES[kind]].value] if kind in _CALLEES else op
        starts_afresh = kind in (*_CALLEES, "sdy.manual_computation")
        yield from _walk(inner, functions, scope if starts_afresh else outer)


def _attributes(op: Any) -> dict[str, str]:
    name = "mhlo.frontend_attributes"
    return {x.name: x.attr.value for x in op.attributes[name]} if name in op.attributes else {}


def _record_of(op: Any, scope: str) -> Record | None:
    """The record that lowering attached, or else that of a product which `convert` left alone."""
    if text := _attributes(op).get(ATTRIBUTE):
        record = read(text)
        reason = "; ".join(filter(None, [*reasons.notes_in(scope), record.reason]))
        return dataclasses.replace(record, reason=reason, scope=_shorten(scope))
    # Where XLA runs one of our own products, its dot lies in our scope and has a record already.
    is_ours = _OWN_NAMES.search(reasons.within_left_alone(scope))
    left = None if is_ours else reasons.describe(op, scope)
    return left and dataclasses.replace(left, scope=_shorten(scope.rpartition("/")[0]))


def _shorten(scope: str) -> str:
    """Removes this library's own names from both ends of a name stack."""
    scope = _OWN_NAMES.sub(r"\1", reasons.without_scopes(scope))
    return re.sub(r"^/jit\(explained_\w+\)", "", scope).strip("/")


def _cells(record: Record) -> dict[str, object]:
    cells = dataclasses.asdict(record)
    cells["dtypes"] = "{} x {} -> {}".format(*record.dtypes).replace("float8_", "")
    cells["reason"] = cells.pop("reason")  # Last, as it is the longest.
    return {name: " ".join(x) if isinstance(x, tuple) else x for name, x in cells.items()}
