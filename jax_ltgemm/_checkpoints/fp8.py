"""The formats that transformers calls `fp8`, `fbgemm_fp8` and `mxfp4`."""

from jax_ltgemm._checkpoints.floats import FP8_BLOCKS, read_floats, read_mxfp4_blocks
from jax_ltgemm._checkpoints.layer import Format, Layer
from jax_ltgemm._checkpoints.settings import Settings
from jax_ltgemm._quantize.frozen import Frozen


def fp8(settings: Settings) -> Format:
    """The tensors' types tell what `fmt`, `format` and `expert_dtype` would."""
    settings.choice("scale_fmt", ("float", "ue8m0"), "float")
    block = settings.choice("weight_block_size", (*FP8_BLOCKS, None))
    # Despite its name, `scale_inv` multiplies the codes. Only GPTQModel divides by it.
    implied = "inverse" if "weight_scale_method" in settings else None
    divides = settings.choice("weight_scale_semantics", ("inverse", None), implied) is not None

    def read(layer: Layer) -> Frozen:
        inverse = f"{layer.codes}_scale_inv"
        # DeepSeek-V4 and Mistral use the last two.
        names = (inverse, f"{layer.codes}_scale", ".scale", ".qscale_weight")
        suffix = inverse if divides else next((x for x in names if x in layer), inverse)
        return read_floats(layer, suffix, block, divides=divides)

    return Format(read)


def fbgemm_fp8(settings: Settings) -> Format:
    return Format(lambda layer: read_floats(layer, f"{layer.codes}_scale", outputs_last=True))


def mxfp4(settings: Settings) -> Format:
    return Format(read_mxfp4_blocks)
