// What the grouped product's kernel and its host code must agree on. NVRTC compiles this header
// too, and has no standard library, so it includes only our own.
#pragma once

#include "kernels/tensor_map.h"

namespace ltgemm::grouped {

// TMA copies boxes whose rows are 128 bytes long. We load boxes of 64 rows, and each warp stores
// boxes of 16 rows.
constexpr int kBoxRowBytes = 128, kLoadRows = 64, kStoreRows = 16;
constexpr int kLoadBytes = kLoadRows * kBoxRowBytes, kStoreBytes = kStoreRows * kBoxRowBytes;

// A block has two warpgroups that multiply, and one that loads.
constexpr int kMultiplyingWarps = 8, kThreads = 32 * (kMultiplyingWarps + 4);

// The number of elements of K, and of N, that share a block scale. A stage has one such scale for
// each of the tile's 128 rows, and one for each half of its columns.
constexpr int kScaleBlock = 128, kScalesPerStage = 128 + 2;

// Shared memory holds the pipeline's stages, two boxes for each warp's stores, the stages' barriers
// and their scales. A stage has two boxes of `a` and four of `b`.
constexpr int kStages = 4, kStageBytes = 6 * kLoadBytes;
constexpr int kStoreOffset = kStages * kStageBytes;
constexpr int kBarrierOffset = kStoreOffset + kMultiplyingWarps * 2 * kStoreBytes;
constexpr int kScaleOffset = kBarrierOffset + 2 * kStages * 8;
constexpr int kSharedBytes = kScaleOffset + kStages * kScalesPerStage * 4;

// Our tensor maps have the three axes (column, row, matrix).
//
// With a ragged K, a box of an operand must stop at its group's last row, or the next group would
// be summed too. Such an operand's axes are (column, y, z), where y < 64 and (y, z) is row y + z. A
// box that starts at y = n - 64 then has only n rows within bounds, which are the n from row z on.
// TMA fills the rest of the box with zeros.
using ltgemm::TensorMap;

struct Result {
  TensorMap map;
  char* data;  // For the rows at the end of a group, which do not fill a box.
};

struct Arguments {
  TensorMap a, b, b_gate;
  Result out, preactivation;
  const int* bounds;                   // Group g has the rows from bounds[g] up to bounds[g + 1].
  const float *bias, *column_scale;    // [groups, n]
  const float *row_scale, *out_scale;  // [m]
  const float* a_blocks;               // [blocks of k, m]
  const float* b_blocks;               // [groups, blocks of n, blocks of k]
  int groups, m, n, k;  // Each result matrix is m x n. With a ragged K, `k` is not used.
};

}  // namespace ltgemm::grouped
