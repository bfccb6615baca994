"""Sorts a checkpoint's tensors into quantised layers, and refuses those that would be lost."""

import collections
import re
from collections.abc import Iterator

from jax_ltgemm._checkpoints.files import Tensor
from jax_ltgemm._checkpoints.layer import Kind, Layer
from jax_ltgemm._core.dtypes import FP8
from jax_ltgemm._quantize.frozen import Frozen

# What a model itself adds to a layer's result. The second is that of DeepSeek's routers.
_BIASES = (".bias", ".e_score_correction_bias", "_bias")
# These only say how to round activations or the attention's cache, which we keep in 16 bits.
_FOR_ROUNDING = re.compile(
    r"(\.(output|q|k|v|kv|prob)|(\.|proj_)input|[._]activation)"
    r"_(scale|global_scale|zero_point|scale_ub)$|\.qscale_act$|\.[kv]_proj\.[kv]_bias$"
)
# Names that only a part of a quantised weight has.
_PART = re.compile(
    r"(\.(qzeros|g_idx|qscale_weight)|_scale_inv|[._]weight_(g_idx|zero_point|(global_)?scale.*))$"
)
# ModelOpt multiplies a layer's input by the first, and AutoAWQ divides it by the second.
_INPUT_FACTOR = re.compile(r"pre_quant_scale$|(^|\.)(act|act_fn|gelu_impl)\.scales$")


def find_layers(tensors: dict[str, Tensor]) -> list[Layer]:
    """Makes a layer of each tensor of codes, and gives it the tensors that are named after it."""
    stems = {stem for name in tensors for stem in _stems(name)}
    kinds: dict[str, Kind] = collections.defaultdict(Kind)
    layers: dict[str, Layer] = {}
    for name, tensor in sorted(tensors.items()):
        if (codes := _suffix_of_codes(tensor, name in stems)) is not None:
            prefix = name.removesuffix(codes)
            kind = kinds[re.sub(r"\b\d+\b", "", prefix)]
            if prefix not in layers:
                layers[prefix] = Layer(prefix, codes, kind)
                kind.layers.append(layers[prefix])
    for name, tensor in tensors.items():
        for stem in (name, *_stems(name)):
            layer, suffix = layers.get(stem), name.removeprefix(stem)
            # The module `up_2` has nothing to do with the module `up`.
            if layer and (suffix.startswith(".") or not layer.is_module):
                if suffix not in _BIASES:
                    layer.tensors[suffix] = tensor
                break
    return list(layers.values())


def _stems(name: str) -> Iterator[str]:
    """What comes before each separator, the longest first."""
    return (name[: x.start()] for x in reversed(list(re.finditer("[._]", name))))


def _suffix_of_codes(tensor: Tensor, has_companions: bool) -> str | None:
    name = tensor.name
    if packed := re.search(r"\.(qweight|weight_packed)$", name):
        return packed[0]
    if name.endswith(".weight") and (_is_narrow(tensor) or tensor.dtype.kind in "iu"):
        return ".weight"
    module, _, last = name.rpartition(".")
    if not _is_narrow(tensor) or re.search("scale|zero", last):
        return None
    if blocks := re.search("[._]blocks$", name):
        return blocks[0]
    # Stacked experts are parameters with names of their own. Bytes may also be masks or tables.
    is_weight = has_companions or last.endswith("proj") or (module and tensor.dtype in FP8)
    return "" if is_weight and len(tensor.shape) >= 2 else None


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype.itemsize == 1 and tensor.dtype != bool


def without_input_factors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops the factors that are all 1, and refuses any other."""
    factors = {name for name in tensors if _INPUT_FACTOR.search(name)}
    for name in sorted(factors):
        if (tensors[name].read() != 1).any():
            raise ValueError(
                f"{tensors[name]} scales each input of a quantised layer, which a Quantized or a "
                "Packed cannot do. Use a checkpoint of this model in another format, such as GPTQ "
                "or FP8."
            )
    return {name: tensor for name, tensor in tensors.items() if name not in factors}


def check_all_taken(layer: Layer, weight: Frozen) -> None:
    """A tensor that lies beside the codes is likely to change what the layer computes."""
    for suffix, tensor in layer.tensors.items():
        if suffix in layer.taken:
            continue
        if tensor.name == layer.name:
            raise ValueError(f"The checkpoint holds {layer.name} both quantised and unquantised.")
        for_each_channel = weight.ndim == 2 and tensor.size > 1 and tensor.size in weight.shape
        is_bias = suffix.endswith("_bias")
        if not _FOR_ROUNDING.search(tensor.name) or (for_each_channel and not is_bias):
            layer.refuse(
                suffix,
                "lies beside a quantised weight, but is no part of its format, so the layer's "
                "result could be wrong. Remove the tensor if the model does not need it",
            )


def plain_tensors(tensors: dict[str, Tensor], layers: list[Layer]) -> list[Tensor]:
    """The tensors of a quantised checkpoint that become arrays."""
    owned = {tensor.name for layer in layers for tensor in layer.tensors.values()}
    has_qweight = any(layer.codes == ".qweight" for layer in layers)
    plain = []
    for name, tensor in tensors.items():
        if name in owned or _is_for_rounding(tensor, tensors):
            continue
        is_scale = re.search("[._]scales?$", name) and _is_narrow(tensor)
        if _PART.search(name) or is_scale or (has_qweight and name.endswith(".scales")):
            raise ValueError(
                f"{tensor} is part of a quantised weight, but the layer lacks its codes, or is "
                "not in the format that the configuration names."
            )
        plain.append(tensor)
    return plain


def names_of_arrays(tensors: dict[str, Tensor], *, is_quantised: bool) -> set[str]:
    """The tensors that `load` would return as they are. It reads none of them."""
    if not is_quantised:
        check_is_unquantised(tensors)
        return set(tensors)
    plain = plain_tensors(tensors, find_layers(tensors))
    return {tensor.name for tensor in plain if not _INPUT_FACTOR.search(tensor.name)}


def _is_for_rounding(tensor: Tensor, tensors: dict[str, Tensor]) -> bool:
    """A model's own parameter may have such a name, if it is a vector or belongs to no product."""
    module, _, last = tensor.name.rpartition(".")
    if last in ("input_scale", "output_scale") and f"{module}.weight" not in tensors:
        return False
    return bool(_FOR_ROUNDING.search(tensor.name)) and tensor.shape[-1:] in ((), (1,))


def check_is_unquantised(tensors: dict[str, Tensor]) -> None:
    """Without settings, the only codes that stand for themselves are FP8 weights with no scales."""
    parts = [tensor for name, tensor in tensors.items() if _PART.search(name)]
    has_scales = any("scale" in name for name in tensors)
    for layer in find_layers(tensors):
        codes = layer.peek(layer.codes)
        if has_scales or len(layer.tensors) > 1 or codes.dtype not in FP8:
            parts.append(codes)
    if parts:
        raise ValueError(
            f"{parts[0]} is part of a quantised weight, but config.json has no quantization_config "
            "to say how it is scaled. Use the config.json that was published with these tensors."
        )
