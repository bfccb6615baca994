// One call of the quantiser. `jax_ltgemm/_fp8/kernels.py` documents its buffers and attributes.
#pragma once

#include "call.h"

namespace ltgemm {

struct QuantizerCall {
  struct Array : Buffer {
    void* pointer = nullptr;
  };
  struct Copy {
    std::string_view tile;
    Array data, scale;
  };

  std::string_view kernel;
  Array input;
  Copy straight, transposed;

  Array& Find(std::string_view name);
  // Checks that the buffers' sizes agree, and launches the kernel.
  void Run(CUstream stream) const;
};

}  // namespace ltgemm
