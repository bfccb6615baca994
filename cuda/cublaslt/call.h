// One FFI call as Python wrote it. `jax_ltgemm/_call.py` documents its buffers and attributes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/ffi.h"

namespace ltgemm {

// The role of a buffer.
enum Slot {
  kX,
  kW,
  kC,
  kBias,
  kAux,
  kXScale,
  kWScale,
  kDScale,
  kAlpha,
  kBeta,
  kD,
  kAmax,
  kWorkspace,
  kSlots
};

Slot FindSlot(std::string_view name);
std::string_view SlotName(Slot slot);

using Pointers = std::array<void*, kSlots>;
// For asking about algorithms: aligned as XLA's buffers are, and never followed.
Pointers UnusedPointers();

// Host alpha, then host beta: 16 bytes each, already in cuBLASLt's scale type.
struct alignas(16) HostScalars {
  std::array<int64_t, 4> words;
};

int64_t FindCompute(std::string_view name);
int64_t FindEpilogue(std::string_view name);
int64_t FindScaleMode(std::string_view name);
std::string_view ComputeName(int64_t compute);
std::string_view EpilogueName(int64_t epilogue);
std::string_view ScaleModeName(int64_t mode);

// The attributes that bear on which algorithm runs. All are integers, to serve as a cache key.
struct Settings {
  int64_t x_transposed, w_transposed;
  int64_t compute, fast_accumulation, epilogue, x_scale_mode, w_scale_mode;
  int64_t workspace_limit, sm_count;
  int64_t autotune = 1, algorithm = -1;  // As in a tuning file, which has only the fields above.

  // `source` has Integer(name) and Text(name), over XLA's attributes or a Python dictionary.
  template <typename Source>
  void Read(const Source& source) {
    x_transposed = source.Integer("x_transposed");
    w_transposed = source.Integer("w_transposed");
    compute = FindCompute(source.Text("compute"));
    fast_accumulation = source.Integer("fast_accumulation");
    epilogue = FindEpilogue(source.Text("epilogue"));
    x_scale_mode = FindScaleMode(source.Text("x_scale_mode"));
    w_scale_mode = FindScaleMode(source.Text("w_scale_mode"));
    workspace_limit = source.Integer("workspace_limit");
    sm_count = source.Integer("sm_count");
  }
};

struct Call {
  std::array<Buffer, kSlots> buffers;
  Pointers pointers{};
  HostScalars host_scalars{};
  Settings settings{};
  bool may_time = false;
  int64_t strided_axis = -1;
  int64_t max_rows = 0;

  template <typename Source>
  void ReadAttributes(const Source& source) {
    settings.Read(source);
    settings.autotune = source.Integer("autotune");
    settings.algorithm = source.Integer("algorithm");
    may_time = source.Integer("may_time");
    strided_axis = source.Integer("strided_axis");
    max_rows = source.Integer("max_rows");
    const auto words = source.Integers("host_scalars");
    if (words.size() != host_scalars.words.size()) throw Failure("bad host_scalars");
    std::copy(words.begin(), words.end(), host_scalars.words.begin());
  }

  // Shapes, types, epilogue and library version, for error messages.
  std::string ToString() const;
};

}  // namespace ltgemm
