// One call of the matmul handler, decoded. `jax_ltgemm/_backends/cublaslt/call.py` documents its
// buffers and attributes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/ffi.h"

namespace ltgemm {

// The role of a buffer in the call. The order matters: slots up to kAux may vary within a strided
// batch, and kWorkspace comes last because it is not a matrix.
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
// Stand-ins for listing algorithms when there are no real buffers. They are aligned like XLA's
// buffers and are never dereferenced.
Pointers PlaceholderPointers();

// alpha and then beta, when they are passed from the host. Each takes 16 bytes and is already in
// cuBLASLt's scale type.
struct alignas(16) HostScalars {
  std::array<int64_t, 4> words;
};

// These convert between the names that Python uses and cuBLASLt's enumerators.
int64_t FindCompute(std::string_view name);
int64_t FindEpilogue(std::string_view name);
int64_t FindScaleMode(std::string_view name);
std::string_view ComputeName(int64_t compute);
std::string_view EpilogueName(int64_t epilogue);
std::string_view ScaleModeName(int64_t mode);

// The attributes that affect the choice of algorithm. All are integers, so that they can be part of
// a cache key.
struct Settings {
  int64_t x_transposed, w_transposed;
  int64_t compute, fast_accumulation, epilogue, x_scale_mode, w_scale_mode;
  int64_t workspace_limit, sm_count;
  // A tuning file stores only the fields above, and its entries get these defaults.
  int64_t autotune = 1, algorithm = -1;

  // `source` is an FfiCall or a wrapped Python dictionary. Both have Integer(name) and Text(name).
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
  bool may_time = false;      // Whether autotuning may run the candidates.
  int64_t strided_axis = -1;  // The batch axis that one launch covers, or -1 for none.
  int64_t max_rows = 0;       // The most rows of the result that one launch covers.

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

  // Describes the shapes, types, epilogue and library version, for error messages.
  std::string ToString() const;
};

}  // namespace ltgemm
