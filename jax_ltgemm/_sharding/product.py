"""The product as an `Operation`: how it is cut over a mesh, and what each device computes."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import max_dim

from jax_ltgemm._core import reference
from jax_ltgemm._core.axes import BLOCK, Labelled, Size, Sizes, extent
from jax_ltgemm._core.dtypes import I32
from jax_ltgemm._core.problem import Evaluate, Operands, Problem, contracted, select, sizes_of
from jax_ltgemm._sharding.partition import Cuts, across, largest


@dataclasses.dataclass(frozen=True)
class Product:
    """`multiply` is applied to each device's shards. It goes by `problem.operand_axes`."""

    multiply: Evaluate = dataclasses.field(repr=False)
    problem: Problem

    @property
    def operand_axes(self) -> list[str]:
        return [axes for _, axes in self.problem.operand_axes]

    @property
    def result_axes(self) -> list[str]:
        return [axes for axes, _ in self.problem.results.values()]

    def whole(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        return reference.evaluate(self.problem, self.problem.label(arrays))

    def choose_cuts(
        self, given: Sequence[Cuts], wanted: Cuts, sizes: Sizes, mesh_shape: Mapping[str, int]
    ) -> Cuts:
        named = dict(zip(dict(self.problem.operand_axes), given, strict=True))
        return _choose_cuts(named["a"], named["b"], wanted, sizes, mesh_shape)

    def on_shards(self, cuts: Cuts, *arrays: jax.Array) -> Sequence[jax.Array]:
        return _evaluate(self.multiply, self.problem, self.problem.label(arrays), cuts)


def _choose_cuts(a: Cuts, b: Cuts, out: Cuts, sizes: Sizes, mesh_shape: Mapping[str, int]) -> Cuts:
    """Picks cuts that move little, from those that `a`, `b` and `out` come with.

    As in XLA's own dot, a contracted axis stays split where both operands are, and otherwise the
    result decides. An axis that does not divide is not cut, or its padding would be summed.
    """
    depth = [label for label in a if label.islower() and label not in out]
    agreed = {label: tuple(name for name in a[label] if name in b[label]) for label in depth}

    def volume(array: Cuts) -> Size:
        return extent(array.keys() & sizes.keys(), sizes)

    # Where an operand has a cut that the result lacks, one of them must be gathered.
    larger = (x for x in (a, b) if max_dim(volume(x), volume(out)) == volume(x))
    own = ({label: x[label] for label in x if label not in depth} for x in larger)
    cuts: dict[str, tuple[str, ...]] = {}
    for wishes in (agreed, out, *own):
        for label, names in wishes.items():
            free = tuple(itertools.takewhile(lambda x: x not in sum(cuts.values(), ()), names))
            count = math.prod(mesh_shape[name] for name in free)
            if free and label not in cuts and label.islower() and sizes[label] % count == 0:
                cuts[label] = free
                if sizes[label] // count % BLOCK == 0:
                    cuts[label.upper()] = free
    return cuts


def _evaluate(
    multiply: Evaluate, problem: Problem, operands: Operands, cuts: Cuts
) -> Sequence[jax.Array]:
    """One device's results, from its shards of the operands."""
    sizes = sizes_of(operands)
    operands = {name: _own_blocks(operand, cuts, sizes) for name, operand in operands.items()}

    if summed := across(contracted(operands, problem.out_axes), cuts):
        results = _sum_then_finish(multiply, problem, operands, summed)
    else:
        results = list(multiply(problem, operands))
    if problem.amax_axes is not None:
        within = "".join(label for label in problem.out_axes if label not in problem.amax_axes)
        results[1] = largest(lax.stop_gradient(results[1]), across(within, cuts))
    return results


def _own_blocks(scale: Labelled, cuts: Cuts, sizes: Sizes) -> Labelled:
    """Where shards split blocks, a device has all their scales and picks one for each element."""
    array, axes = scale.array, scale.axes
    for axis, blocks in enumerate(scale.axes):
        label = blocks.lower()
        if label in cuts and blocks not in cuts:
            start = lax.axis_index(cuts[label]) * sizes[label]
            array = jnp.take(array, (start + jnp.arange(sizes[label])) // BLOCK, axis, mode="clip")
            axes = axes.replace(blocks, label)
    return Labelled(array, axes)


def _sum_then_finish(
    multiply: Evaluate, problem: Problem, operands: Operands, names: tuple[str, ...]
) -> list[jax.Array]:
    factors = select(operands, "a", "b", "a_gelu", "a_scale", "b_scale")
    if problem.is_gradient:
        dtype = problem.out_dtype  # As with `jnp.dot`. Wider sums would double the traffic.
    elif problem.arithmetic.compute == "32I" and len(factors) == 2:
        dtype = I32
    else:
        dtype = problem.epilogue_dtype
    remark = "k is sharded, so any epilogue follows the sum over devices"
    bare = dataclasses.replace(problem.bare(factors, dtype), alpha=1.0, remark=remark)
    product = Labelled(lax.psum(multiply(bare, factors)[0], names), bare.out_axes)
    if problem.is_gradient and "c" in operands:
        # That is another such sum. XLA makes one all-reduce of both if they are added as they are.
        problem = dataclasses.replace(problem, epilogue_dtype=dtype)
    rest = {name: operand for name, operand in operands.items() if name not in factors}
    return reference.finish(problem, product, rest)
