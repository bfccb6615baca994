#include "runtime/ffi.h"

namespace ltgemm {
namespace {

using xla::ffi::DataType;

constexpr Type kTypes[] = {
    {"bfloat16", DataType::BF16, CUDA_R_16BF, 2},
    {"float16", DataType::F16, CUDA_R_16F, 2},
    {"float32", DataType::F32, CUDA_R_32F, 4},
    {"float64", DataType::F64, CUDA_R_64F, 8},
    {"complex64", DataType::C64, CUDA_C_32F, 8},
    {"complex128", DataType::C128, CUDA_C_64F, 16},
    {"float8_e4m3fn", DataType::F8E4M3FN, CUDA_R_8F_E4M3, 1},
    {"float8_e5m2", DataType::F8E5M2, CUDA_R_8F_E5M2, 1},
    {"float8_e8m0fnu", DataType::F8E8M0FNU, CUDA_R_8U, 1},  // cuBLASLt never sees this one.
    {"int8", DataType::S8, CUDA_R_8I, 1},
    {"int32", DataType::S32, CUDA_R_32I, 4},
    {"uint8", DataType::U8, CUDA_R_8U, 1},
    {"uint32", DataType::U32, CUDA_R_32U, 4},
};

}  // namespace

const Type& FindType(std::string_view name) { return FindRow(kTypes, name, "type"); }

const Type& FindType(DataType type) {
  for (const Type& row : kTypes) {
    if (row.xla == type) return row;
  }
  throw Failure("unknown XLA element type " + std::to_string(static_cast<int>(type)));
}

int64_t Buffer::Stride(int64_t axis) const {
  if (axis < 0 || axis >= rank - 2 || dims[axis] == 1) return 0;
  int64_t stride = 1;
  for (int64_t inner = axis + 1; inner < rank; ++inner) stride *= dims[inner];
  return stride;
}

}  // namespace ltgemm
