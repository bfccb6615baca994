// The weight-only product for few rows, as in decoding, where reading the weight takes all the
// time. It needs sm_80. `weight_only.cuh` has the plain formula and most of the macros. This kernel
// can also do what surrounds the product:
//
//   normed = x * rsqrt(mean(x^2) + epsilon) * (gain + gain_offset)
//   z      = normed @ weight + bias
//   out    = ACTIVATION(z + residual)
//   out    = z[0] * ACTIVATION(z[1]) * row_factor        with a gate
//
// A tile is 8 or 16 rows of a strip of 32 columns, and with a gate of that strip in both weights.
// Its warps take chunks of K in turn, load their codes straight into registers, and multiply them
// with mma. With 16 rows of a 4-bit weight, their instructions bound the time as the memory does.
//
//   WARPS, BLOCKS              A tile has BLOCKS blocks of WARPS warps. Several blocks are a
//                              cluster, which needs sm_90.
//   RESIDENT_WARPS             How many share a multiprocessor and its registers.
//   NORM, GATED, GROUPED       0 or 1. The last says whether there are bounds.
//   GAIN_TYPE, RESIDUAL_TYPE   Each may be `absent`.

#include "kernels/few_rows_sums.cuh"

using namespace ltgemm::weight_only;

// ---- Multiplying.

// A scale that holds for whole steps is applied to their sums, in float32. A finer one is applied
// to the codes.
constexpr bool kScalesSums = SCALE_K >= 32;
constexpr int kStepsPerScale = SCALE_K == 0 || SCALE_K >= kChunk ? kSteps : (SCALE_K + 31) / 32;

struct Strip {
  Matrix matrix;
  int column;
};

// A thread's share of a strip in a chunk.
class Weights {
 public:
  __device__ void Read(const Strip& strip, int k) {
    const Matrix& matrix = strip.matrix;
    const int column = strip.column + Lane() / 4 * 4;
    codes_.Read(matrix, k, column);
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

  // If each element of K has a scale, the strip's columns all share it. The eight threads that have
  // the same elements in a step then hold one of those scales each.
  __device__ float ScaleAt(int step, int element) const {
    return __shfl_sync(~0u, along_k_[step], element * 4 + Lane() % 4);
  }

  Codes codes_;
  Words<4> scales_[kScales], zeros_[kScales];
  float along_k_[kSteps];
};

// Sums this warp's chunks of K.
__device__ void MultiplyChunks(const Arguments& arguments, Tile tile, const Strip (&strips)[2],
                               Sums (&sums)[kStrips], Squares& squares) {
  const long long gain_row = GAIN_TYPE == absent ? 0 : IndexOr(arguments.gain_index, 0);
  const char* const gain = arguments.gain + gain_row * kK * (Bits(GAIN_TYPE) / 8);
  // How many strips the registers hold beside `x`.
  constexpr int kAtOnce = kCodeBits * ROWS > 32 ? 1 : kStrips;
  const auto multiply = [&](int lap) {
    const int k = (lap * kWarpsOfTile + WarpOfTile()) * kChunk;
    Weights weights[kStrips];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) weights[i].Read(strips[i], k);
    Input x(arguments, tile, k);
    if constexpr (NORM) x.AddTo(squares);
    if constexpr (GAIN_TYPE != absent) x.ApplyGain(gain, arguments.gain_offset, k);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      if (i >= kAtOnce) weights[i].Read(strips[i], k);
      weights[i].Multiply(x, sums[i]);
    }
  };

  // Unrolling lets the loads of several chunks be in flight, as far as the registers allow.
  constexpr bool kHasManyScales = SCALE_K == 1 || (kStepsPerScale < kSteps && ROWS == 16 &&
                                                   (ZERO_TYPE != absent || Bits(SCALE_TYPE) > 8));
  constexpr bool kHasRoom = kHasWideLoads && !kHasManyScales && !kIsPlain && !kRescalesX;
  constexpr int kUnroll = kHasRoom ? 32 / ROWS / kStrips : 1, kWholeLaps = kChunks / kWarpsOfTile;
#pragma unroll kUnroll
  for (int lap = 0; lap < kWholeLaps; ++lap) multiply(lap);
  if (WarpOfTile() < kChunks % kWarpsOfTile) multiply(kWholeLaps);
}

// ---- A tile.

__device__ void StoreRow(const Arguments& arguments, Tile tile, const Strip& first,
                         const Epilogue (&epilogues)[2], const Totals& totals, int row) {
  const long long index = (long long)(tile.row + row) * first.matrix.n + first.column + Lane();
  const unsigned residual = LoadElement<RESIDUAL_TYPE>(arguments.residual, index);
  const float of_norm = NORM ? rsqrtf(totals.OfSquares(row) / kK + arguments.epsilon) : 1;
  const auto z = [&](int strip) { return epilogues[strip](totals.Of(row, strip) * of_norm); };
  float value = GATED ? z(0) * Activate(z(1)) : Activate(z(0) + ToFloat<RESIDUAL_TYPE>(residual));
  if (GATED && arguments.row_factor) value *= __ldg(arguments.row_factor + tile.row + row);
  StoreElement<OUT_TYPE>(first.matrix.weight.out, index, value);
}

__device__ void ComputeTile(const Arguments& arguments, Tile tile, Place place) {
  const Totals totals(tile.rows);
  const Strip strips[] = {{{arguments, place.which, tile.group}, place.column},
                          {{arguments, GATED ? 1 : place.which, tile.group}, place.column}};
  const auto epilogue = [&](const Strip& strip) {
    return Epilogue(strip.matrix, tile.group, strip.column + Lane());
  };
  const Epilogue epilogues[] = {epilogue(strips[0]), epilogue(strips[1])};
  Sums sums[kStrips] = {};
  Squares squares;
  MultiplyChunks(arguments, tile, strips, sums, squares);
  totals.Gather(sums, squares);
  if (place.column + Lane() >= strips[0].matrix.n) return;
  for (int row = WarpOfTile(); row < tile.rows; row += kWarpsOfTile) {
    StoreRow(arguments, tile, strips[0], epilogues, totals, row);
  }
}

// A block takes one tile of the groups after another.
__device__ void ComputeGroups(const Arguments& arguments, Place place) {
  Tile tile;
  for (int index = blockIdx.y; FindTile(arguments, index, tile); index += gridDim.y) {
    // Otherwise the compiler would find every address before this loop, and spill some of them.
    asm volatile("" : "+r"(place.column));
    if (tile.IsZero(arguments)) {
      StoreZeros(arguments, tile, place.column, kStripColumns);
    } else {
      ComputeTile(arguments, tile, place);
      __syncthreads();  // The next tile overwrites the sums.
    }
  }
}

#if BLOCKS > 1
static_assert(!GROUPED, "a cluster computes only one tile");
#define CLUSTER __cluster_dims__(BLOCKS, 1, 1)
#else
#define CLUSTER
#endif

constexpr int kBlocksPerMultiprocessor = RESIDENT_WARPS / WARPS;

extern "C" __global__ CLUSTER __launch_bounds__(
    32 * WARPS,
    kBlocksPerMultiprocessor) void ltgemm_few_rows(const __grid_constant__ Arguments arguments) {
  const int strip = blockIdx.x / BLOCKS;
  const Place place =
      GATED ? Place{0, strip * kStripColumns} : ColumnTiles<kStripColumns>::Find(strip);
  if constexpr (GROUPED) {
    ComputeGroups(arguments, place);
  } else {
    ComputeTile(arguments, DenseTile(arguments, blockIdx.y), place);
  }
}
