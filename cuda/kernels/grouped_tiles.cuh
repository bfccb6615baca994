// How the grouped product's result is cut into tiles, and how the warps of a thread block learn of
// theirs. `grouped.cu` lists the macros.
#pragma once

#include "kernels/grouped.h"
#include "kernels/hopper.cuh"
#include "kernels/warp.cuh"

namespace ltgemm::grouped {

using namespace hopper;

// With a gate, the left half of a tile's 256 sums is the gate's, and the result is half as wide.
constexpr int kTileColumns = GATED ? 128 : 256;

constexpr int kStageK = EIGHT_BIT ? 128 : 64;  // The elements of K in a stage.

// With at most this many stages, the operands of concurrent tiles stay in L2 even if the blocks do
// not move through K in step.
constexpr int kFewStages = 32;

// This block's place in its cluster.
__device__ inline int Rank() { return blockIdx.x % CLUSTER_SIZE; }
__device__ inline int CeilDiv(int x, int y) { return (x + y - 1) / y; }

// One tile of the result, and the part of K that it sums over.
struct alignas(16) Tile {
  int group;
  int row, row_end;  // The tile starts at `row`. Rows from `row_end` on are not its group's.
  int column;
  int k_begin, k_end;  // If these are equal, the tile is all zeros.
  int shares_b;        // If set, a pair of blocks shares its loads of `b`, and otherwise of `a`.
  int exists;          // Zero marks the end of the queue.

  __device__ int Stages() const { return CeilDiv(k_end - k_begin, kStageK); }
};
static_assert(sizeof(Tile) == kTileBytes);

// One warp finds the block's tiles, and passes them to the others through shared memory. So the
// search, with its divisions and reads of global memory, never holds up a load or a multiply.
class TileQueue : public Ring<kQueuedTiles, kQueueBarrierOffset> {
 public:
  __device__ void Push(const Tile& tile) {
    WaitUntilReleased();
    if (Lane() == 0) Entry() = tile;
    Filled().Arrive();
    Advance();
  }

  // Every warp that reads the queue must take every tile, up to the one that does not exist.
  __device__ Tile Pop() {
    WaitUntilFilled();
    const Tile tile = Entry();
    Released().Arrive();
    Advance();
    return tile;
  }

 private:
  __device__ Tile& Entry() const { return Pointer<Tile>(Shared(kQueueOffset))[Slot()]; }
};

// The tiles of one group, in the order in which clusters take them. In a *turn*, each block of a
// cluster takes one tile.
//
// With ragged rows, a group's tiles start at its first row, so nothing is padded. The rows before
// the first group and after the last are two more groups, which sum over nothing. With a ragged K,
// every group has a whole matrix of the result, and sums over its own rows of the operands.
//
// The two blocks of a cluster take tiles above each other and share `b`, the larger operand. In an
// odd last row of tiles, they take tiles side by side and share `a`. If the columns are odd too,
// the last tile has no partner. The second block then gets the tile below it, which has no rows,
// and must still load its half of `b`.
class GroupTiles {
 public:
  __device__ GroupTiles(const Arguments& arguments, int group) {
    const bool before = group < 0, after = group == arguments.groups;
    const int begin = before ? 0 : __ldg(arguments.bounds + group);
    const int end = after ? arguments.m : __ldg(arguments.bounds + group + 1);
    whole_ = RAGGED_K ? Tile{group, 0, arguments.m, 0, begin, end}
                      : Tile{group, begin, end, 0, 0, before || after ? 0 : arguments.k};
    height_ = CeilDiv(whole_.row_end - whole_.row, kTileRows);
    width_ = CeilDiv(arguments.n, kTileColumns);
  }

  // If the last row of tiles has rows for only one warpgroup, this removes and returns it.
  __device__ GroupTiles SplitOffHalfTiles() {
    const int last_row = whole_.row + (height_ - 1) * kTileRows;
    GroupTiles halves = *this;
    halves.whole_.row = last_row;
    halves.height_ = height_ > 0 && whole_.row_end - last_row <= kLoadRows;
    if (halves.height_) whole_.row_end = last_row, --height_;
    return halves;
  }

  // How many turns of a cluster the group takes, and how many stages each has.
  __device__ int Turns() const { return Turns(height_); }
  __device__ int Stages() const { return whole_.Stages(); }

  // This block's tile in one of those turns. Going down a band of rows before moving right lets
  // concurrent tiles share operands in L2.
  __device__ Tile At(int turn) const {
    const int band = turn / Turns(kBandHeight), within = turn % Turns(kBandHeight);
    const int band_height = min(kBandHeight, height_ - band * kBandHeight);
    const int down = within % band_height, left = within / band_height * CLUSTER_SIZE;
    int row = down, column = left + Rank();
    Tile tile = whole_;
    if (CLUSTER_SIZE == 2 && left == width_ - 1) {  // An odd last column.
      row = 2 * down + Rank(), column = left, tile.shares_b = true;
    } else if (CLUSTER_SIZE == 2 && (down | 1) < band_height) {
      row = down / 2 * 2 + Rank(), column = left + down % 2, tile.shares_b = true;
    }
    tile.row += (band * kBandHeight + row) * kTileRows;
    tile.column = column * kTileColumns;
    tile.exists = true;
    return tile;
  }

 private:
  static constexpr int kBandHeight = 16;

  __device__ int Turns(int height) const { return CeilDiv(height * width_, CLUSTER_SIZE); }

  Tile whole_;
  int height_, width_;  // In tiles.
};

}  // namespace ltgemm::grouped
