#include "libraries.h"

#include <dlfcn.h>

#include <atomic>
#include <utility>

namespace ltgemm {
namespace {

std::atomic<int> cuda_major{0};

}  // namespace

SharedLibrary::SharedLibrary(std::string soname)
    : soname_(std::move(soname)), handle_(dlopen(soname_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (!handle_) throw Failure(dlerror());
}

void* SharedLibrary::Find(const char* symbol) const {
  void* address = dlsym(handle_, symbol);
  if (!address) throw Failure(soname_ + " is too old: it has no " + symbol);
  return address;
}

void SelectCuda(int major) { cuda_major = major; }

const CublasLt& Lt() {
  static const CublasLt* library = new CublasLt("libcublasLt.so." + std::to_string(cuda_major));
  return *library;
}

const Nvrtc& Rtc() {
  static const Nvrtc* library = new Nvrtc("libnvrtc.so." + std::to_string(cuda_major));
  return *library;
}

const Driver& Cuda() {
  static const Driver* driver = new Driver("libcuda.so.1");
  return *driver;
}

void Check(cublasStatus_t status, const char* action) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw Failure(std::string(Lt().cublasLtGetStatusName(status)) + " while " + action);
}

void Check(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  const char* name = nullptr;
  Cuda().cuGetErrorName(status, &name);
  throw Failure(std::string(name ? name : "an unknown CUDA error") + " while " + action);
}

void Check(nvrtcResult status, const char* action) {
  if (status == NVRTC_SUCCESS) return;
  throw Failure(std::string(Rtc().nvrtcGetErrorString(status)) + " while " + action);
}

CUdevice CurrentDevice() {
  CUdevice device;
  Check(Cuda().cuCtxGetDevice(&device), "finding the current device");
  return device;
}

int DeviceAttribute(CUdevice_attribute attribute) {
  int value;
  Check(Cuda().cuDeviceGetAttribute(&value, attribute, CurrentDevice()), "querying the device");
  return value;
}

}  // namespace ltgemm
