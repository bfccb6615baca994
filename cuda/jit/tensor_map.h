// Builds the tensor maps through which a kernel's TMA instructions see global memory.
#pragma once

#include <array>
#include <cstdint>

#include "runtime/libraries.h"

namespace ltgemm {

// A tensor with three axes, of which the first is contiguous. The strides are in bytes, and they
// and the address must be multiples of 16. The address must be readable even if no box includes it:
// TMA touches it for the elements that are out of bounds.
struct TensorView {
  void* address;
  int64_t element_bytes;
  std::array<int64_t, 3> sizes;
  std::array<int64_t, 2> strides;
};

// A map for boxes of `box_rows` rows of 128 bytes, which are swizzled in shared memory. Elements
// out of bounds are loaded as zeros, and not stored.
CUtensorMap MakeTensorMap(const TensorView& view, int box_rows);

}  // namespace ltgemm
