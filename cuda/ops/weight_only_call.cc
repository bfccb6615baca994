#include "ops/weight_only_call.h"

namespace ltgemm::weight_only {
namespace {

constexpr NamedArray<Call> kShared[] = {
    {"x", &Call::x},
    {"gain", &Call::gain},
    {"gain_index", &Call::gain_index},
    {"residual", &Call::residual},
    {"row_factor", &Call::row_factor},
    {"bounds", &Call::bounds},
};

// Those of the second and the third weight end in ".1" and ".2".
constexpr NamedArray<WeightArrays> kOfWeight[] = {
    {"codes", &WeightArrays::codes},
    {"scale", &WeightArrays::scale},
    {"zero", &WeightArrays::zero},
    {"factor", &WeightArrays::factor},
    {"bias", &WeightArrays::bias},
    {"index", &WeightArrays::index},
    {"bias_index", &WeightArrays::bias_index},
    {"out", &WeightArrays::out},
};

Array& FindArray(Call& call, std::string_view name) {
  for (const auto& row : kShared) {
    if (row.name == name) return call.*row.member;
  }
  const size_t dot = name.find('.');
  const size_t which = dot == name.npos ? 0 : name.back() - '0';
  Require(which < kMostWeights, "weights are too many");
  call.weights.resize(std::max(call.weights.size(), which + 1));
  return call.weights[which].*FindRow(kOfWeight, name.substr(0, dot), "buffer").member;
}

// Whether it is a stack that either `index` or the rows' groups can pick from.
bool CanPick(const Array& stack, int64_t rank, const Array& index, int64_t groups) {
  return stack.rank == rank && (index ? index.Has("int32", {}) : stack.dims[0] == groups);
}

Weight CheckedWeight(const Call& call, size_t which) {
  const WeightArrays &own = call.weights[which], &first = call.weights[0];
  const bool has_result = !(call.is_gated && which == 1);
  Require(CanPick(own.codes, 3, own.index, call.groups()) && own.out.rank == 3 * has_result,
          "buffers are incomplete");
  const int64_t count = own.codes.dims[0], n = call.n(which), k = call.k();
  for (const int64_t length : {count, call.m(), n, k}) {
    Require(0 < length && length <= kMaxLength, "axes need lengths from 1 to 2**30");
  }
  auto is_stack = [&](const Array& array, int64_t matrices, int64_t along_k, int64_t along_n) {
    return call.layout == "k_last" ? array.HasShape({matrices, along_n, along_k})
                                   : array.HasShape({matrices, along_k, along_n});
  };
  Require(own.codes.type->bytes == call.CodesPerRow() * call.CodeBits() / 8 &&
              is_stack(own.codes, count, CeilDiv(k, call.CodesPerRow()), n) &&
              (!has_result || own.out.HasShape({call.splits(), call.m(), n})),
          "operands do not fit its result");
  const bool shared = own.scale.rank == 3 && own.scale.dims[0] == 1;
  const bool has_scales =
      is_stack(own.scale, shared ? 1 : count, call.scale_k ? CeilDiv(k, call.scale_k) : 1,
               call.scale_n ? CeilDiv(n, call.scale_n) : 1);
  Require((own.scale ? has_scales : !call.scale_k) &&
              (!own.zero || own.zero.HasShapeOf(own.scale)) &&
              (!own.factor || own.factor.Has("float32", {count})),
          "scales do not fit");
  Require(
      !own.bias || (CanPick(own.bias, 2, own.bias_index, call.groups()) && own.bias.columns() == n),
      "bias does not fit");
  Require(own.scale.type == first.scale.type && own.zero.type == first.zero.type &&
              (!has_result || own.out.type == first.out.type) &&
              (!own.bias || own.bias.type == call.AnyBias().type),
          "weights differ in their types");
  return {own.codes.As<char>(),     own.scale.As<char>(),   own.zero.As<char>(),
          own.bias.As<char>(),      own.factor.As<float>(), own.index.As<int>(),
          own.bias_index.As<int>(), own.out.As<char>(),     shared};
}

void CheckFusions(const Call& call) {
  const bool has_one_result = call.weights.size() == (call.is_gated ? 2 : 1);
  Require(has_one_result || !(call.is_gated || call.residual || call.bounds),
          "weights are too many or too few");
  Require(!call.gain || (call.has_norm && CanPick(call.gain, 2, call.gain_index, 1) &&
                         call.gain.columns() == call.k()),
          "gain does not fit");
  Require(!call.residual || (!call.is_gated && call.residual.HasShape({call.m(), call.n(0)})),
          "residual does not fit");
  Require(!call.row_factor || (call.is_gated && call.row_factor.Has("float32", {call.m()})),
          "factors of the rows do not fit");
  Require(call.has_few_rows() || !(call.has_norm || call.is_gated || call.residual ||
                                   call.scale_k == 1 || call.CodeBits() == 16),
          "fusions or weights need tiles of few rows");
}

}  // namespace

void Require(bool condition, const char* what) {
  if (!condition) throw Failure(std::string("the weight-only product's ") + what);
}

Call::Call(const FfiCall& ffi)
    : activation(ffi.Text("activation")),
      code_type(ffi.Text("code_type")),
      layout(ffi.Text("layout")),
      scale_k(ffi.Integer("scale_k")),
      scale_n(ffi.Integer("scale_n")),
      tile_rows(ffi.Integer("tile_rows")),
      has_norm(ffi.Optional<int64_t>("has_norm", 0)),
      is_gated(ffi.Optional<int64_t>("is_gated", 0)),
      epsilon(ffi.Optional<float>("epsilon", 0)),
      gain_offset(ffi.Optional<float>("gain_offset", 0)),
      weights(1) {
  ffi.ForEachBuffer([&](std::string_view name, Buffer buffer, void* pointer) {
    FindArray(*this, name) = {buffer, pointer};
  });
}

int64_t Call::CodeBits() const {
  if (code_type == "bfloat16" || code_type == "float16") return 16;
  return code_type == "int4" || code_type == "uint4" || code_type == "float4_e2m1fn" ? 4 : 8;
}

Array Call::AnyBias() const {
  for (const WeightArrays& weight : weights) {
    if (weight.bias) return weight.bias;
  }
  return {};
}

Arguments Call::CheckedArguments() const {
  Require(x.rank == 2 && x.type->bytes == 2 && weights[0].codes.rank == 3,
          "buffers are incomplete");
  Require(CodeBits() < 16 || (code_type == x.type->name && layout != "words"),
          "16-bit weights must be like its input");
  Require(tile_rows == 8 || tile_rows == 16 || tile_rows == 64 || tile_rows == 128,
          "tiles have 8, 16, 64 or 128 rows");
  Require(!bounds || bounds.Has("int32", {groups() + 1}), "bounds do not fit");
  Arguments arguments = {{},
                         x.As<char>(),
                         gain.As<char>(),
                         residual.As<char>(),
                         gain_index.As<int>(),
                         row_factor.As<float>(),
                         bounds.As<int>(),
                         int(groups()),
                         int(m()),
                         epsilon,
                         gain_offset};
  for (size_t i = 0; i < weights.size(); ++i) arguments.weights[i] = CheckedWeight(*this, i);
  Require(splits() == 1 || (!has_few_rows() && !bounds && splits() <= CeilDiv(k(), kChunk)),
          "splits do not fit");
  CheckFusions(*this);
  return arguments;
}

}  // namespace ltgemm::weight_only
