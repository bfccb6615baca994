#include "plans.h"

#include <cstring>
#include <map>
#include <optional>
#include <shared_mutex>
#include <tuple>

#include "autotune.h"

namespace ltgemm {
namespace {

static_assert(std::has_unique_object_representations_v<Problem>);

template <typename Place>
struct Key {
  Place place;
  Problem problem;

  bool operator<(const Key& other) const {
    if (place != other.place) return place < other.place;
    return std::memcmp(&problem, &other.problem, sizeof problem) < 0;
  }
};

// Its own lock lets other problems go ahead while this one is being timed.
struct PendingChoice {
  std::mutex mutex;
  std::optional<Choice> choice;
};

struct Cache {
  std::shared_mutex mutex;
  std::map<Key<CUdevice>, Plan> plans;
  std::map<Key<std::string>, PendingChoice> choices;
  std::vector<const Choice*> history;
};

// Never destroyed: XLA's threads may outlive static destructors.
Cache& cache = *new Cache;

std::string CurrentModel() {
  char name[256];
  Check(Cuda().cuDeviceGetName(name, sizeof name, CurrentDevice()), "naming the device");
  return name + ("/" + std::to_string(DeviceAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)));
}

bool IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status;
  Check(Cuda().cuStreamIsCapturing(stream, &status), "querying the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

// The candidates that the call's `Tuning` allows and its workspace can hold.
std::vector<Candidate> Shortlist(const Matmul& matmul) {
  const Problem& problem = matmul.problem();
  // Asking under the limit, not under the workspace that lowering trimmed, keeps indices stable.
  auto [all, status] = FindCandidates(matmul, problem.settings.workspace_limit);
  Check(status, "looking for an algorithm");

  if (const int64_t index = problem.settings.algorithm; index >= 0) {
    if (size_t(index) >= all.size() || all[index].workspace_bytes > problem.workspace_bytes) {
      throw Failure("Tuning.algorithm=" + std::to_string(index) + " is not available among the " +
                    std::to_string(all.size()) + " candidates");
    }
    return {all[index]};
  }

  std::vector<Candidate> fitting;
  std::copy_if(all.begin(), all.end(), std::back_inserter(fitting),
               [&](const Candidate& c) { return c.workspace_bytes <= problem.workspace_bytes; });
  if (!fitting.empty()) return fitting;
  // The call was lowered for another GPU or library, or for better aligned buffers.
  const Candidates smaller = FindCandidates(matmul, problem.workspace_bytes);
  Check(smaller.status, "looking for an algorithm that fits the workspace");
  return smaller.list;
}

Plan& MakePlan(const Key<CUdevice>& key, const Pointers& pointers, const HostScalars& host_scalars,
               CUstream stream) {
  const RelaxedCapture relaxed;
  const bool capturing = IsCapturing(stream);
  const bool may_time = key.problem.settings.autotune && !capturing;
  // Wait before locking: earlier work may be a collective that needs a thread wanting that lock.
  if (may_time) Check(Cuda().cuStreamSynchronize(stream), "waiting for earlier work");

  Matmul matmul(key.problem, pointers);
  std::unique_lock cache_lock(cache.mutex);
  PendingChoice& pending = cache.choices[{CurrentModel(), key.problem}];
  cache_lock.unlock();

  std::lock_guard pending_lock(pending.mutex);
  const bool first = !pending.choice;
  if (first) {
    Choice choice{key.problem, Shortlist(matmul), {}, 0, capturing};
    if (may_time && choice.candidates.size() > 1) {
      auto& times = choice.microseconds;
      times = TimeCandidates(matmul, choice.candidates, pointers, host_scalars, stream);
      choice.index = std::min_element(times.begin(), times.end()) - times.begin();
    }
    pending.choice = std::move(choice);
  }

  cache_lock.lock();
  const Choice& choice = *pending.choice;
  if (first) cache.history.push_back(&choice);
  return cache.plans.try_emplace(key, std::move(matmul), choice.candidates[choice.index].algorithm)
      .first->second;
}

}  // namespace

void Plan::Launch(const Pointers& pointers, const HostScalars& host_scalars, CUstream stream) {
  auto launch = [&](CUstream on) { matmul_.Launch(algorithm_, pointers, host_scalars, on); };
  std::lock_guard lock(mutex_);
  if (IsCapturing(stream)) return launch(stream);
  replays_.Run(pointers, host_scalars, stream, std::ref(launch));
}

Plan& FindPlan(const Problem& problem, const Pointers& pointers, const HostScalars& host_scalars,
               CUstream stream) {
  const Key<CUdevice> key{CurrentDevice(), problem};
  {
    std::shared_lock lock(cache.mutex);
    if (auto found = cache.plans.find(key); found != cache.plans.end()) return found->second;
  }
  return MakePlan(key, pointers, host_scalars, stream);
}

std::vector<Choice> ListChoices() {
  std::shared_lock lock(cache.mutex);
  std::vector<Choice> choices;
  for (const Choice* choice : cache.history) choices.push_back(*choice);
  return choices;
}

}  // namespace ltgemm
