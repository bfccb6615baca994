// The weight-only product for dozens to hundreds of rows, on Hopper. `weight_only.cuh` has the
// formula and the macros.
//
// A block computes 64 or 128 rows of 256 columns. TMA loads `x` and the codes into a ring of
// stages, a chunk of K at a time. Each of four warpgroups decodes 64 columns into registers and
// multiplies them with wgmma. It decodes the next batch while the last is being multiplied.
//
// If there are too few tiles to fill the GPU, K is split over the grid's second axis. Each split
// then writes a result of its own, and the caller adds them.

#include "kernels/hopper.cuh"
#include "kernels/tensor_map.h"
#include "kernels/weight_only.cuh"

using namespace hopper;
using namespace ltgemm::weight_only;
using ltgemm::TensorMap;

// A stage has two boxes of `x`, and then the codes. The rows of every box are 128 bytes long.
constexpr int kXBoxBytes = ROWS * 128, kCodeBytes = kWideColumns * kChunk * kCodeBits / 8;
constexpr int kCodeBoxColumns = LAYOUT == words ? 32 : LAYOUT == n_last ? 128 : kWideColumns;
constexpr int kCodeBoxBytes = kCodeBytes / (kWideColumns / kCodeBoxColumns);
constexpr int kStageBytes = 2 * kXBoxBytes + kCodeBytes;
constexpr int kStages = (kWideSharedBytes - 1024) / kStageBytes;

// A multiply covers 16 elements of K. We decode and issue them in batches.
constexpr int kBatchSize = 2, kBatches = kChunk / 16 / kBatchSize;

// A thread decodes and sums two adjacent columns of the tile. Where those are rows of a box, half
// of the threads take them in reverse order, which avoids bank conflicts.
__device__ int FirstColumn() { return threadIdx.x / 4 * 2; }
__device__ bool IsReversed() { return LAYOUT == k_last && Lane() >= 16; }
__device__ int OwnColumn(int which) { return FirstColumn() + (which ^ IsReversed()); }

// Out of every 8 rows, a thread has two adjacent ones: first in one column, and then in the other.
using Sums = float[ROWS / 2];

struct Stage {
  const char* memory;  // The start of shared memory.
  unsigned count;      // How many stages came before.

  __device__ const char* Data() const { return memory + count % kStages * kStageBytes; }
  __device__ Address X(int box) const {
    return __cvta_generic_to_shared(Data()) + box * kXBoxBytes;
  }
  __device__ Address Codes(int box) const { return X(2) + box * kCodeBoxBytes; }
  __device__ Barrier Filled() const {
    return {Address(__cvta_generic_to_shared(memory)) + kStages * kStageBytes +
            count % kStages * 16};
  }
  __device__ Barrier Released() const { return {Filled().address + 8}; }
  __device__ unsigned Phase() const { return count / kStages % 2; }

  // The thread's place in the codes' boxes, and what lies `rows` and `bytes` further on. Those two
  // are constants, and must not carry into the place's own bits.
  template <typename T>
  __device__ T Read(int box, int row, int byte, int rows, int bytes) const {
    // The compiler would keep every swizzled offset in a register of its own. Beside the sums of
    // 128 rows there is no room for them, so there the swizzle comes after the stage's address.
    if constexpr (ROWS == 128) {
      const Address place = Swizzled(Codes(box), row, byte);
      return *Pointer<T>((place ^ rows % 8 * 16 ^ bytes / 16 * 16) + rows * 128 + bytes % 16);
    }
    const Address offset = Swizzled(box * kCodeBoxBytes, row + rows, byte + bytes);
    return *reinterpret_cast<const T*>(Data() + 2 * kXBoxBytes + offset);
  }

  // The couples of both the thread's columns, among the 8 elements of the chunk from `k` on.
  __device__ uint2 Couples(int k) const {
    const int box = FirstColumn() / kCodeBoxColumns, column = FirstColumn() % kCodeBoxColumns;
    const int own_k = Lane() % 4 * 2;
    if constexpr (LAYOUT == words) {
      const uint2 both = Read<uint2>(box, own_k / kCodesPerWord, column * 4, k / kCodesPerWord, 0);
      const int index = own_k % kCodesPerWord / 2;
      return {CoupleOfWord(both.x, index), CoupleOfWord(both.y, index)};
    } else if constexpr (LAYOUT == k_last) {
      return {CoupleOfBytes(Read<unsigned short>(0, OwnColumn(0), own_k, 0, k), 0, 0, 1),
              CoupleOfBytes(Read<unsigned short>(0, OwnColumn(1), own_k, 0, k), 0, 0, 1)};
    } else {
      const unsigned first = Read<unsigned short>(box, own_k, column, k, 0);
      const unsigned second = Read<unsigned short>(box, own_k + 1, column, k, 0);
      return {CoupleOfBytes(first, second, 0, 4), CoupleOfBytes(first, second, 1, 5)};
    }
  }
};

// A tile, and this block's chunks of K.
struct Work : Tile {
  Matrix matrix;
  int column, first_k, chunks;
};

