// The weight-only product for few rows, as in decoding, where reading the weight takes all the
// time. It needs sm_80. `weight_only.cuh` has the plain formula and most of the macros. This kernel
// can also do what surrounds the product:
//
//   normed = x * rsqrt(mean(x^2) + epsilon) * (gain + gain_offset)
//   z      = normed @ weight + bias
//   out    = ACTIVATION(z + residual)
//   out    = z[0] * ACTIVATION(z[1]) * row_factor        with a gate
//
// A tile is 8 or 16 rows of 32 columns. Its warps take chunks of K in turn, load their codes
// straight into registers, and multiply them with mma. At the end, their sums are added in a fixed
// order. With a gate, every other warp takes the second weight.
//
//   WARPS, BLOCKS              A tile has BLOCKS blocks of WARPS warps. Several blocks are a
//                              cluster, which needs sm_90.
//   NORM, GATED, GROUPED       0 or 1. The last says whether there are bounds.
//   GAIN_TYPE, RESIDUAL_TYPE   Each may be `absent`.

#include "kernels/few_rows_input.cuh"

using namespace ltgemm::weight_only;

constexpr int kWeightsOfTile = GATED ? 2 : 1, kWarpsOfWeight = WARPS / kWeightsOfTile * BLOCKS;
static_assert(WARPS % kWeightsOfTile == 0, "each weight has equally many warps");

__device__ int Warp() { return threadIdx.x / 32; }
__device__ int BlockOfTile() { return blockIdx.x % BLOCKS; }

// ---- Multiplying.

// A scale that holds for whole steps is applied to their sums, in float32. A finer one is applied
// to the codes.
constexpr bool kScalesSums = SCALE_K >= 32;
constexpr int kStepsPerScale = SCALE_K == 0 || SCALE_K >= kChunk ? kSteps : (SCALE_K + 31) / 32;

// A thread sums its four columns, in two adjacent rows of every 8.
using Sums = float[kRowSets][4][2];

// A thread's share of the weight in a chunk.
class Weights {
 public:
  __device__ void Read(const Matrix& matrix, int k, int column) {
    codes_.Read(Stored(matrix), k, column);
#pragma unroll
    for (int step = 0; SCALE_K == 1 && step < kSteps; ++step) {
      along_k_[step] = matrix.Scale(k + KOfLane() + KOfStep(step) + Lane() / 4, column);
    }
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      const int first = k + (kScalesSums ? i * SCALE_K : KOfLane() + KOfStep(i));
      scales_[i] = LoadOfColumns<SCALE_TYPE>(matrix, matrix.weight.scale, first, column);
      zeros_[i] = LoadOfColumns<ZERO_TYPE>(matrix, matrix.weight.zero, first, column);
    }
  }

  __device__ void Multiply(const Input& x, Sums& sums) const {
    constexpr bool kSumsApart = kScalesSums || kRescalesX;
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      Sums unscaled_sums = {};
      Sums& to = kSumsApart ? unscaled_sums : sums;
      const auto decoder = [&](int column) {
        return Decoder<X_TYPE>(scales_[i].word[column], zeros_[i].word[column]);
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
            Mma(to[set][column], to[set][column + 1], a, x.Half(set, half));
          }
        }
      }
      if constexpr (kSumsApart) {
#pragma unroll
        for (int j = 0; j < kRowSets * 8; ++j) {
          const int set = j / 8, column = j / 2 % 4, row = j % 2;
          const float scale = kScalesSums ? decoder(column).Scale() : 1;
          sums[set][column][row] += to[set][column][row] * x.Scale(set, row) * scale;
        }
      }
    }
  }

 private:
  static constexpr int kScales = kSteps / kStepsPerScale;

  // If each element of K has a scale, the tile's columns all share it. The eight threads that have
  // the same elements in a step then hold one of those scales each.
  __device__ float ScaleAt(int step, int element) const {
    return __shfl_sync(~0u, along_k_[step], element * 4 + Lane() % 4);
  }

  Codes codes_;
  Words<4> scales_[kScales], zeros_[kScales];
  float along_k_[kSteps];
};

// Sums this warp's chunks of K.
__device__ void MultiplyChunks(const Arguments& arguments, Tile tile, const Matrix& matrix,
                               int first_column, Sums& sums, Squares& squares) {
  // Neighbouring chunks go to different blocks, so that the blocks get equally many.
  const int first_chunk = Warp() / kWeightsOfTile * BLOCKS + BlockOfTile();
  const long long gain_row = GAIN_TYPE == absent ? 0 : IndexOr(arguments.gain_index, 0);
  const char* const gain = arguments.gain + gain_row * kK * (Bits(GAIN_TYPE) / 8);
  const auto multiply = [&](int lap) {
    const int k = (lap * kWarpsOfWeight + first_chunk) * kChunk;
    Weights weights;
    weights.Read(matrix, k, first_column + Lane() / 4 * 4);
    Input x(arguments, tile, k);
    if constexpr (NORM) x.AddTo(squares);
    if constexpr (GAIN_TYPE != absent) x.ApplyGain(gain, arguments.gain_offset, k);
    weights.Multiply(x, sums);
  };

  // Unrolling lets the loads of several chunks be in flight, as far as the registers allow.
  constexpr bool kHasManyScales = SCALE_K == 1 || (kStepsPerScale < kSteps && ROWS == 16 &&
                                                   (ZERO_TYPE != absent || Bits(SCALE_TYPE) > 8));
  constexpr bool kHasRoom = kHasWideLoads && !kHasManyScales && !kIsPlain && !kRescalesX;
#ifdef UNROLL
  constexpr int kUnroll = UNROLL, kWholeLaps = kChunks / kWarpsOfWeight;
#else
  constexpr int kUnroll = kHasRoom ? 32 / ROWS : 1, kWholeLaps = kChunks / kWarpsOfWeight;
#endif
#pragma unroll kUnroll
  for (int lap = 0; lap < kWholeLaps; ++lap) multiply(lap);
  if (first_chunk < kChunks % kWarpsOfWeight) multiply(kWholeLaps);
}

