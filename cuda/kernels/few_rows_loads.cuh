// How the threads of `few_rows.cu` load their codes and scales, straight into registers.
#pragma once

#include "kernels/weight_only.cuh"

namespace ltgemm::weight_only {

// A warp covers a chunk of K in four steps. In a step, a thread has 8 consecutive elements of K: of
// one in every 8 rows of `x`, and of 4 adjacent columns. mma takes them for other elements of K,
// but does so in both operands alike.
constexpr int kSteps = 4, kRowSets = ROWS / 8;

// Where in a chunk a thread's elements of a step start: the sum of these two. Along a row of bytes,
// two steps share a load.
constexpr bool kStepsShareLoads = LAYOUT == k_last && !kIsPlain;
__device__ inline int KOfLane() { return Lane() % 4 * (kStepsShareLoads ? 16 : 8); }
__device__ inline int KOfStep(int step) {
  return kStepsShareLoads ? step / 2 * 64 + step % 2 * 8 : step * 32;
}

// A tile has one strip of columns, or with a gate the same strip of two weights.
constexpr int kStrips = GATED ? 2 : 1;

// Whether no chunk and no tile runs past an edge.
constexpr bool kWholeChunks = kK % kChunk == 0, kWholeTiles = kWidthUnit % kStripColumns == 0;
constexpr bool kHasWideLoads = kK % 16 == 0 && (LAYOUT == k_last || kWidthUnit % 4 == 0);

template <int kCount>
struct Words {
  unsigned word[kCount];
};

// Loads adjacent elements of a row, whose length is a multiple of kRowUnit. Those from `valid` on
// are beyond an edge, and become zeros. Rows of an odd length are loaded element by element. A
// stream is read once, and stays out of L1.
template <int kCount, Type kElement, long long kRowUnit, bool kStream = false>
__device__ Words<kCount> Load(const char* array, long long index, int valid) {
  constexpr int kBits = Bits(kElement);
  const char* from = array + index * (kBits / 8);
  Words<kCount> result = {};
  unsigned* word = result.word;
  if constexpr (kRowUnit % (kCount * 32 / kBits) != 0) {
#pragma unroll
    for (int i = 0; i < kCount * 32 / kBits; ++i) {
      if (i < valid) word[i * kBits / 32] |= LoadElement<kElement>(from, i) << i * kBits % 32;
    }
  } else if constexpr (kCount == 4 && kStream) {
    if (valid <= 0) return result;
    asm("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
        : "l"(from));
  } else if constexpr (kCount == 2 && kStream) {
    if (valid <= 0) return result;
    asm("ld.global.nc.L1::no_allocate.L2::256B.v2.u32 {%0, %1}, [%2];"
        : "=r"(word[0]), "=r"(word[1])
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

// The same for four elements, each of which gets a word of its own.
template <Type kElement, long long kRowUnit>
__device__ Words<4> LoadFour(const char* array, long long index, int valid) {
  constexpr int kBits = Bits(kElement);
  const auto all = Load<kBits / 8, kElement, kRowUnit>(array, index, valid);
  Words<4> bits;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    bits.word[i] = all.word[i * kBits / 32] >> i * kBits % 32 & ~0u >> (32 - kBits);
  }
  return bits;
}

// A matrix's codes as they lie in memory, from a thread's first element in a chunk on.
class Stored {
 public:
  static constexpr Type kElement = LAYOUT == words ? s32 : kIsPlain ? CODE_TYPE : u8;
  static constexpr int kCodesPerRow = LAYOUT == words ? kCodesPerWord : 1;

  __device__ Stored(const Matrix& matrix, unsigned k, unsigned column)
      : rows_(LAYOUT == k_last ? matrix.n : (kK - 1) / kCodesPerRow + 1),
        columns_(LAYOUT == k_last ? kK : matrix.n),
        row_(LAYOUT == k_last ? column : k / kCodesPerRow),
        column_(LAYOUT == k_last ? k : column),
        first_(matrix.weight.codes +
               ((1ull * matrix.index * rows_ + row_) * columns_ + column_) * kBytes) {}

  // What lies this much further on. With constants here, the address takes no instructions.
  template <int kCount>
  __device__ Words<kCount> At(int rows, int columns) const {
    constexpr int kUnit = LAYOUT == k_last ? kK : kWidthUnit;
    const int valid = row_ + rows < rows_ ? columns_ - column_ - columns : 0;
    return Load<kCount, kElement, kUnit, true>(first_, 1ll * rows * columns_ + columns,
                                               kWholeChunks && kWholeTiles ? 16 : valid);
  }

 private:
  static constexpr int kBytes = Bits(kElement) / 8;
  const unsigned rows_, columns_, row_, column_;
  const char* const first_;
};

// A thread's codes in a chunk of a strip.
class Codes {
 public:
  __device__ void Read(const Matrix& matrix, int k, int column) {
    const Stored stored(matrix, k + KOfLane(), column);
#pragma unroll
    for (int i = 0; i < kCodeBits; ++i) {
      const int offset = KOfStep(i * kSteps / kCodeBits);
      if constexpr (LAYOUT == words) {
        loads_[i] = stored.At<4>(offset / kCodesPerWord + i % (kCodeBits / 4), 0);
      } else if constexpr (LAYOUT == k_last) {
        loads_[i] = stored.At<4>(i % 4, KOfStep(i / 4 * (kIsPlain ? 1 : 2)));
      } else {
        // Each of these holds four columns of the next 2 or 4 rows.
        constexpr int kWords = kIsPlain ? 2 : 1, kRows = 4 / kWords;
#pragma unroll
        for (int j = 0; j < kRows; ++j) {
          const auto row = stored.At<kWords>(offset + i * kRows % 8 + j, 0);
#pragma unroll
          for (int word = 0; word < kWords; ++word)
            loads_[i].word[j * kWords + word] = row.word[word];
        }
      }
    }
  }

  // One of the four couples that a column has in a step.
  __device__ unsigned Couple(int step, int column, int index) const {
    if constexpr (LAYOUT == words) {
      constexpr int kPerWord = kCodesPerWord / 2;
      return CoupleOfWord(loads_[(step * 4 + index) / kPerWord].word[column], index % kPerWord);
    } else if constexpr (kIsPlain && LAYOUT == k_last) {
      return loads_[step * 4 + column].word[index];
    } else if constexpr (kIsPlain) {
      const unsigned* rows = loads_[step * 4 + index].word + column / 2;
      return __byte_perm(rows[0], rows[2], column % 2 ? 0x7632 : 0x5410);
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
__device__ Words<4> LoadOfColumns(const Matrix& matrix, const char* array, int k, int column) {
  if constexpr (kElement != absent && SCALE_N == 1 && LAYOUT != k_last && kWidthUnit % 4 == 0) {
    return LoadFour<kElement, 4>(array, matrix.ScaleIndex(k, min(column, matrix.n - 4)), 4);
  } else {
    Words<4> bits;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int own = SCALE_N == 1 ? column + i : column;
      bits.word[i] = LoadElement<kElement>(array, matrix.ScaleIndex(k, own));
    }
    return bits;
  }
}

}  // namespace ltgemm::weight_only
