// NVIDIA's known faults, by GPU and cuBLAS version. The table itself is written once, in
// `jax_ltgemm/_backends/known_faults.py`, and Python hands it over when it registers the handlers.
#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

namespace ltgemm {

// Half-open ranges, each [first, end).
using Ranges = std::vector<std::pair<int64_t, int64_t>>;

// A fault's name, the compute capabilities (such as 90) and cuBLAS versions (such as 130100) that
// have it, and the message for a call that is refused because of it.
using KnownFault = std::tuple<std::string, Ranges, Ranges, std::string>;

// Replaces the table. It loads no library, and any thread may call it at any time.
void SetKnownFaults(std::vector<KnownFault> faults);

// Whether the current device and the loaded cuBLAS have this fault. Throws if the table lacks the
// name, so that a misspelt or deleted row cannot silently turn a guard off.
bool HasFault(const std::string& name);

// Throws the fault's message if `HasFault(name)`.
void RefuseIfFaulty(const std::string& name);

}  // namespace ltgemm
