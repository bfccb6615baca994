"""Collects statistics in as many passes as memory needs, and rounds the weights after each."""

import collections
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from tqdm import tqdm

from jax_ltgemm._convert import arguments
from jax_ltgemm._convert.calibration.observe import observe
from jax_ltgemm._convert.calibration.samples import Samples, check_concrete
from jax_ltgemm._convert.calibration.statistics import Tally
from jax_ltgemm._convert.calibration.targets import Target, check_siblings, find_siblings
from jax_ltgemm._convert.layout import size
from jax_ltgemm._convert.matrices import Matrices
from jax_ltgemm._convert.origins import Origins
from jax_ltgemm._convert.plan import analyse
from jax_ltgemm._convert.trace import trace
from jax_ltgemm._core.axes import ceil_div
from jax_ltgemm._core.dtypes import F32
from jax_ltgemm._quantize import gptq
from jax_ltgemm._quantize.gptq import Statistics
from jax_ltgemm._quantize.tiled import Tiled
from jax_ltgemm._sharding import meshes

# The statistics' share of a device's free memory. The model and the solver need the rest.
_SHARE = 0.4
_BYTES_ON_A_CPU = 4 * 2**30
# The solver takes matrices together up to this many elements, since each has many small steps.
_ELEMENTS_ON_A_GPU = 2**27


class _Run(NamedTuple):
    """Neighbouring matrices in the stacks of some siblings, whose statistics one pass collects."""

    siblings: Sequence[Target]
    first: int
    length: int

    @property
    def depth(self) -> int:
        """How many matrices the whole stack has."""
        return size(self.siblings[0].matrices.stack)

    @property
    def k(self) -> int:
        return size(self.siblings[0].matrices.k)


def calibrate(
    fn: Callable[..., Any],
    params: Any,
    targets: Sequence[Target],
    origins: Origins,
    samples: Samples,
    progress: bool,
) -> list[Tiled]:
    """What replaces each target's `nearest`. `origins` is from the trace that found their uses."""
    check_concrete("params", arguments.separate(params)[0])
    device = min(jax.tree.leaves(targets[0].nearest)[0].sharding.addressable_devices, key=str)
    jax.block_until_ready([x.nearest for x in targets])
    passes = _plan_passes(find_siblings(targets, origins), memory_budget(device))
    collector, parts = _Collector(fn, params), collections.defaultdict(list)
    for number, runs in enumerate(passes, start=1):
        title = f", pass {number} of {len(passes)}" if len(passes) > 1 else ""
        each = samples.read(will_read_again=number < len(passes))
        with tqdm(
            each, f"Calibrating{title}", samples.count, unit="sample", disable=not progress
        ) as bar:
            pending = collections.deque(zip(runs, collector.collect(runs, bar), strict=True))
        total = sum(run.length * len(run.siblings) for run in runs)
        with tqdm(desc=f"Rounding{title}", total=total, unit="matrix", disable=not progress) as bar:
            while pending:  # Statistics are freed as soon as they have been used.
                for target, part in _round_run(*pending.popleft(), device):
                    parts[target.name].append(jax.block_until_ready(part))
                    bar.update(len(part))
    return [jax.tree.map(_joined, x.nearest, *parts[x.name]) for x in targets]


def memory_budget(device: Any) -> int:
    """The most bytes that the statistics of one pass may take."""
    memory = device.memory_stats() or {}
    if "bytes_limit" not in memory:
        return _BYTES_ON_A_CPU
    return int(_SHARE * (memory["bytes_limit"] - memory["bytes_in_use"]))