// The first warps each load one box of a stage, once the chunk that it held has been multiplied.
// A warp that did nothing else would leave the others too few registers.
__device__ void LoadStage(const TensorMap& x, const TensorMap& codes, const Work& work, int warp,
                          Stage stage) {
  if (stage.count < work.chunks && warp < 2 + kWideColumns / kCodeBoxColumns && Lane() == 0) {
    // In the first lap this waits for the phase before the first, which counts as over.
    stage.Released().Wait(stage.Phase() ^ 1);
    if (warp == 0) stage.Filled().ArriveAndExpect(kStageBytes);
    const int k = work.first_k + stage.count * kChunk;
    const int n = work.column + (warp - 2) * kCodeBoxColumns;
    if (warp < 2) {
      // Rows past the group's end are multiplied, but not stored.
      Load(stage.X(warp), {&x, k + warp * 64, work.row, 0}, stage.Filled());
    } else if constexpr (LAYOUT == k_last) {
      Load(stage.Codes(warp - 2), {&codes, k, n, work.matrix.index}, stage.Filled());
    } else {
      const int row = LAYOUT == words ? k / kCodesPerWord : k;
      Load(stage.Codes(warp - 2), {&codes, n, row, work.matrix.index}, stage.Filled());
    }
  }
  __syncwarp();
}

// The bits of the scales, or of the zero points, of a thread's two columns. One load gets both if
// they are the same element, or fit in a word.
template <Type kType>
class OfTwoColumns {
 public:
  __device__ void Read(const char* array, long long first, long long second) {
    if constexpr (kShareWord) {
      words_[0] = LoadElement<Bits(kType) == 8 ? f16 : f32>(array + first * (Bits(kType) / 8), 0);
    } else {
      words_[0] = LoadElement<kType>(array, first);
      words_[1] = SCALE_N % 2 == 0 ? words_[0] : LoadElement<kType>(array, second);
    }
  }

  __device__ unsigned operator[](int which) const {
    if constexpr (kShareWord) return words_[0] >> which * Bits(kType) & (1 << Bits(kType)) - 1;
    return words_[which];
  }

  static constexpr bool kShareWord =
      SCALE_N == 1 && LAYOUT != k_last && kType != absent && Bits(kType) <= 16;
  static constexpr int kRegisters = kType == absent ? 0 : kShareWord || SCALE_N % 2 == 0 ? 1 : 2;

 private:
  unsigned words_[2];
};

// Scales are read one span of K ahead. A span is a chunk, or as much of one as has room for its
// scales and zero points in the registers. There is less room beside the sums of 128 rows, and less
// again if each index must be kept within K, or if zero points are whole words.
constexpr int kScaleLength = SCALE_K == 0 || SCALE_K > kChunk ? kChunk : SCALE_K;
constexpr int kRoom = (ROWS == 64 ? 16 : 8) / (kK % kChunk != 0 || ZERO_TYPE == s32 ? 2 : 1);
constexpr int kLongestSpan =
    kRoom / (OfTwoColumns<SCALE_TYPE>::kRegisters + OfTwoColumns<ZERO_TYPE>::kRegisters) *
    kScaleLength;
constexpr int kSpan = kLongestSpan >= kChunk ? kChunk : kLongestSpan >= 64 ? 64 : 32;
static_assert(kSpan % kScaleLength == 0, "a span has whole groups");

// The scales and zero points of a thread's two columns in the span from this block's `offset` on.
class Scales {
 public:
  __device__ Scales(const Work& work, int offset) {
    const Matrix& matrix = work.matrix;
    const long long stride = LAYOUT == k_last ? 1 : matrix.ScalesAlongN();
    const auto index = [&](int i, int which) {
      // TMA needs an even N where two columns may share a word, so such a word stays aligned.
      const int column =
          min(work.column + OwnColumn(which), matrix.n - 1 - (LAYOUT != k_last && !which));
      const int k = work.first_k + offset;
      if (kK % kChunk != 0) return matrix.ScaleIndex(k + i * kScaleLength, column);
      return matrix.ScaleIndex(k, column) + i * stride;
    };
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scales_[i].Read(matrix.weight.scale, index(i, 0), index(i, 1));
      zeros_[i].Read(matrix.weight.zero, index(i, 0), index(i, 1));
    }
  }

  __device__ unsigned Decode(unsigned couple, int k, int which) const {
    const int i = k % kSpan / kScaleLength;
    const Decoder<X_TYPE> decoder(scales_[i][which], zeros_[i][which]);
    return SCALE_K == 0 ? decoder.Unscaled(couple) : decoder.Scaled(couple);
  }

 private:
  static constexpr int kCount = kSpan / kScaleLength;
  OfTwoColumns<SCALE_TYPE> scales_[kCount];
  OfTwoColumns<ZERO_TYPE> zeros_[kCount];
};

