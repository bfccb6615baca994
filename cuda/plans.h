// Chooses an algorithm for each problem once, and remembers it for the life of the process.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "algorithms.h"
#include "replay.h"

namespace ltgemm {

// Shared by all GPUs of one model, so that replicas compute the same bits.
struct Choice {
  Problem problem;
  std::vector<Candidate> candidates;
  std::vector<float> microseconds;  // Empty unless the candidates were timed.
  size_t index = 0;
  bool during_capture = false;
};

// A problem made ready to launch on one device.
class Plan {
 public:
  Plan(Matmul matmul, const cublasLtMatmulAlgo_t& algorithm)
      : matmul_(std::move(matmul)), algorithm_(algorithm) {}

  void Launch(const Pointers& pointers, const HostScalars& host_scalars, CUstream stream);

 private:
  std::mutex mutex_;
  Matmul matmul_;
  cublasLtMatmulAlgo_t algorithm_;
  Replays replays_;
};

// The plan for the current device. Making one may time algorithms on these buffers.
Plan& FindPlan(const Problem& problem, const Pointers& pointers, const HostScalars& host_scalars,
               CUstream stream);

// Every choice so far, oldest first.
std::vector<Choice> ListChoices();

}  // namespace ltgemm