def batch_size(device: Any, elements: int) -> int:
    """The most matrices of this size to round together. On a CPU, one stays in the cache."""
    return 1 if device.platform == "cpu" else max(_ELEMENTS_ON_A_GPU // elements, 1)


def _plan_passes(groups: Sequence[Sequence[Target]], budget: int) -> list[list[_Run]]:
    """A pass takes at least one matrix, whatever the budget."""
    passes, room = [list[_Run]()], budget
    for siblings in groups:
        matrices, first = siblings[0].matrices, 0
        count, cost = size(matrices.stack), F32.itemsize * size(matrices.k) ** 2
        while first < count:
            if room < cost and passes[-1]:
                passes.append([])
                room = budget
            length = min(count - first, max(room // cost, 1))
            passes[-1].append(_Run(siblings, first, length))
            first, room = first + length, room - length * cost
    return passes


class _Collector:
    """Runs `fn` on samples. Passes that differ only in where their runs start share a program."""

    def __init__(self, fn: Callable[..., Any], params: Any) -> None:
        self._fn, self._params = fn, params
        self._programs: dict[Hashable, Callable[..., Any]] = {}
        # Otherwise each sample would copy these to the device again.
        arrays, structure = arguments.separate(((params,), {}))
        pairs = zip(structure.names, arrays, strict=True)
        self._on_device = {
            name: jax.device_put(x) for name, x in pairs if isinstance(x, np.ndarray)
        }

    def collect(self, runs: Sequence[_Run], samples: Iterable[Any]) -> list[Statistics]:
        totals: list[Statistics] = []
        firsts = jnp.array([run.first for run in runs], jnp.int32)
        for number, sample in enumerate(samples):
            arrays, structure = arguments.separate(((self._params, *sample), {}))
            program = self._program(runs, structure)
            arrays = list(map(self._on_device.get, structure.names, arrays))
            totals = totals or [Statistics.zeros(x.length, x.k, _beside(arrays)) for x in runs]
            totals, are_finite = program(totals, firsts, arrays)
            _check_finite(runs, np.asarray(are_finite), number)
        return totals

    def _program(self, runs: Sequence[_Run], structure: arguments.Structure) -> Callable[..., Any]:
        leaders = [run.siblings[0] for run in runs]

        def add_sample(totals: Any, firsts: jax.Array, arrays: Any) -> Any:
            traced = trace(self._fn, structure, arrays, frozenset({0}))
            analysis = analyse(traced.program, traced.weights)
            for run in runs:
                check_siblings(run.siblings, analysis)
            tallies = list(map(Tally.starting_at, (x.matrices for x in leaders), firsts, totals))
            by_name = {name: y for x, y in zip(leaders, tallies, strict=True) for name in x.names}
            observe(traced, by_name)
            totals = [tally.close() for tally in tallies]
            return totals, jnp.concatenate([x.are_finite() for x in totals])

        key = structure.key(), tuple(x.name for x in leaders)
        return self._programs.setdefault(key, jax.jit(add_sample, donate_argnums=0))


def _beside(arrays: Sequence[Any]) -> jax.sharding.Sharding | None:
    """Where a program of these arrays runs, if they decide that. Each device gets a whole copy."""
    placed = [x.sharding for x in jax.tree.leaves(arrays) if getattr(x, "committed", False)]
    on_meshes = (jax.NamedSharding(x.mesh, jax.P()) for x in placed if hasattr(x, "mesh"))
    return next(itertools.chain(on_meshes, placed), None)


def _check_finite(runs: Sequence[_Run], are_finite: np.ndarray, sample: int) -> None:
    """A NaN spreads, so this names the first product, in the earliest layer of equal stacks."""
    if are_finite.all():
        return
    matrices = [(run, run.first + index) for run in runs for index in range(run.length)]
    bad = list(itertools.compress(matrices, ~are_finite))
    run, index = min((x for x in bad if x[0].depth == bad[0][0].depth), key=lambda x: x[1])
    which = f"matrix {index} of " if run.depth > 1 else ""
    raise ValueError(
        f"In sample {sample} of calibration, the input of {which}"
        f"{' and '.join(x.name for x in run.siblings)} has a NaN or an infinity, or is too large "
        "to square in float32. Check that sample and the layers before, or leave the weight out "
        "with `where`."
    )


def _round_run(run: _Run, statistics: Statistics, device: Any) -> Iterator[tuple[Target, Tiled]]:
    """Gives each sibling's matrices in order, in batches of one size, which share a program."""
    widest = max(run.k, *(x.nearest.shape[-1] for x in run.siblings))
    most = batch_size(device, run.k * widest)
    count = ceil_div(run.length, ceil_div(run.length, most))
    for wanted in range(0, run.length, count):
        start = min(wanted, run.length - count)  # The last batch may repeat a few matrices.
        factors = _factorize(statistics, start, count)
        for x in run.siblings:
            part = _round(x.array, x.nearest, factors, run.first + start, x.matrices)
            yield x, part if start == wanted else part[wanted - start :]


@functools.partial(jax.jit, static_argnums=2)
def _factorize(statistics: Statistics, start: int, count: int) -> gptq.Factors:
    # One at a time: a GPU's batched Cholesky factorisation is meant for small matrices.
    return _on_any_mesh(lambda x: lax.map(gptq.factorize, _take(x, start, count, 1)), statistics)


@functools.partial(jax.jit, static_argnums=4)
def _round(
    w: jax.Array, nearest: Tiled, factors: gptq.Factors, start: int, matrices: Matrices
) -> Tiled:
    def round_part(w: jax.Array, nearest: Tiled, factors: gptq.Factors) -> Tiled:
        w, nearest = _take(
            (matrices.arrange(w), nearest), start, len(factors.order), len(matrices.stack)
        )
        return jax.vmap(gptq.round_matrix)(w, nearest, factors)

    return _on_any_mesh(round_part, w, nearest, factors)


def _take(tree: Any, start: int, count: int, rank: int) -> Any:
    """Part of each leaf's first `rank` axes, which count as one."""
    return jax.tree.map(
        lambda x: lax.dynamic_slice_in_dim(x.reshape(-1, *x.shape[rank:]), start, count), tree
    )


def _on_any_mesh(function: Callable[..., Any], *args: Any) -> Any:
    mesh = meshes.explicit_mesh(map(jax.typeof, jax.tree.leaves(args)))
    return meshes.with_automatic_axes(function, mesh, jax.P())(*args)


def _joined(like: jax.Array, *parts: jax.Array) -> jax.Array:
    """A leaf from its batches, shaped and placed as rounding to nearest has it."""
    whole = jnp.concatenate(parts).reshape(like.shape)
    if like.committed:
        return jax.device_put(whole, like.sharding)
    # Samples on a mesh must not bind a weight to it.
    return jnp.asarray(np.asarray(whole)) if whole.committed else whole
