"""Writes safetensors files one weight at a time, which the safetensors library cannot do."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO

import numpy as np

from jax_ltgemm._checkpoints.files import INDEX, SINGLE_FILE, TYPES
from jax_ltgemm._checkpoints.staging import Stage

TYPE_CODES = {name: code for code, name in TYPES.items()}
Spec = tuple[np.dtype, tuple[int, ...]]  # A tensor's type and shape.


@dataclasses.dataclass(frozen=True)
class Entry:
    """The tensors of one weight, which stay in one file. `fetch` gives their names and values."""

    specs: dict[str, Spec]
    fetch: Callable[[], Iterable[tuple[str, np.ndarray]]]

    @property
    def nbytes(self) -> int:
        return sum(map(_count_bytes, self.specs.values()))


def write_shards(
    stage: Stage, entries: list[Entry], max_bytes: int, report: Callable[[int], Any]
) -> None:
    """Calls `report` with the size of each tensor that has been written."""
    shards, room = list[list[Entry]](), 0
    for entry in entries:
        if not shards or entry.nbytes > room:
            shards.append([])
            room = max_bytes
        shards[-1].append(entry)
        room -= entry.nbytes

    places: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        with stage.create(name if len(shards) > 1 else SINGLE_FILE) as file:
            _write_file(file, shard, report)
        places |= {tensor: name for entry in shard for tensor in entry.specs}
    if len(shards) > 1:
        index = {"metadata": {"total_size": sum(x.nbytes for x in entries)}, "weight_map": places}
        with stage.create(INDEX) as file:
            file.write(json.dumps(index, indent=2).encode())


def _write_file(file: BinaryIO, entries: list[Entry], report: Callable[[int], Any]) -> None:
    specs = {name: spec for entry in entries for name, spec in entry.specs.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}  # transformers asks for this.
    end = 0
    # With the widest types first, every tensor is aligned for readers that map the file.
    for name in sorted(specs, key=lambda name: -specs[name][0].itemsize):
        (dtype, shape), start, end = specs[name], end, end + _count_bytes(specs[name])
        header[name] = {"dtype": TYPE_CODES[dtype.name], "shape": shape}
        header[name]["data_offsets"] = start, end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for entry in entries:
        for name, values in entry.fetch():
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            file.write(values.ravel().view(np.uint8).data)
            report(values.nbytes)


def _count_bytes(spec: Spec) -> int:
    return spec[0].itemsize * math.prod(spec[1])
