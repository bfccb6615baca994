#include "cublaslt/known_faults.h"

#include <algorithm>
#include <mutex>
#include <optional>

#include "runtime/libraries.h"

namespace ltgemm {
namespace {

struct Table {
  std::mutex mutex;
  std::vector<KnownFault> faults;
};

// Never destroyed, because XLA's threads may outlive static destructors.
Table& table = *new Table;

bool Contains(const Ranges& ranges, int64_t value) {
  return std::any_of(ranges.begin(), ranges.end(), [&](const auto& range) {
    return range.first <= value && value < range.second;
  });
}

// The fault's message if it affects the current device and the loaded cuBLAS.
std::optional<std::string> FindMessage(const std::string& name) {
  const int64_t capability = ComputeCapability(), version = Lt().cublasLtGetVersion();
  const std::lock_guard lock(table.mutex);
  bool listed = false;
  for (const auto& [row_name, capabilities, versions, message] : table.faults) {
    if (row_name != name) continue;
    if (Contains(capabilities, capability) && Contains(versions, version)) return message;
    listed = true;
  }
  if (!listed) throw Failure("the table of known faults has no row named '" + name + "'");
  return std::nullopt;
}

}  // namespace

void SetKnownFaults(std::vector<KnownFault> faults) {
  const std::lock_guard lock(table.mutex);
  table.faults = std::move(faults);
}

bool HasFault(const std::string& name) { return FindMessage(name).has_value(); }

void RefuseIfFaulty(const std::string& name) {
  if (const auto message = FindMessage(name)) throw Failure(*message);
}

}  // namespace ltgemm
