// A warp's chunk of `x` in `few_rows.cu`, and the two parts of an RMSNorm that it can do: the gain,
// and the sums of squares. The row's factor is not known until all of K is summed.
#pragma once

#include "kernels/few_rows_loads.cuh"

namespace ltgemm::weight_only {

// Before the row's factor, x * gain may lie outside the range of float16. So in each chunk, powers
// of two bring the gain below 1 and each row near the largest number, and the sums undo that.
constexpr bool kRescalesX = X_TYPE == f16 && GAIN_TYPE != absent;

// Adds 16 elements of K to two rows of a multiply. Each has two of every 8 rows of `x`.
__device__ inline void Mma(float (&first)[2], float (&second)[2], const unsigned (&a)[4],
                           const unsigned* x) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(first[0]), "+f"(first[1]), "+f"(second[0]), "+f"(second[1])     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(x[0]), "r"(x[1]))
  if constexpr (X_TYPE == f16) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
}

__device__ inline float PowerOfTwo(int exponent) { return __int_as_float((127 + exponent) << 23); }

// The sums of squares of the rows. They are the diagonal of x @ x.T.
struct Squares {
  float products[kRowSets][2] = {}, unused[2] = {};

  __device__ float Of(int set) const {
    return Lane() / 4 % 2 ? products[set][1] : products[set][0];
  }

  // Whether this thread has the sum of row Lane() / 4 of each set.
  __device__ static bool IsOnDiagonal() { return Lane() / 8 == Lane() % 4; }
};

class Input {
 public:
  __device__ Input(const Arguments& arguments, Tile tile, int k) {
#pragma unroll
    for (int set = 0; set < kRowSets; ++set) {
      // The last row stands in for those that the tile lacks.
      const unsigned row = tile.row + min(set * 8 + Lane() / 4, tile.rows - 1), own = k + KOfLane();
      const char* const first = arguments.x + (1ull * row * kK + own) * 2;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const int valid = kWholeChunks ? 8 : kK - own - KOfStep(step);
        steps_[set][step] = Load<4, X_TYPE, kK>(first, KOfStep(step), valid);
      }
    }
  }

  // The thread's elements in half a step, as mma takes them.
  __device__ const unsigned* Half(int set, int half) const {
    return steps_[set][half / 2].word + half % 2 * 2;
  }

  // What the chunk's sums must be multiplied by, in the thread's two rows of a set.
  __device__ float Scale(int set, int row) const { return kRescalesX ? scales_[set][row] : 1; }

  __device__ void AddTo(Squares& squares) const {
#pragma unroll
    for (int i = 0; i < kRowSets * kSteps * 2; ++i) {
      const unsigned* own = Half(i % kRowSets, i / kRowSets);
      Mma(squares.products[i % kRowSets], squares.unused, {own[0], 0, own[1], 0}, own);
    }
  }

  // Each thread loads four elements of the gain, and fetches those that it needs from the others.
  __device__ void ApplyGain(const char* gain, float offset, int k) {
    const int first = k + 4 * Lane();
    const auto bits = LoadFour<GAIN_TYPE, kK>(gain, first, kWholeChunks ? 4 : kK - first);
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) values[i] = ToFloat<GAIN_TYPE>(bits.word[i]) + offset;
    if constexpr (kRescalesX) Rescale(values);
    const unsigned pairs[] = {Pack<X_TYPE>(values[0], values[1]),
                              Pack<X_TYPE>(values[2], values[3])};
#pragma unroll
    for (int i = 0; i < kSteps * 4; ++i) {
      const int holder = (KOfLane() + KOfStep(i / 4)) / 4 + i % 4 / 2;
      const unsigned pair = __shfl_sync(~0u, pairs[i % 2], holder);
#pragma unroll
      for (int set = 0; set < kRowSets; ++set) Pair(set, i) = Multiply<X_TYPE>(Pair(set, i), pair);
    }
  }

 private:
  __device__ unsigned& Pair(int set, int index) { return steps_[set][index / 4].word[index % 4]; }

  // Magnitudes are compared by their bits.
  __device__ void Rescale(float (&gain)[4]) {
    unsigned largest = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) largest = max(largest, __float_as_uint(fabsf(gain[i])));
    const int down = max(-100, min(int(__reduce_max_sync(~0u, largest) >> 23) - 126, 126));
#pragma unroll
    for (int i = 0; i < 4; ++i) gain[i] *= PowerOfTwo(-down);

#pragma unroll
    for (int set = 0; set < kRowSets; ++set) {
      const int up = max(0, min(30 - int(LargestOfRow(set) >> 10), 15));
      const unsigned factor = Pack<f16>(PowerOfTwo(up), PowerOfTwo(up));
#pragma unroll
      for (int i = 0; i < kSteps * 4; ++i) Pair(set, i) = Multiply<f16>(Pair(set, i), factor);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int reader = 4 * (Lane() % 4 * 2 + row);  // A thread that has read this row.
        scales_[set][row] = PowerOfTwo(down - __shfl_sync(~0u, up, reader));
      }
    }
  }

  __device__ unsigned LargestOfRow(int set) {
    unsigned pair = 0;
#pragma unroll
    for (int i = 0; i < kSteps * 4; ++i) pair = __vmaxu2(pair, Pair(set, i) & 0x7fff7fff);
    unsigned largest = max(pair >> 16, pair & 0xffff);
    largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
    return max(largest, __shfl_xor_sync(~0u, largest, 2));
  }

  Words<4> steps_[kRowSets][kSteps];
  float scales_[kRowSets][2];
};

}  // namespace ltgemm::weight_only
