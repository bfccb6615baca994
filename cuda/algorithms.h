// The algorithms that may run a problem. Tuned, untuned and hand-picked ones all come from here.
#pragma once

#include <vector>

#include "matmul.h"

namespace ltgemm {

struct Candidate {
  cublasLtMatmulAlgo_t algorithm;
  int64_t workspace_bytes;
  int32_t id;
  int32_t splits;  // Of K.
};

struct Candidates {
  std::vector<Candidate> list;  // In the heuristic's order.
  cublasStatus_t status;        // Why the list is empty, if it is.
};

// The heuristic's picks that pass cuBLASLt's own check, less those known to give wrong results.
Candidates FindCandidates(const Matmul& matmul, int64_t workspace_limit);

}  // namespace ltgemm
