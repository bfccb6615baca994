// How the grouped product's operands get to shared memory. `grouped.cu` lists the macros.
#pragma once

#include "kernels/grouped.h"
#include "kernels/grouped_tiles.cuh"
#include "kernels/hopper.cuh"
#include "kernels/warp.cuh"

namespace ltgemm::grouped {

using namespace hopper;

struct Stage : Ring<kStages, kStageBarrierOffset> {
  __device__ Address A(int box) const { return Shared(Slot() * kStageBytes + box * kLoadBytes); }
  __device__ Address B(int box) const { return A(2 + box); }
  __device__ Address Scale(int i) const {
    return Shared(kScaleOffset + (Slot() * kScalesPerStage + i) * 4);
  }

  // Every block of the cluster writes to this stage, so a warp tells them all that it is done.
  // Threads that have read block scales also arrive for themselves, as at the other rings.
  static constexpr int kArrivalsPerWarp = CLUSTER_SIZE + (BLOCK_SCALES ? 32 : 0);
  __device__ void Release() const {
    if constexpr (BLOCK_SCALES) Released().Arrive();
    __syncwarp();  // All its threads must have seen the stage.
    if (Lane() < CLUSTER_SIZE) Released().ArriveInBlock(Lane());
  }
};

// With a ragged K: a box of the rows from `k` on. An 8-bit operand has a transposed slab for each
// stage, which holds rows of only one group.
__device__ inline Box RowsFrom(const TensorMap& map, int column, int k) {
  return EIGHT_BIT ? Box{&map, 0, column, k / kSlabRows} : Box{&map, column, k, 0};
}

// One of the two boxes of `a`, each for one warpgroup's 64 rows of the tile.
__device__ inline Box BoxOfA(const Arguments& arguments, const Tile& tile, int k, int box) {
  const int row = tile.row + box * kLoadRows;
  if constexpr (RAGGED_K) return RowsFrom(arguments.a, row, k);
  // Rows past the group's end are multiplied but not stored. A box that has only such rows is moved
  // out of bounds, where TMA fills it with zeros, which take less power to multiply.
  return {&arguments.a, k, row < tile.row_end ? row : arguments.m, 0};
}

// One of the four boxes of `b`, each for 64 columns of the tile.
__device__ inline Box BoxOfB(const Arguments& arguments, const Tile& tile, int k, int box) {
  const int column = tile.column + box * kLoadRows % kTileColumns;
  if constexpr (RAGGED_K) return RowsFrom(arguments.b, column, k);
  const TensorMap* map = GATED && box < 2 ? &arguments.b_gate : &arguments.b;
  return B_HAS_K_FIRST ? Box{map, column, k, tile.group} : Box{map, k, column, tile.group};
}

// Of the boxes that a cluster shares, each of its blocks loads every other one, for both.
__device__ inline void LoadBox(Address to, Box box, Barrier filled, bool is_shared, int index) {
  if (CLUSTER_SIZE == 1 || !is_shared) {
    Load(to, box, filled);
  } else if (index % 2 == Rank()) {
    LoadToBothBlocks(to, box, filled);
  }
}

__device__ inline void LoadTiles(const Arguments& arguments) {
  TileQueue tiles;
  Stage stage;
  for (Tile tile = tiles.Pop(); tile.exists; tile = tiles.Pop()) {
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK, stage.Advance()) {
      stage.WaitUntilReleased();
      if (!IsElected()) continue;
      const Barrier filled = stage.Filled();
      filled.ArriveAndExpect(kStageBytes);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        LoadBox(stage.A(box), BoxOfA(arguments, tile, k, box), filled, !tile.shares_b, box);
      }
#pragma unroll
      for (int box = 0; box < 4; ++box) {
        LoadBox(stage.B(box), BoxOfB(arguments, tile, k, box), filled, tile.shares_b, box);
      }
    }
  }
}

// What lies beyond an edge of the result is never stored, so it may take any scale.
__device__ inline void LoadBlockScales(const Arguments& arguments) {
  const int k_blocks = CeilDiv(arguments.k, kScaleBlock);
  const int n_blocks = CeilDiv(arguments.n, kScaleBlock);
  TileQueue tiles;
  Stage stage;
  for (Tile tile = tiles.Pop(); tile.exists; tile = tiles.Pop()) {
    const int n_block = min(tile.column / kScaleBlock + Lane() % 2, n_blocks - 1);
    const float* of_a = arguments.a_blocks;
    const float* of_b =
        arguments.b_blocks + ((long long)tile.group * n_blocks + n_block) * k_blocks;
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK, stage.Advance()) {
      stage.WaitUntilReleased();
#pragma unroll
      for (int i = 0; i < kTileRows; i += 32) {
        CopyWord(stage.Scale(i + Lane()), of_a + min(tile.row + i + Lane(), arguments.m - 1));
      }
      if (Lane() < 2) CopyWord(stage.Scale(kTileRows + Lane()), of_b);
      stage.Filled().ArriveAfterCopies();
      of_a += arguments.m, ++of_b;
    }
  }
}

}  // namespace ltgemm::grouped
