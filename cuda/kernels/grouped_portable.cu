// The grouped matrix product for any GPU since Ampere. It has the formulas, the buffers and the
// epilogue of `grouped.cu`, whose macros it takes too, apart from those of clusters and heads.
//
// A block computes one tile. All its warps copy the operands into a ring of stages with cp.async,
// and multiply them with mma.sync. A warp has up to 64 x 64 sums, and reads the fragments of the
// next multiplies while it issues the current ones.
//
//   TILE_ROWS, TILE_COLUMNS, DEPTH, STAGES   The fields of `Tiling`.
//   COLUMN_BLOCKS                            The block scales of `b` are 1 x 128, as for `a`.
//   RESIDUAL_TYPE                            That of a matrix to add after the bias, or `absent`.

#include "kernels/ampere.cuh"
#include "kernels/grouped.h"
#include "kernels/grouped_epilogue.cuh"
#include "kernels/grouped_portable.h"
#include "kernels/row_tiles.cuh"

using namespace ampere;
using namespace ltgemm::grouped;

constexpr Tiling kTiling{TILE_ROWS, TILE_COLUMNS, DEPTH, STAGES, PROMOTE};
constexpr int kBlockThreads = kTiling.threads, kBytesPerStage = kTiling.stage_bytes;
constexpr int kWarpRows = kTiling.warp_rows, kWarpColumns = kTiling.warp_columns;
constexpr int kElementBytes = EIGHT_BIT ? 1 : 2, kStageK = DEPTH / kElementBytes;
constexpr int kSteps = DEPTH / kMultiplyBytes;
constexpr bool kAHasKFirst = RAGGED_K && !EIGHT_BIT, kInSlabs = RAGGED_K && EIGHT_BIT;

// With a gate, the left half of each warp's sums is the gate's, and the result is half as wide.
constexpr int kMatrices = GATED ? 2 : 1;
constexpr int kOutColumns = TILE_COLUMNS / kMatrices, kWarpOutColumns = kWarpColumns / kMatrices;

static_assert(!(EIGHT_BIT && B_HAS_K_FIRST), "ldmatrix cannot transpose 8-bit operands");
static_assert(!PROMOTE || kStageK == kScaleBlock, "a stage is promoted, with one block of scales");
static_assert(!kInSlabs || kStageK == kSlabRows, "a stage has one slab");

// A warp's rows come in strips of 16, in each of which a thread's sums lie as `Layer` expects.
constexpr int kStrips = kWarpRows / 16, kSumsPerStrip = kWarpColumns / 2;
using Sums = float[kStrips][kSumsPerStrip];
#if INTEGERS
using Totals = int[kStrips][kSumsPerStrip];
#else
using Totals = Sums;
#endif

// One tile of the result, and the part of K that it sums over.
struct Tile {
  int group, row, rows, column;  // `rows` counts only its group's, and may exceed the tile's.
  int k_begin, k;                // If `k` is 0, the tile is all zeros.

  // Where this warp's part starts. Each quarter of a multiprocessor runs every fourth warp, so
  // where the lower warps have no rows, all quarters have less to do.
  __device__ static int WarpRow() { return threadIdx.x / 32 / kWarpsAcross * kWarpRows; }
  __device__ static int WarpColumn() { return threadIdx.x / 32 % kWarpsAcross * kWarpOutColumns; }

  static constexpr int kWarpsAcross = TILE_COLUMNS / kWarpColumns;
};

// The host does not know the groups, so some blocks find no tile.
__device__ bool FindTile(const Arguments& arguments, Tile& tile) {
  const int per_band = kBandTiles * ((arguments.n - 1) / kOutColumns + 1);
  const int index = blockIdx.x / per_band * kBandTiles + blockIdx.x % kBandTiles;
  const int column = blockIdx.x % per_band / kBandTiles * kOutColumns;
  const int groups = arguments.groups, m = arguments.m;
  if constexpr (RAGGED_K) {
    const int height = (m - 1) / TILE_ROWS + 1, group = index / height;
    if (group >= groups) return false;
    const int row = index % height * TILE_ROWS, begin = __ldg(arguments.bounds + group);
    tile = {group, row, m - row, column, begin, __ldg(arguments.bounds + group + 1) - begin};
  } else {
    ltgemm::RowTile found;
    if (!ltgemm::FindRowTile<TILE_ROWS>(arguments.bounds, groups, m, index, found)) return false;
    const bool is_in_a_group = 0 <= found.group && found.group < groups;
    tile = {found.group, found.row, found.rows, column, 0, is_in_a_group ? arguments.k : 0};
  }
  return true;
}

