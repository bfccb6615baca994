#include "autotune.h"

#include <algorithm>

namespace ltgemm {
namespace {

constexpr int kFewestRounds = 3;
constexpr int kMostRounds = 15;
constexpr float kBudgetMicroseconds = 50e3;
// After the fewest rounds, a candidate this many times slower than the best is timed no further.
constexpr float kHopeless = 1.25;

class Stopwatch {
 public:
  template <typename Work>
  void Enqueue(CUstream stream, Work work) {
    Check(Cuda().cuEventRecord(start_.get(), stream), "recording an event");
    work();
    Check(Cuda().cuEventRecord(stop_.get(), stream), "recording an event");
  }

  float Microseconds() const {
    float milliseconds;
    Check(Cuda().cuEventElapsedTime(&milliseconds, start_.get(), stop_.get()), "reading a timer");
    return 1e3f * milliseconds;
  }

 private:
  static Owned<CUevent, CUresult> MakeEvent() {
    CUevent event;
    Check(Cuda().cuEventCreate(&event, CU_EVENT_DEFAULT), "creating an event");
    return {event, Cuda().cuEventDestroy};
  }

  Owned<CUevent, CUresult> start_ = MakeEvent(), stop_ = MakeEvent();
};

// Device memory from outside XLA's pool. Null if the GPU has none to spare.
class Scratch {
 public:
  Scratch(size_t bytes, CUstream stream) : stream_(stream) {
    if (!bytes || Cuda().cuMemAllocAsync(&address_, bytes, stream) != CUDA_SUCCESS) address_ = 0;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (address_) Cuda().cuMemFreeAsync(address_, stream_);
  }

  CUdeviceptr address() const { return address_; }

 private:
  CUstream stream_;
  CUdeviceptr address_ = 0;
};

size_t ResultBytes(const Problem& problem) {
  const Problem::Operand& d = problem.operands[kD];
  return ((problem.batch - 1) * d.batch_stride + problem.m * d.row_length) * d.type->bytes;
}

float Median(std::vector<float> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[(samples.size() - 1) / 2];
}

}  // namespace

std::vector<float> TimeCandidates(Matmul& matmul, const std::vector<Candidate>& candidates,
                                  const Pointers& pointers, const HostScalars& host_scalars,
                                  CUstream stream) {
  // A product in place would add to its own c on every run, so it is timed on another result.
  const bool in_place = pointers[kC] == pointers[kD];
  const Scratch result(in_place ? ResultBytes(matmul.problem()) : 0, stream);
  if (in_place && !result.address()) return {};
  Pointers timed = pointers;
  if (in_place) timed[kD] = reinterpret_cast<void*>(result.address());
  auto launch = [&](size_t i) {
    matmul.Launch(candidates[i].algorithm, timed, host_scalars, stream);
  };

  // In a model, the weights have left the L2 cache by the time they are next used. Flushing also
  // keeps the GPU busy while the host enqueues a launch, so that the host's time is not counted.
  const size_t filler_bytes = 2 * size_t(DeviceAttribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE));
  const Scratch filler(filler_bytes, stream);
  auto flush = [&] {
    if (!filler.address()) return;
    Check(Cuda().cuMemsetD32Async(filler.address(), 0, filler_bytes / 4, stream), "flushing L2");
  };

  std::vector<Stopwatch> stopwatches(candidates.size());
  std::vector<std::vector<float>> samples(candidates.size());
  std::vector<float> medians(candidates.size(), 0);

  // Candidates take turns, so that a drifting clock favours none. The first round also loads
  // their kernels, which the median forgives.
  float spent = 0;
  for (int round = 0; round < kMostRounds; ++round) {
    if (round >= kFewestRounds && spent > kBudgetMicroseconds) break;
    const float best = *std::min_element(medians.begin(), medians.end());
    // A head start for the host, or the first candidate would be charged for its delay.
    for (size_t i = 0; i < candidates.size(); ++i) flush();
    std::vector<size_t> running;
    for (size_t i = 0; i < candidates.size(); ++i) {
      if (round >= kFewestRounds && medians[i] > kHopeless * best) continue;
      running.push_back(i);
      flush();
      stopwatches[i].Enqueue(stream, [&] { launch(i); });
    }
    Check(Cuda().cuStreamSynchronize(stream), "timing algorithms");
    for (size_t i : running) {
      samples[i].push_back(stopwatches[i].Microseconds());
      medians[i] = Median(samples[i]);
      if (round > 0) spent += samples[i].back();
    }
  }
  return medians;
}

}  // namespace ltgemm
