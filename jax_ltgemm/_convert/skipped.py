"""Finds the weights that reach a product, but in a way that `quantize_weights` cannot serve."""

from collections.abc import Container, Iterable, Iterator

from jax_ltgemm._convert.equations import PRODUCTS
from jax_ltgemm._convert.graph import Value
from jax_ltgemm._convert.origins import Origins
from jax_ltgemm._convert.plan import Analysis

_LARGE = 2**14  # Elements. Skipping a smaller weight costs too little to mention.
_MOST_STEPS = 12  # Between a weight and its product.
_MOST_NAMES = 6

_GIVEN_TO_LIBRARY = (
    "quantize_weights leaves the arrays that fn passes to calls of jax_ltgemm as they are: {}. If "
    "fn is a result of convert, pass the original function. Otherwise, use quantize or pack."
)
_COMPUTED = (
    "quantize_weights leaves the weights that fn scales, joins or otherwise changes before their "
    "product as they are: {}. Do that once beforehand, and pass the results as the weights."
)


def complaints(analysis: Analysis, unused: Container[str]) -> Iterator[str]:
    """What to warn of. `unused` has the names of the arguments that are no site's weight."""
    origins = analysis.origins
    ours = (x for node in analysis.graph.walk() if node.is_ours for x in node.operands)
    factors = (x for node in analysis.others for x in node.operands if x not in origins)
    computed = (x for factor in factors for x in _weights_behind(factor, origins) or ())
    for message, values in (
        (_GIVEN_TO_LIBRARY, filter(_is_matrix, ours)),
        (_COMPUTED, (x for x in computed if x.aval.size >= _LARGE)),
    ):
        found = (origins[x] for x in values if x in origins)
        if names := _listed(x.name for x in found if x.name in unused and not x.is_frozen):
            yield message.format(names)


def _weights_behind(value: Value, origins: Origins, steps: int = _MOST_STEPS) -> list[Value] | None:
    """The weights that a value is computed from, or `None` if activations go into it too."""
    node = value.producer
    if not _is_matrix(value):
        return []
    if value in origins:
        return [value]
    is_lookup = node and node.name == "gather" and node.operands[0].aval.ndim < 3
    is_layer = node and (node.is_ours or node.name in PRODUCTS)
    if not steps or is_lookup or not (node or value.sources):
        return None
    found = []
    for operand in value.upstream[:1] if node and node.name == "gather" else value.upstream:
        behind = _weights_behind(operand, origins, 0 if is_layer else steps - 1)
        if behind is None:
            return None
        found += behind
    return found


def _is_matrix(value: Value) -> bool:
    return sum(length != 1 for length in getattr(value.aval, "shape", ())) > 1


def _listed(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = len(distinct) - _MOST_NAMES
    return ", ".join(distinct[:_MOST_NAMES]) + (f" and {more} more" if more > 0 else "")
