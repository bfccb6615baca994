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
        return Settings(self.get(key, dict, {}), self.path, f"{self.prefix}{key}.")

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
        raise ValueError(f"In {self.path}, {self.prefix}{key} is {found}. {reason}")
