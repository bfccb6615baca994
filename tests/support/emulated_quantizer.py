"""An emulator of the quantiser's FFI call, with the layouts of `cuda/kernels/quantize.cu`."""

import jax.numpy as jnp

from jax_ltgemm._core.activations import apply_gate, parse_activation
from jax_ltgemm._core.axes import pad_axis
from jax_ltgemm._quantize import reference
from tests.support.oracle import BF16, F16, F32, I32

_BLOCKS = {name: block for block, name in reference.TILES.items()}


def launch(call, operands):
    kernel, results = call.kernel, call.results
    activation = None if call.activation == "none" else parse_activation(call.activation)
    tiles = {"straight": call.straight_tile, "transposed": call.transposed_tile}
    kinds = {name: kind for name, kind in tiles.items() if kind != "absent"}
    inputs, found = [operands[name] for name in ("input", "gate", "up") if name in operands], {}
    ((shape, dtype),) = {(x.shape, x.dtype) for x in inputs}
    assert len(shape) == 3 and 0 not in shape and dtype in (BF16, F16, F32)
    assert (activation is None) == (len(inputs) == 1)
    if "slabs" in operands:
        inputs = [_slabs(x, operands["slabs"]) for (x,) in inputs]
    for i, x in enumerate(apply_gate(activation, inputs)):
        for name, kind in kinds.items():
            block, data_name, scale_name = _BLOCKS[kind], f"{name}_{i}", f"{name}_scale_{i}"
            assert (scale_name in operands) == (-1 in block)
            scale = reference.maxima(x, block)
            if kernel == "cast":
                data = results[data_name]
                copy = reference.Copy(data.dtype, block, transposed=name == "transposed")
                assert operands.get(scale_name, scale).shape == scale.shape
                scale = operands.get(scale_name, reference.scale_for(scale, copy.dtype))
                found[data_name] = pad_axis(reference.cast(x, scale, copy), 2, data.shape[2])
                if "slabs" in operands:  # The kernel does not write the empty ones.
                    is_empty = operands["slabs"][:, 1, None, None] == 0
                    found[data_name] = jnp.where(is_empty, jnp.nan, found[data_name])
            if scale_name in results:
                swapped = kind == "row_blocks" or (kind, name) == ("squares", "transposed")
                found[scale_name] = jnp.swapaxes(scale, 1, 2) if swapped else scale
    return found


def _slabs(x, slabs):
    assert slabs.shape[1:] == (2,) and slabs.dtype == I32
    row = jnp.arange(128)[None]
    rows = x.take(slabs[:, :1] + row, 0, mode="clip")
    return jnp.where((row < slabs[:, 1:])[..., None], rows, 0)
