// Autotuning: times the candidate algorithms on the buffers of a real call.
#pragma once

#include <optional>
#include <vector>

#include "cublaslt/algorithms.h"

namespace ltgemm {

// Returns the fastest candidate, or nothing if there is not enough free memory to time them. It
// synchronises the stream, which must not be capturing. It writes only to the call's results and
// workspace, which the caller's real launch then overwrites.
std::optional<Candidate> FindFastest(Matmul& matmul, const std::vector<Candidate>& candidates,
                                     const Pointers& pointers, const HostScalars& host_scalars,
                                     CUstream stream);

}  // namespace ltgemm
