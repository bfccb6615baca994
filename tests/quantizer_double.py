"""A stand-in for the quantiser's FFI call, which keeps to the layouts of `cuda/quantize.cu`."""

import jax.numpy as jnp

from jax_ltgemm._fp8 import tiles
from tests.oracle import BF16, F16, F32

_BLOCKS = {name: block for block, name in tiles.TILES.items()}


def launch(kernel, kinds, operands, results):
    """Takes the place of `jax_ltgemm._fp8.kernels.launch`."""
    x, found = operands["input"], {}
    assert x.ndim == 3 and x.size and x.dtype in (BF16, F16, F32)
    for name, kind in kinds.items():
        block, scale_name = _BLOCKS[kind], f"{name}_scale"
        assert (scale_name in operands) == (-1 in block)
        scale = tiles.maxima(x, block)
        if kernel == "cast":
            copy = tiles.Copy(results[name].dtype, block, transposed=name == "transposed")
            assert operands.get(scale_name, scale).shape == scale.shape
            scale = operands.get(scale_name, tiles.scale_for(scale, copy.dtype))
            found[name] = tiles.pad_axis(tiles.cast(x, scale, copy), 2, results[name].shape[2])
        if scale_name in results:
            swapped = kind == "row_blocks" or (kind, name) == ("squares", "transposed")
            found[scale_name] = jnp.swapaxes(scale, 1, 2) if swapped else scale
    for name, spec in results.items():
        assert (found[name].shape, found[name].dtype) == (spec.shape, spec.dtype)
    return found
