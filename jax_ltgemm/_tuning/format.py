"""The text of a tuning file, which is JSON with any indentation:

    {"format": "jax_ltgemm tuning", "version": 1, "entries": [...]}

An entry's `algorithm` is used when all its other fields match:

    gpu, multiprocessors, cublas   The GPU's name and size, and the cuBLAS version.
    problem                        The call after padding: its sizes, transposes, compute type,
                                   epilogue, scale modes and limits, and each buffer's layout.
    algorithm                      cuBLASLt's nine configuration attributes.

A loaded algorithm is looked up among the candidates, and not rebuilt from its attributes. It has
therefore passed the same checks and guards, and fits the workspace. So a release must keep offering
every algorithm that an earlier one could save, unless it is found to be wrong.
"""

import json
import re
import reprlib
from collections.abc import Iterable
from typing import Any, get_args

from jax_ltgemm._backends.cublaslt.call import EPILOGUES, FEWEST_SMS, ScaleMode
from jax_ltgemm._core.dtypes import RESULT_TYPES
from jax_ltgemm._core.precision import Compute

FORMAT, VERSION = "jax_ltgemm tuning", 1
MOST_BYTES = 32 * 2**20

Entry = dict[str, Any]


# The fields of an entry. A range stands for an integer, a tuple for one of its values, a pattern
# for a string, and a dict for an object.
_COUNT, _SIZE, _FLAG = range(2**31), range(1, 2**31), (False, True)
_BUFFER = {
    "type": tuple(dtype.name for dtype in RESULT_TYPES),
    "row_length": range(1, 2**63),
    "batch_stride": range(2**63),
    "alignment": (1, 2, 4, 8, 16),
}
_OPTIONAL = ("c", "bias", "aux", "x_scale", "w_scale", "d_scale", "alpha", "beta", "amax")
_ENTRY = {
    "gpu": re.compile(r".+"),
    "multiprocessors": _SIZE,
    "cublas": re.compile(r"\d+\.\d+\.\d+"),
    "problem": {
        **dict.fromkeys(("m", "n", "k", "batch"), _SIZE),
        **dict.fromkeys(("x_transposed", "w_transposed", "fast_accumulation"), _FLAG),
        **dict.fromkeys(("x_scale_mode", "w_scale_mode"), get_args(ScaleMode)),
        "compute": get_args(Compute),
        "epilogue": EPILOGUES,
        "workspace_limit": range(2**62),
        "sm_count": _COUNT,
        "buffers": dict.fromkeys(("x", "w", "d", *_OPTIONAL), _BUFFER),
    },
    "algorithm": {
        **dict.fromkeys(("id", "tile", "stages", "cluster", "inner_shape"), _COUNT),
        **dict.fromkeys(("reduction", "swizzle", "option"), _COUNT),
        "splits": range(-(2**31), 2**31),
    },
}
_FILE = {"format": (FORMAT,), "version": (VERSION,), "entries": list}


def key_of(entry: Entry) -> str:
    """Everything that must match for the entry's algorithm to be used."""
    return json.dumps({**entry, "algorithm": None}, sort_keys=True)


def write(entries: Iterable[Entry]) -> bytes:
    """Formats the entries one to a line and in a fixed order, so that files can be diffed."""
    lines = ",".join(f"\n{json.dumps(entry)}" for entry in sorted(entries, key=key_of))
    content = f'{{"format": "{FORMAT}", "version": {VERSION}, "entries": [{lines}\n]}}\n'.encode()
    _check_size(content)
    return content


def read(content: bytes) -> list[Entry]:
    """Parses a file's content. Raises `ValueError` if any part of it is wrong."""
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
        if 0 < (count := entry["problem"]["sm_count"]) < FEWEST_SMS:
            place = f"entries[{index}].problem.sm_count"
            raise ValueError(f"{place} is {count}, but must be 0 or at least {FEWEST_SMS}")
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


def _check(value: Any, fields: dict[str, Any], place: str) -> None:
    if not isinstance(value, dict):
        raise ValueError(f"{place} is {reprlib.repr(value)}, but must be an object")
    if unknown := sorted(value.keys() - fields.keys()):
        raise ValueError(f"{place} has the unknown field {reprlib.repr(unknown[0])}")
    if missing := sorted(fields.keys() - value.keys() - set(_OPTIONAL)):
        raise ValueError(f"{place} lacks the field {missing[0]!r}")
    for name, field in value.items():
        allowed, path = fields[name], name if fields is _FILE else f"{place}.{name}"
        if isinstance(allowed, dict):
            _check(field, allowed, path)
        elif wanted := _mismatch(field, allowed):
            raise ValueError(f"{path} is {reprlib.repr(field)}, but must be {wanted}")


def _mismatch(value: Any, allowed: Any) -> str | None:
    """What the value should have been, or `None` if it is allowed."""
    if isinstance(allowed, range):
        fits = type(value) is int and value in allowed
        return None if fits else f"an integer from {allowed.start} to {allowed.stop - 1}"
    if isinstance(allowed, tuple):
        fits = type(value) is type(allowed[0]) and value in allowed
        return None if fits else f"one of {json.dumps(allowed)}"
    if isinstance(allowed, re.Pattern):
        fits = isinstance(value, str) and bool(allowed.fullmatch(value))
        return None if fits else f"a string that matches {allowed.pattern}"
    return None if isinstance(value, allowed) else f"a {allowed.__name__}"
