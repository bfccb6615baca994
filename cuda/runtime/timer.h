// Times work on a stream, which it synchronises and which must therefore not be capturing.
#pragma once

#include <functional>
#include <vector>

#include "runtime/libraries.h"

namespace ltgemm {

using Work = std::function<void()>;

// Device memory from outside XLA's pool. Null if the GPU has none to spare.
class Scratch {
 public:
  Scratch(size_t bytes, CUstream stream);
  Scratch(const Scratch&) = delete;
  ~Scratch();

  CUdeviceptr address() const { return address_; }

 private:
  CUstream stream_;
  CUdeviceptr address_ = 0;
};

// All times are in microseconds.
class Timer {
 public:
  explicit Timer(CUstream stream);

  // One run of each, with a cold L2 cache: in a model, the weights have left it since their last
  // use.
  std::vector<float> Cold(const std::vector<Work>& works) const;

  // For each, the time of a run when it runs back to back for long enough that the GPU's clock
  // follows the power it draws. A run takes about `estimate`.
  std::vector<std::vector<float>> Sustained(const std::vector<Work>& works, float estimate,
                                            int rounds) const;

 private:
  void Flush() const;

  CUstream stream_;
  size_t filler_bytes_;
  Scratch filler_;
};

}  // namespace ltgemm
