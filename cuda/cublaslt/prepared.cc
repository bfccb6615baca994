#include "cublaslt/prepared.h"

#include <list>
#include <map>

#include "cublaslt/choices.h"
#include "cublaslt/known_faults.h"

namespace ltgemm {
namespace {

// A plan can hold graphs, which take device memory. One that is made again has the same algorithm.
constexpr size_t kMostPlans = 2048;

using Key = std::pair<CUdevice, Problem>;

class Cache {
 public:
  std::shared_ptr<Plan> Find(const Key& key) {
    const std::lock_guard lock(mutex_);
    const auto found = places_.find(key);
    if (found == places_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->second;
  }

  void Add(const Key& key, std::shared_ptr<Plan> plan) {
    Entries evicted;  // Destroyed after the lock is released.
    const std::lock_guard lock(mutex_);
    if (places_.count(key)) return;
    places_[key] = recent_.emplace(recent_.begin(), key, std::move(plan));
    if (recent_.size() <= kMostPlans) return;
    evicted.splice(evicted.begin(), recent_, std::prev(recent_.end()));
    places_.erase(evicted.front().first);
  }

 private:
  using Entries = std::list<std::pair<Key, std::shared_ptr<Plan>>>;

  std::mutex mutex_;
  Entries recent_;  // Most recently used first.
  std::map<Key, Entries::iterator> places_;
};

// Never destroyed: XLA's threads may outlive static destructors.
Cache& cache = *new Cache;

// Lowering avoids these faults, but an exported call was lowered for another GPU or library.
void RefuseKnownFaults(const Problem& problem) {
  if (problem.settings.compute == CUBLAS_COMPUTE_32I) RefuseIfFaulty("int8");
  if (problem.Has(kAlpha)) RefuseIfFaulty("device_scalars");
  for (Slot slot : {kX, kW, kC, kAux}) {
    if (problem.batch > 1 && problem.Has(slot) && problem.operands[slot].batch_stride == 0) {
      RefuseIfFaulty("shared_batch");
    }
  }
}

}  // namespace

void Plan::Launch(const Pointers& pointers, const HostScalars& host_scalars, CUstream stream) {
  auto launch = [&](CUstream on) { matmul_.Launch(algorithm_, pointers, host_scalars, on); };
  const std::lock_guard lock(mutex_);
  if (IsCapturing(stream)) return launch(stream);
  replays_.Run(pointers, host_scalars, stream, std::ref(launch));
}

std::shared_ptr<Plan> FindPlan(const Problem& problem, const Call& call, const Pointers& pointers,
                               CUstream stream) {
  const Key key{CurrentDevice(), problem};
  if (auto plan = cache.Find(key)) return plan;

  RefuseKnownFaults(problem);
  const RelaxedCapture relaxed;
  Matmul matmul(problem, pointers);
  const Algorithm algorithm = Choose(matmul, call, pointers, stream);
  auto plan = std::make_shared<Plan>(std::move(matmul), algorithm);
  cache.Add(key, plan);
  return plan;
}

}  // namespace ltgemm
