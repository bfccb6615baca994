// The grouped matrix product for Hopper. `jax_ltgemm/_backends/grouped/call.py` documents the
// buffers.
//
//   Ragged rows:  out[rows of g] = epilogue(a[rows of g] @ b[g])     forward, and input gradient
//   Ragged K:     out[g] = a[rows of g].T @ b[rows of g]             weight gradient
//
// One block stays on each multiprocessor and works through tiles of 128 x 256. One of its threads
// loads the operands with TMA into a ring of stages, 128 bytes of K at a time. Two warpgroups each
// multiply 64 of the rows with wgmma, apply the epilogue in registers, and store with TMA.
//
// These macros select a variant. The flags are 0 or 1.
//
//   A_TYPE, B_TYPE, OUT_TYPE   bf16, f16, e4m3, e5m2 or s8 for the operands; bf16, f16 or f32.
//   EIGHT_BIT, INTEGERS        The operands are FP8 or int8; they are int8.
//   RAGGED_K                   Which of the two products above.
//   B_HAS_K_FIRST              b is [K, N] and not [N, K]. 8-bit types do not allow it.
//   CLUSTER_SIZE               With 2, a pair of blocks shares the loads of one operand.
//   PROMOTE                    Sums each 128 of K on its own, and adds those sums in float32.
//   BLOCK_SCALES               Scales each of those sums first.
//   SCALES, BIAS, ACTIVATION   The epilogue is ACTIVATION(sum * row_scale * column_scale + bias).
//   PREACTIVATION              The activation's argument is stored too.
//   GATED                      The epilogue is ACTIVATION(a @ b_gate) * (a @ b) * out_scale.

#include "kernels/activations.cuh"
#include "kernels/grouped.h"
#include "kernels/grouped_stores.cuh"
#include "kernels/grouped_tiles.cuh"
#include "kernels/hopper.cuh"
#include "kernels/numbers.cuh"

using namespace hopper;
using namespace ltgemm::grouped;
using namespace numbers;

// Floating multiplies end with a sign for each operand. 16-bit ones then have a 1 for each operand
// whose boxes have K along their rows' index, and not within a row.
#if INTEGERS
#define WGMMA_TYPES "k32.s32.s8.s8"
#define WGMMA_OPTIONS ""
#elif EIGHT_BIT
#define WGMMA_TYPES "k32.f32." HOPPER_QUOTE(A_TYPE) "." HOPPER_QUOTE(B_TYPE)
#define WGMMA_OPTIONS ", 1, 1"
#else
#define WGMMA_TYPES "k16.f32." HOPPER_QUOTE(A_TYPE) "." HOPPER_QUOTE(B_TYPE)
#define WGMMA_OPTIONS ", 1, 1, " HOPPER_QUOTE(RAGGED_K) ", " HOPPER_QUOTE(B_HAS_K_FIRST)
#endif

constexpr int kStageK = EIGHT_BIT ? 128 : 64;  // The elements of K in a stage.
constexpr int kMultipliesPerStage = 4;
using Tiles = TileWalk<RAGGED_K, kTileColumns, CLUSTER_SIZE>;

// A position in the ring of stages. The loader and each multiplying warp advance their own.
struct Stage {
  Address memory;      // The start of shared memory.
  unsigned count = 0;  // How many stages came before.

  __device__ int Slot() const { return count % kStages; }
  __device__ Address A(int box) const { return memory + Slot() * kStageBytes + box * kLoadBytes; }
  __device__ Address B(int box) const { return A(2 + box); }
  __device__ Address Scale(int i) const {
    return memory + kScaleOffset + (Slot() * kScalesPerStage + i) * 4;
  }
  __device__ Barrier Filled() const { return {memory + kBarrierOffset + 8 * Slot()}; }
  __device__ Barrier Released() const { return {Filled().address + 8 * kStages}; }

  __device__ void WaitUntilFilled() const { Filled().Wait(count / kStages % 2); }
  // In the first lap this waits for the phase before the first, which counts as over.
  __device__ void WaitUntilReleased() const { Released().Wait((count / kStages + 1) % 2); }
  // Every block of the cluster writes to this stage, so a warp tells them all that it is done.
  __device__ void Release() const {
    __syncwarp();  // All its threads must have seen the stage, and read their scales.
    if (Lane() < CLUSTER_SIZE) Released().ArriveInBlock(Lane());
  }
};