// ---- The operands.

// An operand's part of every stage: `kLength` rows or columns of the tile, from byte `kOffset` on.
template <Side kSide, int kLength, bool kHasKFirst, int kOffset>
class Operand {
 public:
  // The operand has `length` rows or columns in all, of which the tile needs `count` from `first`.
  __device__ Operand(const char* data, const Arguments& arguments, const Tile& tile, int length,
                     int first, int count)
      : copier_(MakeCopier(data, arguments.k, tile, length, first, count)),
        reader_(kSide == kLeft ? Tile::WarpRow() : Tile::WarpColumn()),
        length_(length) {}

  __device__ void StartCopy(Address stage, int part) {
    copier_.Start(stage + kOffset, part, kSteps);
    if (part < kSteps - 1) return;
    if constexpr (kHasKFirst) {
      copier_.MoveDown();
    } else {
      copier_.MoveRight(kInSlabs ? (long long)length_ * kSlabRows : DEPTH);
    }
  }

  __device__ void Read(Address stage, int index, int step, Fragment& to) const {
    reader_.Read(stage + kOffset, index, step, to);
  }

 private:
  using Shape = Box<kHasKFirst ? kStageK : kLength, kHasKFirst ? kLength * kElementBytes : DEPTH>;
  using Copier = BoxCopier<Shape, kBlockThreads>;

  __device__ static Copier MakeCopier(const char* data, long long k, const Tile& tile,
                                      long long length, long long first, int count) {
    if constexpr (kSide == kRight && !RAGGED_K) data += tile.group * length * k * kElementBytes;
    data += tile.k_begin * length * kElementBytes;
    if constexpr (kHasKFirst) {
      return {data + first * kElementBytes, length * kElementBytes, tile.k,
              BytesLeft(count, kElementBytes)};
    }
    const long long stride = kInSlabs ? kSlabRows : k * kElementBytes;
    return {data + first * stride, stride, count, BytesLeft(tile.k, kElementBytes)};
  }

  Copier copier_;
  const FragmentReader<Shape, kSide, kHasKFirst> reader_;
  const int length_;
};

// A warp's operands for one step through K.
struct Fragments {
  Fragment a[kStrips], b[kWarpColumns / 16];

  __device__ void MultiplyInto(Totals& totals) const {
    if constexpr (kIsWidened<A_TYPE>) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Fragments wide;
#pragma unroll
        for (int i = 0; i < kStrips; ++i) WidenHalf<A_TYPE>(a[i], half, wide.a[i]);
#pragma unroll
        for (int i = 0; i < kWarpColumns / 16; ++i) WidenHalf<B_TYPE>(b[i], half, wide.b[i]);
        wide.MultiplyAs<f16, f16>(totals);
      }
    } else {
      MultiplyAs<A_TYPE, B_TYPE>(totals);
    }
  }

 private:
  // It winds through the rows, so that each multiply shares an operand with the one before.
  template <Type kA, Type kB, typename Sum>
  __device__ void MultiplyAs(Sum (&totals)[kStrips][kSumsPerStrip]) const {
#pragma unroll
    for (int i = 0; i < kStrips * kWarpColumns / 8; ++i) {
      const int across = i / kStrips, down = across % 2 ? kStrips - 1 - i % kStrips : i % kStrips;
      MultiplyAndAdd<kA, kB>(a[down], b[across / 2] + across % 2 * 2, totals[down] + 4 * across);
    }
  }
};

// All of a tile's operands.
class Operands {
 public:
  __device__ Operands(const Arguments& arguments, const Tile& tile)
      : a_(arguments.a_data, arguments, tile, arguments.m, tile.row, tile.rows),
        b_(arguments.b_data, arguments, tile, arguments.n, tile.column, arguments.n - tile.column),
        gate_(arguments.b_gate_data, arguments, tile, arguments.n, tile.column,
              arguments.n - tile.column) {}

  // Starts one of `kSteps` parts of the next stage's copies. Past the end of K they give zeros.
  __device__ void StartCopy(Address stage, int part) {
    a_.StartCopy(stage, part);
    b_.StartCopy(stage, part);
    if constexpr (GATED) gate_.StartCopy(stage, part);
    if (part == kSteps - 1) EndCopies();
  }

