#include "handlers.h"

#include "cublaslt/handler.h"
#include "ops/grouped.h"
#include "ops/quantize.h"
#include "ops/spread.h"
#include "ops/weight_only.h"

namespace ltgemm {
namespace {

namespace ffi = xla::ffi;

template <void (*run)(const FfiCall&)>
ffi::Error Execute(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) try {
  run({stream, operands, results, attributes});
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(std::string("jax_ltgemm: ") + error.what());
}

auto Signature() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<CUstream>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

// kCmdBufferCompatible lets XLA capture the call in a CUDA graph. A handler with that trait must
// not autotune or allocate. Ours do both, but never on a stream that is being captured.
template <void (*run)(const FfiCall&)>
void* Handler() {
  XLA_FFI_DEFINE_HANDLER(handler, Execute<run>, Signature(), {ffi::Traits::kCmdBufferCompatible});
  return reinterpret_cast<void*>(handler);
}

}  // namespace

// Stored exports call these targets by name. So a target only ever gains buffers and attributes
// that are optional, and one handler runs the calls of every release.
std::map<std::string, void*> Handlers() {
  return {
      {"ltgemm_kernel_grouped_v1", Handler<RunGrouped>()},
      {"ltgemm_kernel_spread_v1", Handler<RunSpread>()},
      {"ltgemm_kernel_weight_only_v1", Handler<RunWeightOnly>()},
      {"ltgemm_matmul_v1", Handler<RunMatmul>()},
      {"ltgemm_quantize_v1", Handler<RunQuantize>()},
  };
}

}  // namespace ltgemm
