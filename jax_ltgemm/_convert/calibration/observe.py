"""Runs a function as `convert` would, with the inputs of some weights' products tallied.

Such a weight goes through the program as a `View`, like a frozen one. So wherever it meets a
product, in a loop or not, its layout says which of its matrices that product takes.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ltgemm._convert import values
from jax_ltgemm._convert.calibration.statistics import Tally, replicated
from jax_ltgemm._convert.emit import Emitter
from jax_ltgemm._convert.equations import Equation
from jax_ltgemm._convert.layout import Factor, Layout, NoLayout
from jax_ltgemm._convert.plan import Enter, analyse, make_plan
from jax_ltgemm._convert.policy import Policy
from jax_ltgemm._convert.products import Multiply
from jax_ltgemm._convert.sites import Site
from jax_ltgemm._convert.trace import Traced
from jax_ltgemm._convert.view import View, mesh_axes


def observe(traced: Traced, tallies: Mapping[str, Tally]) -> None:
    """Emits the call. `tallies` has one for each array to watch, by its name."""
    inputs, weights = list(traced.inputs), list(traced.weights)
    for index, (array, origin) in enumerate(zip(traced.inputs, traced.weights, strict=True)):
        if origin and origin.name in tallies:
            inputs[index] = _Watched(array, Layout.whole(array.shape), tallies[origin.name])
            weights[index] = origin._replace(is_frozen=True)
    analysis = analyse(traced.program, weights)

    def watch(site: Site) -> Site:
        if site.origin.name not in tallies:
            return site
        assert isinstance(site.call, Multiply)
        is_input = site.arrays["x"] not in analysis.origins
        return dataclasses.replace(site, call=_Observed(site.call, site.origin.name, is_input))

    analysis = analysis._replace(sites=list(map(watch, analysis.sites)))
    plan, _ = make_plan(analysis, Policy(None, lambda product: False, fuse=False))
    _Observer().run(traced.program, plan, *inputs)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Watched(View):
    """A view whose `weight` is the original array. It is never cut, as it would lose its place."""

    weight: Any
    layout: Layout
    tally: Tally = dataclasses.field(metadata={"static": True})

    def compact(self) -> View:
        raise NoLayout

    def with_note(self, array: jax.Array, dtype: np.dtype, reason: str) -> jax.Array:
        return array

    def _selected(self, dtype: np.dtype, gathered: Mapping[Factor, jax.Array]) -> jax.Array:
        part = self.weight
        for axis in range(part.ndim):
            start, offsets = selection = self.selection(axis, gathered)
            if not isinstance(offsets, range):
                part = jnp.take(part, selection.indices(), axis, mode="clip")
            elif len(offsets) < part.shape[axis]:
                part = lax.dynamic_slice_in_dim(part, start, len(offsets), axis)
        return part.astype(dtype)


@dataclasses.dataclass(frozen=True)
class _Observed:
    """A site's call, which tallies `x` first, unless that is another weight."""

    product: Multiply
    name: str
    is_input: bool

    def __call__(self, x: jax.Array, w: Any, **others: jax.Array) -> jax.Array:
        if self.is_input and not isinstance(w, _Watched):
            raise ValueError(
                f"Calibration cannot follow {self.name} to its product, because it passes through "
                "a call that convert cannot rebuild, such as a jit with layouts or out_shardings. "
                "Calibrate a function without that call, or leave the weight out with `where`."
            )
        if self.is_input:
            with jax.numpy_dtype_promotion("standard"):  # Indices come in any integer type.
                w.tally.add(self.product, w.layout, x, others.get("sizes"))
        return self.product(x, values.as_array(w, self.product.w_type, "calibration"), **others)


class _Observer(Emitter):
    # Nothing is differentiated, so these mean no more than their programs.
    _remat2 = _custom_jvp_call = _custom_vjp_call = Emitter._inline

    def _shard_map(self, eqn: Equation, step: Enter, operands: list[Any]) -> Sequence[Any]:
        """Each device gets all of a watched weight, and its own tally. Those are then added."""
        params, axes = eqn.params, tuple(sorted(eqn.params["newly_manual_axes"]))
        tallies = list({x.tally: None for x in operands if isinstance(x, _Watched)})
        inputs, specs = list(operands), list(params["in_specs"])
        for index, (x, var) in enumerate(zip(operands, eqn.invars, strict=True)):
            if isinstance(x, _Watched):
                inputs[index], specs[index] = jax.tree.map(replicated, x), jax.P()
            else:
                inputs[index] = values.as_array(x, var.aval, "calibration")

        def body(firsts: Sequence[jax.Array], *shards: Any) -> Any:
            own = {x: x.on_each_device(y, axes) for x, y in zip(tallies, firsts, strict=True)}
            views = (
                _Watched(x.weight, _shard_of(x.layout, spec), own[x.tally])
                if isinstance(x, _Watched)
                else x
                for x, spec in zip(shards, params["in_specs"], strict=True)
            )
            results = self.run_to_arrays(*step.bodies[0], *views)
            return tuple(results), lax.psum([x.close() for x in own.values()], axes)

        results, found = jax.shard_map(
            body,
            mesh=params["mesh"],
            in_specs=(jax.P(), *specs),
            out_specs=(tuple(params["out_specs"]), jax.P()),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )([x.first for x in tallies], *inputs)
        for tally, statistics in zip(tallies, found, strict=True):
            tally.include(statistics)
        return results


def _shard_of(layout: Layout, spec: jax.P) -> Layout:
    """This device's part, within `shard_map`."""
    for axis, names in enumerate(map(mesh_axes, spec)):
        if names:
            length = layout.shape[axis] // lax.axis_size(names)
            layout = layout.slice(axis, lax.axis_index(names) * length, length)
    return layout