// ---- Loading.

// With a ragged K: a box of the rows from `k` on, without those of the next group. See TensorMap.
__device__ Box RowsOfGroup(const TensorMap& map, const Tile& tile, int column, int k) {
  return {&map, column, min(tile.k_end - k, kLoadRows) - kLoadRows, k};
}

// One of the two boxes of `a`, each for one warpgroup's 64 rows of the tile.
__device__ Box BoxOfA(const Arguments& arguments, const Tile& tile, int k, int box) {
  const int row = tile.row + box * kLoadRows;
  if constexpr (RAGGED_K) return RowsOfGroup(arguments.a, tile, row, k);
  // Rows past the group's end are multiplied, but not stored. If a box has no others, we ask for a
  // matrix that does not exist. TMA then gives zeros, which take less power to multiply.
  return {&arguments.a, k, row, row >= tile.row_end};
}

// One of the four boxes of `b`, each for 64 columns of the tile.
__device__ Box BoxOfB(const Arguments& arguments, const Tile& tile, int k, int box) {
  const int column = tile.column + box * kLoadRows % kTileColumns;
  if constexpr (RAGGED_K) return RowsOfGroup(arguments.b, tile, column, k);
  const TensorMap* map = GATED && box < 2 ? &arguments.b_gate : &arguments.b;
  return B_HAS_K_FIRST ? Box{map, column, k, tile.group} : Box{map, k, column, tile.group};
}

// Of the boxes that a cluster shares, each of its blocks loads every other one, for both.
__device__ void LoadBox(Address to, Box box, Barrier filled, bool is_shared, int index) {
  if (CLUSTER_SIZE == 1 || !is_shared) {
    Load(to, box, filled);
  } else if (index % 2 == Tiles::Rank()) {
    LoadToBothBlocks(to, box, filled);
  }
}

__device__ void LoadTiles(const Arguments& arguments, Stage stage) {
  Tiles tiles(arguments);
  for (Tile tile; tiles.Next(tile);) {
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK, ++stage.count) {
      stage.WaitUntilReleased();
      const Barrier filled = stage.Filled();
      filled.ArriveAndExpect(kStageBytes);
#pragma unroll
      for (int box = 0; box < 2; ++box) {
        LoadBox(stage.A(box), BoxOfA(arguments, tile, k, box), filled, !tile.shares_b, box);
      }
#pragma unroll
      for (int box = 0; box < 4; ++box) {
        LoadBox(stage.B(box), BoxOfB(arguments, tile, k, box), filled, tile.shares_b, box);
      }
    }
  }
}

// A whole warp runs this beside the thread above. What lies beyond an edge of the result is never
// stored, so it may take any scale.
__device__ void LoadBlockScales(const Arguments& arguments, Stage stage) {
  const int k_blocks = (arguments.k - 1) / kScaleBlock + 1;
  const int n_blocks = (arguments.n - 1) / kScaleBlock + 1;
  Tiles tiles(arguments);
  for (Tile tile; tiles.Next(tile);) {
    const int n_block = min(tile.column / kScaleBlock + Lane() % 2, n_blocks - 1);
    const float* of_a = arguments.a_blocks;
    const float* of_b =
        arguments.b_blocks + ((long long)tile.group * n_blocks + n_block) * k_blocks;
    for (int k = tile.k_begin; k < tile.k_end; k += kStageK, ++stage.count) {
      stage.WaitUntilReleased();
#pragma unroll
      for (int i = 0; i < kTileRows; i += 32) {
        CopyWord(stage.Scale(i + Lane()), of_a + min(tile.row + i + Lane(), arguments.m - 1));
      }
      if (Lane() < 2) CopyWord(stage.Scale(kTileRows + Lane()), of_b);
      stage.Filled().ArriveAfterCopies();
      of_a += arguments.m, ++of_b;
    }
  }
}

// ---- Multiplying.

// An operand of the stage's i-th multiply. K runs either down its boxes or along their rows.
__device__ Descriptor Operand(Address boxes, bool has_k_first, int i) {
  const int bytes_per_multiply = (has_k_first ? kLoadBytes : kBoxRowBytes) / kMultipliesPerStage;
  return Describe(boxes, kLoadBytes, i * bytes_per_multiply);
}

