"""What a function becomes when it is lowered for CUDA."""

import dataclasses
import re
from unittest import mock

import jax
import numpy as np

import jax_ltgemm as lt
from jax_ltgemm._backends import devices
from jax_ltgemm._backends.cublaslt import call as cublaslt_call


def spec(shape, dtype):
    return jax.ShapeDtypeStruct(shape, dtype)


@dataclasses.dataclass
class Lowered:
    calls: list[cublaslt_call.Call]
    text: str

    @property
    def call(self):
        (only,) = self.calls
        return only

    @property
    def products(self):
        """How often the call is made. `calls` lists like ones once, as JAX lowers them once."""
        return self.text.count("@ltgemm_matmul")

    @property
    def ops(self):
        """The operations besides the call that can cost time."""
        free = {"constant", "reshape", "custom_call", "return"}
        return set(re.findall(r"stablehlo\.(\w+)", self.text)) - free


def lower(function, *args, device=None):
    """For this machine's GPU if it has one, so that there the library must agree to the plan."""
    device = device or devices.current_device()
    with (
        mock.patch.object(cublaslt_call, "launch", wraps=cublaslt_call.launch) as launch,
        mock.patch.object(devices, "current_device", lambda: device),
    ):
        traced = jax.jit(lambda *args: function(*args)).trace(*args)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return Lowered([call.args[0] for call in launch.call_args_list], text)


def lower_gemm(device=None, **arguments):
    arrays = {
        k: v for k, v in arguments.items() if isinstance(v, np.ndarray | jax.ShapeDtypeStruct)
    }
    return lower(lambda traced: lt.gemm(**arguments | traced), arrays, device=device)


def candidates_of(**arguments):
    """What this machine's GPU offers for gemm's call."""
    call, gpu = lower_gemm(**arguments).call, devices.gpus()[0]
    ask = devices.open_extension(gpu).candidates
    return ask(gpu.local_hardware_id, call.arrays({}), call.attributes())
