"""`CrossEntropy`: the call that computes what follows an output head, without its logits."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_ltgemm._api.cross_entropy import head_loss, is_a_class, mean_logit
from jax_ltgemm._api.run import SCOPE
from jax_ltgemm._convert import values
from jax_ltgemm._convert.equations import bind
from jax_ltgemm._convert.graph import Node, Value
from jax_ltgemm._convert.loss.forms import Form, Labels, Logits, Term
from jax_ltgemm._convert.loss.reader import Reader
from jax_ltgemm._convert.products import Multiply, as_matrix
from jax_ltgemm._core.dtypes import F16, F32, I32, at_least_f32
from jax_ltgemm._core.precision import under_recipe
from jax_ltgemm._head import products
from jax_ltgemm._head.head import Head
from jax_ltgemm._sharding import meshes

_MASKING = 1000  # A bias this far below the largest one masks its class.


@dataclasses.dataclass(frozen=True, eq=False)
class CrossEntropy:
    """A program has few heads, so this call keeps the graph's values, and shares no trace.

    Attributes:
        is_a_table: The weight has a row for each class in memory. The call then transposes it
            last, which tells the lowering to read it in place.
        forms: The values that the fused head gives. They all have these logits, and these labels or
            none.
        inputs: The name of each value that the call is passed.
        results: What it returns. It repeats the program's own nodes from the two above to these.
    """

    product: Multiply
    is_a_table: bool
    reader: Reader
    logits: Logits
    labels: Labels | None
    forms: Mapping[Value, Form]
    inputs: Mapping[Value, str]
    results: Sequence[Value]

    def __call__(self, x: jax.Array, w: Any, **others: jax.Array) -> list[jax.Array]:
        known = {value: others[name] for value, name in self.inputs.items()}

        def evaluate(value: Value) -> jax.Array:
            value = self.reader.inputs.outside(value)
            if value not in known:
                known.update(_step(self.reader, value, evaluate))
            return known[value]

        w = values.as_array(w, self.product.w_type, "a head with its loss")
        given = [evaluate(value) for value in inputs_of(self.forms.values())]
        types = [value.aval for value in self.forms]
        mesh = meshes.explicit_mesh([*types, *map(jax.typeof, (x, w, *given))])
        fused = meshes.with_automatic_axes(self._forms, mesh, [x.sharding.spec for x in types])
        with jax.named_scope(SCOPE):
            found = fused(x, w, given)
        known |= zip(self.forms, map(values.typed_as, types, found), strict=True)
        return list(map(evaluate, self.results))

    def _forms(self, x: jax.Array, w: jax.Array, given: list[jax.Array]) -> list[jax.Array]:
        arrays = dict(zip(inputs_of(self.forms.values()), given, strict=True))
        x, w, bias = self._operands(x, w, arrays)
        labels = jnp.full(x.shape[:-1], -1)
        if self.labels:
            value, shape = self.labels.array
            labels = jnp.broadcast_to(arrays[value][..., -1], shape[:-1]).reshape(labels.shape)
        mask = arrays[self.logits.mask].reshape(labels.shape) if self.logits.mask else None
        mode = self.labels.mode if self.labels else None
        # One array of 16-bit slopes is less than the original keeps, so there are no chunks.
        precision = under_recipe(self.product.options().precision)
        head = Head(soft_cap=self.logits.cap, chunk_size=math.inf, precision=precision)
        needs_logsumexp = not all(form.is_a_multiple_of_the_loss for form in self.forms.values())
        tokens = _Tokens(head, x, w, bias, labels, mode, mask, needs_logsumexp)
        return [_finished(tokens.of(y), y, arrays, x.aval) for x, y in self.forms.items()]

    def _operands(
        self, x: jax.Array, w: jax.Array, arrays: Mapping[Value, jax.Array]
    ) -> tuple[jax.Array, jax.Array, jax.Array | None]:
        """`x[..., K]`, `w[K, N]` and the bias of a head that has the logits' moves and scale."""
        x_axes, w_axes, logits = self.product.x_axes, self.product.w_axes, self.logits
        dtype = jnp.promote_types(x.dtype, w.dtype)
        wide, w = at_least_f32(dtype), as_matrix(w, w_axes.summed, w_axes.free)
        x = as_matrix(x, *((axis,) for axis in x_axes.free), x_axes.summed)

        scale, bias = 1.0, None
        for name, operand in (*logits.steps, ("mul", logits.cap or 1.0)):
            array: Any = (
                arrays[operand].astype(wide).squeeze() if isinstance(operand, Value) else operand
            )
            if name == "add":
                bias = jnp.broadcast_to(array, w.shape[1:]) + (0 if bias is None else bias)
            else:
                factor = array if name == "mul" else 1 / array
                scale, bias = scale * factor, None if bias is None else bias * factor
        if not (isinstance(scale, float) and math.isclose(scale, 1, rel_tol=1e-6)):
            x = (x.astype(wide) * scale).astype(F32 if dtype == F16 else dtype)

        axis = -1 if self.product.side else -x.ndim
        for move in logits.moves:
            x, axis, classes = _moved(move, x, axis)
            w, bias = w[:, classes], None if bias is None else bias[classes]
        return x, w.T.T if self.is_a_table else w, bias


