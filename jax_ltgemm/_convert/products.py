"""`Multiply`: the call that runs one product of a traced program in this library."""

import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._api.dot_general import select_axes
from jax_ltgemm._api.options import Options, check_options
from jax_ltgemm._api.product import Product, make_product
from jax_ltgemm._api.run import run
from jax_ltgemm._convert import reasons, stacks, values
from jax_ltgemm._convert.equations import Axes, Equation, axes_of, precision_of, size_of
from jax_ltgemm._convert.layout import Factor, NoLayout, in_source_order, join, size
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.activations import Activation
from jax_ltgemm._core.axes import Labelled, unused_labels
from jax_ltgemm._core.dtypes import at_least_f32
from jax_ltgemm._fp8.recipe import Recipe


@dataclasses.dataclass(frozen=True)
class Multiply:
    """Computes `activation(x @ w + bias + c)`, with the axes and the type of an equation's result.

    Attributes:
        side: 0 if the weight is the equation's left operand, and otherwise 1.
        moves: The transposes and reshapes that follow, each with its permutation or shape.
        gate: The activation in `x = gate(x_gate) * x_up`, if the quantiser is to compute that.
    """

    side: int
    x_axes: Axes
    w_axes: Axes
    w_type: Any
    out_type: Any
    precision: Any
    out_sharding: Any
    recipe: Recipe | None = None
    activation: Activation | None = None
    moves: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    gate: Activation | None = None

    @staticmethod
    def of(eqn: Equation, side: int) -> "Multiply":
        axes = axes_of(eqn, 1 - side), axes_of(eqn, side)
        types = eqn.invars[side].aval, eqn.outvars[0].aval
        return Multiply(side, *axes, *types, precision_of(eqn), eqn.params["out_sharding"])

    @property
    def columns(self) -> tuple[int, ...]:
        """The result's axes that are the weight's outputs."""
        return tuple(self._weight_last()[self.out_type.ndim - len(self.w_axes.free) :])

    def __call__(self, x: jax.Array, w: jax.Array | View, **others: jax.Array) -> jax.Array:
        """The others are optional.

        `sizes` are the groups'. `bias` has an element for each column, and `c` one for each element
        of the result, in any shape. Neither goes with batch axes, nor `c` with a frozen weight.
        `x_up` and `x_gate` go with `gate`, and have the elements of `x` in any shape.
        """
        if not isinstance(w, View):
            return self.finish(run(self.product(x, w, **others))[0])
        try:
            return self._moved(values.compute_as(self.out_type, self._with_view, x, w, others))
        except NoLayout:
            array = values.as_array(w, self.w_type, "a product that cuts its groups")
        with reasons.noted(reasons.Reason.CUT_GROUPS if self.recipe else None):
            return dataclasses.replace(self, recipe=None)(x, array, **others)

    def in_xla(self, x: jax.Array, w: jax.Array) -> jax.Array:
        """The bare product as the program had it."""
        pairs = (x, self.x_axes), (w, self.w_axes)
        (lhs, left), (rhs, right) = pairs if self.side else pairs[::-1]
        with reasons.left_alone(reasons.Reason.AS_FAST, weight_is_lhs=not self.side):
            return lax.dot_general(
                lhs,
                rhs,
                ((left.summed, right.summed), (left.batch, right.batch)),
                self.precision,
                self.out_type.dtype,
                out_sharding=self.out_sharding,
            )

    def as_rows(self, out: jax.Array) -> jax.Array:
        """A result before any moves, as a matrix that `finish` takes."""
        return out.transpose(self._weight_last()).reshape(-1, size_of(out.shape, self.columns))

    def options(self) -> Options:
        return check_options(self.activation, self.recipe, self.out_type.dtype, self.precision)

    def finish(self, out: jax.Array) -> jax.Array:
        """Turns a result of `product` into that of the call."""
        return self._moved(values.typed_as(self.out_type, self._as_result(out)))

    def product(self, x: jax.Array, w: jax.Array, **others: jax.Array) -> Product:
        """What the call runs if the weight is not frozen."""
        # Unlike `jnp.matmul`, an equation keeps the precision of a weakly typed operand.
        x, w = (lax.convert_element_type(each, each.dtype) for each in (x, w))
        x_axes, w_axes, order = self.x_axes, self.w_axes, self._weight_last()
        sharding = select_axes(self.out_sharding, order)
        options = dataclasses.replace(self.options(), out_sharding=sharding)
        is_batch = self.recipe and size_of(w.shape, w_axes.batch) != 1
        if w_axes.groups or (is_batch and not stacks.may_be_sharded(x, w)):
            w, labels = _as_stack(w, w_axes)
            rows = as_matrix(x, x_axes.batch + x_axes.free, x_axes.summed)
            sizes = others.get("sizes", jnp.full(len(w), size_of(x.shape, x_axes.free)))
            return stacks.group_product(rows, w, sizes, options, labels)

        unused = unused_labels()
        counts = map(len, (x_axes.batch, x_axes.free, x_axes.summed, w_axes.free))
        batch, m, k, n = ("".join(itertools.islice(unused, count)) for count in counts)
        operands = {
            "a": _labelled(x, x_axes, batch + k + m),
            "b": _labelled(w, w_axes, batch + k + n),
        }
        if "bias" in others:
            operands["bias"] = Labelled(
                others["bias"].reshape([w.shape[i] for i in w_axes.free]), n
            )
        if "c" in others:
            c = others["c"].reshape(self.out_type.shape).transpose(order)
            operands["c"] = Labelled(c, batch + m + n)
        product = make_product(operands, batch + m + n, options)
        if not self.gate:
            return product
        # `x` only carries the derivative. See `_fp8/gated.py`.
        up, gate = (lax.stop_gradient(others[name]).reshape(x.shape) for name in ("x_up", "x_gate"))
        product = product.with_operands_like("a", a_up=up, a_gate=gate)
        return product.with_problem(hidden_activation=self.gate)

    def _with_view(self, x: jax.Array, view: View, others: dict[str, jax.Array]) -> jax.Array:
        """Raises `NoLayout` if the product's axes do not run along the stored matrices."""
        x_axes, w_axes, factors = self.x_axes, self.w_axes, view.layout.axes()
        batch, summed, free, groups = (join(factors[axis] for axis in axes) for axes in w_axes)
        stored, rank = in_source_order(join(factors)), view.weight.ndim - 2
        stack = [f for f in stored if f.axis < rank]
        first, second = ([f for f in stored if f.axis == axis] for axis in (rank, rank + 1))
        is_transposed = not (set(first) <= set(summed) and set(second) <= set(free))
        k, n = (second, first) if is_transposed else (first, second)
        if not (set(k) <= set(summed) and set(n) <= set(free)):
            raise NoLayout
        if w_axes.groups and list(groups) != stack:
            raise NoLayout

        # Factors serve as the labels of axes, and so do the positions of the input's free axes.
        rows, row_shape = x_axes.free, [x.shape[axis] for axis in x_axes.free]
        x = x.transpose(x_axes.batch + rows + x_axes.summed)
        x = x.reshape([*_lengths(batch), *row_shape, *_lengths(summed)])
        leading = [] if w_axes.groups else stack
        missing = [f for f in leading if f in free]  # Matrices that all take the same rows.
        x = _arrange(
            lax.broadcast(x, _lengths(missing)),
            [*missing, *batch, *rows, *summed],
            [*leading, *rows, *k],
        )
        x = x.reshape([size(leading), *row_shape, size(k)])

        options, bias = self.options(), others.get("bias")
        bias = None if bias is None else bias.reshape(_lengths(free))
        to_sum = [i for i, f in enumerate(stack) if f in summed]
        # The epilogue must wait if several matrices make up K, or share the bias between them.
        waits = bool(to_sum or (leading and bias is not None))
        if waits:
            wide = at_least_f32(options.out_dtype)
            options = dataclasses.replace(options, activation=None, out_dtype=wide)
        fused = None if waits or bias is None else _arrange(bias, free, n).ravel()
        out = stacks.multiply(x, view, others.get("sizes"), fused, is_transposed, options)
        out = out.reshape([*_lengths(leading), *row_shape, *_lengths(n)])
        kept = [f for f in leading if f not in summed]
        out = _arrange(
            out.sum(to_sum) if to_sum else out, [*kept, *rows, *n], [*batch, *rows, *free]
        )
        if waits:
            out = out if bias is None else out + lax.broadcast_to_rank(bias.astype(wide), out.ndim)
            out = (self.activation(out) if self.activation else out).astype(self.out_type.dtype)
        return self._as_result(out)

    def _moved(self, out: jax.Array) -> jax.Array:
        for name, argument in self.moves:
            out = getattr(out, name)(argument)
        return out

    def _weight_last(self) -> list[int]:
        """The result's axes, in the order that they would have with the weight on the right."""
        axes, start = list(range(self.out_type.ndim)), len(self.w_axes.batch)
        end = start + len(self.w_axes.free)
        return axes if self.side else axes[:start] + axes[end:] + axes[start:end]

    def _as_result(self, out: jax.Array) -> jax.Array:
        """Shapes a result whose elements are in the order of `_weight_last`."""
        axes, shape = self._weight_last(), self.out_type.shape
        return _arrange(out.reshape([shape[axis] for axis in axes]), axes, range(len(axes)))


