"""`load`, which finds a checkpoint's format and reads it one weight at a time."""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._checkpoints import floats, gptq
from jax_ltgemm._checkpoints.compressed_tensors import compressed_tensors
from jax_ltgemm._checkpoints.files import Tensor, list_tensors
from jax_ltgemm._checkpoints.layer import Format, Layer
from jax_ltgemm._checkpoints.settings import Settings
from jax_ltgemm._core.dtypes import EIGHT_BIT, U8
from jax_ltgemm._quantize.frozen import Weight

# By their `quant_method`.
_FORMATS = {
    "fp8": floats.fp8,
    "compressed-tensors": compressed_tensors,
    "gptq": gptq.gptq,
    "awq": gptq.awq,
    "mxfp4": floats.mxfp4,
    "modelopt": floats.modelopt,
}
# The scales and zero points of activations, and of the attention's cache.
_FOR_ACTIVATIONS = re.compile(
    r"(\.(input|output|q|k|v|kv|prob)|[._]activation)_(scale|global_scale|zero_point)$"
)
# Names that only a part of a quantised weight has, and those that it has if its type is narrow.
_PART = re.compile(r"\.(qweight|qzeros|g_idx|weight_(packed|g_idx|zero_point|(global_)?scale.*))$")
_NARROW_PART = re.compile(r"[._](weight|proj|blocks|scales)$")


def load(directory: str | os.PathLike[str], *, progress: bool = True) -> dict[str, Weight]:
    """Reads a Hugging Face folder of safetensors files onto JAX's default device.

    It reads unquantised checkpoints, FP8, compressed-tensors, GPTQ, AWQ, MXFP4 and NVFP4. The
    tensors of a quantised layer become one `Quantized` or `Packed`, with the name and the shape
    `[out, in]` that the unquantised weight has. So `linear(x, params[name].T)` works for every
    format. gpt-oss's experts are `[E, in, out]`. Scales for activations are dropped, and all
    other tensors become arrays. The host holds one layer at a time.

    Args:
        directory: Holds `config.json`, and one or several safetensors files.
        progress: Whether to show on standard error how much has been read.

    Raises:
        OSError: A file is missing or cannot be read.
        ValueError: The format is unsupported or does not match the tensors, a file is truncated,
            or the index points outside the folder.
    """
    folder = Path(directory)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(
            f"There is no {folder / 'config.json'}. Pass the local folder that holds config.json "
            "and the safetensors files, such as huggingface_hub.snapshot_download returns."
        )
    format = _find_format(folder)
    unread = list_tensors(folder)
    if format:
        unread = {name: x for name, x in unread.items() if not _FOR_ACTIVATIONS.search(name)}

    params: dict[str, Weight] = {}
    total, shown = len(unread), None
    for name, weight in _read_weights(unread, format):
        if name in params:
            raise ValueError(f"{folder} holds {name} both quantised and unquantised.")
        params[name] = jax.block_until_ready(weight)  # The host's copy can then be freed.
        percent = 100 * (total - len(unread)) // total
        if progress and percent != shown:
            line = f"\rLoading {folder}: {percent}% of {total} tensors"
            print(line, end="" if unread else "\n", file=sys.stderr, flush=True)
            shown = percent
    return dict(sorted(params.items()))


def _find_format(folder: Path) -> Format | None:
    config = Settings.read(folder / "config.json")
    places = (
        config.section("quantization_config"),
        config.section("text_config").section("quantization_config"),  # Of a multimodal model.
        config.section("compression_config"),  # As early compressed-tensors named it.
    )
    settings = next((place for place in places if place.values), None)
    method = settings.values.get("quant_method") if settings else None
    if method in (None, "modelopt") and (path := folder / "hf_quant_config.json").exists():
        return floats.modelopt(Settings.read(path).section("quantization"))
    if settings:
        return _FORMATS[settings.choice("quant_method", _FORMATS)](settings)
    if (path := folder / "quantize_config.json").exists():  # Early AutoGPTQ wrote only this.
        settings = Settings.read(path)
        return _FORMATS[settings.choice("quant_method", _FORMATS, "gptq")](settings)
    return None


def _read_weights(unread: dict[str, Tensor], format: Format | None) -> Iterator[tuple[str, Weight]]:
    """Empties `unread`. A layer's tensors may lie in different files."""
    if format:
        for name in list(unread):
            if marker := re.search(f"(?:{format.marker})$", name):
                prefix = name[: marker.start()]
                yield prefix + format.suffix, format.read(Layer(prefix, unread))
    for tensor in unread.values():
        _check_is_plain(tensor, format)
    for name in list(unread):
        yield name, _read_array(unread.pop(name))


def _check_is_plain(tensor: Tensor, format: Format | None) -> None:
    """Codes that came without their scales would silently give wrong results."""
    is_narrow = tensor.dtype in (*EIGHT_BIT, U8)
    if format is None:
        if _PART.search(tensor.name) or (is_narrow and tensor.name.endswith("blocks")):
            raise ValueError(
                f"{tensor} is part of a quantised weight, but config.json has no "
                "quantization_config."
            )
    elif _PART.search(tensor.name) or (is_narrow and _NARROW_PART.search(tensor.name)):
        raise ValueError(
            f"{tensor} is part of a quantised weight, but the layer lacks its other tensors, or "
            "is not in the format that the configuration names."
        )


def _read_array(tensor: Tensor) -> jax.Array:
    values = tensor.read()
    narrowed = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    if values.dtype.kind in "iu" and not np.array_equal(narrowed, values):
        raise ValueError(f"{tensor} has values that need 64 bits. Turn jax_enable_x64 on.")
    return jnp.asarray(narrowed)
