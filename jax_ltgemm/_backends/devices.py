"""The GPU and library that a product is planned for, and the loading of the extension."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

import jax
from jax.extend.backend import backends

from jax_ltgemm._backends import known_faults
from jax_ltgemm._backends.known_faults import Fault, Version, dotted

# Earlier versions give a wrong bias when M or N is 1.
OLDEST_CUBLAS = (12, 8, 4)
# The values of JAX_LTGEMM_AS_GPU, with which tests take another GPU's routes on the one at hand.
OTHER_GPUS = {
    "sm_80": (8, 0),
    "sm_86": (8, 6),
    "sm_89": (8, 9),
    "sm_100": (10, 0),
    "sm_120": (12, 0),
}
# The shared memory that a block may have. Every other GPU since Ampere allows 99 KiB.
_SHARED_KIB: dict[Version, int] = {
    **dict.fromkeys([(8, 0), (8, 7)], 163),
    **dict.fromkeys([(9, 0), (10, 0), (10, 3), (11, 0)], 227),
}


@dataclasses.dataclass(frozen=True)
class Device:
    """A model of GPU, and the libraries that run on it.

    Attributes:
        query_workspaces: Takes a `cublaslt.call.Call`, and gives the workspace in bytes of each
            algorithm that cuBLASLt has for it. It is `None` if there is no library to ask.
        check_compiler: Says why NVRTC cannot compile for this GPU, or returns an empty string.
        others: The host's other models of GPU. Lowering is not told which GPU a program is for, so
            the methods below answer for all of them.
        played_by: Under JAX_LTGEMM_AS_GPU, the capability of the GPU that is really there.
    """

    name: str
    capability: Version
    cublas: Version
    query_workspaces: Callable[[Any], list[int]] | None = None
    check_compiler: Callable[[], str] = lambda: ""
    others: tuple["Device", ...] = ()
    multiprocessors: int = 132
    played_by: Version | None = None

    def __str__(self) -> str:
        return f"{' and '.join(m.name for m in self.models)} with cuBLAS {dotted(self.cublas)}"

    @property
    def models(self) -> tuple["Device", ...]:
        """A `Device` for each model of GPU on this host."""
        return dataclasses.replace(self, others=()), *self.others

    def is_at_least(self, capability: Version) -> bool:
        return all(model.capability >= capability for model in self.models)

    @property
    def shared_bytes(self) -> int:
        return min(_shared_bytes(model.capability) for model in self.models)

    @property
    def has_fp8(self) -> bool:
        return self.is_at_least((8, 9))

    @property
    def widens_fp8_in_mma_sync(self) -> bool:
        """These GPUs have FP8 only in newer instructions, so our kernel widens it to float16."""
        return any((9, 0) <= model.capability < (12, 0) for model in self.models)

    @property
    def is_hopper(self) -> bool:
        return all(model.capability == (9, 0) for model in self.models)

    @property
    def has_row_and_block_scales(self) -> bool:
        return self.cublas >= (12, 9, 1) and self.is_hopper

    def has_fault(self, fault: Fault) -> bool:
        capabilities = (
            x for model in self.models for x in (model.capability, model.played_by) if x
        )
        return any(fault.affects(capability, self.cublas) for capability in capabilities)

    def workspaces(self, call: Any) -> list[int]:
        """The workspace of the i-th algorithm, as the maximum over the models that all have one."""
        answers = [model.query_workspaces(call) for model in self.models if model.query_workspaces]
        return [max(needs) for needs in zip(*answers, strict=False)]

    def why_no_kernels(self) -> str:
        """Why kernels of our own cannot be compiled, or an empty string."""
        return next(filter(None, (model.check_compiler() for model in self.models)), "")


ASSUMED_H100 = Device("an assumed H100", capability=(9, 0), cublas=(13, 1, 0))


def current_device() -> Device:
    """This process's NVIDIA GPUs or, when lowering for one without having one, an H100."""
    first_of_model: dict[str, jax.Device] = {}
    for gpu in gpus():
        first_of_model.setdefault(gpu.device_kind, gpu)
    return _open_all(*first_of_model.values()) if first_of_model else assumed_device()


def assumed_device() -> Device:
    return _acting(ASSUMED_H100)


def acted_capability() -> Version | None:
    """That of the GPU which JAX_LTGEMM_AS_GPU names, if it is set."""
    name = os.environ.get("JAX_LTGEMM_AS_GPU")
    if name and name not in OTHER_GPUS:
        raise ValueError(f"JAX_LTGEMM_AS_GPU must be one of {', '.join(OTHER_GPUS)}, not {name!r}")
    return OTHER_GPUS[name] if name else None


