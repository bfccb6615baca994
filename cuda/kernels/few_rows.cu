// The weight-only product for few rows, as in decoding, where reading the weight takes all the
// time. It needs sm_80. `weight_only.cuh` has the formula and most of the macros.
//
// A block computes 8 or 16 rows of 32 columns. Its warps take chunks of K in turn, load
// their codes straight into registers, and multiply them with mma. At the end, their sums are added
// in a fixed order.
//
//   WARPS      Of a block.
//   X_SCALES   With anything but `unscaled`, `x` is first rounded to e4m3 as a recipe would do it,
//              with that kind of scale. This needs sm_89.

#include "kernels/weight_only.cuh"

using namespace ltgemm::weight_only;

enum XScales { unscaled, whole, by_row, by_block };

// The type of the multiplies. Rounding to FP8 leaves values that float16 holds.
constexpr Type kType = X_SCALES == unscaled ? X_TYPE : f16;

// A warp covers a chunk of K in four steps. In a step, a thread has 8 consecutive elements of K: of
// one in every 8 rows of `x`, and of 4 adjacent columns. mma takes them for
// other elements of K, but does so in both operands alike.
constexpr int kSteps = 4, kRowSets = ROWS / 8;

// Where in a chunk a thread's elements of a step start: the sum of these two. Along a row of bytes,
// two steps share a load.
__device__ int KOfLane() { return Lane() % 4 * (LAYOUT == k_last ? 16 : 8); }
__device__ int KOfStep(int step) {
  return LAYOUT == k_last ? step / 2 * 64 + step % 2 * 8 : step * 32;
}

// Whether no chunk and no block runs past an edge.
constexpr bool kWholeChunks = kK % kChunk == 0, kWholeBlocks = kN % kNarrowColumns == 0;
constexpr bool kHasWideLoads = kK % 16 == 0 && (LAYOUT == k_last || kN % 4 == 0);

// A scale that holds for whole steps is applied to their sums, in float32. A finer one is applied
// to the codes.
constexpr bool kScalesSums = SCALE_K >= 32;
constexpr int kStepsPerScale = SCALE_K == 0 || SCALE_K >= kChunk ? kSteps : (SCALE_K + 31) / 32;

// ---- Loading.

template <int kCount>
struct Words {
  unsigned word[kCount];
};

// Loads adjacent elements of a row. Those from `valid` on are beyond an edge, and become zeros.
// Rows of an odd length are loaded element by element. A stream is read once, and stays out of L1.
template <int kCount, Type kElement, long long kRowLength, bool kStream = false>
__device__ Words<kCount> Load(const char* array, long long index, int valid) {
  constexpr int kBits = Bits(kElement);
  const char* from = array + index * (kBits / 8);
  Words<kCount> result = {};
  unsigned* word = result.word;
  if constexpr (kRowLength % (kCount * 32 / kBits) != 0) {
#pragma unroll
    for (int i = 0; i < kCount * 32 / kBits; ++i) {
      if (i < valid) word[i * kBits / 32] |= LoadElement<kElement>(from, i) << i * kBits % 32;
    }
  } else if constexpr (kCount == 4 && kStream) {
    if (valid <= 0) return result;
    asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
        : "l"(from));
  } else if constexpr (kCount == 4) {
    const uint4 all = valid > 0 ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
    result = {all.x, all.y, all.z, all.w};
  } else if constexpr (kCount == 2) {
    const uint2 all = valid > 0 ? __ldg(reinterpret_cast<const uint2*>(from)) : uint2{};
    result = {all.x, all.y};
  } else {
    result = {valid > 0 ? __ldg(reinterpret_cast<const unsigned*>(from)) : 0};
  }
  return result;
}

// The codes of one group, as a matrix of words or bytes.
struct Matrix {
  static constexpr Type kElement = LAYOUT == words ? s32 : u8;
  static constexpr int kCodesPerRow = LAYOUT == words ? kCodesPerWord : 1;
  static constexpr int kRows = LAYOUT == k_last ? kN : (kK - 1) / kCodesPerRow + 1;
  static constexpr long long kColumns = LAYOUT == k_last ? kK : kN;

  __device__ Matrix(const Arguments& arguments, int group)
      : data(arguments.codes + kRows * kColumns * group * (Bits(kElement) / 8)) {}

  template <int kCount>
  __device__ Words<kCount> At(int row, int column) const {
    const int valid = kWholeChunks && kWholeBlocks ? 16 : row < kRows ? kColumns - column : 0;
    return Load<kCount, kElement, kColumns, true>(data, row * kColumns + column, valid);
  }

  const char* const data;
};

