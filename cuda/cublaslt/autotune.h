// Times candidate algorithms on a call's own buffers.
#pragma once

#include <optional>
#include <vector>

#include "cublaslt/algorithms.h"

namespace ltgemm {

// Nothing if there is no memory to time them in. Synchronises the stream, so it must not be
// capturing. Writes only the results, which the caller's own launch then overwrites.
std::optional<Candidate> FindFastest(Matmul& matmul, const std::vector<Candidate>& candidates,
                                     const Pointers& pointers, const HostScalars& host_scalars,
                                     CUstream stream);

}  // namespace ltgemm
