"""Lowers for the CPU as for a GPU, with emulators in place of the custom calls."""

import contextlib
import functools
from unittest import mock

import jax
from jax.interpreters import mlir

from jax_ltgemm._backends import devices, select
from jax_ltgemm._backends import spread as spread_call
from jax_ltgemm._backends.grouped import call as grouped_call
from jax_ltgemm._backends.weight_only import call as weight_only_call
from jax_ltgemm._gemm.lowering import lower_elsewhere, lower_for_cuda
from jax_ltgemm._gemm.primitive import gemm_p
from jax_ltgemm._quantize import call as quantizer_call
from jax_ltgemm._quantize.lowering import lower as lower_quantizer
from jax_ltgemm._quantize.primitive import quantize_p
from jax_ltgemm._ragged import lowering as ragged_lowering
from jax_ltgemm._ragged.permute import lower_spread, spread_p
from jax_ltgemm._ragged.primitive import ragged_p
from tests.support import (
    emulated_cublaslt,
    emulated_grouped,
    emulated_quantizer,
    emulated_weight_only,
)


def _lower_on_the_cpu(as_for_cuda):
    product = lower_for_cuda if as_for_cuda else lower_elsewhere
    mlir.register_lowering(gemm_p, product, "cpu")
    mlir.register_lowering(quantize_p, functools.partial(lower_quantizer, as_for_cuda), "cpu")
    grouped = ragged_lowering.lower_for_cuda if as_for_cuda else ragged_lowering.lower_elsewhere
    mlir.register_lowering(ragged_p, grouped, "cpu")
    mlir.register_lowering(spread_p, functools.partial(lower_spread, as_for_cuda), "cpu")
    jax.clear_caches()


@contextlib.contextmanager
def planner_on_the_cpu(launch=emulated_cublaslt.launch):
    """Lowers for the CPU as for an H100, with emulators in place of cuBLASLt and our kernels."""
    _lower_on_the_cpu(as_for_cuda=True)
    try:
        with (
            mock.patch.object(
                select, "BACKENDS", (*select.BACKENDS[:-1], emulated_cublaslt.backend(launch))
            ),
            mock.patch.object(quantizer_call, "launch", emulated_quantizer.launch),
            mock.patch.object(grouped_call, "launch", emulated_grouped.launch),
            mock.patch.object(spread_call, "launch", emulated_grouped.spread),
            mock.patch.object(weight_only_call, "launch", emulated_weight_only.launch),
            mock.patch.object(devices, "current_device", lambda: devices.ASSUMED_H100),
        ):
            yield
    finally:
        _lower_on_the_cpu(as_for_cuda=False)
