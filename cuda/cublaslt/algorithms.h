// The algorithms that may run a launch. Tuned, untuned, loaded and hand-picked ones all come from
// here.
#pragma once

#include <vector>

#include "cublaslt/configuration.h"
#include "cublaslt/matmul.h"

namespace ltgemm {

struct Candidate {
  Algorithm algorithm;
  int64_t workspace_bytes;
};

struct Candidates {
  std::vector<Candidate> list;  // The heuristic's come first, in its order.
  cublasStatus_t status;        // Why the list is empty, if it is.
};

// Those that pass cuBLASLt's own check, less those known to give wrong results.
Candidates FindCandidates(const Matmul& matmul, int64_t workspace_limit);

// Whether the launch is one whose speed depends on the energy that an algorithm takes: a large FP8
// product. Its candidates tie for a millisecond, and are several percent apart once the GPU has
// reached its power limit.
bool IsBoundByPower(const Launch& launch);

}  // namespace ltgemm
