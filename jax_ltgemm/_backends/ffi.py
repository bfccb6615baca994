"""The extension's FFI targets, and the one function that emits a call to any of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

# Stored exports hold these names, so a target gains only optional buffers and attributes.
MATMUL = "ltgemm_matmul_v1"
QUANTIZE = "ltgemm_quantize_v1"
GROUPED = "ltgemm_kernel_grouped_v1"
SPREAD = "ltgemm_kernel_spread_v1"
WEIGHT_ONLY = "ltgemm_kernel_weight_only_v1"

# Every custom call that this library can emit. `jax.export` must be told to allow them.
FFI_TARGETS = (MATMUL, QUANTIZE, GROUPED, SPREAD, WEIGHT_ONLY)


def launch(
    target: str,
    operands: Mapping[str, jax.Array],
    results: Mapping[str, jax.ShapeDtypeStruct],
    *,
    detail: str = "",
    overwrites: Sequence[str] = (),
    **attributes: Any,
) -> dict[str, jax.Array]:
    """Emits a call, and returns its results. The handler finds each buffer by its name.

    Args:
        detail: Follows the target's name in a profiler.
        overwrites: The operands whose memory the first results take.
        attributes: Strings, integers, booleans and NumPy arrays.
    """
    attributes = {name: np.int64(x) if isinstance(x, int) else x for name, x in attributes.items()}
    attributes["buffers"] = " ".join([*operands, *results])
    aliases = {list(operands).index(name): index for index, name in enumerate(overwrites)}
    call = jax.ffi.ffi_call(target, list(results.values()), input_output_aliases=aliases)
    with jax.named_scope(f"{target.rpartition('_')[0]}_{detail}".rstrip("_")):
        return dict(zip(results, call(*operands.values(), **attributes), strict=True))
