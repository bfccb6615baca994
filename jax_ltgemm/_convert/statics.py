"""Keys a cache on arguments that are not arrays, so that a change in place is seen."""

import io
import pickle
import types
from collections.abc import Hashable
from typing import Any

_IMMUTABLE = bool, int, str, bytes, type(None)
_CODE = type, types.FunctionType, types.ModuleType


def snapshot(value: Any) -> Hashable:
    """Equal for two values only if a function traced with one would do the same with the other."""
    if type(value) in _IMMUTABLE:
        return type(value).__name__, value
    state = io.BytesIO()
    pickler = _Pickler(state)
    try:
        pickler.dump(value)
    except (TypeError, RuntimeError, pickle.PicklingError):
        return object()  # Part of its state is hidden, such as a lock's, so it equals nothing.
    # Its own idea of equality comes last. For most objects, that is their identity.
    return state.getvalue(), _Alive(pickler.referred), value if _is_hashable(value) else None


class _Pickler(pickle.Pickler):
    """Refers by address to code and to JAX's own objects, such as arrays, which do not change."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.referred: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        package = type(value).__module__.partition(".")[0]
        is_value = _is_hashable(value) and type(value).__hash__ is not object.__hash__
        if isinstance(value, _CODE) or (package in ("jax", "jaxlib") and not is_value):
            self.referred.append(value)
            return id(value)
        return None


class _Alive:
    """Keeps objects alive, so that no others get their addresses. All of these are equal."""

    def __init__(self, objects: list[Any]) -> None:
        self.objects = objects

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Alive)

    def __hash__(self) -> int:
        return 0


def _is_hashable(value: Any) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True
