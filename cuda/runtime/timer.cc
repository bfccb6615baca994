#include "runtime/timer.h"

#include <cmath>

namespace ltgemm {
namespace {

// From idle, the clock takes a few tenths of a second to settle at the power limit.
constexpr float kWarmUpMicroseconds = 450e3, kSettleMicroseconds = 25e3, kTurnMicroseconds = 50e3;

class Stopwatch {
 public:
  void Enqueue(CUstream stream, const Work& work) {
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

}  // namespace

ScratchMemory::ScratchMemory(size_t bytes, CUstream stream) : stream_(stream) {
  if (!bytes || Cuda().cuMemAllocAsync(&address_, bytes, stream) != CUDA_SUCCESS) address_ = 0;
}

ScratchMemory::~ScratchMemory() {
  if (!address_) return;
  Cuda().cuMemFreeAsync(address_, stream_);
  Cuda().cuStreamSynchronize(stream_);  // Only then does the driver's pool give the memory back.
}

Timer::Timer(CUstream stream)
    : stream_(stream),
      flush_bytes_(2 * size_t(DeviceAttribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE))),
      flush_buffer_(flush_bytes_, stream) {}

// Evicts the L2 cache by filling a buffer of twice its size. That also keeps the GPU busy while the
// host enqueues the next work, so the host's time is not measured.
void Timer::FlushL2() const {
  if (!flush_buffer_.address()) return;
  Check(Cuda().cuMemsetD32Async(flush_buffer_.address(), 0, flush_bytes_ / 4, stream_),
        "flushing L2");
}

std::vector<float> Timer::TimeCold(const std::vector<Work>& works) const {
  std::vector<Stopwatch> stopwatches(works.size());
  // Queue extra flushes so that the host gets ahead of the GPU. Otherwise the first measurement
  // would include the host's delay.
  for (size_t i = 0; i < works.size(); ++i) FlushL2();
  for (size_t i = 0; i < works.size(); ++i) {
    FlushL2();
    stopwatches[i].Enqueue(stream_, works[i]);
  }
  Check(Cuda().cuStreamSynchronize(stream_), "timing algorithms");
  std::vector<float> times;
  for (const Stopwatch& stopwatch : stopwatches) times.push_back(stopwatch.Microseconds());
  return times;
}

std::vector<std::vector<float>> Timer::TimeSustained(const std::vector<Work>& works, float estimate,
                                                     int rounds) const {
  auto runs_in = [&](float microseconds) { return int(std::ceil(microseconds / estimate)); };
  auto repeat = [&](const Work& work, float microseconds) {
    for (int run = 0; run < runs_in(microseconds); ++run) work();
  };
  repeat(works.front(), kWarmUpMicroseconds);

  Stopwatch stopwatch;
  std::vector<std::vector<float>> samples(works.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t turn = 0; turn < works.size(); ++turn) {
      // Reverse the order in every other round, so that a GPU that is heating up favours no
      // candidate.
      const size_t i = round % 2 ? works.size() - 1 - turn : turn;
      repeat(works[i], kSettleMicroseconds);
      stopwatch.Enqueue(stream_, [&] { repeat(works[i], kTurnMicroseconds); });
      Check(Cuda().cuStreamSynchronize(stream_), "timing algorithms");
      samples[i].push_back(stopwatch.Microseconds() / runs_in(kTurnMicroseconds));
    }
  }
  return samples;
}

}  // namespace ltgemm