def _acting(device: Device) -> Device:
    if not (capability := acted_capability()):
        return device
    architecture = "sm_{}{}".format(*capability)
    name = f"{device.name} as {architecture}"
    acted = dataclasses.replace(
        device, name=name, capability=capability, played_by=device.capability
    )
    if acted.has_fp8 > device.has_fp8 or acted.shared_bytes > device.shared_bytes:
        raise ValueError(
            f"JAX_LTGEMM_AS_GPU={architecture} needs FP8 or shared memory that {device.name} lacks"
        )
    return acted


def _shared_bytes(capability: Version) -> int:
    return _SHARED_KIB.get(capability, 99) * 1024


@functools.cache
def _open_all(*unlike_gpus: jax.Device) -> Device:
    first, *others = (_acting(_open(gpu)) for gpu in unlike_gpus)
    device = dataclasses.replace(first, others=tuple(others))
    capabilities = [model.played_by or model.capability for model in device.models]
    if warning := known_faults.warning_for(capabilities, device.cublas):
        warnings.warn(f"{device} {warning}", RuntimeWarning, stacklevel=1)
    return device


def gpus() -> list[jax.Device]:
    return jax.local_devices(backend="cuda") if "cuda" in backends() else []


def open_extension(gpu: jax.Device) -> ModuleType:
    """The extension, after it has loaded the libraries that JAX uses for this GPU."""
    _open(gpu)
    return importlib.import_module("jax_ltgemm._extension")


def register_early() -> None:
    """Lets a deserialised export run in a process that lowers nothing. It starts no backend."""
    for major in (12, 13):
        if importlib.util.find_spec(f"jax_cuda{major}_plugin"):
            # A missing extension is reported by `_open`, if a GPU turns up.
            with contextlib.suppress(ImportError):
                _register(importlib.import_module("jax_ltgemm._extension"), major)


def register_cpu_targets() -> None:
    """Lets XLA partition a program with our custom calls for CPU devices. It cannot run there."""
    _register_targets(importlib.import_module("jax_ltgemm._extension"), "cpu")


def _register(extension: ModuleType, cuda_major: int) -> None:
    extension.select_cuda(cuda_major)
    if capability := acted_capability():
        extension.act_as(10 * capability[0] + capability[1], _shared_bytes(capability))
    extension.set_known_faults(known_faults.rows_for_extension())
    _register_targets(extension, "CUDA")


def _register_targets(extension: ModuleType, platform: str) -> None:
    for target, handler in extension.handlers().items():
        jax.ffi.register_ffi_target(target, handler, platform)


@functools.cache
def _open(gpu: jax.Device) -> Device:
    try:
        extension = importlib.import_module("jax_ltgemm._extension")
    except ImportError as error:
        raise RuntimeError(
            f"jax_ltgemm found {gpu.device_kind} but cannot import its compiled extension: "
            f"{error}. Reinstall the package; to work inside a checkout, use `pip install -e .`."
        ) from error

    # Both major versions can be loaded, as beside PyTorch. JAX's plugin says which is its own.
    (cuda_version,) = re.findall(r"cuda (\d+)", gpu.client.platform_version)
    major = int(cuda_version) // 1000
    remedy = f"Install jax_ltgemm with its cuda{major} extra."
    _register(extension, major)
    try:
        version = extension.cublas_version()
    except RuntimeError as error:
        raise RuntimeError(f"jax_ltgemm cannot load cuBLASLt: {error}. {remedy}") from error
    cublas = (version // 10000, version // 100 % 100, version % 100)
    if cublas < OLDEST_CUBLAS:
        raise RuntimeError(
            f"jax_ltgemm needs cuBLAS {dotted(OLDEST_CUBLAS)} or later, but JAX uses "
            f"{dotted(cublas)}. {remedy}"
        )

    capability = tuple(map(int, gpu.compute_capability.split(".")))
    query_workspaces = functools.partial(_query_workspaces, extension, gpu.local_hardware_id)
    check_compiler = functools.partial(extension.check_compiler, "sm_{}{}".format(*capability))
    return Device(
        gpu.device_kind,
        capability,
        cublas,
        query_workspaces,
        functools.cache(check_compiler),
        multiprocessors=gpu.core_count,
    )


def _query_workspaces(extension: ModuleType, ordinal: int, call: Any) -> list[int]:
    candidates = extension.candidates(ordinal, call.arrays({}), call.attributes())
    return [candidate.workspace_bytes for candidate in candidates]
