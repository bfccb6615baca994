"""Checks the parts of an installed copy that the self-check does not reach without a GPU."""

import sys
from pathlib import Path

import jax

from jax_ltgemm import _extension

package = Path(_extension.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not in this environment"
for name in ("py.typed", "_extension.pyi"):
    assert (package / name).is_file(), f"{name} is not installed"

handlers = _extension.handlers()
# Programs that were exported with a release call these targets by name.
missing = {"ltgemm_matmul_v1", "ltgemm_quantize_v1"} - handlers.keys()
assert not missing, f"The extension has no handler for {missing}"

# Once the backend has started, jaxlib judges a handler as it is registered.
jax.config.update("jax_default_device", jax.devices("cpu")[0])
for target, handler in handlers.items():
    jax.ffi.register_ffi_target(target, handler, platform="cpu")
    call = jax.ffi.ffi_call(target, jax.ShapeDtypeStruct((1,), "bfloat16"))
    try:
        call().block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        # An accepted handler gets as far as asking for a CUDA stream.
        if "stream" not in str(error).lower():
            raise
    else:
        sys.exit(f"{target} ran without a CUDA stream")
print("This jaxlib accepts the extension's handlers.")
