"""`Settings`: an object in one of a checkpoint's JSON files, whose errors name the file and key."""

import dataclasses
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn


@dataclasses.dataclass(frozen=True)
class Settings:
    """A key whose value is null counts as absent."""

    values: dict[str, Any]
    path: Path
    prefix: str = ""  # The keys that lead to this object, each followed by a dot.
    # Where each key came from that `completed_by` added.
    origins: dict[str, "Settings"] = dataclasses.field(default_factory=dict)

    @staticmethod
    def read(path: Path) -> "Settings":
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}.") from None
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold a JSON object.")
        return Settings(values, path)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def completed_by(self, other: "Settings", must_agree: Collection[str] = ()) -> "Settings":
        """Adds the keys that only `other` has."""
        for key in must_agree:
            values = {str(each.values.get(key)).lower() for each in (self, other) if key in each}
            if len(values) > 1:
                self.refuse(key, f"{other.path} has another value. Correct the one that is wrong.")
        added = {key: value for key, value in other.values.items() if key not in self}
        origins = self.origins | {key: other.origins.get(key, other) for key in added}
        return Settings(self.values | added, self.path, self.prefix, origins)

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """The value of a key, which must be present unless it has a default."""
        value = self.values[key] if key in self else default
        if type(value) is not kind:
            names = {dict: "an object", list: "a list", str: "a string", int: "an integer"}
            self.refuse(key, f"It must be {names.get(kind, 'true or false')}.")
        return value

    def choice(self, key: str, supported: Collection[Any], default: Any = None) -> Any:
        """Like `get`, for a key with a few supported values. The case of a string is ignored."""
        value = self.values[key] if key in self else default
        for each in supported:
            if json.dumps(each).lower() == json.dumps(value).lower():
                return each
        self.refuse(key, f"Supported values: {', '.join(map(json.dumps, supported))}.")

    def section(self, key: str) -> "Settings":
        """The object under a key, which is empty if the key is absent."""
        origin = self.origins.get(key, self)
        return Settings(self.get(key, dict, {}), origin.path, f"{origin.prefix}{key}.")

    def sections(self, key: str) -> dict[str, "Settings"]:
        """The objects within the object under a key."""
        outer = self.section(key)
        return {name: outer.section(name) for name in outer.values}

    def pattern(self, key: str, text: str) -> re.Pattern[str]:
        """Compiles a regular expression that was found under a key."""
        try:
            return re.compile(text)
        except re.error as error:
            self.refuse(key, f"{text} is not a regular expression: {error}.")

    def refuse(self, key: str, reason: str) -> NoReturn:
        found = json.dumps(self.values[key]) if key in self else "missing"
        origin = self.origins.get(key, self)
        raise ValueError(f"In {origin.path}, {origin.prefix}{key} is {found}. {reason}")