  __device__ void Read(Address stage, int step, Fragments& to) const {
    constexpr int kOfMatrix = kWarpOutColumns / 16;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) a_.Read(stage, i, step, to.a[i]);
#pragma unroll
    for (int i = 0; i < kOfMatrix; ++i) {
      if constexpr (GATED) gate_.Read(stage, i, step, to.b[i]);
      b_.Read(stage, i, step, to.b[GATED * kOfMatrix + i]);
    }
  }

 private:
  Operand<kLeft, TILE_ROWS, kAHasKFirst, 0> a_;
  Operand<kRight, kOutColumns, B_HAS_K_FIRST, TILE_ROWS * DEPTH> b_;
  Operand<kRight, kOutColumns, B_HAS_K_FIRST, (TILE_ROWS + kOutColumns) * DEPTH> gate_;
};

// ---- The sums.

// Some GPUs keep fewer bits of an FP8 sum than float32 has. So each stage is summed on its own, and
// this adds those sums in float32, after any block scales.
class Promoter {
 public:
  // It is made before the stage is multiplied, so that the scales arrive meanwhile. What lies
  // beyond an edge of the result is never stored, so it may take any scale.
  __device__ Promoter(const Arguments& arguments, const Tile& tile, int stage) {
    if constexpr (BLOCK_SCALES) {
      const long long k_blocks = (arguments.k - 1) / kScaleBlock + 1;
      const long long n = arguments.n, n_blocks = (n - 1) / kScaleBlock + 1;
      const int column = tile.column + Tile::WarpColumn();
      if constexpr (COLUMN_BLOCKS) {
        of_columns_.Load(arguments.b_columns + (tile.group * k_blocks + stage) * n, n, 0, column);
      } else {
        const long long block = tile.group * n_blocks + min(column, int(n) - 1) / kScaleBlock;
        of_block_ = __ldg(arguments.b_blocks + block * k_blocks + stage);
      }
      const float* of_a = arguments.a_blocks + (long long)stage * arguments.m;
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        const int row = tile.row + Tile::WarpRow() + 8 * i + RowOf(0);
        of_a_[i] = __ldg(of_a + min(row, arguments.m - 1));
      }
    }
  }

  __device__ void Move(Totals& totals, Sums& sums) const {
#pragma unroll
    for (int column = 0; column < kSumsPerStrip / 2; ++column) {
      const float of_column = COLUMN_BLOCKS ? of_columns_.Of(column) : 1;
#pragma unroll
      for (int row = 0; row < 2 * kStrips; ++row) {
        const int strip = row / 2, own = FirstSumOf(column) + row % 2 * 2;
        float total = totals[strip][own] * of_column;
        if constexpr (BLOCK_SCALES) total *= of_a_[row] * of_block_;
        sums[strip][own] += total;
        totals[strip][own] = 0;
      }
    }
  }

 private:
  ColumnValues<kSumsPerStrip> of_columns_;
  float of_a_[2 * kStrips], of_block_ = 1;
};

// Passes all of K through the ring. A warp that has none of the group's rows only copies.
template <bool kHasRows>
__device__ void Sum(const Arguments& arguments, const Tile& tile, Sums& sums) {
  Operands operands(arguments, tile);
#pragma unroll
  for (int i = 0; i < (STAGES - 1) * kSteps; ++i) {
    operands.StartCopy(Shared(i / kSteps * kBytesPerStage), i % kSteps);
  }
  Address reading = Shared(0), filling = Shared((STAGES - 1) * kBytesPerStage);
  operands.StartCopy(filling, 0);
  WaitForCopies<STAGES - 2, kBlockThreads>();
  Fragments fragments[2];
  if constexpr (kHasRows) operands.Read(reading, 0, fragments[0]);

  Totals totals = {};
#pragma unroll 1
  for (int stage = 0, stages = (tile.k - 1) / kStageK + 1; stage < stages; ++stage) {
    const Promoter promoter(arguments, tile, stage);
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int next = (step + 1) % kSteps;
      if (next == 0) {
        // Every warp has the stage's last fragments in registers, so it can be filled again.
        WaitForCopies<STAGES - 2, kBlockThreads>();
        filling = reading;
        reading = Shared((stage + 1u) % STAGES * kBytesPerStage);
      }
      if constexpr (kHasRows) operands.Read(reading, next, fragments[next % 2]);
      operands.StartCopy(filling, next);
      if constexpr (kHasRows) fragments[step % 2].MultiplyInto(totals);
    }
    if constexpr (PROMOTE && kHasRows) promoter.Move(totals, sums);
  }
  // The results pass through the same memory, which no late copy must overwrite.
  EndCopies();
  WaitForCopies<0, kBlockThreads>();
