"""Finds a folder's tensors, and reads them one at a time.

The safetensors library parses and checks each header. It has no NumPy arrays in FP8, and its
`deserialize` holds a whole file twice, so NumPy reads the bytes that the header describes.
"""

import dataclasses
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import jax.numpy as jnp
import numpy as np
import safetensors

from jax_ltgemm._checkpoints.settings import Settings

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"
_ADAPTER = "adapter_model.safetensors"  # PEFT's, which holds none of the model.
_OTHER_FORMATS = (".bin", ".pt", ".pth", ".gguf", ".h5", ".msgpack")
TYPES = {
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
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def read(self) -> np.ndarray:
        raw = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        return raw.view(self.dtype).reshape(self.shape)

    def __str__(self) -> str:
        return f"{self.name} in {self.path}"


def list_tensors(config: Settings) -> dict[str, Tensor]:
    """Checks every file's header and length, and reads no data."""
    entry = _find_entry(config)
    index = _read_index(entry) if entry and entry.suffix == ".json" else {}
    paths = set(index.values()) or ({entry} if entry else _find_files(config.path.parent))
    # With this file, transformers adds the adapter to the model that lies beside it.
    if (adapter := config.path.with_name("adapter_config.json")).exists():
        raise ValueError(
            f"{adapter} adds an adapter to the model, which load cannot apply. Merge it with "
            "PEFT's merge_and_unload, or move that file away to load the model without it."
        )
    tensors: dict[str, Tensor] = {}
    for path in sorted(paths):
        for tensor in _tensors_in(path):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ValueError(f"{tensors[tensor.name]} is also in {path}.")
    for name, path in index.items():
        if name not in tensors or tensors[name].path != path:
            raise ValueError(f"{entry} places {name} in {path}, which has no such tensor.")
    return tensors


def _find_entry(config: Settings) -> Path | None:
    """The file or the index that transformers would open. Saving again can leave others behind."""
    if "transformers_weights" in config:
        return _path_at(config, "transformers_weights")
    paths = (config.path.with_name(name) for name in (SINGLE_FILE, INDEX))
    return next(filter(os.path.lexists, paths), None)


def _read_index(path: Path) -> dict[str, Path]:
    settings = Settings.read(path)
    index = settings.section("weight_map")
    if not index.values:
        settings.refuse("weight_map", "It must name each tensor's file.")
    return {name: _path_at(index, name) for name in index.values}


def _path_at(settings: Settings, key: str) -> Path:
    # A Windows path knows both separators. Links are followed, as the hub's cache is all links.
    file = settings.get(key, str)
    if PureWindowsPath(file).anchor or ".." in PureWindowsPath(file).parts:
        settings.refuse(key, "That points outside the folder.")
    return settings.path.parent / file


def _find_files(folder: Path) -> set[Path]:
    """The files of a folder that has neither of the usual names."""
    paths = set(folder.glob("[!.]*.safetensors")) - {folder / _ADAPTER}
    if not paths:
        others = sorted(x.name for x in folder.iterdir() if x.suffix in _OTHER_FORMATS)
        hint = (
            f" Only safetensors files can be read, and it has {', '.join(others)}. To convert "
            "the model, open it with transformers and call save_pretrained."
        )
        raise FileNotFoundError(f"{folder} has no {SINGLE_FILE}.{hint if others else ''}")
    for path in sorted(paths):
        if shard := re.fullmatch(r"(.*\D|)(\d+)(-of-(\d+).*)", path.name):
            # Opening a shard that is missing then raises.
            start, number, end, count = shard.groups()
            numbers = (str(i).zfill(len(number)) for i in range(1, int(count) + 1))
            paths |= {folder / f"{start}{i}{end}" for i in numbers}
    return paths


def _tensors_in(path: Path) -> Iterator[Tensor]:
    with path.open("rb") as raw:
        offset = 8 + int.from_bytes(raw.read(8), "little")  # The header follows its length.
    try:
        with safetensors.safe_open(path, "numpy") as file:
            # The library has checked that the tensors fill the rest of the file, with no gaps.
            for name in file.offset_keys():
                entry = file.get_slice(name)
                if entry.get_dtype() not in TYPES:
                    raise ValueError(f"{name} in {path} has unsupported type {entry.get_dtype()}.")
                dtype = np.dtype(getattr(jnp, TYPES[entry.get_dtype()]))
                tensor = Tensor(name, dtype, tuple(entry.get_shape()), path, offset)
                offset += tensor.nbytes
                yield tensor
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or is not a safetensors file ({error}). Download it again."
        ) from None
