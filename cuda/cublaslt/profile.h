// Lists and times the candidates for a whole call, outside XLA.
#pragma once

#include <vector>

#include "cublaslt/algorithms.h"

namespace ltgemm {

// Those that `Tuning.algorithm` can index, each with the most workspace that a launch of it needs.
std::vector<Candidate> ListCandidates(const Call& call);

// For each of them, the microseconds of several runs of the call, timed as autotuning would. The
// call's buffers must be ready.
std::vector<std::vector<float>> TimeCandidates(const Call& call);

}  // namespace ltgemm
