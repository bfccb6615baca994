#include "cublaslt/call.h"

#include <sstream>

namespace ltgemm {
namespace {

template <typename T>
struct Named {
  std::string_view name;
  T value;
};

constexpr Named<Slot> kSlotNames[] = {
    {"x", kX},
    {"w", kW},
    {"c", kC},
    {"bias", kBias},
    {"aux", kAux},
    {"x_scale", kXScale},
    {"w_scale", kWScale},
    {"d_scale", kDScale},
    {"alpha", kAlpha},
    {"beta", kBeta},
    {"d", kD},
    {"amax", kAmax},
    {"workspace", kWorkspace},
};

constexpr Named<int64_t> kComputes[] = {
    {"16F", CUBLAS_COMPUTE_16F},
    {"32F", CUBLAS_COMPUTE_32F},
    {"32F_FAST_16F", CUBLAS_COMPUTE_32F_FAST_16F},
    {"32F_FAST_16BF", CUBLAS_COMPUTE_32F_FAST_16BF},
    {"32F_FAST_TF32", CUBLAS_COMPUTE_32F_FAST_TF32},
    {"64F", CUBLAS_COMPUTE_64F},
    {"32I", CUBLAS_COMPUTE_32I},
};

constexpr Named<int64_t> kEpilogues[] = {
    {"default", CUBLASLT_EPILOGUE_DEFAULT},   {"bias", CUBLASLT_EPILOGUE_BIAS},
    {"relu", CUBLASLT_EPILOGUE_RELU},         {"relu_bias", CUBLASLT_EPILOGUE_RELU_BIAS},
    {"gelu", CUBLASLT_EPILOGUE_GELU},         {"gelu_bias", CUBLASLT_EPILOGUE_GELU_BIAS},
    {"gelu_aux", CUBLASLT_EPILOGUE_GELU_AUX}, {"gelu_aux_bias", CUBLASLT_EPILOGUE_GELU_AUX_BIAS},
    {"dgelu", CUBLASLT_EPILOGUE_DGELU},
};

constexpr Named<int64_t> kScaleModes[] = {
    {"scalar", CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F},
    {"vector", CUBLASLT_MATMUL_MATRIX_SCALE_OUTER_VEC_32F},
    {"1x128", CUBLASLT_MATMUL_MATRIX_SCALE_VEC128_32F},
    {"128x128", CUBLASLT_MATMUL_MATRIX_SCALE_BLK128x128_32F},
};

template <typename T, size_t size>
std::string_view NameOf(const Named<T> (&table)[size], T value) {
  for (const auto& row : table) {
    if (row.value == value) return row.name;
  }
  return "unknown";
}

}  // namespace

Slot FindSlot(std::string_view name) { return FindRow(kSlotNames, name, "buffer").value; }
int64_t FindCompute(std::string_view name) { return FindRow(kComputes, name, "compute").value; }
int64_t FindEpilogue(std::string_view name) { return FindRow(kEpilogues, name, "epilogue").value; }
int64_t FindScaleMode(std::string_view name) { return FindRow(kScaleModes, name, "scale").value; }

std::string_view SlotName(Slot slot) { return NameOf(kSlotNames, slot); }
std::string_view ComputeName(int64_t compute) { return NameOf(kComputes, compute); }
std::string_view EpilogueName(int64_t epilogue) { return NameOf(kEpilogues, epilogue); }
std::string_view ScaleModeName(int64_t mode) { return NameOf(kScaleModes, mode); }

Pointers PlaceholderPointers() {
  Pointers pointers;
  pointers.fill(reinterpret_cast<void*>(256));
  return pointers;
}

std::string Call::ToString() const {
  std::ostringstream text;
  for (const auto& [name, slot] : kSlotNames) {
    const Buffer& buffer = buffers[slot];
    if (!buffer) continue;
    text << name << "=" << buffer.type->name << "[";
    for (int64_t axis = 0; axis < buffer.rank; ++axis) {
      text << (axis ? "," : "") << buffer.dims[axis];
    }
    const bool transposed =
        (slot == kX && settings.x_transposed) || (slot == kW && settings.w_transposed);
    text << (transposed ? "].T " : "] ");
  }
  const size_t version = Lt().cublasLtGetVersion();
  text << "compute=" << ComputeName(settings.compute)
       << " epilogue=" << EpilogueName(settings.epilogue) << " (cuBLASLt " << version / 10000 << "."
       << version / 100 % 100 << "." << version % 100 << ")";
  return text.str();
}

}  // namespace ltgemm
