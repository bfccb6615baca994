// Times work on a stream. Timing synchronises the stream, which therefore must not be capturing.
#pragma once

#include <functional>
#include <vector>

#include "runtime/libraries.h"

namespace ltgemm {

using Work = std::function<void()>;

// Device memory from outside XLA's pool. The address is 0 if the GPU has too little free memory.
class ScratchMemory {
 public:
  ScratchMemory(size_t bytes, CUstream stream);
  ScratchMemory(const ScratchMemory&) = delete;
  ~ScratchMemory();

  CUdeviceptr address() const { return address_; }

 private:
  CUstream stream_;
  CUdeviceptr address_ = 0;
};

// All times are in microseconds.
class Timer {
 public:
  explicit Timer(CUstream stream);

  // Times one run of each piece of work with a cold L2 cache. That is realistic, because in a model
  // the weights have been evicted since their last use.
  std::vector<float> TimeCold(const std::vector<Work>& works) const;

  // Times each piece of work back to back, for long enough that the GPU's clock adapts to the power
  // it draws. Returns, for each, the mean time of a run in every round. `estimate` is the
  // approximate time of one run.
  std::vector<std::vector<float>> TimeSustained(const std::vector<Work>& works, float estimate,
                                                int rounds) const;

 private:
  void FlushL2() const;

  CUstream stream_;
  size_t flush_bytes_;
  ScratchMemory flush_buffer_;
};

}  // namespace ltgemm