// Sums over the tile's K in the tensor cores, while keeping one stage's multiplies in flight.
__device__ void Multiply(const Tile& tile, int warpgroup, Stage& stage, Writer& writer,
                         Sums& sums) {
#if INTEGERS
#define SUM_CONSTRAINT "+r"
  int totals[kSums] = {};
#else
#define SUM_CONSTRAINT "+f"
  Sums& totals = sums;
#endif
  Stage previous = stage;
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, ++stage.count) {
    stage.WaitUntilFilled();
    BeginMultiplies();
#pragma unroll
    for (int i = 0; i < kMultipliesPerStage; ++i) {
      HOPPER_MULTIPLY_256(WGMMA_TYPES, WGMMA_OPTIONS, SUM_CONSTRAINT, totals,
                          Operand(stage.A(warpgroup), RAGGED_K, i),
                          Operand(stage.B(0), B_HAS_K_FIRST, i), k > tile.k_begin || i > 0);
    }
    EndMultiplies();
    WaitForMultiplies<1>();
    if (k > tile.k_begin) previous.Release();
    writer.Continue();
    previous = stage;
  }
  WaitForMultiplies<0>();
  Settle(totals);
  previous.Release();
#pragma unroll
  for (int i = 0; i < kSums; ++i) sums[i] = totals[i];
}

// The same for FP8 with more precision. The tensor cores keep only about 14 bits of an FP8 sum, so
// each stage is summed on its own and added in float32. The registers have room for half of a
// stage's sums. While one warpgroup adds those, the other keeps the tensor cores busy.
__device__ void MultiplyAndPromote(const Tile& tile, int warp, Stage& stage, Writer& writer,
                                   Sums& sums) {
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, ++stage.count) {
    stage.WaitUntilFilled();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float part[kSums / 2], factors[2] = {1, 1};
      BeginMultiplies();
#pragma unroll
      for (int i = 0; i < kMultipliesPerStage; ++i) {
        HOPPER_MULTIPLY_128(WGMMA_TYPES, WGMMA_OPTIONS, part,
                            Operand(stage.A(warp / 4), RAGGED_K, i),
                            Operand(stage.B(2 * half), B_HAS_K_FIRST, i), i > 0);
      }
      EndMultiplies();
      if (half == 0) writer.Continue();
      if constexpr (BLOCK_SCALES) {
        const float of_b = ReadWord(stage.Scale(kTileRows + half));
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          factors[i] = ReadWord(stage.Scale(warp * kStoreRows + RowOf(2 * i))) * of_b;
        }
      }
      WaitForMultiplies<0>();
      Settle(part);
      if (half == 1) stage.Release();
#pragma unroll
      for (int i = 0; i < kSums / 2; ++i) {
        sums[half * kSums / 2 + i] += part[i] * factors[i / 2 % 2];
      }
    }
  }
}

// A warpgroup whose rows all lie beyond the group's end can just pass the stages on. That pays only
// with PROMOTE. Otherwise it is up to 14% faster to multiply those rows for nothing: all tiles then
// take equally long, so the blocks stay in step and find each other's operands in L2.
__device__ void SkipStages(const Tile& tile, Stage& stage) {
  for (int k = tile.k_begin; k < tile.k_end; k += kStageK, ++stage.count) {
    stage.WaitUntilFilled();
    stage.Release();
  }
}

// ---- The epilogue.

// Rounds both values to OUT_TYPE, as if they had been stored and loaded again.
__device__ void Round(float& low, float& high) {
  if constexpr (OUT_TYPE != f32) {
    const float2 rounded = Unpack<OUT_TYPE>(Pack<OUT_TYPE>(low, high));
    low = rounded.x, high = rounded.y;
  }
}

// A value for each of a tile's columns, spread over a warp's registers.
class ColumnValues {
 public:
  // `values` has a row of `n` for each group. Columns past the edge are never stored, so they may
  // take any value.
  __device__ void Load(const float* values, int n, const Tile& tile) {
    const float* row = values + (long long)tile.group * n;
#pragma unroll
    for (int i = 0; i < kTileColumns / 32; ++i) {
      own_[i] = __ldg(row + min(tile.column + 32 * i + Lane(), n - 1));
    }
  }

  // The value for the column of one of this thread's sums. The whole warp must ask together.
  __device__ float Of(int sum) const {
    return __shfl_sync(~0u, own_[sum / 16], ColumnOf(sum % 16));
  }

 private:
  float own_[kTileColumns / 32];
};

