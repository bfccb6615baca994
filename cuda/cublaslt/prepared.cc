#include "cublaslt/prepared.h"

#include <list>
#include <map>

#include "cublaslt/choices.h"
#include "cublaslt/known_faults.h"

namespace ltgemm {
namespace {

// The cache is bounded because a prepared launch can hold CUDA graphs, which take device memory.
// One that is evicted and prepared again gets the same algorithm.
constexpr size_t kMaxPrepared = 2048;

using Key = std::pair<CUdevice, Launch>;

class Cache {
 public:
  std::shared_ptr<PreparedLaunch> Find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = positions_.find(key);
    if (found == positions_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->second;
  }

  void Add(const Key& key, std::shared_ptr<PreparedLaunch> prepared) {
    Entries evicted;  // Destroyed after the lock is released.
    const std::lock_guard lock(mutex_);
    if (positions_.count(key)) return;
    positions_[key] = recent_.emplace(recent_.begin(), key, std::move(prepared));
    if (recent_.size() <= kMaxPrepared) return;
    evicted.splice(evicted.begin(), recent_, std::prev(recent_.end()));
    positions_.erase(evicted.front().first);
  }

 private:
  using Entries = std::list<std::pair<Key, std::shared_ptr<PreparedLaunch>>>;

  std::mutex mutex_;
  Entries recent_;  // Most recently used first.
  std::map<Key, Entries::iterator> positions_;
};

// Never destroyed, because XLA's threads may outlive static destructors.
Cache& cache = *new Cache;

// Lowering avoids these faults, but an exported call was lowered for another GPU or library.
void RefuseKnownFaults(const Launch& launch) {
  if (launch.settings.compute == CUBLAS_COMPUTE_32I) RefuseIfFaulty("int8");
  if (launch.Has(kAlpha)) RefuseIfFaulty("device_scalars");
  for (Slot slot : {kX, kW, kC, kAux}) {
    if (launch.batch > 1 && launch.Has(slot) && launch.operands[slot].batch_stride == 0) {
      RefuseIfFaulty("shared_batch");
    }
  }
}

}  // namespace

void PreparedLaunch::Run(const Pointers& pointers, const HostScalars& host_scalars,
                         CUstream stream) {
  auto enqueue = [&](CUstream on) { matmul_.Run(algorithm_, pointers, host_scalars, on); };
  const std::lock_guard lock(mutex_);
  if (IsCapturing(stream)) return enqueue(stream);
  graphs_.Run(pointers, host_scalars, stream, std::ref(enqueue));
}

std::shared_ptr<PreparedLaunch> FindOrPrepare(const Launch& launch, const Call& call,
                                              const Pointers& pointers, CUstream stream) {
  const Key key{CurrentDevice(), launch};
  if (auto prepared = cache.Find(key)) return prepared;

  RefuseKnownFaults(launch);
  const RelaxedCapture relaxed;
  Matmul matmul(launch, pointers);
  const Algorithm algorithm = Choose(matmul, call, pointers, stream);
  auto prepared = std::make_shared<PreparedLaunch>(std::move(matmul), algorithm);
  cache.Add(key, prepared);
  return prepared;
}

}  // namespace ltgemm
