#include "ops/weight_only.h"

#include "jit/loader.h"
#include "jit/tensor_map.h"
#include "ops/weight_only_call.h"

namespace ltgemm {
namespace {

using namespace weight_only;

Macros ChooseVariant(const Call& call) {
  const WeightArrays& first = call.weights[0];
  return {
      Define("K_LENGTH", call.k()),
      Define("N_LENGTH", call.n(0)),
      Define("N_LENGTH_1", call.n(1)),
      Define("N_LENGTH_2", call.n(2)),
      Define("X_TYPE", KernelType(call.x)),
      Define("OUT_TYPE", KernelType(first.out)),
      Define("CODE_TYPE", KernelType(call.code_type)),
      Define("LAYOUT", call.layout),
      Define("SCALE_TYPE", KernelType(first.scale)),
      Define("ZERO_TYPE", KernelType(first.zero)),
      Define("BIAS_TYPE", KernelType(call.AnyBias())),
      Define("SCALE_K", call.scale_k),
      Define("SCALE_N", call.scale_n),
      Define("ACTIVATION", call.activation),
      Define("ROWS", call.tile_rows),
  };
}

// The most tiles that the rows can need. Each group, and the rows before and after all of them,
// may end in a partial one.
int64_t MostRowTiles(const Call& call) {
  if (!call.bounds) return CeilDiv(call.m(), call.tile_rows);
  return std::min(call.m(), call.m() / call.tile_rows + call.groups() + 2);
}

int64_t ColumnTiles(const Call& call, int64_t columns) {
  int64_t count = 0;
  for (const WeightArrays& weight : call.weights) {
    if (weight.out) count += CeilDiv(weight.out.columns(), columns);
  }
  return count;
}

// The blocks that share a tile of `few_rows.cu`, and the warps of each.
struct Team {
  int blocks, warps;
};

// As many warps as let all the blocks run at once, and as have a chunk each. It is 0 if none do.
int WarpsThatFit(const Call& call, int64_t blocks_per_multiprocessor, int64_t chunks) {
  const int weights = call.is_gated ? 2 : 1;
  for (const int warps : {16, 8, 4, 3, 2}) {
    const bool has_work = warps == 2 || warps <= chunks * weights;
    const bool fits = warps * blocks_per_multiprocessor <= kWarpsPerMultiprocessor;
    if (has_work && fits && warps % weights == 0) return warps;
  }
  return 0;
}

// The multiprocessor with the most chunks decides the time. So if whole tiles do not spread evenly,
// as 160 do not over 132, a cluster of smaller blocks shares each tile.
Team ChooseTeam(const Call& call, int64_t tiles, int64_t multiprocessors) {
  constexpr int kChunksThatAClusterCosts = 24, kMostBlocks = 4;
  const int64_t chunks = CeilDiv(call.k(), kChunk);
  const int alone = WarpsThatFit(call, CeilDiv(tiles, multiprocessors), chunks);
  // Where blocks must take turns, larger ones end sooner after the others.
  Team best = {1, alone && !(call.bounds && alone < 4) ? alone : WarpsThatFit(call, 4, chunks)};
  // With 16-bit weights, any multiprocessors that have work are enough to keep the memory busy.
  if (ComputeCapability() != 90 || call.bounds || call.CodeBits() == 16) return best;

  const int64_t work = chunks * (call.is_gated ? 2 : 1);
  int64_t least = CeilDiv(tiles, multiprocessors) * work;
  for (int blocks = 2; blocks <= kMostBlocks; ++blocks) {
    // A cluster lies within one group of multiprocessors, so a few of those may stay unused.
    const int64_t crowd = CeilDiv(tiles * blocks, multiprocessors * 11 / 12);
    const int warps = WarpsThatFit(call, crowd, chunks / blocks);
    const int64_t cost =
        CeilDiv(tiles * blocks, multiprocessors) * work / blocks + kChunksThatAClusterCosts;
    if (warps >= 4 && cost < least) best = {blocks, warps}, least = cost;
  }
  return best;
}

void LaunchFewRows(const Call& call, Arguments arguments, CUstream stream) {
  const int64_t multiprocessors = DeviceAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  const int64_t width = ColumnTiles(call, kNarrowColumns),
                fewest = CeilDiv(call.m(), call.tile_rows);
  Require(call.bounds || fewest <= 65535, "rows are too many");
  const Team team = ChooseTeam(call, width * fewest, multiprocessors);
  // Only the device knows how many tiles the groups make. A block that finds none still takes time,
  // so we launch just enough to fill the GPU, and each takes several tiles if there are more.
  const int64_t to_fill = multiprocessors * kWarpsPerMultiprocessor / (width * team.warps);
  const int64_t height = std::min({std::max(fewest, to_fill), MostRowTiles(call), int64_t{65535}});

  Macros macros = ChooseVariant(call);
  macros.insert(macros.end(), {
                                  Define("WARPS", team.warps),
                                  Define("BLOCKS", team.blocks),
                                  Define("NORM", call.has_norm),
                                  Define("GATED", call.is_gated),
                                  Define("GROUPED", bool(call.bounds)),
                                  Define("GAIN_TYPE", KernelType(call.gain)),
                                  Define("RESIDUAL_TYPE", KernelType(call.residual)),
                              });
  void* parameters[] = {&arguments};
  Check(Cuda().cuLaunchKernel(FindKernel("few_rows.cu", "ltgemm_few_rows", macros),
                              width * team.blocks, height, 1, 32 * team.warps, 1, 1, 0, stream,
                              parameters, nullptr),
        "launching the weight-only product");
}

void LaunchManyRows(const Call& call, Arguments arguments, CUstream stream) {
  Require(ComputeCapability() == 90,
          "kernel needs a Hopper GPU. Lower the program on this machine");
  // That of `x`, and then each weight's.
  CUtensorMap maps[1 + kMostWeights] = {MakeTensorMap(ViewOf(call.x), call.tile_rows)};
  const int box_rows = call.layout == "k_last" ? kWideColumns : kChunk / call.CodesPerRow();
  for (size_t i = 0; i < call.weights.size(); ++i) {
    maps[1 + i] = MakeTensorMap(ViewOf(call.weights[i].codes), box_rows);
  }
  const CUfunction kernel = FindKernel("many_rows.cu", "ltgemm_many_rows", ChooseVariant(call),
                                       Target::kArchitectureSpecific, kWideSharedBytes);
  const int64_t blocks = MostRowTiles(call) * ColumnTiles(call, kWideColumns);
  void* parameters[] = {maps, &arguments};
  Check(Cuda().cuLaunchKernel(kernel, blocks, call.splits(), 1, kWideThreads, 1, 1,
                              kWideSharedBytes, stream, parameters, nullptr),
        "launching the weight-only product");
}

}  // namespace

void RunWeightOnly(const FfiCall& ffi) {
  const Call call(ffi);
  (call.has_few_rows() ? LaunchFewRows : LaunchManyRows)(call, call.CheckedArguments(), ffi.stream);
}

}  // namespace ltgemm
