// The XLA FFI handlers.
#pragma once

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(LtgemmMatmul);
XLA_FFI_DECLARE_HANDLER_SYMBOL(LtgemmQuantize);