// A thread's codes in a chunk.
class Codes {
 public:
  __device__ void Read(const Matrix& matrix, int k, int column) {
#pragma unroll
    for (int i = 0; i < kCodeBits; ++i) {
      const int first = k + KOfLane(), offset = KOfStep(i * kSteps / kCodeBits);
      if constexpr (LAYOUT == words) {
        const int first_row = unsigned(first) / kCodesPerWord;
        loads_[i] = matrix.At<4>(first_row + offset / kCodesPerWord + i % (kCodeBits / 4), column);
      } else if constexpr (LAYOUT == k_last) {
        loads_[i] = matrix.At<4>(column + i % 4, first + KOfStep(i / 4 * 2));
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          loads_[i].word[j] = matrix.At<1>(first + offset + i % 2 * 4 + j, column).word[0];
      }
    }
  }

  // One of the four couples that a column has in a step.
  __device__ unsigned Couple(int step, int column, int index) const {
    if constexpr (LAYOUT == words) {
      constexpr int kPerWord = kCodesPerWord / 2;
      return CoupleOfWord(loads_[(step * 4 + index) / kPerWord].word[column], index % kPerWord);
    } else if constexpr (LAYOUT == k_last) {
      const unsigned word = loads_[step / 2 * 4 + column].word[step % 2 * 2 + index / 2];
      return CoupleOfBytes(word, 0, index % 2 * 2, index % 2 * 2 + 1);
    } else {
      const unsigned* rows = loads_[step * 2 + index / 2].word + index % 2 * 2;
      return CoupleOfBytes(rows[0], rows[1], column, 4 + column);
    }
  }

 private:
  Words<4> loads_[kCodeBits];
};

// The bits of the scales, or of the zero points, of a thread's four columns.
template <Type kElement>
__device__ Words<4> LoadFour(const Arguments& arguments, const char* array, int group, int k,
                             int column) {
  constexpr int kBits = Bits(kElement);
  Words<4> bits = {};
  if constexpr (kElement != absent && SCALE_N == 1 && LAYOUT != k_last && kN % 4 == 0) {
    const long long index = ScaleIndex(arguments, group, k, min(column, kN - 4));
    const auto all = Load<kBits / 8, kElement, kN>(array, index, 4);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      bits.word[i] = all.word[i * kBits / 32] >> i * kBits % 32 & ~0u >> (32 - kBits);
    }
  } else {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = SCALE_N == 1 ? column + i : column;
      bits.word[i] = LoadElement<kElement>(array, ScaleIndex(arguments, group, k, own));
    }
  }
  return bits;
}

// The bits of the largest magnitude among a thread's elements. As an integer, a NaN is the largest.
template <int kLoads>
__device__ unsigned Largest(const Words<4> (&loads)[kLoads]) {
  unsigned pair = 0;
#pragma unroll
  for (int i = 0; i < kLoads * 4; ++i) pair = __vmaxu2(pair, loads[i / 4].word[i % 4] & 0x7fff7fff);
  return max(pair >> 16, pair & 0xffff);
}

// A thread's elements of one row of `x` in a chunk.
struct RowOfX {
  Words<4> steps[kSteps];

  __device__ void Read(const Arguments& arguments, Tile tile, int set, int k) {
    // The last row stands in for those that the tile lacks.
    const long long row = tile.row + min(set * 8 + Lane() / 4, tile.rows - 1);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int first = k + KOfLane() + KOfStep(step);
      steps[step] =
          Load<4, X_TYPE, kK>(arguments.x, row * kK + first, kWholeChunks ? 8 : kK - first);
    }
  }

  __device__ unsigned LargestInChunk() const {
    unsigned largest = Largest(steps);
    largest = max(largest, __shfl_xor_sync(~0u, largest, 1));
    return max(largest, __shfl_xor_sync(~0u, largest, 2));
  }

  // Divides by the scale and rounds to e4m3, which leaves the elements in float16.
  __device__ void Quantize(float scale) {
    const float inverse = 1 / scale;
#pragma unroll
    for (int i = 0; i < kSteps * 4; ++i) {
      unsigned& pair = steps[i / 4].word[i % 4];
      const float2 values = Unpack<X_TYPE>(pair);
      unsigned short bytes;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
          : "=h"(bytes)
          : "f"(values.y * inverse), "f"(values.x * inverse));
      pair = WidenFp8<e4m3>(bytes);
    }
  }
};

// ---- A recipe's scales, as `jax_ltgemm/_quantize/reference.py` defines them.

__device__ float ScaleFor(unsigned largest_bits) {
  const float largest = ToFloat<X_TYPE>(largest_bits);
  return largest < 0x1p-110f ? 1 : largest / 448;
}

// The bits of the largest magnitude in each row of the tile. The first stands for all of `x` if
// that has one scale.
__shared__ unsigned row_maxima[ROWS];