def _labelled(x: jax.Array, axes: Axes, labels: str) -> Labelled:
    """`labels` are those of the batch axes, the contracted ones and the free ones."""
    by_axis = dict(zip(axes.batch + axes.summed + axes.free, labels, strict=True))
    return Labelled(x, "".join(by_axis[axis] for axis in range(x.ndim)))


def _arrange(x: jax.Array, labels: Sequence[Hashable], wanted: Sequence[Hashable]) -> jax.Array:
    return lax.transpose(x, [labels.index(label) for label in wanted])


def _lengths(factors: Sequence[Factor]) -> list[int]:
    return [factor.length for factor in factors]


def as_matrix(x: jax.Array, *groups: Sequence[int]) -> jax.Array:
    """Makes one axis of each group of axes."""
    shape = [size_of(x.shape, group) for group in groups]
    return lax.transpose(x, [axis for group in groups for axis in group]).reshape(shape)


def _as_stack(w: jax.Array, axes: Axes) -> tuple[jax.Array, str]:
    """`[G, K, N]`, or `[G, N, K]` if K is already last, and its labels."""
    if w.ndim - 1 in axes.summed:
        return as_matrix(w, axes.batch + axes.groups, axes.free, axes.summed), "enk"
    return as_matrix(w, axes.batch + axes.groups, axes.summed, axes.free), "ekn"
