"""Meshes of 8 host devices, ways to shard a product over them, and what each device does."""

import collections
import re

import jax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit

both_kinds = pytest.mark.parametrize("kind", [AUTO, EXPLICIT], ids=lambda kind: kind.name)


def mesh_of(kind, second=None):
    return jax.make_mesh((4, 2), ("x", "y"), (kind, second or kind), devices=jax.devices("cpu"))


def put(mesh, arrays, specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip(arrays, specs, strict=True)]


def flops(launch):
    """Of each product that a device was given."""
    calls = [args[0] for args, _ in launch.call_args_list]
    ks = [call.operands["w"].shape[-1 if call.w_transposed else -2] for call in calls]
    return {call.results["d"].size * k for call, k in zip(calls, ks, strict=True)}


def collectives(compiled):
    """How many arrays each kind of collective takes. XLA may merge several into one operation."""
    names = "all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter"
    counts = collections.Counter()
    for name, operands in re.findall(rf" ({names})\(([^)]*)\)", compiled.as_text()):
        counts[name] += operands.count("%")
    return counts


# The shardings of x[batch, M, K], w[K, N] and the result, and the fewest ways a product is split.
STRATEGIES = {
    "data": (P("x"), P(), P("x"), 4),
    "rows": (P(None, ("y", "x")), P(), P(None, ("y", "x")), 8),
    "columns": (P(), P(None, "y"), P(None, None, "y"), 2),
    "k": (P(None, None, "x"), P("x"), P(), 4),
    "k, scattered": (P(None, None, "x"), P("x"), P(None, "x"), 4),
    "FSDP": (P("x"), P("x"), P("x"), 4),
    "FSDP over both axes": (P("x"), P(("x", "y")), P("x"), 4),
    "FSDP over another axis": (P("x"), P("y"), P("x"), 4),
    "FSDP and columns": (P("x"), P("x", "y"), P("x", None, "y"), 8),
    "FSDP and k": (P("x", None, "y"), P("y", "x"), P("x"), 8),
}
