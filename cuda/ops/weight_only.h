// The FFI handler of the weight-only product, which is the host side of `kernels/few_rows.cu` and
// `kernels/many_rows.cu`. `jax_ltgemm/_backends/weight_only_call.py` documents its buffers and
// attributes.
#pragma once

#include "runtime/ffi.h"

namespace ltgemm {

// Checks that the buffers' sizes agree, and launches a kernel on the call's stream.
void RunWeightOnly(const FfiCall& ffi);

}  // namespace ltgemm
