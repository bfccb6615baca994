// How the grouped product's sums get from registers to the result. `grouped.cu` lists the macros.
#pragma once

#include "kernels/grouped.h"
#include "kernels/grouped_tiles.cuh"
#include "kernels/hopper.cuh"
#include "kernels/numbers.cuh"

namespace ltgemm::grouped {

using namespace hopper;
using namespace numbers;

// With a gate, the left half of a tile's 256 sums is the gate's, and the result is half as wide.
constexpr int kTileColumns = GATED ? 128 : 256;

// A thread's share of its warpgroup's 64 x 256 sums. It has two rows, 8 apart, and in each of them
// two adjacent columns out of every 8.
constexpr int kSums = 128;
using Sums = float[kSums];

__device__ inline int Lane() { return threadIdx.x % 32; }
// The row of a sum within its warp's 16 rows, and its column within the tile.
__device__ inline int RowOf(int sum) { return Lane() / 4 + sum / 2 % 2 * 8; }
__device__ inline int ColumnOf(int sum) { return sum / 4 * 8 + Lane() % 4 * 2 + sum % 2; }

// Writes one warp's 16 rows of each tile, a box at a time, through two boxes of shared memory.
//
// If all blocks wrote whole tiles at once, the tensor cores would wait for the memory. So the last
// boxes of a tile stay in registers, and are written while the next tile is being multiplied.
class Writer {
 public:
  __device__ Writer(const Arguments& arguments, Address memory, int warp)
      : arguments_(arguments),
        warp_(warp),
        boxes_(memory + kStoreOffset + warp * 2 * kStoreBytes) {}

  // Writes a whole tile of either result now.
  __device__ void Write(const Result& result, const Tile& tile, const Sums& sums) {
    WriteFirst<kBoxes>(result, tile, sums);
  }

  // Writes a tile of `out`, except for the boxes that it keeps.
  __device__ void Begin(const Tile& tile, const Sums& sums) {
    WriteFirst<kFirstKept>(arguments_.out, tile, sums);
#pragma unroll
    for (int box = kFirstKept; box < kBoxes; ++box) kept_[box] = Words(sums, box);
    next_ = kFirstKept;
  }

  // Writes the next of the kept boxes, if there is one.
  __device__ void Continue() {
    if (next_ == kBoxes) return;
#pragma unroll
    for (int box = kFirstKept; box < kBoxes; ++box) {
      if (box == next_) WriteBox(arguments_.out, box, kept_[box]);
    }
    ++next_;
  }

  __device__ void Finish() {
    while (next_ < kBoxes) Continue();
  }

 private:
  static constexpr int kOutBytes = Bits(OUT_TYPE) / 8, kBoxColumns = kBoxRowBytes / kOutBytes;
  static constexpr int kBoxes = kTileColumns / kBoxColumns;
  // A kept box takes 16 registers of each thread. With more than these, some would spill.
  static constexpr int kKept = PROMOTE ? 1 : (SCALES && BIAS) || OUT_TYPE == f32 ? 2 : 4;
  static constexpr int kFirstKept = kBoxes > kKept ? kBoxes - kKept : 0;

  // A thread's share of a box, in the result's type.
  struct Words {
    unsigned word[16];

    Words() = default;
    __device__ Words(const Sums& sums, int box) {
      const float* own = sums + box * kBoxColumns / 2;
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        if constexpr (OUT_TYPE == f32) {
          word[i] = __float_as_uint(own[i]);
        } else {
          word[i] = Pack<OUT_TYPE>(own[2 * i], own[2 * i + 1]);
        }
      }
    }
  };

  template <int kCount>
  __device__ void WriteFirst(const Result& result, const Tile& tile, const Sums& sums) {
    Finish();
    matrix_ = RAGGED_K ? tile.group : 0;
    row_ = tile.row + warp_ * kStoreRows;
    rows_ = tile.row_end - row_;
    column_ = tile.column;
#pragma unroll
    for (int box = 0; box != kCount; ++box) WriteBox(result, box, Words(sums, box));
  }

  __device__ void WriteBox(const Result& result, int index, const Words& words) const {
    const Address box = boxes_ + index % 2 * kStoreBytes;
    if (Lane() == 0) WaitForStoresToRead<1>();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 16; i += 4) {
      const unsigned* word = words.word + i;
      if constexpr (OUT_TYPE == f32) {
        WriteWords(Swizzled(box, RowOf(i), ColumnOf(i) * kOutBytes), word[0], word[1]);
        WriteWords(Swizzled(box, RowOf(i + 2), ColumnOf(i) * kOutBytes), word[2], word[3]);
      } else {
        WriteMatrices(Swizzled(box, Lane() % 16, i * 8 + Lane() / 16 * 16), word);
      }
    }
    PublishToTma();
    __syncwarp();
    const int column = column_ + index * kBoxColumns;
    if (RAGGED_K || rows_ >= kStoreRows) {
      if (Lane() == 0) Store({&result.map, column, row_, matrix_}, box);
    } else {
      CopyFirstRows(result.data, column, box);
    }
    if (Lane() == 0) EndStores();
  }

  // Copies a box's first rows to the result, 16 bytes at a time, where TMA would copy too many.
  __device__ void CopyFirstRows(char* result, int column, Address box) const {
    const int byte = Lane() % 8 * 16, n = arguments_.n;
    if (column + byte / kOutBytes >= n) return;
#pragma unroll 1
    for (int i = Lane() / 8; i < rows_; i += 4) {
      char* to = result + ((long long)(row_ + i) * n + column) * kOutBytes + byte;
      *reinterpret_cast<uint4*>(to) =
          *static_cast<uint4*>(__cvta_shared_to_generic(Swizzled(box, i, byte)));
    }
  }

  const Arguments& arguments_;
  const int warp_;
  const Address boxes_;
  int matrix_, row_, rows_, column_;  // Where the warp's rows of the latest tile go.
  Words kept_[kBoxes];
  int next_ = kBoxes;  // The first box of that tile that is not yet written.
};

}  // namespace ltgemm::grouped