// ---- Adding the warps' sums.

// Each row's sums, and then its sum of squares. Four more columns also avoid bank conflicts.
constexpr int kSquares = kNarrowColumns, kRowLength = kNarrowColumns + 4;
__shared__ __align__(16) float of_warps[WARPS][ROWS][kRowLength];

__device__ void Publish(const Sums& sums, const Squares& squares) {
  auto& rows = of_warps[Warp()];
#pragma unroll
  for (int i = 0; i < kRowSets * 2; ++i) {
    const int set = i / 2, row = i % 2;
    float* to = &rows[set * 8 + Lane() % 4 * 2 + row][Lane() / 4 * 4];
    const auto& own = sums[set];
    *reinterpret_cast<float4*>(to) = {own[0][row], own[1][row], own[2][row], own[3][row]};
  }
#pragma unroll
  for (int set = 0; set < kRowSets; ++set) {
    if (NORM && Squares::IsOnDiagonal()) rows[set * 8 + Lane() / 4][kSquares] = squares.Of(set);
  }
}

__device__ void SyncTile() {
  if constexpr (BLOCKS == 1) {
    __syncthreads();
  } else {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }
}

// The sum over the warps of one of the tile's weights.
__device__ float Total(int which, int row, int column) {
  float sum = 0;
#pragma unroll
  for (int block = 0; block < BLOCKS; ++block) {
    const float* first = &of_warps[which][row][column];
    if constexpr (BLOCKS > 1) asm("mapa.u64 %0, %0, %1;" : "+l"(first) : "r"(block));
#pragma unroll
    for (int warp = 0; warp < WARPS; warp += kWeightsOfTile) sum += first[warp * ROWS * kRowLength];
  }
  return sum;
}

// ---- A tile.

__device__ void ComputeTile(const Arguments& arguments, Tile tile, Place place) {
  const int column = place.column + Lane();
  const Matrix matrix(arguments, place.which, tile.group);
  const Epilogue epilogue(matrix, tile.group, column);
  const Epilogue of_gate =
      GATED ? Epilogue({arguments, 1, tile.group}, tile.group, column) : epilogue;

  Sums sums = {};
  Squares squares;
  const Matrix own = GATED ? Matrix(arguments, Warp() % 2, tile.group) : matrix;
  MultiplyChunks(arguments, tile, own, place.column, sums, squares);
  Publish(sums, squares);
  SyncTile();

  const int first_row = Warp() * BLOCKS + BlockOfTile();
  for (int row = first_row; row < tile.rows && column < matrix.n; row += WARPS * BLOCKS) {
    const long long index = (long long)(tile.row + row) * matrix.n + column;
    const float residual =
        ToFloat<RESIDUAL_TYPE>(LoadElement<RESIDUAL_TYPE>(arguments.residual, index));
    const float of_norm = NORM ? rsqrtf(Total(0, row, kSquares) / kK + arguments.epsilon) : 1;
    float value = epilogue(Total(0, row, Lane()) * of_norm);
    if constexpr (GATED) {
      value *= Activate(of_gate(Total(1, row, Lane()) * of_norm));
      if (arguments.row_factor) value *= __ldg(arguments.row_factor + tile.row + row);
    } else {
      value = Activate(value + residual);
    }
    StoreElement<OUT_TYPE>(matrix.weight.out, index, value);
  }
  // The sums must outlast their readers in other blocks, and the next tile must wait for them.
  if constexpr (BLOCKS > 1 || GROUPED) SyncTile();
}

#if BLOCKS > 1
#define CLUSTER __cluster_dims__(BLOCKS, 1, 1)
#else
#define CLUSTER
#endif

extern "C" __global__ CLUSTER __launch_bounds__(
    32 * WARPS, kWarpsPerMultiprocessor /
                    WARPS) void ltgemm_few_rows(const __grid_constant__ Arguments arguments) {
  const int of_columns = blockIdx.x / BLOCKS;
  Place place =
      GATED ? Place{0, of_columns * kNarrowColumns} : ColumnTiles<kNarrowColumns>::Find(of_columns);
  if constexpr (!GROUPED) return ComputeTile(arguments, DenseTile(arguments, blockIdx.y), place);
  Tile tile;
  for (int index = blockIdx.y; FindTile(arguments, index, tile); index += gridDim.y) {
    // Otherwise the compiler would find every address before this loop, and spill some of them.
    asm volatile("" : "+r"(place.column));
    if (tile.IsZero(arguments)) {
      StoreZeros(arguments, tile, place.column, kNarrowColumns);
    } else {
      ComputeTile(arguments, tile, place);
    }
  }
}
