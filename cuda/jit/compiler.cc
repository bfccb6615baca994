#include "jit/compiler.h"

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
  Program(const char* text, const std::string& file) {
    Check(Rtc().nvrtcCreateProgram(&handle, text, file.c_str(), 0, nullptr, nullptr),
          "reading a kernel's source");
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

std::string RunNvrtc(const char* text, const std::string& file, const Macros& macros,
                     const std::string& architecture) {
  std::vector<std::string> options = {"--std=c++17", "-arch=" + architecture};
  for (const std::string& macro : macros) options.push_back("-D" + macro);
  std::vector<const char*> pointers;
  for (const std::string& option : options) pointers.push_back(option.c_str());

  const Program program(text, file);
  const nvrtcResult status =
      Rtc().nvrtcCompileProgram(program.handle, pointers.size(), pointers.data());
  const std::string log =
      program.Read(Rtc().nvrtcGetProgramLogSize, Rtc().nvrtcGetProgramLog).c_str();
  int major, minor;
  Check(Rtc().nvrtcVersion(&major, &minor), "asking for NVRTC's version");
  const std::string nvrtc = "NVRTC " + std::to_string(major) + "." + std::to_string(minor);
  if (status == NVRTC_ERROR_INVALID_OPTION && log.find("-arch") != std::string::npos) {
    throw Failure(nvrtc + " does not know the architecture " + architecture);
  }
  if (status == NVRTC_ERROR_BUILTIN_OPERATION_FAILURE) {
    throw Failure(nvrtc + " cannot load its builtins library: " + log);
  }
  Check(status, ("compiling " + file + ": " + log).c_str());
  return program.Read(Rtc().nvrtcGetCUBINSize, Rtc().nvrtcGetCUBIN);
}

}  // namespace

std::string Compile(const std::string& file, const Macros& macros,
                    const std::string& architecture) {
  if (file != "quantize.cu") throw Failure("unknown kernel source '" + file + "'");
  return RunNvrtc(kSource, file, macros, architecture);
}

std::string CheckCompiler(const std::string& architecture) try {
  RunNvrtc("__global__ void check(int* out) { *out = 1; }", "check.cu", {}, architecture);
  return "";
} catch (const std::exception& error) {
  const std::string reason = error.what();
  return reason.substr(0, reason.find('\n'));
}

CUfunction FindKernel(const std::string& name, const Macros& macros) {
  const auto key = std::make_tuple(CurrentDevice(), name, macros);
  std::unique_lock lock(cache.mutex);
  if (auto found = cache.kernels.find(key); found != cache.kernels.end()) return found->second;

  const int capability = ComputeCapability();
  std::string& image = cache.images[{capability, macros}];
  if (image.empty()) image = Compile("quantize.cu", macros, "sm_" + std::to_string(capability));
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
