#include "cublaslt/matmul.h"

#include <map>
#include <mutex>
#include <utility>

namespace ltgemm {
namespace {

constexpr std::pair<Slot, cublasLtMatmulDescAttributes_t> kPointerAttributes[] = {
    {kBias, CUBLASLT_MATMUL_DESC_BIAS_POINTER},
    {kAux, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER},
    {kWScale, CUBLASLT_MATMUL_DESC_A_SCALE_POINTER},
    {kXScale, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER},
    {kDScale, CUBLASLT_MATMUL_DESC_D_SCALE_POINTER},
    {kAmax, CUBLASLT_MATMUL_DESC_AMAX_D_POINTER},
};

// Each device has one handle. It is never destroyed, because that would synchronise the device.
cublasLtHandle_t CurrentHandle() {
  static std::mutex mutex;
  static std::map<CUdevice, cublasLtHandle_t> handles;
  std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[CurrentDevice()];
  if (!handle) Check(Lt().cublasLtCreate(&handle), "creating a handle");
  return handle;
}

// The type of alpha and beta.
cudaDataType_t ScaleType(const Launch& launch) {
  const cudaDataType_t result = launch.operands[kD].type->cuda;
  if (result == CUDA_C_32F || result == CUDA_C_64F) return result;
  switch (launch.settings.compute) {
    case CUBLAS_COMPUTE_16F:
      return CUDA_R_16F;
    case CUBLAS_COMPUTE_64F:
      return CUDA_R_64F;
    case CUBLAS_COMPUTE_32I:
      return CUDA_R_32I;
    default:
      return CUDA_R_32F;
  }
}

// cuBLASLt needs a layout for C even when beta is 0. If the result is FP8, C must have a 16-bit
// type.
Launch::Operand OperandC(const Launch& launch) {
  if (launch.Has(kC)) return launch.operands[kC];
  Launch::Operand c = launch.operands[kD];
  if (c.type->bytes == 1) {
    c.type = launch.Has(kBias) ? launch.operands[kBias].type : &FindType("bfloat16");
  }
  return c;
}

// Lowering checks the version too, but an exported call may have been lowered for another one.
void CheckVersion(const Settings& settings) {
  const bool scalars = settings.x_scale_mode == CUBLASLT_MATMUL_MATRIX_SCALE_SCALAR_32F;
  if (Lt().cublasLtGetVersion() >= (scalars ? 120804 : 120901)) return;
  throw Failure(std::string("this call needs cuBLAS ") + (scalars ? "12.8.4" : "12.9.1"));
}

Owned<cublasLtMatmulDesc_t> MakeDescriptor(const Launch& launch) {
  CheckVersion(launch.settings);
  cublasLtMatmulDesc_t descriptor;
  const auto compute = static_cast<cublasComputeType_t>(launch.settings.compute);
  Check(Lt().cublasLtMatmulDescCreate(&descriptor, compute, ScaleType(launch)),
        "creating a descriptor");
  return {descriptor, Lt().cublasLtMatmulDescDestroy};
}

// The column-major view of a row-major [rows, columns] matrix.
Owned<cublasLtMatrixLayout_t> MakeLayout(const Launch::Operand& operand, int64_t rows,
                                         int64_t columns, bool transposed, int32_t batch) {
  if (transposed) std::swap(rows, columns);
  cublasLtMatrixLayout_t layout;
  Check(Lt().cublasLtMatrixLayoutCreate(&layout, operand.type->cuda, columns, rows,
                                        operand.row_length),
        "creating a layout");
  Owned<cublasLtMatrixLayout_t> owned(layout, Lt().cublasLtMatrixLayoutDestroy);
  auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
    Check(Lt().cublasLtMatrixLayoutSetAttribute(layout, attribute, &value, sizeof value),
          "describing a batch");
  };
  set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
  set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, operand.batch_stride);
  return owned;
}

}  // namespace

