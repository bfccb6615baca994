// Launches made ready to launch on one device. The most recently used are kept.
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

  void Run(const Pointers& pointers, const HostScalars& host_scalars, CUstream stream);

 private:
  std::mutex mutex_;
  Matmul matmul_;
  Algorithm algorithm_;
  Replays replays_;
};

// The prepared for the current device. Making one may time algorithms on these pointers, which are
// of one of the call's launches.
std::shared_ptr<PreparedLaunch> FindOrPrepare(const Launch& launch, const Call& call,
                                              const Pointers& pointers, CUstream stream);

}  // namespace ltgemm
