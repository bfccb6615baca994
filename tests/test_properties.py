"""Random mixes of every option, shape and vmap, against the formula."""

import jax
import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.oracle import BF16, C64, E4M3, F16, F32, I8, assert_right, bias_of, distinct, integers

SIZES = st.sampled_from([1, 2, 5, 16, 33, 129, 256])


@st.composite
def products(draw):
    """The shape and the maker of each array, and the other options."""
    dtype = draw(st.sampled_from([F32, BF16, F16, C64, E4M3, E4M3, E4M3, I8]))
    m, n, k = draw(SIZES), draw(SIZES), draw(SIZES)
    batch = draw(st.sampled_from([(), (), (2,), (3, 2)]))

    def broadcastable(shape, keep_rank=False):
        shape = shape if keep_rank else shape[draw(st.integers(0, len(shape))) :]
        return tuple(size if draw(st.booleans()) else 1 for size in shape)

    def small(dtype):
        return lambda shape: integers(shape, dtype)

    options, arrays = {"precision": "highest"}, {}
    for name, matrix in (("a", (m, k)), ("b", (k, n))):
        options[f"transpose_{name}"] = draw(st.booleans())
        shape = broadcastable(batch) + (matrix[::-1] if options[f"transpose_{name}"] else matrix)
        arrays[name] = shape, small(dtype)
        if draw(st.booleans()):
            tiles = [draw(st.sampled_from([1, size, -(-size // 128)])) for size in shape[-2:]]
            arrays[f"{name}_scale"] = (*broadcastable(shape[:-2], True), *tiles), distinct

    out_batch = np.broadcast_shapes(arrays["a"][0][:-2], arrays["b"][0][:-2])
    if draw(st.booleans()):
        arrays["c"] = broadcastable((*out_batch, m, n)), small(draw(st.sampled_from([BF16, F32])))
    if draw(st.booleans()):
        arrays["bias"] = (n,), lambda shape: bias_of(*shape)
    for name in ("alpha", "beta", "out_scale"):
        where = draw(st.sampled_from([None, None, "host", "device"]))
        if where == "host":
            options[name] = 0.375
        elif where == "device":
            arrays[name] = (), distinct
    if dtype != C64:
        options["activation"] = draw(st.sampled_from([None, "relu", "gelu"]))
        options["out_dtype"] = draw(st.sampled_from([None, None, F32, E4M3]))
    options["return_amax"] = draw(st.sampled_from([False, False, False, True]))
    return arrays, options


@pytest.mark.parametrize("round_", range(4))
def test_any_product_under_any_vmaps(gemm, round_):
    @seed(round_)
    @settings(max_examples=25, derandomize=False, suppress_health_check=[HealthCheck.too_slow])
    @given(products(), st.data())
    def run(product, data):
        makers, options = product
        shapes = {name: list(shape) for name, (shape, _) in makers.items()}

        def function(arrays):
            return gemm(**arrays, **options)

        levels = []
        for size in data.draw(st.sampled_from([(), (2,), (2, 3)])):
            mapped = data.draw(st.sets(st.sampled_from(sorted(shapes)), min_size=1))
            axes = dict.fromkeys(shapes)
            for name in sorted(mapped):
                axes[name] = data.draw(st.integers(0, len(shapes[name])))
                shapes[name].insert(axes[name], size)
            function = jax.vmap(function, (axes,))
            levels.insert(0, (size, axes))

        arrays = {name: make(tuple(shapes[name])) for name, (_, make) in makers.items()}
        results = jax.device_get(jax.jit(function)(arrays))
        for index in np.ndindex(*(size for size, _ in levels)):
            example = arrays
            for i, (_, axes) in zip(index, levels, strict=True):
                example = {
                    name: array if axes[name] is None else np.take(array, i, axes[name])
                    for name, array in example.items()
                }
            assert_right(jax.tree.map(lambda x, i=index: x[i], results), **example, **options)

    run()