Matmul::Matmul(const Launch& launch, const Pointers& pointers)
    : launch_(launch),
      handle_(CurrentHandle()),
      descriptor_(MakeDescriptor(launch)),
      x_(MakeLayout(launch.operands[kX], launch.m, launch.k, launch.settings.x_transposed,
                    launch.batch)),
      w_(MakeLayout(launch.operands[kW], launch.k, launch.n, launch.settings.w_transposed,
                    launch.batch)),
      c_(MakeLayout(OperandC(launch), launch.m, launch.n, false, launch.batch)),
      d_(MakeLayout(launch.operands[kD], launch.m, launch.n, false, launch.batch)) {
  const Settings& settings = launch.settings;
  Set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, settings.w_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  Set<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, settings.x_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
  Set<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, settings.epilogue);
  Set<int8_t>(CUBLASLT_MATMUL_DESC_FAST_ACCUM, settings.fast_accumulation);
  Set<int32_t>(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET, settings.sm_count);
  Set<int32_t>(CUBLASLT_MATMUL_DESC_A_SCALE_MODE, settings.w_scale_mode);
  Set<int32_t>(CUBLASLT_MATMUL_DESC_B_SCALE_MODE, settings.x_scale_mode);
  Set<int32_t>(CUBLASLT_MATMUL_DESC_POINTER_MODE,
               launch.Has(kAlpha) ? CUBLASLT_POINTER_MODE_DEVICE : CUBLASLT_POINTER_MODE_HOST);
  if (launch.Has(kBias)) {
    Set<int32_t>(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, launch.operands[kBias].type->cuda);
    Set<int64_t>(CUBLASLT_MATMUL_DESC_BIAS_BATCH_STRIDE, launch.operands[kBias].batch_stride);
  }
  if (launch.Has(kAux)) {
    Set<int64_t>(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, launch.operands[kAux].row_length);
    Set<int64_t>(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_BATCH_STRIDE,
                 launch.operands[kAux].batch_stride);
  }
  // The heuristic infers alignments from these pointers, so give it the lowest alignment that any
  // launch of the call can have.
  Pointers worst = pointers;
  for (const auto& [slot, attribute] : kPointerAttributes) {
    worst[slot] = reinterpret_cast<void*>(reinterpret_cast<intptr_t>(pointers[slot]) |
                                          launch.operands[slot].alignment);
  }
  SetPointers(worst);
}

template <typename T>
void Matmul::Set(cublasLtMatmulDescAttributes_t attribute, T value) {
  Check(Lt().cublasLtMatmulDescSetAttribute(descriptor_.get(), attribute, &value, sizeof value),
        "describing the product");
}

void Matmul::SetPointers(const Pointers& pointers) {
  for (const auto& [slot, attribute] : kPointerAttributes) {
    if (launch_.Has(slot)) Set(attribute, pointers[slot]);
  }
}

cublasStatus_t Matmul::AskHeuristic(cublasLtMatmulPreference_t preference, int capacity,
                                    cublasLtMatmulHeuristicResult_t* results, int* count) const {
  return Lt().cublasLtMatmulAlgoGetHeuristic(handle_, descriptor_.get(), w_.get(), x_.get(),
                                             c_.get(), d_.get(), preference, capacity, results,
                                             count);
}

cublasStatus_t Matmul::CheckAlgorithm(const cublasLtMatmulAlgo_t& algorithm,
                                      cublasLtMatmulHeuristicResult_t* result) const {
  return Lt().cublasLtMatmulAlgoCheck(handle_, descriptor_.get(), w_.get(), x_.get(), c_.get(),
                                      d_.get(), &algorithm, result);
}

void Matmul::Run(const cublasLtMatmulAlgo_t& algorithm, const Pointers& pointers,
                 const HostScalars& host_scalars, CUstream stream) {
  SetPointers(pointers);
  if (launch_.Has(kAmax)) {
    // cuBLASLt does not promise to overwrite the old value of amax, so clear it first.
    Check(Cuda().cuMemsetD32Async(reinterpret_cast<CUdeviceptr>(pointers[kAmax]), 0, 1, stream),
          "clearing amax");
  }
  const bool on_device = launch_.Has(kAlpha);
  const void* alpha = on_device ? pointers[kAlpha] : &host_scalars.words[0];
  const void* beta = on_device ? pointers[kBeta] : &host_scalars.words[2];
  // cuBLASLt rejects a null C when beta is on the device, because it cannot see that beta is 0.
  const void* c = on_device && !launch_.Has(kC) ? pointers[kD] : pointers[kC];
  Check(Lt().cublasLtMatmul(handle_, descriptor_.get(), alpha, pointers[kW], w_.get(), pointers[kX],
                            x_.get(), beta, c, c_.get(), pointers[kD], d_.get(), &algorithm,
                            pointers[kWorkspace], launch_.workspace_bytes, stream),
        "launching the product");
}

}  // namespace ltgemm