__device__ float ScaleOfRow(int row) { return ScaleFor(row_maxima[X_SCALES == by_row ? row : 0]); }

// The warps take pieces of the rows in turn. All the loads of a piece are in flight together.
// Prefetching the codes meanwhile would delay these loads by more than it saves.
__device__ void MeasureRows(const Arguments& arguments, Tile tile) {
  constexpr int kPerLoad = 32 * 8;
  constexpr int kLoads = !kHasWideLoads ? 1 : kK < 16 * kPerLoad ? (kK - 1) / kPerLoad + 1 : 16;
  constexpr int kPieces = (kK - 1) / (kLoads * kPerLoad) + 1;
  if (X_SCALES == whole) tile = {0, 0, arguments.m};
  if (threadIdx.x < ROWS) row_maxima[threadIdx.x] = 0;
  __syncthreads();
  for (int piece = threadIdx.x / 32; piece < tile.rows * kPieces; piece += WARPS) {
    const long long row = piece / kPieces;
    Words<4> loads[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int k = (piece % kPieces * kLoads + i) * kPerLoad + Lane() * 8;
      loads[i] = Load<4, X_TYPE, kK>(arguments.x, (tile.row + row) * kK + k, kK - k);
    }
    const unsigned largest = __reduce_max_sync(~0u, Largest(loads));
    if (Lane() == 0) atomicMax(&row_maxima[X_SCALES == by_row ? row : 0], largest);
  }
  __syncthreads();
}

// ---- Multiplying.

// A thread sums its four columns, in two adjacent rows of every 8.
using Sums = float[kRowSets][4][2];

// Adds 16 elements of K to the sums of two columns.
__device__ void Mma(float (&first)[2], float (&second)[2], const unsigned (&a)[4],
                    const unsigned* x) {
#define MMA(type)                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(first[0]), "+f"(first[1]), "+f"(second[0]), "+f"(second[1])     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(x[0]), "r"(x[1]))
  if constexpr (kType == f16) {
    MMA("f16");
  } else {
    MMA("bf16");
  }
}

// A thread's share of the weight in a chunk.
class Weights {
 public:
  __device__ void Read(const Arguments& arguments, int group, int k, int column) {
    codes_.Read(Matrix(arguments, group), k, column);
#pragma unroll
    for (int step = 0; SCALE_K == 1 && step < kSteps; ++step) {
      along_k_[step] =
          LoadScale(arguments, group, k + KOfLane() + KOfStep(step) + Lane() / 4, column);
    }
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      const int first = k + (kScalesSums ? i * SCALE_K : KOfLane() + KOfStep(i));
      scales_[i] = LoadFour<SCALE_TYPE>(arguments, arguments.scale, group, first, column);
      zeros_[i] = LoadFour<ZERO_TYPE>(arguments, arguments.zero, group, first, column);
    }
  }

  // `x_scales` are for this chunk of the sums' rows.
  __device__ void Multiply(const RowOfX (&x)[kRowSets], const float (&x_scales)[kRowSets][2],
                           Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      Sums unscaled_sums = {};
      Sums& to = kScalesSums ? unscaled_sums : sums;
      const auto decoder = [&](int column) {
        return Decoder<kType>(scales_[i].word[column], zeros_[i].word[column]);
      };
      const auto decode = [&](int step, int column, int index) {
        const unsigned couple = codes_.Couple(step, column, index);
        if constexpr (SCALE_K == 0 || kScalesSums) return decoder(column).Unscaled(couple);
        if constexpr (SCALE_K > 1) return decoder(column).Scaled(couple);
        return decoder(column).Scaled(couple, ScaleAt(step, 2 * index),
                                      ScaleAt(step, 2 * index + 1));
      };
#pragma unroll
      for (int half = 2 * i * kStepsPerScale; half < 2 * (i + 1) * kStepsPerScale; ++half) {
        const int step = half / 2, index = half % 2 * 2;
#pragma unroll
        for (int column = 0; column < 4; column += 2) {
          const unsigned a[] = {decode(step, column, index), decode(step, column + 1, index),
                                decode(step, column, index + 1),
                                decode(step, column + 1, index + 1)};
#pragma unroll
          for (int set = 0; set < kRowSets; ++set) {
            Mma(to[set][column], to[set][column + 1], a, x[set].steps[step].word + index);
          }
        }
      }
      if constexpr (kScalesSums) {
#pragma unroll
        for (int j = 0; j < kRowSets * 8; ++j) {
          const int set = j / 8, column = j / 2 % 4, row = j % 2;
          sums[set][column][row] +=
              to[set][column][row] * x_scales[set][row] * decoder(column).Scale();
        }
      }
    }
  }

 private:
  static constexpr int kScales = kSteps / kStepsPerScale;

  // If each element of K has a scale, the block's columns all share it. The eight threads that have
  // the same elements in a step then hold one of those scales each.
  __device__ float ScaleAt(int step, int element) const {
    return __shfl_sync(~0u, along_k_[step], element * 4 + Lane() % 4);
  }

  Codes codes_;
  Words<4> scales_[kScales], zeros_[kScales];
  float along_k_[kSteps];
};

