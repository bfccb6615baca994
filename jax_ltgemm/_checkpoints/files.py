"""Finds a folder's tensors, and reads them one at a time.

The safetensors library parses and checks each header. It has no NumPy arrays in FP8, and its
`deserialize` holds a whole file twice, so NumPy reads the bytes that the header describes.
"""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import jax.numpy as jnp
import numpy as np
import safetensors

from jax_ltgemm._checkpoints.settings import Settings

_INDEX, _SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_TYPES = {
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "BOOL": "bool",
}


@dataclasses.dataclass(frozen=True)
class Tensor:
    """A tensor that is still on disk."""

    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    path: Path
    offset: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> np.ndarray:
        raw = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        return raw.view(self.dtype).reshape(self.shape)

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


def list_tensors(folder: Path) -> dict[str, Tensor]:
    """Checks every file's header and length, and reads no data."""
    has_index = (folder / _INDEX).exists()
    index = _read_index(folder) if has_index else {}
    tensors: dict[str, Tensor] = {}
    for path in sorted(set(index.values())) if has_index else _find_files(folder):
        for tensor in _tensors_in(path):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ValueError(f"{tensors[tensor.name]} is also in {path}.")
    for name, path in index.items():
        if name not in tensors or tensors[name].path != path:
            raise ValueError(f"{_INDEX} places {name} in {path}, which has no such tensor.")
    return tensors


def _read_index(folder: Path) -> dict[str, Path]:
    settings = Settings.read(folder / _INDEX)
    index = settings.section("weight_map")
    if not index.values:
        settings.refuse("weight_map", "It must name each tensor's file.")
    for name in index.values:
        # A Windows path knows both separators. Links are followed, as the hub's cache is all links.
        path = PureWindowsPath(index.get(name, str))
        if path.anchor or ".." in path.parts:
            index.refuse(name, "That points outside the folder.")
    return {name: folder / file for name, file in index.values.items()}


def _find_files(folder: Path) -> list[Path]:
    """The files of a folder that has no index."""
    paths = {path for path in folder.glob("*.safetensors") if not path.name.startswith(".")}
    if not paths or folder / _SINGLE_FILE in paths:
        return [folder / _SINGLE_FILE]
    for path in sorted(paths):
        if shard := re.fullmatch(r"(.*-)(\d+)-of-(\d+)", path.stem):
            # Opening a shard that is missing then raises.
            stem, number, count = shard.groups()
            numbers = (str(i).zfill(len(number)) for i in range(1, int(count) + 1))
            paths |= {path.with_stem(f"{stem}{i}-of-{count}") for i in numbers}
    return sorted(paths)


def _tensors_in(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as raw:
        offset = 8 + int.from_bytes(raw.read(8), "little")  # The header follows its length.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            # The library has checked that the tensors fill the rest of the file, with no gaps.
            for name in file.offset_keys():
                entry = file.get_slice(name)
                if entry.get_dtype() not in _TYPES:
                    raise ValueError(f"{name} in {path} has unsupported type {entry.get_dtype()}.")
                dtype = np.dtype(getattr(jnp, _TYPES[entry.get_dtype()]))
                tensor = Tensor(name, dtype, tuple(entry.get_shape()), path, offset)
                offset += tensor.nbytes
                yield tensor
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or is not a safetensors file ({error}). Download it again."
        ) from None
