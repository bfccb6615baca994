#include "runtime/libraries.h"

#include <dlfcn.h>

#include <atomic>
#include <utility>

namespace ltgemm {
namespace {

std::atomic<int> cuda_major{0};

// NVRTC 13.0 from a wheel cannot find the builtins library in its own directory unless that is
// already loaded, so load it here. If it is not there, NVRTC searches for it and reports a failure
// itself.
const Nvrtc* OpenNvrtc() {
  const Nvrtc* nvrtc = new Nvrtc("libnvrtc.so." + std::to_string(cuda_major));
  const std::string path = nvrtc->Path(), directory = path.substr(0, path.rfind('/') + 1);
  dlopen((directory + "libnvrtc-builtins.so." + nvrtc->Version()).c_str(), RTLD_NOW | RTLD_LOCAL);
  return nvrtc;
}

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

std::string Nvrtc::Version() const {
  int major = 0, minor = 0;
  nvrtcVersion(&major, &minor);  // It fails only for null pointers.
  return std::to_string(major) + "." + std::to_string(minor);
}

std::string Nvrtc::Path() const {
  Dl_info info;
  return dladdr(reinterpret_cast<void*>(nvrtcVersion), &info) ? info.dli_fname : "";
}

void SelectCuda(int major) { cuda_major = major; }

const CublasLt& Lt() {
  static const CublasLt* library = new CublasLt("libcublasLt.so." + std::to_string(cuda_major));
  return *library;
}

const Nvrtc& Rtc() try {
  static const Nvrtc* library = OpenNvrtc();
  return *library;
} catch (const Failure& failure) {
  throw Failure(std::string("NVRTC cannot be loaded: ") + failure.what());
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

int ComputeCapability() {
  return 10 * DeviceAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
         DeviceAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
}

bool IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status;
  Check(Cuda().cuStreamIsCapturing(stream, &status), "querying the stream");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

Owned<CUstream, CUresult> MakeStream() {
  CUstream stream;
  Check(Cuda().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  return {stream, Cuda().cuStreamDestroy};
}

}  // namespace ltgemm
