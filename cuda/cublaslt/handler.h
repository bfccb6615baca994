// The FFI handler of matrix products. Start here to follow a call to cublasLtMatmul.
#pragma once

#include "runtime/ffi.h"

namespace ltgemm {

// Decodes and validates the call, splits it into launches, and enqueues them on its stream.
void RunMatmul(const FfiCall& ffi);

}  // namespace ltgemm
