"""Lowers the head: says how a mesh may partition it, and chooses where its logits are computed."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import mlir

from jax_ltgemm._backends import devices, exponentials, select
from jax_ltgemm._backends.record import Record
from jax_ltgemm._core.axes import BLOCK, Labelled, Size, Sizes, batch_labels, ceil_div, label_sizes
from jax_ltgemm._core.dtypes import at_least_f32
from jax_ltgemm._gemm.lowering import route_for
from jax_ltgemm._head import chunks, products
from jax_ltgemm._head.head import Head, axes_of, is_by_token
from jax_ltgemm._head.softmax import Classes
from jax_ltgemm._sharding import lowering
from jax_ltgemm._sharding.partition import Partition, mesh_axes_of

# A transpose stays one behind these operations.
_ORDER_KEEPING = ("stablehlo.convert", "stablehlo.pad", "sdy.sharding_constraint")


def lower(cuda: bool, ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Sequence[Any]:
    types, values = (dict(zip(params["names"], x, strict=True)) for x in (ctx.avals_in, args))
    rank, is_transposed = types["labels"].ndim, _is_a_transpose(values["w"])
    return lowering.lower(
        ShardedHead(route_for(cuda, ctx), rank, is_transposed, **params), ctx, args
    )


def _is_a_transpose(value: Any) -> bool:
    """Whether the program has just transposed it, as it does a tied embedding."""
    name = getattr(getattr(value.owner, "operation", None), "name", None)
    if name in _ORDER_KEEPING:
        return _is_a_transpose(value.owner.operands[0])
    return name == "stablehlo.transpose"


@dataclasses.dataclass(frozen=True)
class ShardedHead:
    """The head as an `Operation`. Tokens and classes may be sharded, and logits never move.

    Attributes:
        is_transposed: We transpose `w` back, and XLA cancels the two, so the kernel reads no copy.
        names, results: Those of the operands and the results, as `head.py` lists them.
    """

    route: select.Route = dataclasses.field(repr=False)
    token_rank: int
    is_transposed: bool
    head: Head
    names: tuple[str, ...]
    results: tuple[str, ...]
    block = BLOCK

    @property
    def operand_axes(self) -> list[str]:
        return [axes_of(name, self.token_rank) for name in self.names]

    @property
    def result_axes(self) -> list[str]:
        return [axes_of(name, self.token_rank) for name in self.results]

    def sizes(self, arrays: Sequence[Any]) -> Sizes:
        return label_sizes(zip(self.operand_axes, (x.shape for x in arrays), strict=True))

    def reference(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        head = dataclasses.replace(self.head, implementation="xla")
        return dataclasses.replace(self, head=head, route=select.Route(None)).on_shards({}, *arrays)

    def why_only_xla(self, types: Sequence[Any]) -> str | None:
        return None  # XLA would gather the tokens to loop over their chunks.

    def in_xla(self, reason: str) -> "ShardedHead":
        return dataclasses.replace(self, route=dataclasses.replace(self.route, only_xla=reason))

    def choose_partition(
        self,
        operands: Sequence[Partition],
        result: Partition,
        sizes: Sizes,
        mesh_shape: Mapping[str, int],
    ) -> Partition:
        """The tokens come first, and the classes keep the mesh axes that those leave."""
        named, tokens = dict(zip(self.names, operands, strict=True)), batch_labels(self.token_rank)
        wishes = [(label, x.get(label, ())) for x in (named["x"], result) for label in tokens]
        chosen: dict[str, tuple[str, ...]] = {}
        for label, names in (*wishes, ("n", named["w"]["n"])):
            free = tuple(itertools.filterfalse(mesh_axes_of(chosen, chosen).__contains__, names))
            if free and sizes[label] % math.prod(mesh_shape[name] for name in free) == 0:
                chosen.setdefault(label, free)
        return chosen

    def on_shards(self, partition: Partition, *arrays: jax.Array) -> Sequence[jax.Array]:
        operands = dict(zip(self.names, arrays, strict=True))
        shape = operands["labels"].shape
        tokens = math.prod(shape)
        for name, array in operands.items():
            if is_by_token(name):
                operands[name] = array.reshape(tokens, *array.shape[len(shape) :])
            elif self.is_transposed:
                operands[name] = array.T
        w = Labelled(operands["w"], "nk" if self.is_transposed else "kn")
        refusal = self._why_not_in_the_kernel(operands["x"], w)
        logits_of = (lambda x: self._logits(x, w)) if refusal else None
        classes = Classes(w, operands.get("bias"), partition.get("n", ()), logits_of)
        rows = chunks.rows_in_a_chunk(self.head, classes, tokens, self.results, self.route.on_gpu)
        found = chunks.compute(self.head, classes, operands, self.results, rows)

        results, of_tokens = [], mesh_axes_of(batch_labels(self.token_rank), partition)
        for name, array in found.items():
            if is_by_token(name):
                results.append(array.reshape((*shape, *array.shape[1:])))
            else:
                total = lax.psum(array, of_tokens) if of_tokens else array
                results.append(total.T if self.is_transposed else total)
        return self.route.finish(results, lambda: self._describe(classes, tokens, rows, refusal))

    def _why_not_in_the_kernel(self, x: jax.Array, w: Labelled) -> str | None:
        if self.route.only_xla:
            return self.route.only_xla
        if self.head.implementation not in (None, "cuda"):
            return f'implementation="{self.head.implementation}" asks for it'
        if self.head.mean_share:
            return "the kernel does not smooth labels under a soft cap"
        return exponentials.obstacle(x, w, devices.current_device())

    def _logits(self, x: jax.Array, w: Labelled) -> jax.Array:
        problem = products.problem_of(self.head, "mn", x.dtype, at_least_f32(x.dtype))
        route = dataclasses.replace(self.route, report=None)
        return select.run(route, problem, {"a": Labelled(x, "mk"), "b": w})[0]

    def _describe(self, classes: Classes, tokens: Size, rows: Size, refusal: str | None) -> Record:
        w, elsewhere = classes.w, "cublaslt" if self.head.insists_on_a_kernel else "xla"
        is_split = isinstance(tokens, int) and rows < tokens
        notes = [refusal, is_split and f"it runs in {ceil_div(tokens, rows)} chunks of tokens"]
        return Record(
            m=tokens,
            n=w.length("n") - (0 if classes.mesh_axes else self.head.padding),
            k=w.length("k"),
            batch=1,
            dtypes=tuple(map(str, (w.dtype, w.dtype, at_least_f32(w.dtype)))),
            implementation=elsewhere if refusal else "kernel",  # type: ignore[arg-type]
            fused=("cross_entropy",) if classes.bias is None else ("bias", "cross_entropy"),
            padded=("n",) if self.head.padding else (),
            reason="; ".join(note for note in notes if note),
        )
