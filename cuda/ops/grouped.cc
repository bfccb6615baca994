#include "ops/grouped.h"

#include <cstring>
#include <initializer_list>

#include "jit/loader.h"
#include "jit/tensor_map.h"
#include "kernels/grouped.h"

namespace ltgemm {
namespace {

// The kernel's indices are 32-bit, and run a little past the end of an axis.
constexpr int64_t kMaxLength = int64_t{1} << 30;

struct Array : Buffer {
  void* pointer = nullptr;

  const float* floats() const { return static_cast<const float*>(pointer); }
};

// The attributes and buffers of one call.
struct GroupedCall {
  std::string_view activation;
  bool b_has_k_first, promote;
  int64_t cluster_size;
  Array a, b, b_gate, bounds, bias, row_scale, column_scale, out_scale, a_blocks, b_blocks, out,
      preactivation;

  bool RaggedK() const { return out.rank == 3; }
};

constexpr struct {
  std::string_view name;
  Array GroupedCall::* member;
} kBuffers[] = {
    {"a", &GroupedCall::a},
    {"b", &GroupedCall::b},
    {"b_gate", &GroupedCall::b_gate},
    {"bounds", &GroupedCall::bounds},
    {"bias", &GroupedCall::bias},
    {"row_scale", &GroupedCall::row_scale},
    {"column_scale", &GroupedCall::column_scale},
    {"out_scale", &GroupedCall::out_scale},
    {"a_blocks", &GroupedCall::a_blocks},
    {"b_blocks", &GroupedCall::b_blocks},
    {"out", &GroupedCall::out},
    {"preactivation", &GroupedCall::preactivation},
};

constexpr struct {
  std::string_view name, ptx;
} kPtxTypes[] = {
    {"bfloat16", "bf16"},      {"float16", "f16"},      {"float32", "f32"},
    {"float8_e4m3fn", "e4m3"}, {"float8_e5m2", "e5m2"},
};

void Require(bool condition, const char* what) {
  if (!condition) throw Failure(std::string("the grouped product's ") + what);
}

bool Has(const Array& array, std::string_view type, std::initializer_list<int64_t> shape) {
  return array && array.type->name == type &&
         std::equal(shape.begin(), shape.end(), array.dims, array.dims + array.rank);
}

bool IsLike(const Array& array, const Array& other) {
  return array.type == other.type &&
         std::equal(array.dims, array.dims + array.rank, other.dims, other.dims + other.rank);
}

// Checks every buffer that the kernel will touch, and returns its arguments without the maps.
grouped::Arguments CheckedArguments(const GroupedCall& call) {
  const Array &a = call.a, &b = call.b, &out = call.out;
  Require(a.rank == 2 && b && out.rank >= 2 && call.bounds.rank == 1, "buffers are incomplete");
  const int64_t groups = call.bounds.dims[0] - 1, m = out.rows(), n = out.columns();
  const int64_t k = call.RaggedK() ? a.rows() : a.columns();
  for (const int64_t length : {groups, m, n, k}) {
    Require(0 < length && length <= kMaxLength, "axes need lengths from 1 to 2**30");
  }
  Require(Has(call.bounds, "int32", {groups + 1}) && a.type->bytes == b.type->bytes,
          "types do not agree");
  const std::string_view b_type = b.type->name;
  Require(call.RaggedK() ? call.b_has_k_first && a.columns() == m && Has(b, b_type, {k, n}) &&
                               out.dims[0] == groups
                         : out.rank == 2 && a.rows() == m &&
                               (call.b_has_k_first ? Has(b, b_type, {groups, k, n})
                                                   : Has(b, b_type, {groups, n, k})),
          "operands do not fit its result");

  auto blocks = [](int64_t length) { return (length - 1) / grouped::kScaleBlock + 1; };
  Require(!call.bias || Has(call.bias, "float32", {groups, n}), "bias does not fit");
  Require(!call.row_scale || (Has(call.row_scale, "float32", {m}) &&
                              Has(call.column_scale, "float32", {groups, n})),
          "scales do not fit");
  Require(!call.a_blocks || (call.promote && Has(call.a_blocks, "float32", {blocks(k), m}) &&
                             Has(call.b_blocks, "float32", {groups, blocks(n), blocks(k)})),
          "block scales do not fit");
  Require(!call.b_gate || (IsLike(call.b_gate, b) && Has(call.out_scale, "float32", {m}) &&
                           !call.bias && !call.row_scale && !call.a_blocks),
          "gate does not fit");
  Require(!call.preactivation || IsLike(call.preactivation, out), "results do not agree");
  Require(call.cluster_size == 1 || call.cluster_size == 2, "clusters have 1 or 2 blocks");

  grouped::Arguments arguments = {};
  arguments.bounds = static_cast<const int*>(call.bounds.pointer);
  arguments.bias = call.bias.floats();
  arguments.row_scale = call.row_scale.floats();
  arguments.column_scale = call.column_scale.floats();
  arguments.out_scale = call.out_scale.floats();
  arguments.a_blocks = call.a_blocks.floats();
  arguments.b_blocks = call.b_blocks.floats();
  arguments.groups = groups, arguments.m = m, arguments.n = n, arguments.k = k;
  return arguments;
}

// Maps a matrix or a stack of them. With `stops_at_group_end`, it makes the special map that
// grouped::TensorMap describes.
grouped::TensorMap Map(const Array& array, int box_rows, bool stops_at_group_end = false) {
  grouped::TensorMap result = {};
  if (!array) return result;
  const int64_t row_bytes = array.columns() * array.type->bytes;
  TensorView view{array.pointer,
                  array.type->bytes,
                  {array.columns(), array.rows(), array.rank == 3 ? array.dims[0] : 1},
                  {row_bytes, array.rows() * row_bytes}};
  if (stops_at_group_end) {
    view.sizes = {array.columns(), box_rows, array.rows()};
    view.strides = {row_bytes, row_bytes};
  }
  const CUtensorMap map = MakeTensorMap(view, box_rows);
  static_assert(sizeof map == sizeof result);
  std::memcpy(&result, &map, sizeof map);
  return result;
}

grouped::Result MapResult(const Array& array) {
  return {Map(array, grouped::kStoreRows), static_cast<char*>(array.pointer)};
}

Macros ChooseVariant(const GroupedCall& call) {
  auto ptx = [](const Array& array) { return FindRow(kPtxTypes, array.type->name, "type").ptx; };
  auto flag = [](bool value) { return value ? "1" : "0"; };
  const std::pair<std::string, std::string_view> values[] = {
      {"A_TYPE=", ptx(call.a)},
      {"B_TYPE=", ptx(call.b)},
      {"OUT_TYPE=", ptx(call.out)},
      {"EIGHT_BIT=", flag(call.a.type->bytes == 1)},
      {"RAGGED_K=", flag(call.RaggedK())},
      {"B_HAS_K_FIRST=", flag(call.b_has_k_first)},
      {"CLUSTER_SIZE=", call.cluster_size == 2 ? "2" : "1"},
      {"PROMOTE=", flag(call.promote)},
      {"BLOCK_SCALES=", flag(bool(call.a_blocks))},
      {"SCALES=", flag(bool(call.row_scale))},
      {"BIAS=", flag(bool(call.bias))},
      {"ACTIVATION=", call.activation},
      {"PREACTIVATION=", flag(bool(call.preactivation))},
      {"GATED=", flag(bool(call.b_gate))},
  };
  Macros macros;
  for (const auto& [name, value] : values) macros.push_back(name + std::string(value));
  return macros;
}

}  // namespace

void RunGrouped(const FfiCall& ffi) {
  Require(ComputeCapability() == 90,
          "kernel needs a Hopper GPU. Lower the program on this machine");
  GroupedCall call;
  call.activation = ffi.Text("activation");
  call.b_has_k_first = ffi.Integer("b_has_k_first");
  call.promote = ffi.Integer("promote");
  call.cluster_size = ffi.Integer("cluster_size");
  ffi.ForEachBuffer([&](std::string_view name, Buffer buffer, void* pointer) {
    call.*FindRow(kBuffers, name, "buffer").member = {buffer, pointer};
  });

  grouped::Arguments arguments = CheckedArguments(call);
  arguments.a = Map(call.a, grouped::kLoadRows, call.RaggedK());
  arguments.b = Map(call.b, grouped::kLoadRows, call.RaggedK());
  arguments.b_gate = Map(call.b_gate, grouped::kLoadRows);
  arguments.out = MapResult(call.out);
  arguments.preactivation = MapResult(call.preactivation);

  const CUfunction kernel = FindKernel("grouped.cu", "ltgemm_grouped", ChooseVariant(call),
                                       Target::kArchitectureSpecific, grouped::kSharedBytes);
  const int multiprocessors = DeviceAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  const int blocks = multiprocessors - multiprocessors % call.cluster_size;
  void* parameters[] = {&arguments};
  Check(Cuda().cuLaunchKernel(kernel, blocks, 1, 1, grouped::kThreads, 1, 1, grouped::kSharedBytes,
                              ffi.stream, parameters, nullptr),
        "launching the grouped product");
}

}  // namespace ltgemm
