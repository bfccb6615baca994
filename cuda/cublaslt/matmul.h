// cuBLASLt's descriptors for one launch, and the call of cublasLtMatmul itself.
#pragma once

#include "cublaslt/launch.h"

namespace ltgemm {

// cuBLASLt is column-major, so it computes the transposed product: its A is our w, and its B is our
// x. An instance belongs to the device that was current when it was created. Threads must not use
// it concurrently, because the descriptor holds the pointers to the bias and the scales.
class Matmul {
 public:
  Matmul(const Launch& launch, const Pointers& pointers);

  const Launch& launch() const { return launch_; }

  cublasStatus_t AskHeuristic(cublasLtMatmulPreference_t preference, int capacity,
                              cublasLtMatmulHeuristicResult_t* results, int* count) const;
  cublasStatus_t CheckAlgorithm(const cublasLtMatmulAlgo_t& algorithm,
                                cublasLtMatmulHeuristicResult_t* result) const;
  void Run(const cublasLtMatmulAlgo_t& algorithm, const Pointers& pointers,
           const HostScalars& host_scalars, CUstream stream);

 private:
  template <typename T>
  void Set(cublasLtMatmulDescAttributes_t attribute, T value);
  void SetPointers(const Pointers& pointers);

  Launch launch_;
  cublasLtHandle_t handle_;
  Owned<cublasLtMatmulDesc_t> descriptor_;
  Owned<cublasLtMatrixLayout_t> x_, w_, c_, d_;
};

}  // namespace ltgemm
