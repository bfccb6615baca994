"""`load`, which reads a checkpoint one weight at a time."""

import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from jax_ltgemm._checkpoints import architecture, grouping
from jax_ltgemm._checkpoints.files import Tensor, list_tensors
from jax_ltgemm._checkpoints.layer import Format, Layer
from jax_ltgemm._checkpoints.methods import find_format
from jax_ltgemm._checkpoints.progress import bar_of_bytes
from jax_ltgemm._checkpoints.settings import Settings
from jax_ltgemm._quantize.frozen import Frozen, Weight


def load(directory: str | os.PathLike[str], *, progress: bool = True) -> dict[str, Weight]:
    """Reads a Hugging Face folder of safetensors files onto JAX's default device.

    It reads unquantised checkpoints, FP8, compressed-tensors, GPTQ, AWQ, auto-round, MXFP4 and
    ModelOpt's formats. The tensors of a quantised layer become one `Quantized` or `Packed`, with
    the name and the shape that the unquantised weight has, which is `[out, in]` for a `Linear`. So
    `linear(x, params[name].T)` works for every format. Layers of one kind and format have the same
    tree structure, and can be stacked. Scales that only round activations are dropped, and all
    other tensors become arrays. The host holds one layer at a time.

    Args:
        directory: Holds `config.json`, and one or several safetensors files.
        progress: Whether to show on standard error how much has been read.

    Raises:
        OSError: A file is missing or cannot be read.
        ValueError: The format is unsupported or does not match the tensors, a tensor or a setting
            changes a quantised layer in a way that its weight cannot hold, a file is truncated, or
            the index points outside the folder.
    """
    folder = Path(directory)
    if not (folder / "config.json").is_file():
        raise FileNotFoundError(
            f"There is no {folder / 'config.json'}. Pass the local folder that holds config.json "
            "and the safetensors files, such as huggingface_hub.snapshot_download returns."
        )
    config = Settings.read(folder / "config.json")
    format = find_format(config)
    tensors = list_tensors(config)
    if format:
        tensors = grouping.without_input_factors(tensors)
        layers = grouping.find_layers(tensors)
        plain = grouping.plain_tensors(tensors, layers)
    else:
        grouping.check_is_unquantised(tensors)
        plain, layers = list(tensors.values()), []

    params: dict[str, Weight] = {}
    total = sum(tensor.nbytes for tensor in plain) + sum(layer.nbytes for layer in layers)
    with bar_of_bytes(f"Loading {folder}", total, progress) as bar:
        # Waiting for each weight lets the host's copy of it be freed.
        for layer in layers:
            assert format
            params[layer.name] = jax.block_until_ready(_read_layer(layer, format, config))
            bar.update(layer.nbytes)
        for tensor in plain:
            params[tensor.name] = jax.block_until_ready(_read_array(tensor))
            bar.update(tensor.nbytes)
    return dict(sorted(params.items()))


def _read_layer(layer: Layer, format: Format, config: Settings) -> Frozen:
    weight = format.read(layer)
    grouping.check_all_taken(layer, weight)
    # GPTQ stores an embedding [V, D] as a `Linear` with V inputs.
    is_table = layer.codes == ".qweight" and (
        architecture.is_embedding(layer.prefix)
        or architecture.has_vocabulary_as_inputs(layer.prefix, weight.shape, config.values)
    )
    is_conv1d = format.transposes_conv1d and architecture.is_conv1d(layer.prefix, config.values)
    return weight.mT if is_table or is_conv1d else weight


def _read_array(tensor: Tensor) -> jax.Array:
    values = tensor.read()
    narrowed = values.astype(jax.dtypes.canonicalize_dtype(values.dtype), copy=False)
    if values.dtype.kind in "iu" and not np.array_equal(narrowed, values):
        raise ValueError(f"{tensor} has values that need 64 bits. Turn jax_enable_x64 on.")
    return jnp.asarray(narrowed)
