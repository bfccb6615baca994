// One call of the quantiser. `jax_ltgemm/_fp8/kernels.py` documents its buffers and attributes.
#pragma once

#include "cublaslt/call.h"

namespace ltgemm {

struct QuantizerCall {
  struct Array : Buffer {
    void* pointer = nullptr;
  };
  struct Copy {
    Array data, scale;
  };
  struct Output {
    Copy straight, transposed;
  };

  std::string_view kernel, activation, straight_tile, transposed_tile;
  Array input, gate, up;
  Output outputs[2];

  Array& Find(std::string_view name);
  // Checks that the buffers' sizes agree, and launches the kernel.
  void Run(CUstream stream) const;
};

}  // namespace ltgemm
