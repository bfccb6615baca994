#include "ops/weight_only.h"

#include "jit/loader.h"
#include "jit/tensor_map.h"
#include "kernels/weight_only.h"
#include "ops/arrays.h"

namespace ltgemm {
namespace {

using namespace weight_only;

// The attributes and buffers of one call.
struct WeightOnlyCall {
  std::string_view activation, code_type, layout, x_scales;
  int64_t scale_k, scale_n, tile_rows;
  Array x, codes, scale, zero, factor, bias, bounds, out;

  int64_t groups() const { return codes.dims[0]; }
  int64_t m() const { return x.rows(); }
  int64_t n() const { return out.columns(); }
  int64_t k() const { return x.columns(); }
  int64_t splits() const { return out.dims[0]; }

  // How many elements of K a row of `codes` holds, unless K runs along its rows.
  int64_t CodesPerRow() const {
    return layout != "words" ? 1 : code_type.find('4') != code_type.npos ? 8 : 4;
  }

  // The most tiles that the rows can need. Each group, and the rows before and after all of them,
  // may end in a partial one.
  int64_t MostTiles() const {
    return bounds ? std::min(m(), m() / tile_rows + groups() + 2) : CeilDiv(m(), tile_rows);
  }
};

constexpr NamedArray<WeightOnlyCall> kBuffers[] = {
    {"x", &WeightOnlyCall::x},           {"codes", &WeightOnlyCall::codes},
    {"scale", &WeightOnlyCall::scale},   {"zero", &WeightOnlyCall::zero},
    {"factor", &WeightOnlyCall::factor}, {"bias", &WeightOnlyCall::bias},
    {"bounds", &WeightOnlyCall::bounds}, {"out", &WeightOnlyCall::out},
};

void Require(bool condition, const char* what) {
  if (!condition) throw Failure(std::string("the weight-only product's ") + what);
}

// Checks every buffer that the kernel will touch, and returns its arguments.
Arguments CheckedArguments(const WeightOnlyCall& call) {
  Require(call.x.rank == 2 && call.codes.rank == 3 && call.scale.rank == 3 && call.out.rank == 3,
          "buffers are incomplete");
  const int64_t groups = call.groups(), m = call.m(), n = call.n(), k = call.k();
  for (const int64_t length : {groups, m, n, k}) {
    Require(0 < length && length <= kMaxLength, "axes need lengths from 1 to 2**30");
  }
  auto is_stack = [&](const Array& array, int64_t count, int64_t along_k, int64_t along_n) {
    return call.layout == "k_last" ? array.HasShape({count, along_n, along_k})
                                   : array.HasShape({count, along_k, along_n});
  };
  Require(call.x.type->bytes == 2 && call.codes.type->bytes == (call.layout == "words" ? 4 : 1) &&
              is_stack(call.codes, groups, CeilDiv(k, call.CodesPerRow()), n) &&
              call.out.rows() == m,
          "operands do not fit its result");
  const bool shared = call.scale.dims[0] == 1;
  Require(is_stack(call.scale, shared ? 1 : groups, call.scale_k ? CeilDiv(k, call.scale_k) : 1,
                   call.scale_n ? CeilDiv(n, call.scale_n) : 1) &&
              (!call.zero || call.zero.HasShapeOf(call.scale)) &&
              (!call.factor || call.factor.Has("float32", {groups})),
          "scales do not fit");
  Require(!call.bias || call.bias.HasShape({groups, n}), "bias does not fit");
  Require(call.bounds ? call.bounds.Has("int32", {groups + 1}) : groups == 1, "bounds do not fit");
  Require(call.splits() == 1 ||
              (call.tile_rows > 16 && !call.bounds && call.splits() <= CeilDiv(k, kChunk)),
          "splits do not fit");
  return {call.x.As<char>(),
          call.codes.As<char>(),
          call.scale.As<char>(),
          call.zero.As<char>(),
          call.bias.As<char>(),
          call.factor.As<float>(),
          call.bounds.As<int>(),
          call.out.As<char>(),
          int(groups),
          int(m),
          shared};
}

Macros ChooseVariant(const WeightOnlyCall& call) {
  return {
      Define("K_LENGTH", call.k()),
      Define("N_LENGTH", call.n()),
      Define("X_TYPE", KernelType(call.x)),
      Define("OUT_TYPE", KernelType(call.out)),
      Define("CODE_TYPE", KernelType(call.code_type)),
      Define("LAYOUT", call.layout),
      Define("SCALE_TYPE", KernelType(call.scale)),
      Define("ZERO_TYPE", KernelType(call.zero)),
      Define("BIAS_TYPE", KernelType(call.bias)),
      Define("SCALE_K", call.scale_k),
      Define("SCALE_N", call.scale_n),
      Define("ACTIVATION", call.activation),
      Define("ROWS", call.tile_rows),
  };
}

void LaunchFewRows(const WeightOnlyCall& call, Arguments arguments, CUstream stream) {
  const int64_t multiprocessors = DeviceAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  const int64_t width = CeilDiv(call.n(), kNarrowColumns),
                fewest = CeilDiv(call.m(), call.tile_rows);
  // A block gets as many warps as still let all the blocks run at once, and as have a chunk each.
  int warps = kWarpsPerMultiprocessor;
  while (warps > 4 && width * fewest * warps > multiprocessors * kWarpsPerMultiprocessor)
    warps /= 2;
  while (warps > 1 && warps > CeilDiv(call.k(), kChunk)) warps /= 2;
  // Only the device knows how many tiles the groups make. A block that finds none still takes time,
  // so we launch just enough to fill the GPU, and each takes several tiles if there are more.
  const int64_t to_fill = multiprocessors * kWarpsPerMultiprocessor / (width * warps);
  const int64_t height = std::min({std::max(fewest, to_fill), call.MostTiles(), int64_t{65535}});

  Macros macros = ChooseVariant(call);
  macros.push_back(Define("WARPS", warps));
  macros.push_back(Define("X_SCALES", call.x_scales));
  void* parameters[] = {&arguments};
  Check(Cuda().cuLaunchKernel(FindKernel("few_rows.cu", "ltgemm_few_rows", macros), width, height,
                              1, 32 * warps, 1, 1, 0, stream, parameters, nullptr),
        "launching the weight-only product");
}

void LaunchManyRows(const WeightOnlyCall& call, Arguments arguments, CUstream stream) {
  Require(ComputeCapability() == 90,
          "kernel needs a Hopper GPU. Lower the program on this machine");
  Require(call.x_scales == "unscaled" && call.scale_k != 1, "scales need tiles of few rows");
  CUtensorMap x = MakeTensorMap(ViewOf(call.x), call.tile_rows);
  CUtensorMap codes = MakeTensorMap(
      ViewOf(call.codes), call.layout == "k_last" ? kWideColumns : kChunk / call.CodesPerRow());
  const CUfunction kernel = FindKernel("many_rows.cu", "ltgemm_many_rows", ChooseVariant(call),
                                       Target::kArchitectureSpecific, kWideSharedBytes);
  const int64_t blocks = call.MostTiles() * CeilDiv(call.n(), kWideColumns);
  void* parameters[] = {&x, &codes, &arguments};
  Check(Cuda().cuLaunchKernel(kernel, blocks, call.splits(), 1, kWideThreads, 1, 1,
                              kWideSharedBytes, stream, parameters, nullptr),
        "launching the weight-only product");
}

}  // namespace

void RunWeightOnly(const FfiCall& ffi) {
  WeightOnlyCall call;
  call.activation = ffi.Text("activation");
  call.code_type = ffi.Text("code_type");
  call.layout = ffi.Text("layout");
  call.x_scales = ffi.Text("x_scales");
  call.scale_k = ffi.Integer("scale_k");
  call.scale_n = ffi.Integer("scale_n");
  call.tile_rows = ffi.Integer("tile_rows");
  ReadArrays(ffi, kBuffers, call);

  const int64_t rows = call.tile_rows;
  Require(rows == 8 || rows == 16 || rows == 64 || rows == 128, "tiles have 8, 16, 64 or 128 rows");
  (rows <= 16 ? LaunchFewRows : LaunchManyRows)(call, CheckedArguments(call), ffi.stream);
}

}  // namespace ltgemm
