// The order in which the grouped product's thread blocks visit the tiles of the result.
#pragma once

#include "kernels/grouped.h"

namespace ltgemm::grouped {

constexpr int kTileRows = 128;

// One tile of the result, and the part of K that it sums over.
struct Tile {
  int group;
  int row, row_end;  // The tile starts at `row`. Rows from `row_end` on are not its group's.
  int column;
  int k_begin, k_end;  // If these are equal, the tile is all zeros.
  bool shares_b;       // The cluster's other block has the same columns, and not the same rows.
};

// Walks through the groups, and deals their tiles to the clusters in turn. Every thread that needs
// the sequence computes it for itself, from the groups' bounds in global memory.
//
// With ragged rows, a group's tiles start at its first row, so nothing is padded. The rows before
// the first group and after the last are two more groups, which sum over nothing. With a ragged K,
// every group has a whole matrix of the result, and sums over its own rows of the operands.
//
// The two blocks of a cluster take tiles above each other and share `b`, the larger operand. In a
// group's odd last row of tiles, they take tiles side by side and share `a`.
template <bool kRaggedK, int kTileColumns, int kClusterSize>
class TileWalk {
 public:
  __device__ explicit TileWalk(const Arguments& arguments)
      : arguments_(arguments),
        width_((arguments.n - 1) / (kTileColumns * kClusterSize) + 1),
        group_(kRaggedK ? 0 : -1),
        index_(blockIdx.x / kClusterSize) {}

  // Gives this block's next tile, or returns false if there is none.
  __device__ bool Next(Tile& tile) {
    for (; group_ < arguments_.groups + !kRaggedK; ++group_) {
      tile = WholeGroup();
      const int height = (tile.row_end - tile.row + kTileRows - 1) / kTileRows;
      if (index_ < height * width_) {
        // Going down a band before moving right lets concurrent tiles share operands in L2.
        const int band = index_ / (kBandHeight * width_), within = index_ % (kBandHeight * width_);
        const int band_height = min(kBandHeight, height - band * kBandHeight);
        const int down = within % band_height;
        tile.shares_b = kClusterSize == 2 && (down | 1) < band_height;
        const int row = tile.shares_b ? down / 2 * 2 + Rank() : down;
        const int column = tile.shares_b ? down % 2 : Rank();
        tile.row += (band * kBandHeight + row) * kTileRows;
        tile.column = (within / band_height * kClusterSize + column) * kTileColumns;
        index_ += gridDim.x / kClusterSize;
        return true;
      }
      index_ -= height * width_;
    }
    return false;
  }

  // This block's place in its cluster.
  __device__ static int Rank() { return blockIdx.x % kClusterSize; }

 private:
  static constexpr int kBandHeight = 16;

  __device__ Tile WholeGroup() const {
    const bool before = group_ < 0, after = group_ == arguments_.groups;
    const int begin = before ? 0 : __ldg(arguments_.bounds + group_);
    const int end = after ? arguments_.m : __ldg(arguments_.bounds + group_ + 1);
    if constexpr (kRaggedK) return {group_, 0, arguments_.m, 0, begin, end};
    return {group_, begin, end, 0, 0, before || after ? 0 : arguments_.k};
  }

  const Arguments& arguments_;
  const int width_;  // The number of clusters side by side in the result.
  int group_;
  int index_;  // Of this cluster's next tile, counted from the first of `group_`.
};

}  // namespace ltgemm::grouped
