// Lists the cuBLASLt algorithms that may run a launch. Every algorithm that we use comes from this
// list, whether it is the default, autotuned, loaded from a tuning file or picked by index.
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
  std::vector<Candidate> list;  // The heuristic's suggestions come first, in its order.
  cublasStatus_t status;        // Why the list is empty, if it is.
};

// The algorithms that pass cuBLASLt's own check and fit in the workspace limit. Those that are
// known to give wrong results are reconfigured or left out.
Candidates FindCandidates(const Matmul& matmul, int64_t workspace_limit);

// Whether this is a large FP8 product on Hopper, whose speed is set by the GPU's power limit. Its
// candidates are equally fast for the first millisecond, and several percent apart once the GPU has
// lowered its clock.
bool IsPowerLimited(const Launch& launch);

}  // namespace ltgemm
