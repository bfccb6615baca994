// The FFI handler of the grouped product, which is the host side of `kernels/grouped.cu`.
// `jax_ltgemm/_backends/grouped.py` documents its buffers and attributes.
#pragma once

#include "runtime/ffi.h"

namespace ltgemm {

// Checks that the buffers' sizes agree, and launches the kernel on the call's stream.
void RunGrouped(const FfiCall& ffi);

}  // namespace ltgemm
