"""`save`, which checks every weight and then writes them one at a time."""

import collections
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_ltgemm._checkpoints import architecture, encoding, grouping, staging
from jax_ltgemm._checkpoints.encoding import GroupSizes, Pending, Scheme, Unwritable
from jax_ltgemm._checkpoints.files import Tensor
from jax_ltgemm._checkpoints.methods import without_quantization
from jax_ltgemm._checkpoints.progress import bar_of_bytes
from jax_ltgemm._checkpoints.shards import TYPE_CODES, Entry, write_shards
from jax_ltgemm._core.checks import check_flags
from jax_ltgemm._quantize.frozen import Frozen, Weight

_HEAD = "lm_head"


def save(
    params: Mapping[str, Weight | np.ndarray],
    directory: str | os.PathLike[str],
    *,
    config: Mapping[str, Any],
    max_shard_bytes: int = 5 * 10**9,
    progress: bool = True,
) -> None:
    """Writes a Hugging Face folder in the compressed-tensors format, which transformers opens.

    `load` returns the same values from it exactly. A partial group is written as smaller groups: if
    one weight has 576 inputs, all groups of 128 become two of 64. The host holds one weight at a
    time. A save that fails or is killed leaves nothing that a reader takes for a checkpoint, and
    can be repeated.

    Args:
        params: Arrays and frozen weights by name, as `load` returns them, or as
            `quantize_weights` makes of those. A frozen weight is a `Linear`'s `.weight`, of shape
            `[out, in]`: integers of 4 or 8 bits, FP8 in e4m3, MXFP4 or NVFP4.
        directory: It is created if need be, and may hold other files, such as a tokenizer's.
        config: The model's `config.json`. Its `quantization_config` is replaced.
        max_shard_bytes: The most bytes of tensors in one file, unless a single weight has more.
        progress: Whether to show on standard error how much has been written.

    Raises:
        ValueError: The format cannot hold one of the weights. Nothing has been written.
        FileExistsError: The folder already holds a checkpoint.
        OSError: A file cannot be written, as on a full disk.
    """
    _check_arguments(params, config, max_shard_bytes)
    check_flags(progress=progress)
    folder = Path(directory)
    staging.check_is_free(folder)

    sizes = encoding.choose_group_sizes(x for x in params.values() if isinstance(x, Frozen))
    entries, targets = {}, collections.defaultdict[Scheme, list[str]](list)
    for name, weight in sorted(params.items()):
        try:
            _check_is_at_hand(name, weight)
            if isinstance(weight, Frozen):
                scheme, entries[name] = _frozen_entry(name, weight, sizes)
                _check_is_linear(name, config)
                targets[scheme] += _modules_of(name, config)
            else:
                entries[name] = _array_entry(name, weight)
        except Unwritable as reason:
            raise ValueError(f"{name} {reason}.") from None
    _check_names(params, entries, folder)
    stored = without_quantization(config)
    stored.pop("transformers_weights", None)  # It names the old checkpoint's file.
    if targets:
        stored["quantization_config"] = _settings(targets, params, config)
    try:
        text = json.dumps(stored, indent=2) + "\n"
    except TypeError as error:
        raise TypeError(f"config must hold only what JSON can: {error}.") from None

    total = sum(entry.nbytes for entry in entries.values())
    with staging.staged(folder) as stage, bar_of_bytes(f"Saving {folder}", total, progress) as bar:
        write_shards(stage, list(entries.values()), max_shard_bytes, bar.update)
        with stage.create(staging.CONFIG) as file:
            file.write(text.encode())


def _check_arguments(params: Any, config: Any, max_shard_bytes: Any) -> None:
    if not isinstance(params, Mapping) or not all(isinstance(name, str) for name in params):
        raise TypeError("params must be a dict of weights by name, like the one that load returns.")
    if not params:
        raise ValueError("params is empty. Pass the model's weights by name.")
    if not isinstance(config, Mapping):
        raise TypeError(
            f"config is a {type(config).__name__}. Pass the model's config.json as a dict, from "
            "json.load or a configuration's to_dict()."
        )
    if not isinstance(max_shard_bytes, int | float | np.integer) or not max_shard_bytes >= 1:
        raise ValueError(f"max_shard_bytes is {max_shard_bytes!r}. Pass a positive number.")


