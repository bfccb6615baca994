#include "cublaslt/choices.h"

#include <map>
#include <mutex>
#include <optional>

#include "cublaslt/autotune.h"

namespace ltgemm {
namespace {

using Key = std::pair<Model, Launch>;
// Choices are kept for good. The map's node and the GPU's name add about 80 bytes.
static_assert(sizeof(Key) + sizeof(Choice) <= 800);

struct Table {
  std::mutex mutex;
  std::map<Key, Choice> choices;
  // Timings on one GPU would disturb each other. A lock for all GPUs could deadlock, since loading
  // a kernel can wait for a collective that another GPU's thread has yet to join.
  std::map<CUdevice, std::mutex> timing;
};

// Never destroyed: XLA's threads may outlive static destructors.
Table& table = *new Table;

Key KeyOf(Launch launch) {
  launch.workspace_bytes = 0;  // The limit is in the settings. Lowering trims it as it can.
  return {CurrentModel(), launch};
}

std::optional<Choice> Find(const Key& key) {
  const std::lock_guard lock(table.mutex);
  const auto found = table.choices.find(key);
  return found == table.choices.end() ? std::nullopt : std::optional(found->second);
}

// Returns the choice that stands, which is the first to be published.
Choice Publish(const Key& key, const Choice& choice) {
  const std::lock_guard lock(table.mutex);
  return table.choices.try_emplace(key, choice).first->second;
}

std::mutex& TimingMutex() {
  const std::lock_guard lock(table.mutex);
  return table.timing[CurrentDevice()];
}

// The candidates that the call's `Tuning` allows and its workspace can hold.
std::vector<Candidate> Shortlist(const Matmul& matmul) {
  const Launch& launch = matmul.launch();
  // Asking under the limit, not under the workspace that lowering trimmed, keeps indices stable.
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
  const std::vector<Candidate> candidates = Shortlist(matmul);
  const Choice first{candidates.front(), "first"};
  if (!call.may_time || candidates.size() == 1 || IsCapturing(stream)) return Publish(key, first);

  // Wait before locking: earlier work may be a collective that needs a thread wanting that lock.
  Check(Cuda().cuStreamSynchronize(stream), "waiting for earlier work");
  const std::lock_guard lock(TimingMutex());
  if (const auto known = Find(key)) return *known;
  const auto fastest = FindFastest(matmul, candidates, pointers, call.host_scalars, stream);
  return Publish(key, fastest ? Choice{*fastest, "timed"} : first);
}

}  // namespace

Model CurrentModel() {
  char name[256];
  Check(Cuda().cuDeviceGetName(name, sizeof name, CurrentDevice()), "naming the device");
  return {name, DeviceAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)};
}

Algorithm Choose(Matmul& matmul, const Call& call, const Pointers& pointers, CUstream stream) {
  if (call.settings.autotune) {
    const Candidate tuned = Tune(matmul, call, pointers, stream).candidate;
    if (tuned.workspace_bytes <= matmul.launch().workspace_bytes) return tuned.algorithm;
  }
  return Shortlist(matmul).front().algorithm;
}

std::string Adopt(const Launch& launch, const Configuration& configuration) try {
  const Matmul matmul(launch, UnusedPointers());
  for (const Candidate& candidate : FindCandidates(matmul, launch.settings.workspace_limit).list) {
    if (ConfigurationOf(candidate.algorithm) != configuration) continue;
    const Algorithm standing = Publish(KeyOf(launch), {candidate, "loaded"}).candidate.algorithm;
    if (ConfigurationOf(standing) == configuration) return "";
    return "another algorithm is already in use (" + ToString(standing) + ")";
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
