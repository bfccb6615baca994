// The weight-only product for many rows, on any GPU since Ampere. `weight_only.cuh` has the formula
// and the macros, and `many_rows.cuh` the tiles.
//
// All threads copy `x` and the codes into a ring of stages with cp.async. Each of eight warps
// decodes two strips of 16 columns into registers, and multiplies them by all the rows with
// mma.sync.

#include "kernels/ampere.cuh"
#include "kernels/many_rows.cuh"

using namespace ampere;
using namespace ltgemm::weight_only;

// A stage has a box of `x` and one of the codes. Half a chunk leaves room for three stages or more.
constexpr int kStageK = kChunk / 2;
constexpr int kCodesPerRow = LAYOUT == words ? kCodesPerWord : 1;  // Unless K runs along the rows.
constexpr int kColumnBytes = LAYOUT == words ? 4 : 1;
using XBox = Box<ROWS, kStageK * 2>;
using CodeBox = Box<LAYOUT == k_last ? kWideColumns : kStageK / kCodesPerRow,
                    LAYOUT == k_last ? kStageK : kWideColumns * kColumnBytes>;
constexpr int kStageBytes = XBox::kBytes + CodeBox::kBytes;
constexpr int kStages = kPortableSharedBytes / kStageBytes;

// Scales are read one span of K ahead. A span is the part of a stage that has one scale.
constexpr int kSpan = (SCALE_K | kStageK) & -(SCALE_K | kStageK);
using SpanScales = Scales<kSpan, kSpan>;

constexpr int kStrips = 2;
__device__ int FirstColumn(int strip) {
  return (threadIdx.x / 32 * kStrips + strip) * 16 + Lane() / 4 * 2;
}

struct Stage {
  Address address;

  __device__ explicit Stage(unsigned count) : address(Shared(count % kStages * kStageBytes)) {}
  __device__ Address X() const { return address; }
  __device__ Address Codes() const { return address + XBox::kBytes; }

  // What `ReadCouples` needs.
  template <typename T>
  __device__ T Read(int row, int byte, int rows, int bytes) const {
    const int offset = CodeBox::Offset(row + rows % 8, byte);
    return *Pointer<T>(Codes() + CodeBox::Further(offset, rows / 8 * 8, bytes));
  }
};

// Copies stage after stage. Past the end of the block's K, it gives zeros.
class Loader {
 public:
  __device__ Loader(const Arguments& arguments, const Work& work, int length)
      : x_(arguments.x + ((long long)work.row * kK + work.first_k) * 2, kK * 2ll, work.rows,
           BytesLeft(length, 2)),
        codes_(OfCodes(work, length)) {}

  __device__ void Start(Stage stage) {
    x_.Start(stage.X());
    codes_.Start(stage.Codes());
    EndCopies();
    x_.MoveRight();
    LAYOUT == k_last ? codes_.MoveRight() : codes_.MoveDown();
  }

 private:
  using CodeCopier = BoxCopier<CodeBox, kPortableThreads>;

  __device__ static CodeCopier OfCodes(const Work& work, int length) {
    const long long n = work.matrix.n, index = work.matrix.index;
    const char* stack = work.matrix.weight.codes;
    const int columns = n - work.column;
    if constexpr (LAYOUT == k_last) {
      return {stack + (index * n + work.column) * kK + work.first_k, kK, columns, length};
    }
    const long long row = (index * kK + work.first_k) / kCodesPerRow;
    return {stack + (row * n + work.column) * kColumnBytes, n * kColumnBytes, length / kCodesPerRow,
            BytesLeft(columns, kColumnBytes)};
  }

  BoxCopier<XBox, kPortableThreads> x_;
  CodeCopier codes_;
};

// Decodes the 16 elements of the stage from `k` on, and multiplies them by the tile's first
// `kRows`.
template <int kRows>
__device__ void MultiplyStep(Stage stage, const SpanScales (&scales)[kStrips], int k,
                             Sums (&sums)[kStrips]) {
  Fragment weights[kStrips];
#pragma unroll
  for (int i = 0; i < 2 * kStrips; ++i) {
    const int strip = i / 2, half = i % 2;
    const uint2 couples = ReadCouples(stage, FirstColumn(strip), k + 8 * half);
    weights[strip][2 * half] = scales[strip].Decode(couples.x, k, 0);
    weights[strip][2 * half + 1] = scales[strip].Decode(couples.y, k, 1);
  }
  const FragmentReader<XBox, kRight, false> reader(0);
#pragma unroll
  for (int index = 0; index < kRows / 16; ++index) {
    Fragment x;
    reader.Read(stage.X(), index, k / 16, x);
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      const int strip = i / 2, half = i % 2;
      MultiplyAndAdd<X_TYPE, X_TYPE>(weights[strip], x + 2 * half,
                                     sums[strip] + 8 * index + 4 * half);
    }
  }
}

template <int kRows>
__device__ void Sum(const Arguments& arguments, const Work& work, Sums (&sums)[kStrips]) {
  const int length = min(work.chunks * kChunk, kK - work.first_k);
  Loader loader(arguments, work, length);
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) loader.Start(Stage(i));

  const auto scales_at = [&](int strip, int offset) {
    return SpanScales(work, FirstColumn(strip), min(offset, work.chunks * kChunk - kSpan));
  };
  SpanScales next[kStrips] = {scales_at(0, 0), scales_at(1, 0)},
             scales[kStrips] = {next[0], next[1]};
#pragma unroll 1
  for (int count = 0; count * kStageK < length; ++count) {
    WaitForCopies<kStages - 2, kPortableThreads>();
#pragma unroll
    for (int k = 0; k < kStageK; k += 16) {
#pragma unroll
      for (int strip = 0; k % kSpan == 0 && strip < kStrips; ++strip) {
        scales[strip] = next[strip];
        next[strip] = scales_at(strip, count * kStageK + k + kSpan);
      }
      MultiplyStep<kRows>(Stage(count), scales, k, sums);
      // Every warp has finished with the stage before. By now the tensor cores have work.
      if (k == 0) loader.Start(Stage(count + kStages - 1));
    }
  }
  WaitForCopies<0, kPortableThreads>();
}

extern "C" __global__ __launch_bounds__(kPortableThreads, 1) void ltgemm_many_rows_portable(
    const __grid_constant__ Arguments arguments) {
  Tile tile;
  if (!FindTileToSum(arguments, tile)) return;
  const Work work = WorkOf(arguments, tile);
  Sums sums[kStrips] = {};
  // Half of all groups end in a tile that is at most half full.
  if (tile.rows <= ROWS / 2) {
    Sum<ROWS / 2>(arguments, work, sums);
  } else {
    Sum<ROWS>(arguments, work, sums);
  }
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    StoreSums(arguments, work, FirstColumn(strip), sums[strip]);
  }
}
