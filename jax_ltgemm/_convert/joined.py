"""`Joined`: the call that runs products of few rows, and what surrounds them, as one launch."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ltgemm._api.joint import can_join, make_joint, run_joint
from jax_ltgemm._convert import stacks, values
from jax_ltgemm._convert.equations import size_of
from jax_ltgemm._convert.layout import NoLayout
from jax_ltgemm._convert.located import Located, index_in_stack
from jax_ltgemm._convert.products import Multiply, as_matrix
from jax_ltgemm._convert.view import View
from jax_ltgemm._core.activations import Activation, gated
from jax_ltgemm._core.dtypes import F32
from jax_ltgemm._core.joint import Joint, Norm, Vector
from jax_ltgemm._quantize.frozen import Weight

Inputs = Mapping[str, Any]


class Part(NamedTuple):
    """One of the products.

    Attributes:
        dtype: The type that the program gave the bare product.
        is_replaced: It runs in this library even where it cannot be joined.
    """

    multiply: Multiply
    dtype: Any
    is_replaced: bool

    def apart(self, x: jax.Array, w: Any, **addends: jax.Array) -> jax.Array:
        """Its result before any moves, as a matrix."""
        call = dataclasses.replace(self.multiply, moves=())
        if self.is_replaced and not (isinstance(w, View) and "c" in addends):
            return call.as_rows(call(x, w, **addends))
        out_type, activation = call.out_type, call.activation
        bare = dataclasses.replace(
            call, activation=None, out_type=out_type.update(dtype=self.dtype)
        )
        z = call.as_rows(bare(x, w) if self.is_replaced else bare.in_xla(x, w))
        for addend in addends.values():
            z = z.astype(F32) + addend.reshape(-1, z.shape[1]).astype(F32)
        return (activation(z.astype(F32)) if activation else z).astype(out_type.dtype)


@dataclasses.dataclass(frozen=True)
class Joined:
    """Takes `x`, and `w0`, `bias0`, `c0` and so on for each part. Gives each part's result.

    With a norm it also takes `before_norm` and any `gain`, which make `x`.

    Attributes:
        gate: The activation and the result's shape, if the second part gates the first.
        norm: Epsilon, and the gain's offset.
        types: The type of each bias and of the gain, as those may be frozen.
    """

    parts: tuple[Part, ...]
    gate: tuple[Activation, tuple[Any, ...]] | None
    norm: tuple[float, float] | None
    types: tuple[tuple[str, Any], ...]

    def __call__(self, **inputs: Any) -> list[jax.Array]:
        arrays = {name: values.without_location(x) for name, x in inputs.items()}
        arrays |= {
            x: values.as_array(inputs[x], aval, "a bias or a gain") for x, aval in self.types
        }
        own = {name: x for name, x in arrays.items() if name not in ("before_norm", "gain")}
        try:
            joint = self._joint(inputs, arrays)
        except NoLayout:
            results = self._apart(own)
        else:
            results = run_joint(joint, self._apart, own)
        results = [
            part.multiply.finish(out) for part, out in zip(self.parts, results, strict=False)
        ]
        return [results[0].reshape(self.gate[1])] if self.gate else results

    def _apart(self, arrays: Inputs) -> list[jax.Array]:
        def run(which: int, part: Part) -> jax.Array:
            names = (name for name in ("w", "c", "bias") if f"{name}{which}" in arrays)
            return part.apart(arrays["x"], **{name: arrays[f"{name}{which}"] for name in names})

        results = [run(*pair) for pair in enumerate(self.parts)]
        return [gated(self.gate[0], results[0], results[1])] if self.gate else results

    def _joint(self, inputs: Inputs, arrays: Inputs) -> Joint:
        """Raises `NoLayout` if a kernel could not read the operands where they lie."""
        first = self.parts[0].multiply
        as_rows = functools.partial(_as_rows, first, arrays["x"].shape)
        found = [_find_matrix(x.multiply, inputs[f"w{i}"]) for i, x in enumerate(self.parts)]
        options = first.options()
        options = dataclasses.replace(options, activation=self.gate[0]) if self.gate else options
        if not can_join(arrays["x"], [stack for stack, _, _ in found], options):
            raise NoLayout

        def vector(name: str) -> Vector | None:
            return _find_vector(inputs[name], arrays[name]) if name in inputs else None

        x = as_rows(arrays["x"])
        joint = make_joint(x, [each[:2] for each in found], options, is_gated=bool(self.gate))
        members = (
            member._replace(place=found[i][2], bias=vector(f"bias{i}"))
            for i, member in enumerate(joint.members)
        )
        return dataclasses.replace(
            joint,
            members=tuple(members),
            norm=Norm(as_rows(arrays["before_norm"]), vector("gain"), *self.norm)
            if self.norm
            else None,
            residual=arrays["c0"].reshape(len(x), -1) if "c0" in arrays else None,
        )


def _as_rows(call: Multiply, shape: tuple[int, ...], x: jax.Array) -> jax.Array:
    return as_matrix(x.reshape(shape), call.x_axes.free, call.x_axes.summed)


def _find_matrix(call: Multiply, w: Any) -> tuple[Weight, str, jax.Array | None]:
    """The stack that the weight is a matrix of, the stack's labels, and the matrix's index."""
    if not isinstance(w, View | Located):
        raise NoLayout
    source = w.weight.shape if isinstance(w, View) else w.source.shape
    groups = call.w_axes.summed, call.w_axes.free
    try:
        labels, index = "ekn", index_in_stack(w.layout, source, groups[0] + groups[1])
    except NoLayout:
        groups = groups[::-1]
        labels, index = "enk", index_in_stack(w.layout, source, groups[0] + groups[1])
    shape = tuple(size_of(w.layout.shape, axes) for axes in groups)
    if isinstance(w, Located):
        return w.source.reshape(-1, *shape), labels, _as_scalar(index)
    if shape != source[-2:]:
        raise NoLayout
    return stacks.as_matrices(w.weight, labels == "enk"), "ekn", _as_scalar(index)


def _find_vector(given: Any, array: jax.Array) -> Vector:
    if isinstance(given, Located):
        try:
            index = index_in_stack(given.layout, given.source.shape, range(array.ndim))
            return Vector(given.source.reshape(-1, array.size), _as_scalar(index))
        except NoLayout:
            pass  # So short a copy costs little.
    return Vector(array.reshape(1, math.prod(array.shape)))


def _as_scalar(index: Any) -> jax.Array | None:
    return None if index is None else jnp.asarray(index, jnp.int32)
