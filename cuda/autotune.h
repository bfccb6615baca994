// Times candidate algorithms on a call's own buffers.
#pragma once

#include <vector>

#include "algorithms.h"

namespace ltgemm {

// Each candidate's median time in microseconds, or nothing if there is no memory to time them in.
// Synchronises the stream, so it must not be capturing. Writes only the results, which the caller's
// own launch then overwrites.
std::vector<float> TimeCandidates(Matmul& matmul, const std::vector<Candidate>& candidates,
                                  const Pointers& pointers, const HostScalars& host_scalars,
                                  CUstream stream);

}  // namespace ltgemm
