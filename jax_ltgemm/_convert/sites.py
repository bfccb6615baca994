"""`Site`: a product with a weight, and whatever the passes have fused into it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from jax_ltgemm._convert import constructs, equations
from jax_ltgemm._convert.equations import PRODUCTS, axes_of, size_of
from jax_ltgemm._convert.graph import Graph, Node, Value
from jax_ltgemm._convert.moves import is_move
from jax_ltgemm._convert.origins import Origin, Origins
from jax_ltgemm._convert.products import Multiply
from jax_ltgemm._convert.reasons import Reason


@dataclasses.dataclass(frozen=True)
class Product:
    """What `where` is told about a product.

    Attributes:
        weight: The weight's key path in the arguments, such as `"[0]['mlp']['up']"`.
        scope: JAX's name stack.
        m: The rows of the activations. In a grouped product, those of all groups.
        n: The weight's free size.
        k: The contracted size.
        batch: The size of the axes that both operands and the result have, or the number of groups.
        dtype: The result's type.
    """

    weight: str
    scope: str
    m: Any
    n: Any
    k: Any
    batch: Any
    dtype: np.dtype

    @property
    def has_known_widths(self) -> bool:
        return isinstance(self.n, int) and isinstance(self.k, int)


@dataclasses.dataclass(frozen=True)
class Site:
    """Some equations of one program, and the call that can replace them.

    Attributes:
        nodes: The product, and then the nodes that it has absorbed. The last gives the result.
        call: Takes `arrays` and `weights` by name, and gives that result. Equal calls share a
            trace, so it must be hashable and hold no `Value` or `Node`.
        weights: The inputs that `call` gets as a `View` if they are frozen.
        origins: That of each value of the whole program that is a weight or a bias.
        role: What its neighbours show it to be, such as an output head.
        is_picked: `where` picked it.
        note: Why a pass did not fuse it, for `explain`.
        reason: Why it does not run with the recipe as given.
        is_faster: What it has absorbed makes it faster than XLA, even without a recipe.
        is_replaced: It runs in this library even if no pass makes it faster.
        is_decoding: It has few rows, and a weight that our kernel for those reads where it lies.
        exposed: Further values that the program reads. If there are any, `call` gives a tuple of
            the result and these.
        early: Nodes that make its inputs but come after its last node. They are run before it.
    """

    product: Product
    origin: Origin
    nodes: tuple[Node, ...]
    call: Callable[..., Any]
    arrays: Mapping[str, Value]
    weights: Mapping[str, Value]
    origins: Origins = dataclasses.field(repr=False)
    role: Reason | None = None
    is_picked: bool = False
    note: Reason | None = None
    reason: Reason | None = None
    is_faster: bool = False
    is_replaced: bool = False
    is_decoding: bool = False
    exposed: tuple[Value, ...] = ()
    early: tuple[Node, ...] = ()

    @property
    def result(self) -> Value:
        return self.nodes[-1].results[0]

    @property
    def side(self) -> int:
        """0 if the weight is the product's left operand, and otherwise 1."""
        return self.nodes[0].operands.index(self.weights["w"])

    @property
    def weight_axes(self) -> equations.Axes:
        return axes_of(self.nodes[0].eqn, self.side)

    @property
    def is_backward(self) -> bool:
        """Whether it multiplies a cotangent, because the converted function takes a gradient."""
        return "transpose(" in self.product.scope.rpartition("rematted_computation")[2]

    def absorbing(self, *nodes: Node, call: Callable[..., Any], **arrays: Value) -> "Site":
        """The site that also replaces these nodes. Its `call` takes these further inputs."""
        return dataclasses.replace(
            self, nodes=self.nodes + nodes, call=call, arrays={**self.arrays, **arrays}
        )


def with_changes(sites: list[Site], changes: Mapping[Node, Site | None]) -> list[Site]:
    """Replaces some sites, each known by its first node. `None` is for one that another took in."""
    return [new for site in sites if (new := changes.get(site.nodes[0], site))]


def identity_of(value: Value) -> Hashable:
    """Equal for equal moves of one value, as each layer of a framework casts its input anew."""
    node = value.producer
    if not (node and is_move(node.eqn) and len(node.operands) == len(node.results) == 1):
        return value
    return node.name, repr(node.eqn.params), identity_of(node.operands[0])


def find_sites(graph: Graph, origins: Origins) -> tuple[list[Site], dict[Node, Reason]]:
    """The products that this library could run, and why it cannot run each of the others."""
    sites, others = [], {}
    has_products = functools.cache(lambda jaxpr: any(map(is_or_has_product, jaxpr.eqns)))

    def is_or_has_product(eqn: Any) -> bool:
        return eqn.primitive.name in PRODUCTS or any(map(has_products, constructs.programs_in(eqn)))

    for node in graph.walk():
        if node.is_ours or node.bodies or not is_or_has_product(node.eqn):
            continue
        found = _site(node, origins) if node.name in PRODUCTS else Reason.NOT_ENTERED
        if isinstance(found, Site):
            sites.append(found)
        else:
            others[node] = found
    return sites, others


def _site(node: Node, origins: Origins) -> Site | Reason:
    weights = {side: origins[x] for side, x in enumerate(node.operands[:2]) if x in origins}
    weights = {side: x for side, x in weights.items() if x.is_frozen} or weights
    if len(weights) != 1:
        return Reason.TWO_WEIGHTS if weights else Reason.NO_WEIGHT
    ((side, origin),) = weights.items()
    if not equations.is_supported(node.eqn, side):
        return Reason.OPTIONS

    call, x, w = Multiply.of(node.eqn, side), node.operands[1 - side], node.operands[side]
    axes, m = call.w_axes, size_of(x.aval.shape, call.x_axes.free)
    sizes = (size_of(w.aval.shape, y) for y in (axes.free, axes.summed, axes.batch + axes.groups))
    product = Product(origin.name, node.scope, m, *sizes, call.out_type.dtype)  # type: ignore[call-arg]
    arrays = {"x": x, "sizes": node.operands[2]} if axes.groups else {"x": x}
    return Site(product, origin, (node,), call, arrays, {"w": w}, origins)
