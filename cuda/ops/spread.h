// The FFI handler that is the host side of `kernels/spread.cu`.
// `jax_ltgemm/_backends/spread.py` documents its buffers.
#pragma once

#include "runtime/ffi.h"

namespace ltgemm {

// Checks that the buffers' sizes agree, and launches the kernel on the call's stream.
void RunSpread(const FfiCall& ffi);

}  // namespace ltgemm
