// The FFI handler of the quantiser, which is the host side of `kernels/quantize.cu`.
// `jax_ltgemm/_quantize/call.py` documents its buffers and attributes.
#pragma once

#include "runtime/ffi.h"

namespace ltgemm {

// Checks that the buffers' sizes agree, and launches the kernel on the call's stream.
void RunQuantize(const FfiCall& ffi);

}  // namespace ltgemm
