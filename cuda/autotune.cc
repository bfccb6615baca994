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

// In a model, the weights have left the L2 cache by the time they are next used. Flushing also
// keeps the GPU busy while the host enqueues the launch, so that the host's time is not counted.
class CacheFlusher {
 public:
  explicit CacheFlusher(CUstream stream)
      : stream_(stream), bytes_(2 * size_t(DeviceAttribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE))) {
    // On a full GPU, timing with a warm cache is better than failing the product.
    if (Cuda().cuMemAllocAsync(&memory_, bytes_, stream_) != CUDA_SUCCESS) memory_ = 0;
  }
  CacheFlusher(const CacheFlusher&) = delete;
  ~CacheFlusher() {
    if (memory_) Cuda().cuMemFreeAsync(memory_, stream_);
  }

  void Flush() const {
    if (memory_) Check(Cuda().cuMemsetD32Async(memory_, 0, bytes_ / 4, stream_), "flushing L2");
  }

 private:
  CUstream stream_;
  size_t bytes_;
  CUdeviceptr memory_ = 0;
};

float Median(std::vector<float> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[(samples.size() - 1) / 2];
}

}  // namespace

std::vector<float> TimeCandidates(Matmul& matmul, const std::vector<Candidate>& candidates,
                                  const Pointers& pointers, const HostScalars& host_scalars,
                                  CUstream stream) {
  auto launch = [&](size_t i) {
    matmul.Launch(candidates[i].algorithm, pointers, host_scalars, stream);
  };
  const CacheFlusher flusher(stream);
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
    for (size_t i = 0; i < candidates.size(); ++i) flusher.Flush();
    std::vector<size_t> running;
    for (size_t i = 0; i < candidates.size(); ++i) {
      if (round >= kFewestRounds && medians[i] > kHopeless * best) continue;
      running.push_back(i);
      flusher.Flush();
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
