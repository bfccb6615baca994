"""The weights to calibrate, and which of them are siblings: those that see the same inputs."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_ltgemm._convert import constructs
from jax_ltgemm._convert.graph import Node, Value
from jax_ltgemm._convert.layout import Layout, join, size
from jax_ltgemm._convert.matrices import Matrices, covers
from jax_ltgemm._convert.origins import Origins
from jax_ltgemm._convert.plan import Analysis
from jax_ltgemm._convert.sites import Site
from jax_ltgemm._quantize.tiled import Tiled

# What `jnp` does anew for each use of an input or an index: it casts, and wraps a negative index.
_REPEATED = {"convert_element_type", "reshape", "squeeze", "broadcast_in_dim", "transpose"}
_REPEATED_ON_SCALARS = {"lt", "add", "select_n"}


class Target(NamedTuple):
    """A weight, its products, and what rounding to nearest makes of it.

    Attributes:
        names: Its key paths in the arguments. A tied weight has several.
    """

    names: Sequence[str]
    array: Any
    matrices: Matrices
    uses: Sequence[Site]
    nearest: Tiled

    @property
    def name(self) -> str:
        return self.names[0]


def find_siblings(targets: Sequence[Target], origins: Origins) -> list[list[Target]]:
    """Groups the weights whose statistics are sure to be equal, such as those of q, k and v."""
    found = collections.defaultdict(list)
    for target in targets:
        matrices = target.matrices
        uses = tuple(_describe(use, matrices, origins) for use in target.uses)
        found[size(matrices.stack), size(matrices.k), uses].append(target)
    return list(found.values())


def check_siblings(siblings: Sequence[Target], sample: Analysis) -> None:
    """They were found with the example arguments, and a sample may take another path in Python."""
    uses = ([use for use in sample.sites if use.origin.name in x.names] for x in siblings)
    targets = [x._replace(uses=y) for x, y in zip(siblings, uses, strict=True)]
    remedy = "Pass example_args like that sample, with the same flags, Python numbers and Nones."
    for target in targets:
        if not all(map(target.matrices.is_contracted_by, target.uses)):
            raise ValueError(
                f"A sample of calibration contracts other axes of {target.name} than example_args "
                f"does. {remedy}"
            )
    first, *others = find_siblings(targets, sample.origins)
    if others:
        raise ValueError(
            f"{first[0].name} and {others[0][0].name} have the same inputs with example_args, but "
            f"not with a sample of calibration. {remedy}"
        )


def _describe(use: Site, matrices: Matrices, origins: Origins) -> Hashable:
    """Which inputs a product has, and which rows of which matrices they meet."""
    layout, axes = use.origin.layout, use.weight_axes
    if not layout:
        return use.nodes[0]
    if any(covers(x, y) for axis in axes.free for x in layout.axes()[axis] for y in matrices.stack):
        return use.nodes[0]

    def places(view: Layout, along: Sequence[int]) -> Hashable:
        steps = join(view.axes()[axis] for axis in along)
        return tuple(
            matrices.locate(view, steps, x).tobytes() for x in (matrices.stack, matrices.k)
        )

    cuts = []
    for index, whole, axis in _cuts(use.weights["w"]):
        if not (whole in origins and (view := origins[whole].layout)):
            return use.nodes[0]
        cuts.append((index, places(view, [axis])))
    return (
        tuple(map(_identity, use.arrays.values())),
        getattr(use.call, "x_axes", None),
        places(layout, axes.batch + axes.groups),
        places(layout, axes.summed),
        tuple(cuts),
    )


def _cuts(value: Value) -> Iterator[tuple[Hashable, Value, int]]:
    """Each index that selects this part of a weight at run time, and the value and axis cut."""
    while source := next(iter(value.upstream), None):
        node = value.producer
        if node and node.name == "dynamic_slice":
            for axis, index in enumerate(node.operands[1:]):
                if value.aval.shape[axis] != source.aval.shape[axis]:
                    yield _identity(index), source, axis
        elif not node and value.aval.ndim < source.aval.ndim:  # A scan's step
            yield "scan", source, 0
        elif not node and value.aval.shape != source.aval.shape:  # A shard
            yield value, source, 0
        value = source


def _identity(value: Value, steps: int = 6) -> Hashable:
    """Values with the same identity are equal. It does not look out of a loop or a branch."""
    node = value.producer
    if value.literal is not None:
        return repr(value.literal), value.aval
    if not steps:
        return value
    repeated = _REPEATED if value.aval.shape else _REPEATED | _REPEATED_ON_SCALARS
    if node and node.name in repeated:
        operands = tuple(_identity(x, steps - 1) for x in node.operands)
        return node.name, repr(node.eqn.params), operands
    if not node and value.users and (parent := value.users[0].parent) and _is_call(parent):
        return _identity(value.sources[0], steps) if value.sources else value
    return value


def _is_call(node: Node) -> bool:
    """Whether it runs its one body once, on its own operands."""
    return constructs.kind_of(node.eqn) in ("jit", "remat2", "inline")