// Decodes a batch, and starts multiplying it.
__device__ void StartBatch(Stage stage, const Scales& scales, int batch, Sums& sums) {
  const int first_k = batch * kBatchSize * 16;
  unsigned weights[kBatchSize][4];
#pragma unroll
  for (int i = 0; i < 2 * kBatchSize; ++i) {
    const int k = first_k + i * 8;
    const uint2 couples = stage.Couples(k);
    weights[i / 2][i % 2 * 2] = scales.Decode(couples.x, k, 0);
    weights[i / 2][i % 2 * 2 + 1] = scales.Decode(couples.y, k, 1);
  }
  BeginMultiplies();
#pragma unroll
  for (int i = 0; i < kBatchSize; ++i) {
    const int k = first_k + i * 16;
    const Descriptor x = Describe(stage.X(0), kXBoxBytes, k / 64 * kXBoxBytes + k % 64 * 2);
#if ROWS == 64
    HOPPER_MULTIPLY_REGISTERS_64(HOPPER_QUOTE(X_TYPE), sums, weights[i], x,
                                 stage.count > 0 || k > 0);
#else
    HOPPER_MULTIPLY_REGISTERS_128(HOPPER_QUOTE(X_TYPE), sums, weights[i], x,
                                  stage.count > 0 || k > 0);
#endif
  }
  EndMultiplies();
}

__device__ void StoreSums(const Arguments& arguments, const Work& work, const Sums& sums) {
  const Matrix& matrix = work.matrix;
  const int column = work.column + FirstColumn(), n = matrix.n;
  if (column >= n) return;
  const Epilogue left(matrix, work.group, column), right(matrix, work.group, column + 1);
  const int first_row = Lane() % 4 * 2;
  const long long first = ((long long)blockIdx.y * arguments.m + work.row + first_row) * n + column;
  char* const out = matrix.weight.out + first * (Bits(OUT_TYPE) / 8);
#pragma unroll
  for (int i = 0; i < ROWS / 4; ++i) {
    const long long row = i / 2 * 8 + i % 2, index = row * n;
    const float* own = sums + i / 2 * 4 + i % 2;
    const float2 values = {Activate(left(IsReversed() ? own[2] : own[0])),
                           Activate(right(IsReversed() ? own[0] : own[2]))};
    if (first_row + int(row) >= work.rows) continue;
    if constexpr (kWidthUnit == 1) {
      StoreElement<OUT_TYPE>(out, index, values.x);
      if (column + 1 < n) StoreElement<OUT_TYPE>(out, index + 1, values.y);
    } else if constexpr (OUT_TYPE == f32) {
      reinterpret_cast<float2*>(out)[index / 2] = values;
    } else {
      reinterpret_cast<unsigned*>(out)[index / 2] = Pack<OUT_TYPE>(values.x, values.y);
    }
  }
}

struct TensorMaps {
  TensorMap x, codes[kMostWeights];
};

extern "C" __global__ __launch_bounds__(kWideThreads, 1) void ltgemm_many_rows(
    const __grid_constant__ TensorMaps maps, const __grid_constant__ Arguments arguments) {
  using Columns = ColumnTiles<kWideColumns>;
  Tile tile;
  if (!FindTile(arguments, blockIdx.x / Columns::kCount, tile)) return;
  const Place place = Columns::Find(blockIdx.x % Columns::kCount);
  if (tile.IsZero(arguments)) return StoreZeros(arguments, tile, place.column, kWideColumns);
  const int first_chunk = kChunks * blockIdx.y / gridDim.y;
  const int chunks = kChunks * (blockIdx.y + 1) / gridDim.y - first_chunk;
  const Work work{
      tile, {arguments, place.which, tile.group}, place.column, first_chunk * kChunk, chunks};
  const TensorMap &x = maps.x, &codes = maps.codes[place.which];

  extern __shared__ __align__(1024) char shared[];
  if (threadIdx.x < kStages) {
    const Stage stage{shared, threadIdx.x};
    stage.Filled().Initialize(1);
    stage.Released().Initialize(kWideThreads / 32);
  }
  __syncthreads();
  // The shuffle tells the compiler that a warp's threads agree on this.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  for (unsigned i = 0; i < kStages - 1; ++i) LoadStage(x, codes, work, warp, {shared, i});

  Scales next(work, 0), scales = next;
  Sums sums;
  for (Stage stage{shared, 0}; stage.count < work.chunks; ++stage.count) {
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      if (const int k = batch * kBatchSize * 16; k % kSpan == 0) {
        const int ahead = stage.count * kChunk + k + kSpan;
        scales = next;
        next = Scales(work, min(ahead, work.chunks * kChunk - kSpan));
      }
      if (batch == 0) stage.Filled().Wait(stage.Phase());
      StartBatch(stage, scales, batch, sums);
      WaitForMultiplies<1>();
      if (batch == 0 && stage.count > 0 && Lane() == 0)
        Stage{shared, stage.count - 1}.Released().Arrive();
      if (batch == kBatches - 1)
        LoadStage(x, codes, work, warp, {shared, stage.count + kStages - 1});
    }
  }
  WaitForMultiplies<0>();
  Settle(sums);
  StoreSums(arguments, work, sums);
}
