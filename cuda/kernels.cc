#include "kernels.h"

#include <map>
#include <mutex>
#include <tuple>

namespace ltgemm {
namespace {

constexpr char kSource[] =
#include "quantize.cu.inc"
    ;

struct Cache {
  std::mutex mutex;
  std::map<std::tuple<int, Macros>, std::string> images;
  std::map<std::tuple<CUdevice, std::string, Macros>, CUfunction> kernels;
};

// Never destroyed: XLA's threads may outlive static destructors.
Cache& cache = *new Cache;

struct Program {
  nvrtcProgram handle;
  Program() {
    Check(Rtc().nvrtcCreateProgram(&handle, kSource, "quantize.cu", 0, nullptr, nullptr),
          "reading the quantiser's source");
  }
  Program(const Program&) = delete;
  ~Program() { Rtc().nvrtcDestroyProgram(&handle); }

  template <typename GetSize, typename Get>
  std::string Read(GetSize get_size, Get get) const {
    size_t size;
    Check(get_size(handle, &size), "sizing the compiler's output");
    std::string text(size, '\0');
    Check(get(handle, text.data()), "reading the compiler's output");
    return text;
  }
};

}  // namespace

std::string Compile(const Macros& macros, int capability) {
  std::vector<std::string> options = {"--std=c++17", "-arch=sm_" + std::to_string(capability)};
  for (const std::string& macro : macros) options.push_back("-D" + macro);
  std::vector<const char*> pointers;
  for (const std::string& option : options) pointers.push_back(option.c_str());

  const Program program;
  const nvrtcResult status =
      Rtc().nvrtcCompileProgram(program.handle, pointers.size(), pointers.data());
  const std::string log = program.Read(Rtc().nvrtcGetProgramLogSize, Rtc().nvrtcGetProgramLog);
  Check(status, ("compiling the quantiser: " + log).c_str());
  return program.Read(Rtc().nvrtcGetCUBINSize, Rtc().nvrtcGetCUBIN);
}

CUfunction FindKernel(const std::string& name, const Macros& macros) {
  const auto key = std::make_tuple(CurrentDevice(), name, macros);
  std::unique_lock lock(cache.mutex);
  if (auto found = cache.kernels.find(key); found != cache.kernels.end()) return found->second;

  const int capability = 10 * DeviceAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                         DeviceAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  std::string& image = cache.images[{capability, macros}];
  if (image.empty()) image = Compile(macros, capability);
  // Loading can wait for a collective, which may need a thread that wants this lock.
  lock.unlock();

  const RelaxedCapture relaxed;
  CUmodule module;
  CUfunction kernel;
  Check(Cuda().cuModuleLoadData(&module, image.data()), "loading the quantiser");
  Check(Cuda().cuModuleGetFunction(&kernel, module, name.c_str()), "finding the quantiser");
  lock.lock();
  return cache.kernels.try_emplace(key, kernel).first->second;
}

}  // namespace ltgemm
