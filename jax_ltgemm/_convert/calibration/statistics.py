"""`Tally`, which adds up `x.T @ x` for some of a weight's matrices while a program runs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._convert.layout import Factor, Layout, join, merge, size
from jax_ltgemm._convert.matrices import Matrices, covers
from jax_ltgemm._convert.products import Multiply, as_matrix
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._core.dtypes import F32, I32, SIXTEEN_BIT
from jax_ltgemm._quantize.gptq import Statistics
from jax_ltgemm._sharding import meshes


@dataclasses.dataclass(eq=False)
class Tally:
    """The statistics of a run of matrices. They are `Ref`s, so no construct has to return them.

    Attributes:
        first: The index of the run's first matrix, with the stack's axes counted as one.
    """

    matrices: Matrices
    first: jax.Array
    sums: Any
    rows: Any

    @staticmethod
    def starting_at(matrices: Matrices, first: jax.Array, so_far: Statistics) -> "Tally":
        return Tally(matrices, first, *map(jax.new_ref, so_far))

    def on_each_device(self, first: jax.Array, axes: tuple[str, ...]) -> "Tally":
        """An empty one for the body of a `shard_map`, which cannot close over a `Ref`."""
        zeros = Statistics.zeros(*self.sums.shape[:2])
        return Tally.starting_at(self.matrices, first, lax.pcast(zeros, axes, to="varying"))

    def include(self, found: Statistics) -> None:
        self.sums[...] += found.sums
        self.rows[...] += found.rows

    def close(self) -> Statistics:
        totals = Statistics(jax.freeze(self.sums), jax.freeze(self.rows))
        del self.first, self.sums, self.rows  # JAX's caches keep this object after the trace.
        return totals

    def add(self, product: Multiply, view: Layout, x: jax.Array, sizes: jax.Array | None) -> None:
        """Counts the input of a product with this view of the weight."""
        if not x.size:
            return
        matrices, x_axes = self.matrices, product.x_axes
        batch, summed, free, groups = (join(view.axes()[i] for i in y) for y in product.w_axes)
        x = as_matrix(replicated(x), x_axes.batch + x_axes.free, x_axes.summed)
        x = x if x.dtype in SIXTEEN_BIT else x.astype(F32)
        if merge(summed) != merge(matrices.k):  # It has part of K, or has it in another order.
            places = matrices.locate(view, summed, matrices.k)
            x = jnp.zeros((len(x), size(matrices.k)), x.dtype).at[:, places].set(x)

        count = size(batch + groups)
        sizes = jnp.full(count, len(x) // count) if sizes is None else replicated(sizes)
        ends = jnp.cumsum(sizes, dtype=I32)
        starts, ends = ends - sizes.astype(I32), jnp.minimum(ends, len(x))
        # If another product keeps these matrices apart, they are a stack that shares its rows here.
        sharing = [_within(y, f) for y in free for f in matrices.stack if covers(y, f)]
        slots = matrices.locate(view, [*batch, *groups, *sharing], matrices.stack) - self.first
        starts, ends = (jnp.repeat(y, size(sharing)) for y in (starts, ends))
        self._add_runs(x, slots, starts, ends, ceil_div(len(x), count))

    def _add_runs(
        self, x: jax.Array, slots: jax.Array, starts: jax.Array, ends: jax.Array, chunk: int
    ) -> None:
        """Adds `x[start:end]` to each slot that it has. A step of the loop takes `chunk` rows.

        The loop's length depends on the data, so a matrix of another run costs nothing, and an
        expert costs about as much as its own rows.
        """
        is_held = (slots >= 0) & (slots < len(self.rows))
        steps = jnp.where(is_held, -(-jnp.maximum(ends - starts, 0) // chunk), 0)
        totals = jnp.cumsum(steps)

        def add_chunk(step: jax.Array, _: None) -> None:
            run = jnp.sum(totals <= step)
            start = starts[run] + (step - totals[run] + steps[run]) * chunk
            inside = jnp.minimum(start, len(x) - chunk)
            places = inside + jnp.arange(chunk)[:, None]
            rows = lax.dynamic_slice_in_dim(x, inside, chunk)
            rows = jnp.where((places >= start) & (places < ends[run]), rows, 0)
            # TF32 is enough: it gives the float32 sums of inputs that are rounded to 11 bits.
            self.sums[slots[run]] += jnp.einsum(
                "ri,rj->ij", rows, rows, precision="default", preferred_element_type=F32
            )
            self.rows[slots[run]] += jnp.sum(rows.any(1), dtype=F32)  # Padding does not count.

        lax.fori_loop(0, totals[-1], add_chunk, None)


def _within(part: Factor, factor: Factor) -> Factor:
    """As much of a weight's factor as a part that covers it does."""
    steps = ceil_div(part.stride * part.length, factor.stride)
    return factor._replace(length=min(factor.length, steps))


def replicated(x: jax.Array) -> jax.Array:
    """The array, whole along any explicit mesh axes."""
    mesh = meshes.explicit_mesh([jax.typeof(x)])
    return jax.sharding.reshard(x, jax.NamedSharding(mesh, jax.P())) if mesh else x
