"""`device_put`, which shards a frozen weight as the array that it stands for."""

from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jax_ltgemm._convert.layout import NoLayout
from jax_ltgemm._convert.stored import StoredWeight, layout_of, tiled_part
from jax_ltgemm._convert.view import View
from jax_ltgemm._quantize.frozen import Frozen

_Tree = TypeVar("_Tree")


def device_put(
    tree: _Tree,
    shardings: Any = None,
    *,
    src: Any = None,
    donate: Any = False,
    may_alias: Any = None,
) -> _Tree:
    """`jax.device_put` for trees with frozen weights.

    Each frozen weight takes the sharding that its unquantised array would have, however its codes
    and scales are stored. A scale that a whole axis shares is replicated along it.

    Args:
        shardings: As for `jax.device_put`: a sharding, a device, a `PartitionSpec` under a mesh or
            `None`, or a tree of those that is a prefix of `tree`.
        src, donate, may_alias: As for `jax.device_put`.

    Raises:
        ValueError: If a shard would cut a group or a block, or the inputs of a weight whose rows
            are reordered (`desc_act`).
    """
    placements = _for_leaves(shardings, tree)
    return jax.device_put(
        tree, placements, src=_for_leaves(src, tree), donate=donate, may_alias=may_alias
    )


def _for_leaves(prefix: Any, tree: Any) -> Any:
    """The prefix, with a placement for each leaf of each frozen weight."""

    def for_subtree(path: Any, given: Any, subtree: Any) -> Any:
        placement = given.get_raw_value() if _is_spec_in_variable(given) else given
        if not isinstance(placement, NamedSharding | PartitionSpec):
            return given  # It has no axes, or it is a frozen weight's own tree of placements.

        def for_leaf(rest: Any, leaf: Any) -> Any:
            name = f"the weight at {jax.tree_util.keystr(path + rest) or 'the root'}"
            return _for_weight(name, leaf, placement) if _is_frozen(leaf) else placement

        return jax.tree.map_with_path(for_leaf, subtree, is_leaf=_is_frozen)

    return jax.tree.map_with_path(
        for_subtree,
        prefix,
        tree,
        is_leaf=lambda x: x is None or _is_frozen(x) or _is_spec_in_variable(x),
    )


def _for_weight(name: str, weight: Frozen, placement: NamedSharding | PartitionSpec) -> Any:
    if isinstance(placement, NamedSharding):
        spec, mesh = placement.spec, placement.mesh
    else:
        spec, mesh = placement, jax.sharding.get_abstract_mesh()
    complaint = f"device_put cannot shard {name}, of shape {weight.shape}, as {spec}"
    if unknown := {x for x in jax.tree.leaves(tuple(spec)) if x not in mesh.axis_names}:
        raise ValueError(
            f"{complaint}: no mesh has {unknown}. Pass a NamedSharding, or set a mesh."
        )
    if any(tuple(spec)[weight.ndim :]):
        raise ValueError(
            f"{complaint}: it has too few axes. If it is a kernel whose axes were joined, pass a "
            "spec for the joined axes."
        )
    try:
        specs, _ = View(tiled_part(weight), layout_of(name, weight)).split(spec, mesh)
    except NoLayout as reason:
        raise ValueError(
            f"{complaint}: {reason}. Shard another axis or over fewer devices, or shard the weight "
            "before quantising it, with groups that divide each shard."
        ) from None
    if isinstance(placement, NamedSharding):
        specs = jax.tree.map(lambda spec: placement.update(spec=spec), specs)
    return weight._replace(frozen=specs) if isinstance(weight, StoredWeight) else specs


def _is_spec_in_variable(value: Any) -> bool:
    """The NNX variable's metadata need not match, as quantising may have changed the weight's."""
    is_variable = hasattr(value, "get_raw_value")
    return is_variable and isinstance(value.get_raw_value(), NamedSharding | PartitionSpec)


def _is_frozen(value: Any) -> bool:
    return isinstance(value, Frozen)
