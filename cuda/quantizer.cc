#include "quantizer.h"

#include <limits>

#include "kernels.h"

namespace ltgemm {
namespace {

// As in quantize.cu.
constexpr int64_t kSide = 128, kThreads = 256;
struct CopyArgument {
  void* data;
  void* scale;
  int64_t length;
};

int64_t Tiles(int64_t length) { return (length + kSide - 1) / kSide; }

int64_t CountScales(std::string_view tile, int64_t height, int64_t width) {
  if (tile == "whole") return 1;
  if (tile == "rows") return height;
  if (tile == "columns") return width;
  if (tile == "row_blocks") return height * Tiles(width);
  if (tile == "column_blocks") return Tiles(height) * width;
  if (tile == "squares") return Tiles(height) * Tiles(width);
  throw Failure("unknown tile '" + std::string(tile) + "'");
}

void Require(bool condition, const char* what) {
  if (!condition) throw Failure(std::string("the quantiser's ") + what);
}

CopyArgument Describe(const QuantizerCall& call, const QuantizerCall::Copy& copy, bool transposed) {
  if (copy.tile == "absent") return {};
  const auto& [tile, data, scale] = copy;
  const int64_t count = call.input.dims[0], height = call.input.rows(),
                width = call.input.columns();
  Require(scale.rank == 3 && scale.type->name == "float32" && scale.dims[0] == count &&
              scale.rows() * scale.columns() == CountScales(tile, height, width),
          "scales do not fit its input");
  if (call.kernel == "measure") return {nullptr, scale.pointer, 0};

  const int64_t lines = transposed ? width : height, length = transposed ? height : width;
  Require(data.rank == 3 && data.type->bytes == 1 && data.dims[0] == count &&
              data.rows() == lines && data.columns() >= length &&
              Tiles(data.columns()) == Tiles(length),
          "result does not fit its input");
  return {data.pointer, scale.pointer, data.columns()};
}

}  // namespace

QuantizerCall::Array& QuantizerCall::Find(std::string_view name) {
  if (name == "input") return input;
  if (name == "straight") return straight.data;
  if (name == "straight_scale") return straight.scale;
  if (name == "transposed") return transposed.data;
  if (name == "transposed_scale") return transposed.scale;
  throw Failure("unknown buffer '" + std::string(name) + "'");
}

void QuantizerCall::Run(CUstream stream) const {
  Require(input.rank == 3, "input needs three axes");
  void* elements = input.pointer;
  int64_t height = input.rows(), width = input.columns();
  CopyArgument first = Describe(*this, straight, false), second = Describe(*this, transposed, true);
  const int64_t blocks = input.dims[0] * Tiles(height) * Tiles(width);
  Require(blocks <= std::numeric_limits<int32_t>::max(), "input has 2**31 tiles or more");
  if (blocks == 0) return;

  Macros macros = {"INPUT=" + std::string(input.type->name)};
  for (const auto& [name, copy] : {std::pair{"STRAIGHT", &straight}, {"TRANSPOSED", &transposed}}) {
    macros.push_back(name + ("_TYPE=" + std::string(copy->data ? copy->data.type->name : "int8")));
    macros.push_back(name + ("_TILE=" + std::string(copy->data ? copy->tile : "absent")));
  }
  void* arguments[] = {&elements, &height, &width, &first, &second};
  Check(Cuda().cuLaunchKernel(FindKernel("ltgemm_" + std::string(kernel), macros), blocks, 1, 1,
                              kThreads, 1, 1, 0, stream, arguments, nullptr),
        "launching the quantiser");
}

}  // namespace ltgemm
