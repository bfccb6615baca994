// cuBLASLt and the CUDA driver, resolved at run time so that one binary serves CUDA 12 and 13.
#pragma once

#include <cublasLt.h>
#include <cuda.h>

#include <stdexcept>
#include <string>

namespace ltgemm {

// Thrown anywhere in this directory; the handler and nanobind turn it into a Python exception.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Stays open for the life of the process.
class SharedLibrary {
 public:
  explicit SharedLibrary(std::string soname);

 protected:
  void* Find(const char* symbol) const;

 private:
  std::string soname_;
  void* handle_;
};

// The indirection lets cuda.h first rename a function to its current version.
#define LTGEMM_QUOTE(name) #name
#define LTGEMM_IMPORT(name) \
  decltype(&::name) name = reinterpret_cast<decltype(&::name)>(Find(LTGEMM_QUOTE(name)))

struct CublasLt : SharedLibrary {
  using SharedLibrary::SharedLibrary;
  LTGEMM_IMPORT(cublasLtCreate);
  LTGEMM_IMPORT(cublasLtGetStatusName);
  LTGEMM_IMPORT(cublasLtGetVersion);
  LTGEMM_IMPORT(cublasLtMatmul);
  LTGEMM_IMPORT(cublasLtMatmulAlgoCheck);
  LTGEMM_IMPORT(cublasLtMatmulAlgoConfigGetAttribute);
  LTGEMM_IMPORT(cublasLtMatmulAlgoConfigSetAttribute);
  LTGEMM_IMPORT(cublasLtMatmulAlgoGetHeuristic);
  LTGEMM_IMPORT(cublasLtMatmulDescCreate);
  LTGEMM_IMPORT(cublasLtMatmulDescDestroy);
  LTGEMM_IMPORT(cublasLtMatmulDescSetAttribute);
  LTGEMM_IMPORT(cublasLtMatmulPreferenceCreate);
  LTGEMM_IMPORT(cublasLtMatmulPreferenceDestroy);
  LTGEMM_IMPORT(cublasLtMatmulPreferenceSetAttribute);
  LTGEMM_IMPORT(cublasLtMatrixLayoutCreate);
  LTGEMM_IMPORT(cublasLtMatrixLayoutDestroy);
  LTGEMM_IMPORT(cublasLtMatrixLayoutSetAttribute);
};

struct Driver : SharedLibrary {
  using SharedLibrary::SharedLibrary;
  LTGEMM_IMPORT(cuCtxGetDevice);
  LTGEMM_IMPORT(cuCtxPopCurrent);
  LTGEMM_IMPORT(cuCtxPushCurrent);
  LTGEMM_IMPORT(cuDeviceGet);
  LTGEMM_IMPORT(cuDeviceGetAttribute);
  LTGEMM_IMPORT(cuDeviceGetName);
  LTGEMM_IMPORT(cuDevicePrimaryCtxRelease);
  LTGEMM_IMPORT(cuDevicePrimaryCtxRetain);
  LTGEMM_IMPORT(cuEventCreate);
  LTGEMM_IMPORT(cuEventDestroy);
  LTGEMM_IMPORT(cuEventRecord);
  LTGEMM_IMPORT(cuGetErrorName);
  LTGEMM_IMPORT(cuGraphDestroy);
  LTGEMM_IMPORT(cuGraphExecDestroy);
  LTGEMM_IMPORT(cuGraphInstantiateWithFlags);
  LTGEMM_IMPORT(cuGraphLaunch);
  LTGEMM_IMPORT(cuMemAllocAsync);
  LTGEMM_IMPORT(cuMemFreeAsync);
  LTGEMM_IMPORT(cuMemsetD32Async);
  LTGEMM_IMPORT(cuStreamBeginCapture);
  LTGEMM_IMPORT(cuStreamCreate);
  LTGEMM_IMPORT(cuStreamDestroy);
  LTGEMM_IMPORT(cuStreamEndCapture);
  LTGEMM_IMPORT(cuStreamIsCapturing);
  LTGEMM_IMPORT(cuStreamSynchronize);
  LTGEMM_IMPORT(cuThreadExchangeStreamCaptureMode);
  // CUDA 13's header renames this one to a version that drivers before 12.8 lack.
  decltype(&::cuEventElapsedTime) cuEventElapsedTime =
      reinterpret_cast<decltype(&::cuEventElapsedTime)>(Find("cuEventElapsedTime"));
};

// Names the CUDA major version whose cuBLASLt `Lt` opens on first use. If JAX has loaded that
// library by then, it is the same copy.
void SelectCuda(int major);
const CublasLt& Lt();
const Driver& Cuda();

void Check(cublasStatus_t status, const char* action);
void Check(CUresult status, const char* action);

}  // namespace ltgemm
