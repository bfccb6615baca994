#include "cublaslt/launch.h"

#include <limits>

namespace ltgemm {
namespace {

constexpr int64_t kInt32Max = std::numeric_limits<int32_t>::max();
// No kernel needs a larger alignment. Distinguishing larger ones would only make us tune the same
// launch twice.
constexpr int64_t kFullAlignment = 16;
// The bit that is set in every epilogue that reads or writes the auxiliary matrix.
constexpr int64_t kAuxEpilogues = CUBLASLT_EPILOGUE_GELU_AUX & CUBLASLT_EPILOGUE_DGELU;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

void Require(bool condition, const char* message) {
  if (!condition) throw Failure(message);
}

bool HasMatrix(const Buffer& buffer, int64_t rows, int64_t columns, bool transposed = false) {
  if (transposed) std::swap(rows, columns);
  return buffer.rows() == rows && buffer.columns() == columns;
}

// Whether a scale has the shape that its mode needs. `outer` is m for x and n for w.
bool ScaleFits(const Buffer& scale, int64_t mode, int64_t outer, int64_t k) {
  if (!scale) return mode == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  if (scale.type->cuda != CUDA_R_32F) return false;
  switch (mode) {
    case CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F:
      return HasMatrix(scale, 1, CeilDiv(outer, 4) * 4);
    case CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F:
      return HasMatrix(scale, CeilDiv(k, 128), outer);
    case CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F:
      return HasMatrix(scale, CeilDiv(outer, 128), CeilDiv(k, 512) * 4);
    default:
      return HasMatrix(scale, 1, 1);
  }
}

int64_t ContractedSize(const Call& call) {
  const Buffer& x = call.buffers[kX];
  return call.settings.x_transposed ? x.rows() : x.columns();
}

// How many elements a buffer's pointer advances for each row of the result. It is 0 for buffers
// that all rows share.
int64_t RowStride(const Call& call, int slot) {
  if (slot == kX && call.settings.x_transposed) return 1;
  const bool has_rows = slot == kX || slot == kC || slot == kAux || slot == kD;
  return has_rows ? call.buffers[slot].columns() : 0;
}

// The largest power of two, up to kFullAlignment, that divides the buffer's pointer in every launch
// of the call.
int64_t Alignment(const Call& call, int slot) {
  const Buffer& buffer = call.buffers[slot];
  int64_t bits = reinterpret_cast<intptr_t>(call.pointers[slot]) | kFullAlignment;
  for (int64_t axis = 0; axis < buffer.rank - 2; ++axis) {
    bits |= buffer.Stride(axis) * buffer.type->bytes;
  }
  if (call.buffers[kD].rows() > call.max_rows) {
    bits |= call.max_rows * RowStride(call, slot) * buffer.type->bytes;
  }
  return bits & -bits;
}

void ValidateBatch(const Call& call) {
  const Buffer& d = call.buffers[kD];
  Require(d.rank >= 2 && call.strided_axis < d.rank - 2, "the result has too few axes");
  for (int slot = 0; slot < kWorkspace; ++slot) {
    const Buffer& buffer = call.buffers[slot];
    if (!buffer) continue;
    Require(buffer.rank == d.rank, "the buffers differ in rank");
    for (int64_t axis = 0; axis < d.rank - 2; ++axis) {
      Require(buffer.dims[axis] == 1 || buffer.dims[axis] == d.dims[axis],
              "the batch axes do not broadcast");
    }
    Require(slot <= kAux || slot == kD || buffer.Stride(call.strided_axis) == 0,
            "only matrices and the bias can vary within a strided batch");
  }
}

}  // namespace

void Validate(const Call& call) {
  const auto& buffers = call.buffers;
  const Settings& settings = call.settings;
  Require(buffers[kX] && buffers[kW] && buffers[kD], "x, w and d are required");
  ValidateBatch(call);

  const int64_t m = buffers[kD].rows(), n = buffers[kD].columns(), k = ContractedSize(call);
  Require(m > 0 && n > 0 && k > 0, "the product is empty");
  Require(HasMatrix(buffers[kX], m, k, settings.x_transposed) &&
              HasMatrix(buffers[kW], k, n, settings.w_transposed) &&
              (!buffers[kC] || HasMatrix(buffers[kC], m, n)) &&
              (!buffers[kAux] || HasMatrix(buffers[kAux], m, n)) &&
              (!buffers[kBias] || HasMatrix(buffers[kBias], 1, n)),
          "the shapes do not agree");
  Require(ScaleFits(buffers[kXScale], settings.x_scale_mode, m, k) &&
              ScaleFits(buffers[kWScale], settings.w_scale_mode, n, k),
          "a scale does not fit its mode");
  Require(bool(buffers[kBias]) == bool(settings.epilogue & CUBLASLT_EPILOGUE_BIAS),
          "the bias does not fit the epilogue");
  Require(bool(buffers[kAux]) == bool(settings.epilogue & kAuxEpilogues) &&
              (!buffers[kAux] || buffers[kAux].type == buffers[kD].type),
          "aux does not fit the epilogue");
  Require(bool(buffers[kAlpha]) == bool(buffers[kBeta]), "alpha and beta must come together");

  Require(call.max_rows > 0, "max_rows must be positive");
  Require(m <= call.max_rows || !(buffers[kXScale] || buffers[kAmax]),
          "too many rows for a product with scales or amax");
  const int64_t batch = call.strided_axis < 0 ? 1 : buffers[kD].dims[call.strided_axis];
  Require(std::max({std::min(m, call.max_rows), n, k, batch}) <= kInt32Max,
          "a size exceeds cuBLASLt's limit of 2^31 - 1");
  // Algorithm 66 of cuBLAS 12.6.3 to 13.2.1 computes a row's length in bytes in 32 bits.
  for (Slot slot : {kX, kW, kC, kD}) {
    Require(!buffers[slot] || buffers[slot].columns() * buffers[slot].type->bytes <= kInt32Max,
            "a row exceeds cuBLASLt's limit of 2 GiB");
  }
}

Launch Describe(const Call& call, int64_t rows) {
  const Buffer& d = call.buffers[kD];
  const Buffer& workspace = call.buffers[kWorkspace];
  Launch launch{};
  launch.m = rows;
  launch.n = d.columns();
  launch.k = ContractedSize(call);
  launch.batch = call.strided_axis < 0 ? 1 : d.dims[call.strided_axis];
  launch.workspace_bytes = workspace ? workspace.dims[0] : 0;
  launch.settings = call.settings;
  for (int slot = 0; slot < kWorkspace; ++slot) {
    if (const Buffer& buffer = call.buffers[slot]) {
      launch.operands[slot] = {buffer.type, buffer.columns(), buffer.Stride(call.strided_axis),
                               Alignment(call, slot)};
    }
  }
  return launch;
}

int64_t CountLaunches(const Call& call) {
  const Buffer& d = call.buffers[kD];
  int64_t count = 1;
  for (int64_t axis = 0; axis < d.rank - 2; ++axis) {
    if (axis != call.strided_axis) count *= d.dims[axis];
  }
  return count;
}

Pointers PointersOfLaunch(const Call& call, int64_t index, int64_t first_row) {
  const Buffer& d = call.buffers[kD];
  Pointers pointers = call.pointers;
  for (int slot = 0; slot < kWorkspace; ++slot) {
    const Buffer& buffer = call.buffers[slot];
    if (!buffer) continue;
    int64_t offset = first_row * RowStride(call, slot);
    for (int64_t axis = d.rank - 3, rest = index; axis >= 0; --axis) {
      if (axis == call.strided_axis) continue;
      offset += rest % d.dims[axis] * buffer.Stride(axis);
      rest /= d.dims[axis];
    }
    pointers[slot] = static_cast<char*>(pointers[slot]) + offset * buffer.type->bytes;
  }
  return pointers;
}

}  // namespace ltgemm
