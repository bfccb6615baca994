#include "handlers.h"

#include "cublaslt/prepared.h"
#include "ops/quantize.h"

namespace ltgemm {
namespace {

namespace ffi = xla::ffi;

template <typename T>
T Unwrap(ffi::ErrorOr<T> value) {
  if (value.has_error()) throw Failure(value.error().message());
  return *value;
}

struct XlaAttributes {
  const ffi::Dictionary& all;
  int64_t Integer(std::string_view name) const { return Unwrap(all.get<int64_t>(name)); }
  ffi::Span<const int64_t> Integers(std::string_view name) const {
    return Unwrap(all.get<ffi::Span<const int64_t>>(name));
  }
  std::string_view Text(std::string_view name) const {
    return Unwrap(all.get<std::string_view>(name));
  }
};

// Calls `visit(name, buffer, pointer)`, with the names that the attribute `buffers` lists.
template <typename Visit>
void ForEachBuffer(ffi::RemainingArgs operands, ffi::RemainingRets results,
                   const XlaAttributes& attributes, Visit visit) {
  std::string_view names = attributes.Text("buffers");
  auto take = [&](const ffi::AnyBuffer& buffer) {
    const std::string_view name = names.substr(0, names.find(' '));
    names.remove_prefix(std::min(name.size() + 1, names.size()));
    const auto dims = buffer.dimensions();
    visit(name, Buffer{&FindType(buffer.element_type()), dims.begin(), int64_t(dims.size())},
          buffer.untyped_data());
  };
  for (size_t i = 0; i < operands.size(); ++i) take(Unwrap(operands.get<ffi::AnyBuffer>(i)));
  for (size_t i = 0; i < results.size(); ++i) take(*Unwrap(results.get<ffi::AnyBuffer>(i)));
}

Call Decode(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary dictionary) {
  const XlaAttributes attributes{dictionary};
  Call call;
  call.ReadAttributes(attributes);
  ForEachBuffer(operands, results, attributes, [&](auto name, Buffer buffer, void* pointer) {
    const Slot slot = FindSlot(name);
    call.buffers[slot] = buffer;
    call.pointers[slot] = pointer;
  });
  return call;
}

void Run(const Call& call, CUstream stream) {
  Validate(call);
  const int64_t launches = CountLaunches(call);
  ForEachChunk(call, [&](const Problem& problem, int64_t first_row) {
    std::shared_ptr<Plan> plan;
    for (int64_t launch = 0; launch < launches; ++launch) {
      const Pointers pointers = PointersOfLaunch(call, launch, first_row);
      if (!plan) plan = FindPlan(problem, call, pointers, stream);
      plan->Launch(pointers, call.host_scalars, stream);
    }
  });
}

void Multiply(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
              ffi::Dictionary attributes) {
  const Call call = Decode(operands, results, attributes);
  try {
    Run(call, stream);
  } catch (const Failure& failure) {
    throw Failure(failure.what() + (": " + call.ToString()));
  }
}

void Quantize(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
              ffi::Dictionary dictionary) {
  const XlaAttributes attributes{dictionary};
  QuantizerCall call;
  call.kernel = attributes.Text("kernel");
  call.activation = attributes.Text("activation");
  call.straight_tile = attributes.Text("straight_tile");
  call.transposed_tile = attributes.Text("transposed_tile");
  ForEachBuffer(operands, results, attributes, [&](auto name, Buffer buffer, void* pointer) {
    call.Find(name) = {buffer, pointer};
  });
  call.Run(stream);
}

template <auto function>
ffi::Error Execute(CUstream stream, ffi::RemainingArgs operands, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  try {
    function(stream, operands, results, attributes);
  } catch (const std::exception& error) {
    return ffi::Error::Internal(std::string("jax_ltgemm: ") + error.what());
  }
  return ffi::Error::Success();
}

auto Signature() {
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<CUstream>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

}  // namespace
}  // namespace ltgemm

// This trait forbids tuning and allocating. We do both, but never on a stream that is capturing.
XLA_FFI_DEFINE_HANDLER_SYMBOL(LtgemmMatmul, ltgemm::Execute<ltgemm::Multiply>, ltgemm::Signature(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(LtgemmQuantize, ltgemm::Execute<ltgemm::Quantize>,
                              ltgemm::Signature(), {xla::ffi::Traits::kCmdBufferCompatible});
