#include "jit/loader.h"

#include <map>
#include <mutex>
#include <tuple>

namespace ltgemm {
namespace {

struct Cache {
  std::mutex mutex;
  std::map<std::tuple<CUdevice, std::string, std::string, Macros, Target>, CUfunction> kernels;
};

// Never destroyed, because XLA's threads may outlive static destructors.
Cache& cache = *new Cache;

}  // namespace

CUfunction FindKernel(const std::string& file, const std::string& name, const Macros& macros,
                      Target target, int shared_bytes) {
  const auto key = std::make_tuple(CurrentDevice(), file, name, macros, target);
  std::unique_lock lock(cache.mutex);
  if (auto found = cache.kernels.find(key); found != cache.kernels.end()) return found->second;
  // Every launch takes this lock. Compiling is slow, and loading can wait for a collective that
  // needs another thread to launch first, so neither may hold it.
  lock.unlock();

  const std::string architecture = "sm_" + std::to_string(ComputeCapability()) +
                                   (target == Target::kArchitectureSpecific ? "a" : "");
  const std::string& cubin = Compile(EmbeddedSource(file), macros, architecture);
  const RelaxedCapture relaxed;
  CUmodule module;
  CUfunction kernel;
  Check(Cuda().cuModuleLoadData(&module, cubin.data()), ("loading " + file).c_str());
  Check(Cuda().cuModuleGetFunction(&kernel, module, name.c_str()), ("finding " + name).c_str());
  if (shared_bytes > 0) {
    Check(Cuda().cuFuncSetAttribute(kernel, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                    shared_bytes),
          ("reserving shared memory for " + name).c_str());
  }
  lock.lock();
  return cache.kernels.try_emplace(key, kernel).first->second;
}

}  // namespace ltgemm
