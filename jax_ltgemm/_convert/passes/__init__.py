"""The passes of `convert`, in the order in which they run.

A pass takes all the program's sites, and returns sites that compute the same values. It may absorb
a node only if no other site has, and a value that it hides must have no other user. `recompute`
is apart from these: it changes no site, but picks scans.
"""

from collections.abc import Callable

from jax_ltgemm._convert.passes.decoding import join_decoding
from jax_ltgemm._convert.passes.epilogue import fuse_epilogues
from jax_ltgemm._convert.passes.gate import fuse_gates
from jax_ltgemm._convert.passes.head import fuse_heads
from jax_ltgemm._convert.passes.mlp import fuse_mlps
from jax_ltgemm._convert.sites import Site

PASSES: tuple[Callable[[list[Site]], list[Site]], ...] = (
    fuse_heads,
    fuse_gates,
    fuse_epilogues,
    join_decoding,
    fuse_mlps,
)
