"""The text of a tuning file. `docs/tuning.md` describes the format."""

import json
import re
import reprlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, get_args

from jax_ltgemm._backends.cublaslt.call import EPILOGUES, FEWEST_SMS, ScaleMode
from jax_ltgemm._core.dtypes import RESULT_TYPES
from jax_ltgemm._core.precision import Compute

FORMAT, VERSION = "jax_ltgemm tuning", 1
MOST_BYTES = 32 * 2**20

Entry = dict[str, Any]


class _Value(NamedTuple):
    description: str
    accepts: Callable[[Any], object]


def _integer(least: int, bits: int) -> _Value:
    description = f"an integer from {least} to 2**{bits} - 1"
    return _Value(description, lambda x: type(x) is int and least <= x < 2**bits)


def _one_of(*options: object) -> _Value:
    description = f"one of {json.dumps(options)}"
    return _Value(description, lambda x: type(x) is type(options[0]) and x in options)


def _text(description: str, pattern: str) -> _Value:
    return _Value(description, lambda x: isinstance(x, str) and re.fullmatch(pattern, x))


_FLAG, _SIZE, _SCALE_MODE = _one_of(False, True), _integer(1, 31), _one_of(*get_args(ScaleMode))
_BUFFER = {
    "type": _one_of(*(dtype.name for dtype in RESULT_TYPES)),
    "row_length": _integer(1, 63),
    "batch_stride": _integer(0, 63),
    "alignment": _one_of(1, 2, 4, 8, 16),
}
_OPTIONAL = ("c", "bias", "aux", "x_scale", "w_scale", "d_scale", "alpha", "beta", "amax")
_ENTRY = {
    "gpu": _text("a GPU's name", r".+"),
    "multiprocessors": _SIZE,
    "cublas": _text('a version such as "13.1.0"', r"\d+\.\d+\.\d+"),
    "problem": {
        **dict.fromkeys(("m", "n", "k", "batch"), _SIZE),
        **dict.fromkeys(("x_transposed", "w_transposed", "fast_accumulation"), _FLAG),
        **dict.fromkeys(("x_scale_mode", "w_scale_mode"), _SCALE_MODE),
        "compute": _one_of(*get_args(Compute)),
        "epilogue": _one_of(*EPILOGUES),
        "workspace_limit": _integer(0, 62),
        "sm_count": _Value(
            f"0, or an integer from {FEWEST_SMS}",
            lambda x: _integer(0, 31).accepts(x) and not 0 < x < FEWEST_SMS,
        ),
        "buffers": dict.fromkeys(("x", "w", "d", *_OPTIONAL), _BUFFER),
    },
    "algorithm": {
        **dict.fromkeys(("id", "tile", "stages", "cluster", "inner_shape"), _integer(0, 31)),
        **dict.fromkeys(("reduction", "swizzle", "option"), _integer(0, 31)),
        "splits": _integer(-(2**31), 31),
    },
}
_FILE = {
    "format": _one_of(FORMAT),
    "version": _one_of(VERSION),
    "entries": _Value("a list", lambda x: isinstance(x, list)),
}


def key_of(entry: Entry) -> str:
    """All that must match for the entry's algorithm to be used."""
    return json.dumps({**entry, "algorithm": None}, sort_keys=True)


def write(entries: Iterable[Entry]) -> bytes:
    """One entry to a line and in a fixed order, so that files compare well."""
    lines = ",".join(f"\n{json.dumps(entry)}" for entry in sorted(entries, key=key_of))
    content = f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [{lines}\n]}}\n'.encode()
    _check_size(content)
    return content


def read(content: bytes) -> list[Entry]:
    """Raises `ValueError` unless all of it is right."""
    _check_size(content)
    try:
        file = json.loads(content, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None
    if not isinstance(file, dict) or file.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}", so save_tuning did not write it')
    if type(file.get("version")) is int and file["version"] > VERSION:
        raise ValueError(
            f"it has format version {file['version']}, and this release reads up to {VERSION}. "
            "Upgrade jax_ltgemm"
        )
    _check(file, _FILE, "the file")

    entries: dict[str, Entry] = {}
    for index, entry in enumerate(file["entries"]):
        _check(entry, _ENTRY, f"entries[{index}]")
        if entries.setdefault(key_of(entry), entry) != entry:
            raise ValueError(f"entries[{index}] gives an earlier entry's problem another algorithm")
    return list(entries.values())


def _check_size(content: bytes) -> None:
    if len(content) > MOST_BYTES:
        raise ValueError(f"it is larger than {MOST_BYTES >> 20} MiB, the limit for a tuning file")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"an object has the field {name!r} twice")
        fields[name] = value
    return fields


def _check(value: Any, schema: Any, place: str) -> None:
    if isinstance(schema, _Value):
        if not schema.accepts(value):
            raise ValueError(f"{place} is {reprlib.repr(value)}, but must be {schema.description}")
        return
    if not isinstance(value, dict):
        raise ValueError(f"{place} is {reprlib.repr(value)}, but must be an object")
    if unknown := sorted(value.keys() - schema.keys()):
        raise ValueError(f"{place} has the unknown field {reprlib.repr(unknown[0])}")
    if missing := sorted(schema.keys() - value.keys() - set(_OPTIONAL)):
        raise ValueError(f"{place} lacks the field {missing[0]!r}")
    for name, field in value.items():
        _check(field, schema[name], name if schema is _FILE else f"{place}.{name}")
