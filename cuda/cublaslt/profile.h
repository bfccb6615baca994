// Lists and times the candidate algorithms for a whole call. Python calls these directly, outside
// XLA.
#pragma once

#include <vector>

#include "cublaslt/algorithms.h"

namespace ltgemm {

// The candidates that `Tuning.algorithm` can index. Each has the largest workspace that any of the
// call's launches needs with it.
std::vector<Candidate> ListCandidates(const Call& call);

// For each of those candidates, the times in microseconds of several runs of the call, measured as
// autotuning measures them. No other work may still be writing the call's buffers.
std::vector<std::vector<float>> TimeCandidates(const Call& call);

}  // namespace ltgemm
