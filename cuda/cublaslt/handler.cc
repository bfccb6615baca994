#include "cublaslt/handler.h"

#include "cublaslt/prepared.h"

namespace ltgemm {
namespace {

Call Decode(const FfiCall& ffi) {
  Call call;
  call.ReadAttributes(ffi);
  ffi.ForEachBuffer([&](std::string_view name, Buffer buffer, void* pointer) {
    const Slot slot = FindSlot(name);
    call.buffers[slot] = buffer;
    call.pointers[slot] = pointer;
  });
  return call;
}

void Run(const Call& call, CUstream stream) {
  Validate(call);
  const int64_t count = CountLaunches(call);
  ForEachChunk(call, [&](const Launch& launch, int64_t first_row) {
    std::shared_ptr<PreparedLaunch> prepared;
    for (int64_t index = 0; index < count; ++index) {
      const Pointers pointers = PointersOfLaunch(call, index, first_row);
      if (!prepared) prepared = FindOrPrepare(launch, call, pointers, stream);
      prepared->Run(pointers, call.host_scalars, stream);
    }
  });
}

}  // namespace

void RunMatmul(const FfiCall& ffi) {
  const Call call = Decode(ffi);
  try {
    Run(call, ffi.stream);
  } catch (const Failure& failure) {
    throw Failure(failure.what() + (": " + call.ToString()));
  }
}

}  // namespace ltgemm
