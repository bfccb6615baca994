// One FFI call as Python wrote it. `jax_ltgemm/_call.py` documents its buffers and attributes.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

#include "libraries.h"
#include "xla/ffi/api/ffi.h"

namespace ltgemm {

template <typename T>
struct Named {
  std::string_view name;
  T value;
};

struct Type {
  std::string_view name;
  xla::ffi::DataType xla;
  cudaDataType_t cuda;
  int64_t bytes;
};

const Type& FindType(std::string_view name);
const Type& FindType(xla::ffi::DataType type);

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

using Pointers = std::array<void*, kSlots>;

// Host alpha, then host beta: 16 bytes each, already in cuBLASLt's scale type.
struct alignas(16) HostScalars {
  std::array<int64_t, 4> words;
};

struct Buffer {
  const Type* type = nullptr;  // Null if the call has no such buffer.
  const int64_t* dims = nullptr;
  int64_t rank = 0;

  explicit operator bool() const { return type != nullptr; }
  int64_t rows() const { return dims[rank - 2]; }
  int64_t columns() const { return dims[rank - 1]; }
  // Elements from one index of a batch axis to the next; 0 where the buffer is broadcast.
  int64_t Stride(int64_t axis) const;
};

// The attributes that bear on which algorithm runs. All are integers, to serve as a cache key.
struct Settings {
  int64_t x_transposed, w_transposed;
  int64_t compute, fast_accumulation, epilogue, x_scale_mode, w_scale_mode;
  int64_t autotune, workspace_limit, sm_count, algorithm;
};

int64_t FindCompute(std::string_view name);
int64_t FindEpilogue(std::string_view name);
int64_t FindScaleMode(std::string_view name);

struct Call {
  std::array<Buffer, kSlots> buffers;
  Pointers pointers{};
  HostScalars host_scalars{};
  Settings settings{};
  int64_t strided_axis = -1;
  int64_t max_rows = 0;

  // `source` has Integer(name) and Text(name), over XLA's attributes or a Python dictionary.
  template <typename Source>
  void ReadAttributes(const Source& source) {
    settings.x_transposed = source.Integer("x_transposed");
    settings.w_transposed = source.Integer("w_transposed");
    settings.compute = FindCompute(source.Text("compute"));
    settings.fast_accumulation = source.Integer("fast_accumulation");
    settings.epilogue = FindEpilogue(source.Text("epilogue"));
    settings.x_scale_mode = FindScaleMode(source.Text("x_scale_mode"));
    settings.w_scale_mode = FindScaleMode(source.Text("w_scale_mode"));
    settings.autotune = source.Integer("autotune");
    settings.workspace_limit = source.Integer("workspace_limit");
    settings.sm_count = source.Integer("sm_count");
    settings.algorithm = source.Integer("algorithm");
    strided_axis = source.Integer("strided_axis");
    max_rows = source.Integer("max_rows");
  }

  // Shapes, types, epilogue and library version, for error messages.
  std::string ToString() const;
};

}  // namespace ltgemm