// Sums this warp's chunks of K.
__device__ void MultiplyChunks(const Arguments& arguments, Tile tile, int first_column,
                               Sums& sums) {
  float row_scales[kRowSets];
  if constexpr (X_SCALES == whole || X_SCALES == by_row) {
    MeasureRows(arguments, tile);
#pragma unroll
    for (int set = 0; set < kRowSets; ++set) row_scales[set] = ScaleOfRow(set * 8 + Lane() / 4);
  }

  // Unrolling lets the loads of several chunks be in flight, as far as the registers allow.
  constexpr bool kHasManyScales = SCALE_K == 1 || (kStepsPerScale < kSteps && ROWS == 16 &&
                                                   (ZERO_TYPE != absent || Bits(SCALE_TYPE) > 8));
  constexpr int kStride = WARPS * kChunk,
                kUnroll = kHasWideLoads && !kHasManyScales ? 32 / ROWS : 1;
#pragma unroll kUnroll
  for (int lap = 0; lap < kK; lap += kStride) {
    const int k = lap + threadIdx.x / 32 * kChunk;
    if (kK % kStride != 0 && k >= kK) break;
    Weights weights;
    weights.Read(arguments, tile.group, k, first_column + Lane() / 4 * 4);
    RowOfX x[kRowSets];
#pragma unroll
    for (int set = 0; set < kRowSets; ++set) x[set].Read(arguments, tile, set, k);

    float x_scales[kRowSets][2];
#pragma unroll
    for (int set = 0; set < kRowSets; ++set) {
      if constexpr (X_SCALES == by_block) row_scales[set] = ScaleFor(x[set].LargestInChunk());
      if constexpr (X_SCALES != unscaled) x[set].Quantize(row_scales[set]);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int reader = 4 * (Lane() % 4 * 2 + row);  // A thread that has read this row.
        x_scales[set][row] = X_SCALES == by_block ? __shfl_sync(~0u, row_scales[set], reader) : 1;
      }
    }
    weights.Multiply(x, x_scales, sums);
  }
}

__device__ void ComputeTile(const Arguments& arguments, Tile tile, int first_column) {
  const int warp = threadIdx.x / 32, column = first_column + Lane();
  const Epilogue epilogue(arguments, tile.group, column);
  Sums sums = {};
  MultiplyChunks(arguments, tile, first_column, sums);

  // Four more columns avoid bank conflicts.
  __shared__ __align__(16) float of_warps[WARPS][ROWS][kNarrowColumns + 4];
#pragma unroll
  for (int i = 0; i < kRowSets * 2; ++i) {
    const int set = i / 2, row = i % 2;
    float* to = &of_warps[warp][set * 8 + Lane() % 4 * 2 + row][Lane() / 4 * 4];
    const auto& own = sums[set];
    *reinterpret_cast<float4*>(to) = {own[0][row], own[1][row], own[2][row], own[3][row]};
  }
  __syncthreads();
  for (int row = warp; row < tile.rows; row += WARPS) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < WARPS; ++i) sum += of_warps[i][row][Lane()];
    if constexpr (X_SCALES == whole || X_SCALES == by_row) sum *= ScaleOfRow(row);
    const long long index = (long long)(tile.row + row) * kN + column;
    if (column < kN) StoreElement<OUT_TYPE>(arguments.out, index, epilogue(sum));
  }
  __syncthreads();
}

// A block has fewer than four warps only if K is tiny. It may then take more registers.
constexpr int kBlocksPerMultiprocessor = kWarpsPerMultiprocessor / (WARPS < 4 ? 4 : WARPS);

extern "C" __global__ __launch_bounds__(32 * WARPS, kBlocksPerMultiprocessor) void ltgemm_few_rows(
    const __grid_constant__ Arguments arguments) {
  int first_column = blockIdx.x * kNarrowColumns;
  Tile tile;
  for (int index = blockIdx.y; FindTile(arguments, index, tile); index += gridDim.y) {
    // Otherwise the compiler would find every address before this loop, and spill some of them.
    asm volatile("" : "+r"(first_column));
    if (tile.IsZero(arguments)) {
      StoreZeros(arguments, tile, first_column, kNarrowColumns);
    } else {
      ComputeTile(arguments, tile, first_column);
    }
  }
}
