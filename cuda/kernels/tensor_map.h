// A CUtensorMap as a kernel sees it, since NVRTC lacks CUDA's headers.
#pragma once

namespace ltgemm {

struct alignas(128) TensorMap {
  char bytes[128];
};

}  // namespace ltgemm