def _check_is_at_hand(name: str, weight: Any) -> None:
    for leaf in jax.tree.leaves(weight) if isinstance(weight, Frozen) else [weight]:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic)
        if not is_array or isinstance(leaf, jax.core.Tracer):
            raise TypeError(
                f"{name} holds a {type(leaf).__name__}. Pass a flat dict of arrays and frozen "
                "weights, with names such as model.layers.0.mlp.up_proj.weight, outside jit."
            )
        if isinstance(leaf, jax.Array) and not leaf.is_fully_addressable:
            raise Unwritable(
                "lies partly in other processes. Gather it with multihost_utils.process_allgather, "
                "and save from one process"
            )


def _array_entry(name: str, array: Any) -> Entry:
    if array.dtype.name not in TYPE_CODES or not array.dtype.isnative:
        raise Unwritable(f"has type {array.dtype}, which safetensors lacks. Convert it with astype")
    return Entry({name: (array.dtype, array.shape)}, lambda: [(name, encoding.to_host(array))])


def _frozen_entry(name: str, weight: Frozen, sizes: GroupSizes) -> tuple[Scheme, Entry]:
    """The weight is encoded again when it is written, so that its scales need not be kept."""
    module = name.removesuffix(".weight")

    def fetch() -> Iterator[tuple[str, np.ndarray]]:
        for suffix, tensor in encoding.encode(name, weight, sizes)[1].items():
            yield module + suffix, tensor.compute() if isinstance(tensor, Pending) else tensor

    scheme, tensors = encoding.encode(name, weight, sizes)
    return scheme, Entry({module + key: (x.dtype, x.shape) for key, x in tensors.items()}, fetch)


def _check_is_linear(name: str, config: Mapping[str, Any]) -> None:
    module, remedy = name.removesuffix(".weight"), "Leave it unquantised, or dequantize() it"
    if module == name:
        raise Unwritable(f"is quantised, so its name must end in .weight. {remedy}, or rename it")
    if architecture.is_conv1d(module, config):
        raise Unwritable(f"belongs to a Conv1D, which compressed-tensors cannot quantise. {remedy}")
    if architecture.is_embedding(module):
        raise Unwritable(f"is an embedding, whose packed codes transformers cannot open. {remedy}")
    if module == _HEAD and config.get("tie_word_embeddings"):
        raise Unwritable(
            f"is quantised, but config ties it to the embedding. {remedy}, or set "
            "tie_word_embeddings to false"
        )


def _check_names(params: Mapping[str, Any], entries: dict[str, Entry], folder: Path) -> None:
    """`load` goes by names, and must not take an array for a part of a quantised weight."""
    tensors = {
        name: Tensor(name, *spec, folder, 0)
        for entry in entries.values()
        for name, spec in entry.specs.items()
    }
    arrays = {name for name, weight in params.items() if not isinstance(weight, Frozen)}
    remedy = "Rename it, leave it out, or make it part of a Quantized or a Packed."
    try:
        lost = arrays - grouping.names_of_arrays(tensors, is_quantised=len(arrays) < len(params))
    except ValueError as error:
        raise ValueError(f"load would refuse an array. {remedy} It would say: {error}") from None
    if lost:
        raise ValueError(f"load would take {min(lost)} for a part of a quantised layer. {remedy}")


def _modules_of(name: str, config: Mapping[str, Any]) -> list[str]:
    return architecture.names_in_transformers(name.removesuffix(".weight"), config)


def _settings(
    targets: dict[Scheme, list[str]], params: Mapping[str, Any], config: Mapping[str, Any]
) -> dict[str, Any]:
    """Targets are the modules' names, so that none overlap, and none catches another layer."""
    # transformers 5 fuses a layer's experts, and reads them with the first group's settings.
    schemes = sorted(targets, key=lambda x: not any(".experts." in name for name in targets[x]))
    groups = {f"group_{i}": x.as_group(targets[x]) for i, x in enumerate(schemes)}
    formats = {scheme.format for scheme in targets}
    matrices = (name for name, x in params.items() if name.endswith(".weight") and x.ndim == 2)
    # A tied head has no tensor.
    modules = {_HEAD, *(module for name in matrices for module in _modules_of(name, config))}
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": sorted(modules.difference(*targets.values())),
    }
