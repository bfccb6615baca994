#include "cublaslt/choices.h"

#include <map>
#include <mutex>
#include <optional>

#include "cublaslt/autotune.h"

namespace ltgemm {
namespace {

using Key = std::pair<GpuModel, Launch>;
// Choices are never evicted, so each must stay small. The map's node and the GPU's name add about
// 80 bytes to this.
static_assert(sizeof(Key) + sizeof(Choice) <= 800);

struct Table {
  std::mutex mutex;
  std::map<Key, Choice> choices;
  // Concurrent timings on one GPU would disturb each other, so each GPU has a lock. A single lock
  // for all GPUs could deadlock, because loading a kernel can wait for a collective that another
  // GPU's thread has yet to join.
  std::map<CUdevice, std::mutex> timing;
};

// Never destroyed, because XLA's threads may outlive static destructors.
Table& table = *new Table;

Key KeyOf(Launch launch) {
  // Lowering shrinks the workspace where it can, so its size is left out of the key. The user's
  // limit is in the settings.
  launch.workspace_bytes = 0;
  return {CurrentGpuModel(), launch};
}

std::optional<Choice> Find(const Key& key) {
  const std::lock_guard lock(table.mutex);
  const auto found = table.choices.find(key);
  return found == table.choices.end() ? std::nullopt : std::optional(found->second);
}

// Records the choice unless another thread got there first, and returns the one that is recorded.
Choice Publish(const Key& key, const Choice& choice) {
  const std::lock_guard lock(table.mutex);
  return table.choices.try_emplace(key, choice).first->second;
}

std::mutex& TimingMutex() {
  const std::lock_guard lock(table.mutex);
  return table.timing[CurrentDevice()];
}

// The candidates that the call's `Tuning` allows and that fit in its workspace.
std::vector<Candidate> AllowedCandidates(const Matmul& matmul) {
  const Launch& launch = matmul.launch();
  // Ask with the user's limit, not with the workspace that lowering shrank, so that
  // `Tuning.algorithm` always indexes the same list.
  auto [all, status] = FindCandidates(matmul, launch.settings.workspace_limit);
  Check(status, "looking for an algorithm");

  if (const int64_t index = launch.settings.algorithm; index >= 0) {
    if (size_t(index) >= all.size() || all[index].workspace_bytes > launch.workspace_bytes) {
      throw Failure("tuning.algorithm is " + std::to_string(index) +
                    ", which cannot run; the candidates are 0 to " +
                    std::to_string(all.size() - 1));
    }
    return {all[index]};
  }

  std::vector<Candidate> fitting;
  std::copy_if(all.begin(), all.end(), std::back_inserter(fitting),
               [&](const Candidate& c) { return c.workspace_bytes <= launch.workspace_bytes; });
  if (!fitting.empty()) return fitting;
  // The call was lowered for another GPU or library, or for better aligned buffers.
  const Candidates smaller = FindCandidates(matmul, launch.workspace_bytes);
  Check(smaller.status, "looking for an algorithm that fits the workspace");
  return smaller.list;
}

Choice Tune(Matmul& matmul, const Call& call, const Pointers& pointers, CUstream stream) {
  const Key key = KeyOf(matmul.launch());
  if (const auto known = Find(key)) return *known;
  const std::vector<Candidate> candidates = AllowedCandidates(matmul);
  const Choice first{candidates.front(), "first"};
  if (!call.may_time || candidates.size() == 1 || IsCapturing(stream)) return Publish(key, first);

  // Synchronise before locking, because earlier work on the stream may be a collective that waits
  // for another thread, which in turn may want the lock.
  Check(Cuda().cuStreamSynchronize(stream), "waiting for earlier work");
  const std::lock_guard lock(TimingMutex());
  if (const auto known = Find(key)) return *known;
  const auto fastest = FindFastest(matmul, candidates, pointers, call.host_scalars, stream);
  return Publish(key, fastest ? Choice{*fastest, "timed"} : first);
}

}  // namespace

GpuModel CurrentGpuModel() {
  char name[256];
  Check(Cuda().cuDeviceGetName(name, sizeof name, CurrentDevice()), "naming the device");
  return {name, DeviceAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
}

Algorithm Choose(Matmul& matmul, const Call& call, const Pointers& pointers, CUstream stream) {
  if (call.settings.autotune) {
    const Candidate tuned = Tune(matmul, call, pointers, stream).candidate;
    if (tuned.workspace_bytes <= matmul.launch().workspace_bytes) return tuned.algorithm;
  }
  return AllowedCandidates(matmul).front().algorithm;
}

std::string Adopt(const Launch& launch, const Configuration& configuration) try {
  const Matmul matmul(launch, PlaceholderPointers());
  for (const Candidate& candidate : FindCandidates(matmul, launch.settings.workspace_limit).list) {
    if (ConfigurationOf(candidate.algorithm) != configuration) continue;
    const Algorithm in_use = Publish(KeyOf(launch), {candidate, "loaded"}).candidate.algorithm;
    if (ConfigurationOf(in_use) == configuration) return "";
    return "another algorithm is already in use (" + ToString(in_use) + ")";
  }
  return "its algorithm is not among those that pass cuBLASLt's check and our guards";
} catch (const Failure& failure) {
  return failure.what();
}

std::vector<std::pair<Key, Choice>> ListChoices() {
  const std::lock_guard lock(table.mutex);
  return {table.choices.begin(), table.choices.end()};
}

}  // namespace ltgemm
