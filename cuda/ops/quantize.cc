#include "ops/quantize.h"

#include <limits>

#include "jit/loader.h"
#include "kernels/quantize.h"

namespace ltgemm {
namespace {

// The attributes and buffers of one call.
struct QuantizerCall {
  struct Array : Buffer {
    void* pointer = nullptr;
  };
  struct Copy {
    Array data, scale;
  };
  struct Output {
    Copy straight, transposed;
  };

  std::string_view kernel, activation, straight_tile, transposed_tile;
  Array input, gate, up, slabs;
  Output outputs[2];

  // The number of matrices that are quantised, and the rows of each.
  int64_t Count() const { return slabs ? slabs.dims[0] : input.dims[0]; }
  int64_t Height() const { return slabs ? quantizer::kTileSize : input.rows(); }

  Array& Find(std::string_view name);
  // Checks that the buffers' sizes agree, and launches the kernel.
  void Run(CUstream stream) const;
};

int64_t CountTiles(int64_t length) {
  return (length + quantizer::kTileSize - 1) / quantizer::kTileSize;
}

// The number of scales for one matrix, given the name of a ScaleGroup in the kernel's source.
int64_t CountScales(std::string_view tile, int64_t height, int64_t width) {
  if (tile == "whole") return 1;
  if (tile == "rows") return height;
  if (tile == "columns") return width;
  if (tile == "row_blocks") return height * CountTiles(width);
  if (tile == "column_blocks") return CountTiles(height) * width;
  if (tile == "squares") return CountTiles(height) * CountTiles(width);
  throw Failure("unknown tile '" + std::string(tile) + "'");
}

void Require(bool condition, const char* what) {
  if (!condition) throw Failure(std::string("the quantiser's ") + what);
}

// Checks one copy's buffers against the input, and returns them as the kernel takes them.
quantizer::Copy CheckedCopy(const QuantizerCall& call, const QuantizerCall::Copy& copy,
                            bool transposed) {
  const std::string_view tile = transposed ? call.transposed_tile : call.straight_tile;
  if (tile == "absent") return {};
  const auto& [data, scale] = copy;
  const int64_t count = call.Count(), height = call.Height(), width = call.input.columns();
  Require(scale.rank == 3 && scale.type->name == "float32" && scale.dims[0] == count &&
              scale.rows() * scale.columns() == CountScales(tile, height, width),
          "scales do not fit its input");
  float* const scales = static_cast<float*>(scale.pointer);
  if (call.kernel == "measure") return {nullptr, scales, 0};

  const int64_t rows = transposed ? width : height, length = transposed ? height : width;
  Require(data.rank == 3 && data.type->bytes == 1 && data.dims[0] == count && data.rows() == rows &&
              data.columns() >= length && CountTiles(data.columns()) == CountTiles(length),
          "result does not fit its input");
  Require(data.type->name == "int8" || TargetCapability() >= 89,
          "FP8 needs a newer GPU. Lower the program on this machine");
  return {static_cast<unsigned char*>(data.pointer), scales, data.columns()};
}

bool SameTypeAndShape(const Buffer& a, const Buffer& b) {
  return a.type == b.type && std::equal(a.dims, a.dims + a.rank, b.dims, b.dims + b.rank);
}

// The macros that select the kernel's variant. A copy without data still needs a type, which is
// then unused.
Macros ChooseVariant(const QuantizerCall& call) {
  auto type = [](const Buffer& data) { return data ? data.type->name : "int8"; };
  const std::pair<std::string, std::string_view> values[] = {
      {"INPUT=", call.input.type->name},
      {"ACTIVATION=", call.activation},
      {"OUTPUTS=", call.up ? "2" : "1"},
      {"SLABS=", call.slabs ? "1" : "0"},
      {"STRAIGHT_TYPE=", type(call.outputs[0].straight.data)},
      {"STRAIGHT_TILE=", call.straight_tile},
      {"TRANSPOSED_TYPE=", type(call.outputs[0].transposed.data)},
      {"TRANSPOSED_TILE=", call.transposed_tile},
  };
  Macros macros;
  for (const auto& [name, value] : values) macros.push_back(name + std::string(value));
  return macros;
}

QuantizerCall::Array& QuantizerCall::Find(std::string_view name) {
  if (name == "input") return input;
  if (name == "gate") return gate;
  if (name == "up") return up;
  if (name == "slabs") return slabs;
  if (name.size() > 2 && (name.back() == '0' || name.back() == '1')) {
    Output& output = outputs[name.back() - '0'];
    const std::string_view stem = name.substr(0, name.size() - 2);
    if (stem == "straight") return output.straight.data;
    if (stem == "straight_scale") return output.straight.scale;
    if (stem == "transposed") return output.transposed.data;
    if (stem == "transposed_scale") return output.transposed.scale;
  }
  throw Failure("unknown buffer '" + std::string(name) + "'");
}

void QuantizerCall::Run(CUstream stream) const {
  Require(input.rank == 3, "input needs three axes");
  Require(activation == "none"
              ? !up
              : SameTypeAndShape(gate, input) && (!up || SameTypeAndShape(up, input)),
          "inputs do not agree");
  Require(!slabs || (slabs.rank == 2 && slabs.type->name == "int32" && slabs.columns() == 2),
          "slabs need a first row and a number of rows");
  quantizer::Arguments arguments = {};
  arguments.input = input.pointer, arguments.gate = gate.pointer, arguments.up = up.pointer;
  arguments.slabs = static_cast<const quantizer::Slab*>(slabs.pointer);
  arguments.height = Height(), arguments.width = input.columns();
  for (int i = 0; i < (up ? 2 : 1); ++i) {
    arguments.outputs[i].straight = CheckedCopy(*this, outputs[i].straight, false);
    arguments.outputs[i].transposed = CheckedCopy(*this, outputs[i].transposed, true);
  }
  const int64_t blocks = Count() * CountTiles(Height()) * CountTiles(input.columns());
  Require(blocks <= std::numeric_limits<int32_t>::max(), "input has 2**31 tiles or more");
  if (blocks == 0) return;

  const CUfunction function =
      FindKernel("quantize.cu", "ltgemm_" + std::string(kernel), ChooseVariant(*this));
  void* parameters[] = {&arguments};
  Check(Cuda().cuLaunchKernel(function, blocks, 1, 1, quantizer::kThreads, 1, 1, 0, stream,
                              parameters, nullptr),
        "launching the quantiser");
}

}  // namespace

void RunQuantize(const FfiCall& ffi) {
  QuantizerCall call;
  call.kernel = ffi.Text("kernel");
  call.activation = ffi.Text("activation");
  call.straight_tile = ffi.Text("straight_tile");
  call.transposed_tile = ffi.Text("transposed_tile");
  ffi.ForEachBuffer([&](std::string_view name, Buffer buffer, void* pointer) {
    call.Find(name) = {buffer, pointer};
  });
  call.Run(ffi.stream);
}

}  // namespace ltgemm