// What the epilogue reads from global memory. It is made before the tile is multiplied, so that
// those reads have arrived by the time they are needed.
class Epilogue {
 public:
  __device__ Epilogue(const Arguments& arguments, const Tile& tile, int warp_row) {
    if constexpr (SCALES || GATED) {
      const float* factors = GATED ? arguments.out_scale : arguments.row_scale;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        row_factors_[i] = __ldg(factors + min(warp_row + RowOf(2 * i), arguments.m - 1));
      }
    }
    if constexpr (SCALES) column_scales_.Load(arguments.column_scale, arguments.n, tile);
    if constexpr (BIAS) bias_.Load(arguments.bias, arguments.n, tile);
  }

  // Turns the sums into the activation's argument.
  __device__ void ScaleAndAddBias(Sums& sums) const {
#pragma unroll
    for (int column = 0; column < kSums / 2; ++column) {
      const int i = column / 2 * 4 + column % 2;
      float &upper = sums[i], &lower = sums[i + 2];
      if constexpr (SCALES) {
        const float scale = column_scales_.Of(i);
        upper = upper * row_factors_[0] * scale;
        lower = lower * row_factors_[1] * scale;
      }
      if constexpr (BIAS) {
        const float bias = bias_.Of(i);
        upper += bias, lower += bias;
      }
    }
  }

  __device__ void Activate(Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kTileColumns / 2; ++i) {
      if constexpr (GATED) {
        // Under `grad` both projections are stored, and the result must be the same here.
        float &gate = sums[i], &up = sums[i + kSums / 2];
        Round(gate, up);
        sums[i] = activations::ACTIVATION(gate).value * up * row_factors_[i / 2 % 2];
      } else {
        sums[i] = activations::ACTIVATION(sums[i]).value;
      }
    }
  }

 private:
  ColumnValues column_scales_, bias_;
  float row_factors_[2];
};

__device__ void MultiplyTiles(const Arguments& arguments, int warp, Stage stage) {
  const int warpgroup = warp / 4;
  Writer writer(arguments, stage.memory, warp);
  Tiles tiles(arguments);
  for (Tile tile; tiles.Next(tile);) {
    const int warp_row = tile.row + warp * kStoreRows;
    if (PROMOTE && tile.row + warpgroup * kLoadRows >= tile.row_end) {
      SkipStages(tile, stage);
      continue;
    }
    if (tile.k_begin == tile.k_end) {
      const Sums zeros = {};
      if constexpr (PREACTIVATION) writer.Write(arguments.preactivation, tile, zeros);
      writer.Write(arguments.out, tile, zeros);
      continue;
    }
    const Epilogue epilogue(arguments, tile, warp_row);
    Sums sums = {};
    if constexpr (PROMOTE) {
      MultiplyAndPromote(tile, warp, stage, writer, sums);
    } else {
      Multiply(tile, warpgroup, stage, writer, sums);
    }
    epilogue.ScaleAndAddBias(sums);
    if constexpr (PREACTIVATION) writer.Write(arguments.preactivation, tile, sums);
    epilogue.Activate(sums);
    writer.Begin(tile, sums);
  }
  writer.Finish();
  if (Lane() == 0) WaitForStores();
}

extern "C" __global__ __cluster_dims__(CLUSTER_SIZE, 1, 1)
    __launch_bounds__(kThreads,
                      1) void ltgemm_grouped(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) char shared[];
  const Address memory = __cvta_generic_to_shared(shared);
  // The shuffle tells the compiler that a warp's threads agree on this.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (threadIdx.x < kStages) {
    const Stage stage{memory, threadIdx.x};
    stage.Filled().Initialize(BLOCK_SCALES ? 1 + 32 : 1);
    stage.Released().Initialize(kMultiplyingWarps * CLUSTER_SIZE);
  }
  SyncCluster();

  if (warp >= kMultiplyingWarps) {
    LowerRegisterLimit<40>();
    if (warp == kMultiplyingWarps && Lane() == 0) LoadTiles(arguments, {memory});
    if (warp == kMultiplyingWarps + 1 && BLOCK_SCALES) LoadBlockScales(arguments, {memory});
  } else {
    RaiseRegisterLimit<232>();
    MultiplyTiles(arguments, warp, {memory});
  }
  // A block must not exit while its partner may still signal its barriers.
  SyncCluster();
}
