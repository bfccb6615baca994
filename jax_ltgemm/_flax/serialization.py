"""Makes `flax.serialization` name the step that restores an older checkpoint.

Left alone, it fails inside NumPy on a box whose value was saved bare. In place of an array it puts
the fields of a frozen weight, which `jit` refuses before any layer of ours can. These handlers
change nothing else.
"""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from flax import serialization

from jax_ltgemm._quantize import older_checkpoints


def register_handlers() -> None:
    register = serialization.register_serialization_state
    register(jax.ShapeDtypeStruct, lambda array: array, _restore_array, override=True)
    for box in (nn.Partitioned, nn.LogicallyPartitioned):
        register(box, _save_box, _restore_box, override=True)


def _restore_array(_: jax.ShapeDtypeStruct, state: Any) -> Any:
    if older_checkpoints.holds_fields(state):
        older_checkpoints.refuse_fields(serialization.current_path(), state)
    return state


def _save_box(box: Any) -> dict[str, Any]:
    return {"value": serialization.to_state_dict(box.value)}


def _restore_box(box: Any, state: Any) -> Any:
    if not isinstance(state, Mapping) or set(state) != {"value"}:
        raise ValueError(
            f"The target has a {type(box).__name__} box at {serialization.current_path()}, but the "
            "checkpoint has none. If jax_ltgemm's quantize_weights made it when that still removed "
            "boxes by default, make the target with keep_metadata=False, and with "
            f"{older_checkpoints.FLAX_STEP} unless it had a `where`. Otherwise, unbox the target."
        )
    return box.replace(value=serialization.from_state_dict(box.value, state["value"], "value"))