#pragma unroll
  for (int i = 0; !PROMOTE && i < kStrips * kSumsPerStrip; ++i) {
    sums[i / kSumsPerStrip][i % kSumsPerStrip] = totals[i / kSumsPerStrip][i % kSumsPerStrip];
  }
}

// ---- The results.

// Stores one strip of a warp. It goes through shared memory, so that a thread stores 16 bytes at
// once.
class StripWriter {
 public:
  __device__ StripWriter(const Arguments& arguments, const Tile& tile, int row)
      : arguments_(arguments),
        row_((RAGGED_K ? (long long)tile.group * arguments.m : 0) + tile.row + row),
        rows_(tile.rows - row),
        column_(tile.column + Tile::WarpColumn()) {}

  __device__ void AddResidual(float (&sums)[kSumsPerStrip]) const {
#pragma unroll
    for (int i = 0; i < kSumsPerStrip; ++i) {
      // What lies beyond an edge is never stored, so it may take any value.
      const long long row = row_ + min(RowOf(i), rows_ - 1);
      const long long index = row * arguments_.n + min(column_ + ColumnOf(i), arguments_.n - 1);
      sums[i] += ToFloat<RESIDUAL_TYPE>(LoadElement<RESIDUAL_TYPE>(arguments_.residual, index));
    }
  }

  template <typename Value>
  __device__ void WritePreactivation(Value value) const {
    Store(value, arguments_.preactivation.data);
  }

  template <typename Value>
  __device__ void Begin(Value value, int /*columns*/) const {
    Store(value, arguments_.out.data);
  }

 private:
  // Eight spare elements in each row avoid bank conflicts.
  static constexpr int kPieces = kWarpOutColumns * kOutBytes / 16;
  static constexpr int kStride = (kWarpOutColumns + 8) * kOutBytes;
  static_assert(kBlockThreads / 32 * 16 * kStride <= STAGES * kBytesPerStage);

  template <typename Value>
  __device__ void Store(Value value, char* result) const {
    const Address strip = Shared(threadIdx.x / 32 * 16 * kStride);
#pragma unroll
    for (int i = 0; i < kWarpOutColumns / 2; i += 2) {
      const Address to = strip + RowOf(i) * kStride + ColumnOf(i) * kOutBytes;
      if constexpr (OUT_TYPE == f32) {
        *Pointer<float2>(to) = {value(i), value(i + 1)};
      } else {
        *Pointer<unsigned>(to) = Pack<OUT_TYPE>(value(i), value(i + 1));
      }
    }
    __syncwarp();
    const int byte = Lane() % kPieces * 16, column = column_ + byte / kOutBytes;
#pragma unroll
    for (int i = 0; i < 16; i += 32 / kPieces) {
      const int row = i + Lane() / kPieces;
      if (row >= rows_ || column >= arguments_.n) continue;
      char* to = result + ((row_ + row) * arguments_.n + column) * kOutBytes;
      *reinterpret_cast<uint4*>(to) = *Pointer<uint4>(strip + row * kStride + byte);
    }
    __syncwarp();
  }

  const Arguments& arguments_;
  const long long row_;
  const int rows_, column_;
};

__device__ void StoreZeros(const Arguments& arguments, const Tile& tile) {
  const auto zero = [](int) { return 0.0f; };
#pragma unroll 1
  for (int strip = 0; strip < kStrips; ++strip) {
    const StripWriter writer(arguments, tile, Tile::WarpRow() + 16 * strip);
    if constexpr (PREACTIVATION) writer.WritePreactivation(zero);
    writer.Begin(zero, 0);
  }
}

extern "C" __global__ __launch_bounds__(kBlockThreads, 1) void ltgemm_grouped_portable(
    const __grid_constant__ Arguments arguments) {
  Tile tile;
  if (!FindTile(arguments, tile)) return;
  if (tile.k == 0) return StoreZeros(arguments, tile);
  Sums sums = {};
  if (TILE_ROWS > kWarpRows && Tile::WarpRow() >= tile.rows) {
    return Sum<false>(arguments, tile, sums);
  }
  Sum<true>(arguments, tile, sums);
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const int row = Tile::WarpRow() + 16 * strip;
    Layer<kSumsPerStrip> layer(arguments, tile.group, tile.row + row,
                               tile.column + Tile::WarpColumn());
    const StripWriter writer(arguments, tile, row);
    layer.Prepare();
    layer.ScaleAndAddBias(sums[strip]);
    if constexpr (RESIDUAL_TYPE != absent) writer.AddResidual(sums[strip]);
    layer.Activate(sums[strip], writer);
  }
}