def inputs_of(forms: Iterable[Form]) -> list[Value]:
    """What the fused head takes besides `x` and `w`."""
    found = list[Any]()
    for form in forms:
        found += [operand for _, operand in form.logits.steps]
        found += [form.logits.mask, form.labels and form.labels.array.value, *form.weights]
    return list(dict.fromkeys(x for x in found if isinstance(x, Value)))


def _step(reader: Reader, value: Value, evaluate: Callable[[Value], Any]) -> Iterable[Any]:
    """Computes the value from those just before it, and gives it with its node's other results."""
    node = value.producer
    if not node:
        return [(value, value.written)]
    if reader.needs_logits(value):  # Nothing reads this result of a call.
        return [(value, jnp.zeros(value.aval.shape, value.aval.dtype))]
    if reader.inputs.is_transparent(node):
        return [(value, evaluate(value.sources[0]))]
    return zip(node.results, bind(node.eqn, list(map(evaluate, node.operands))), strict=True)


def _moved(move: Node, x: jax.Array, axis: int) -> tuple[jax.Array, int, slice]:
    """Moves `x[..., K]` as the node moves logits whose classes lie along this axis.

    It also gives the classes' new axis, and which of them remain.
    """
    shape, params = list(move.operands[0].aval.shape), move.eqn.params
    x = x.reshape([*shape[:axis], *shape[axis:][1:], x.shape[-1]])
    if move.name == "transpose":
        order, place = params["permutation"], len(shape) + axis
        tokens = [i - (i > place) for i in order if i != place]
        return x.transpose([*tokens, len(tokens)]), order.index(place) - len(shape), slice(None)
    strides = params["strides"] or [1] * len(shape)
    slices = list(map(slice, params["start_indices"], params["limit_indices"], strides))
    classes = slices.pop(axis)
    return x[tuple(slices)], axis, classes


def _finished(
    array: jax.Array, form: Form, arrays: Mapping[Value, jax.Array], aval: Any
) -> jax.Array:
    """Applies the form's weights and sums to each token's terms."""
    for weights in (arrays[x].reshape(array.shape) for x in form.weights):
        is_a_mask = weights.dtype == bool
        array = jnp.where(weights, array, 0) if is_a_mask else array * weights.astype(array.dtype)
    array = array.reshape(form.summed[0]).sum(form.summed[1]) if form.summed else array
    return array.reshape(aval.shape).astype(aval.dtype)


class _Tokens:
    """Each token's terms. The fused head gives `logsumexp - picked`, with all its digits.

    It gives `logsumexp` for a token with no label. We also ask for that where a form needs it and a
    bias masks the label, as padding may be masked: adding `picked` back would leave no digits.
    """

    def __init__(
        self,
        head: Head,
        x: jax.Array,
        w: jax.Array,
        bias: jax.Array | None,
        labels: jax.Array,
        mode: lax.GatherScatterMode | None,
        mask: jax.Array | None,
        needs_logsumexp: bool,
    ) -> None:
        self.head, self.w, self.bias, self.mode, self.mask = head, w, bias, mode, mask
        self.x = x if mask is None else jnp.where(mask[..., None], x, 0)
        if jnp.issubdtype(labels.dtype, jnp.floating):  # As one-hot labels may be.
            labels = jnp.where(labels == jnp.round(labels), labels, -1).astype(I32)
        self.has_label = is_a_class(labels, w.shape[1])
        last = jnp.where(labels < 0, 0, w.shape[1] - 1).astype(I32)
        self.nearest = jnp.where(self.has_label, labels.astype(I32), last)
        self.has_label |= mode == lax.GatherScatterMode.CLIP
        self.is_subtracted = self.has_label  # Whether `self.loss` has `- picked` in it.
        self.avoids_masked_labels = needs_logsumexp and bias is not None
        if self.avoids_masked_labels:
            assert bias is not None
            self.is_subtracted &= bias[self.nearest] >= bias.max() - _MASKING
        loss = head_loss(head, self.x, w, bias, jnp.where(self.is_subtracted, self.nearest, -1))
        self.loss = self._masked(loss, math.log(w.shape[1]))

    def of(self, form: Form) -> jax.Array:
        total, picked, both = map(
            form.of, (Term.LOGSUMEXP, Term.PICKED_LOGIT, Term.PICKED_LOGSUMEXP)
        )
        value = (total + both) * self.loss
        if self.avoids_masked_labels and picked:
            value += jnp.where(self.is_subtracted, 0, picked * self._picked)
        if not form.is_a_multiple_of_the_loss:
            value += jnp.where(self.is_subtracted, (total + both + picked) * self._picked, 0)
        unlabelled = total * self.loss + form.of(Term.NO_LABEL)
        if self.mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS:
            # Such a gather reads the nearest class, but its transpose drops the cotangent.
            unlabelled += lax.stop_gradient(both * self.loss + picked * self._picked)
        value = jnp.where(self.has_label, value, unlabelled)
        if share := form.of(Term.SUM):
            operands = {"x": self.x, "w": self.w} | (
                {} if self.bias is None else {"bias": self.bias}
            )
            value += share * self.w.shape[1] * self._masked(mean_logit(operands), 0)
        return value

    @functools.cached_property
    def _picked(self) -> jax.Array:
        logit = products.inner(self.x, self.w.T[self.nearest])
        logit += 0 if self.bias is None else self.bias[self.nearest]
        return self._masked(self.head.capped(logit), 0)

    def _masked(self, value: jax.Array, of_zeros: float) -> jax.Array:
        return value if self.mask is None else jnp.where(self.mask, value, of_zeros)
