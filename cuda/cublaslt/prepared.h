// A cache of launches that are ready to run on one device, with their descriptors created and their
// algorithm chosen. The least recently used are evicted.
#pragma once

#include <memory>
#include <mutex>

#include "cublaslt/configuration.h"
#include "cublaslt/replay.h"

namespace ltgemm {

class PreparedLaunch {
 public:
  PreparedLaunch(Matmul matmul, const Algorithm& algorithm)
      : matmul_(std::move(matmul)), algorithm_(algorithm) {}

  // Enqueues the product, directly or by replaying a CUDA graph. Any thread may call it.
  void Run(const Pointers& pointers, const HostScalars& host_scalars, CUstream stream);

 private:
  std::mutex mutex_;
  Matmul matmul_;
  Algorithm algorithm_;
  GraphCache graphs_;
};

// Finds the prepared launch for the current device, or prepares it. Preparing may autotune on
// `pointers`, which must belong to one of the call's launches.
std::shared_ptr<PreparedLaunch> FindOrPrepare(const Launch& launch, const Call& call,
                                              const Pointers& pointers, CUstream stream);

}  // namespace ltgemm
