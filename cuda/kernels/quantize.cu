// The quantiser's kernels, which convert matrices to FP8 or int8 with scales. NVRTC compiles them
// at run time. `jax_ltgemm/_quantize/call.py` documents the buffers.
//
// A thread block reads one 128 x 128 tile of the input once, and each thread keeps an 8 x 8
// fragment of it in registers. From those it writes a straight (untransposed) copy, a transposed
// copy, or both. These macros select a variant:
//
//   INPUT                             The Type of the inputs.
//   STRAIGHT_TYPE, TRANSPOSED_TYPE    The Type of each copy.
//   STRAIGHT_TILE, TRANSPOSED_TILE    The ScaleGroup of each copy, or `absent` to omit the copy.
//   ACTIVATION                        A function f of activations.cuh. Unless it is `none`, the
//                                     output that is quantised is input * f(gate).
//   OUTPUTS                           If 2, input * up * f'(gate) is quantised as well.
//   SLABS                             If 1, the matrices are slabs of the input's rows.

#include "kernels/activations.cuh"
#include "kernels/quantize.h"

#ifndef ACTIVATION
#define ACTIVATION none
#endif
#ifndef OUTPUTS
#define OUTPUTS 1
#endif
#ifndef SLABS
#define SLABS 0
#endif

using namespace ltgemm::quantizer;
using Bits = unsigned;

enum Type { bfloat16, float16, float32, float8_e4m3fn, float8_e5m2, int8 };

// Which elements of the input share a scale. `whole`, `rows` and `columns` extend beyond one thread
// block's tile, so their scales are inputs. The others are 1 x 128, 128 x 1 and 128 x 128 blocks,
// whose scales the kernel computes and writes.
enum ScaleGroup { absent, whole, rows, columns, row_blocks, column_blocks, squares };

constexpr bool kGated = &activations::ACTIVATION != &activations::none;
// The number of 32-bit words in one row of a fragment.
constexpr int kWordsPerRow = INPUT == float32 ? kFragmentSize : kFragmentSize / 2;
// As many resident blocks as the registers allow, given that they hold all of a tile's inputs.
constexpr int kBlocksPerSm = (kGated ? 2 : 3) - (INPUT == float32);

// The tile that this thread block works on, and this thread's fragment (y, x) within that tile.
struct Position {
  Index height, width, tile_rows, tile_columns, matrix, tile_row, tile_column;
  Index first_row, filled_rows;  // Where the matrix starts in the input, and the rows it has there.
  int y, x;

  __device__ explicit Position(const Arguments& arguments)
      : height(arguments.height),
        width(arguments.width),
        tile_rows((height + kTileSize - 1) / kTileSize),
        tile_columns((width + kTileSize - 1) / kTileSize),
        matrix(blockIdx.x / unsigned(tile_columns * tile_rows)),
        tile_row(blockIdx.x / unsigned(tile_columns) % unsigned(tile_rows)),
        tile_column(blockIdx.x % unsigned(tile_columns)),
        first_row(SLABS ? arguments.slabs[matrix].first_row : matrix * height),
        filled_rows(SLABS ? arguments.slabs[matrix].rows : height),
        y(threadIdx.x / kThreadsPerSide),
        x(threadIdx.x % kThreadsPerSide) {}
};

// ---- Conversions. They use PTX, because NVRTC has no headers for the 8-bit and 16-bit types.

__device__ float FromHalf(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Converts one of the two 16-bit inputs in a word to float.
__device__ float Unpack(Bits pair, int index) {
  if constexpr (INPUT == float16) return FromHalf(index ? pair >> 16 : pair);
  return __uint_as_float(index ? pair & 0xffff0000 : pair << 16);
}

// Converts two values to 8 bits each, rounding to nearest even and saturating, and packs them into
// the low 16 bits.
template <Type kType>
__device__ Bits Quantize(float low, float high) {
  if constexpr (kType == int8) {
    Bits packed[2];
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(packed[0]) : "f"(low));
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(packed[1]) : "f"(high));
    return (packed[0] & 0xff) | (packed[1] & 0xff) << 8;
  } else {
    unsigned short packed;
    if constexpr (kType == float8_e4m3fn) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(packed) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(packed) : "f"(high), "f"(low));
    }
    return packed;
  }
}

// ---- Reading.

// One thread's 8 x 8 elements, in the input's type.
struct Fragment {
  Bits words[kFragmentSize][kWordsPerRow];

  __device__ float operator()(int row, int column) const {
    if constexpr (INPUT == float32) return __uint_as_float(words[row][column]);
    return Unpack(words[row][column / 2], column % 2);
  }

  // Drops the first row, and appends this one.
  __device__ void Push(const Bits (&row)[kWordsPerRow]) {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
#pragma unroll
      for (int j = 0; j < kWordsPerRow; ++j) {
        words[i][j] = i + 1 < kFragmentSize ? words[(i + 1) % kFragmentSize][j] : row[j];
      }
    }
  }

  // Rounds two adjacent elements to the input's type and stores them.
  __device__ void Set(int row, int column, float low, float high) {
    if constexpr (INPUT == float32) {
      words[row][column] = __float_as_uint(low), words[row][column + 1] = __float_as_uint(high);
    } else if constexpr (INPUT == float16) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(words[row][column / 2]) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[row][column / 2]) : "f"(high), "f"(low));
    }
  }
};

// Elements beyond the edge of the matrix are read as zeros, which become the copies' padding.
__device__ Fragment Load(const void* input, const Position& pos) {
  constexpr int kBytes = kWordsPerRow * 4 / kFragmentSize;
  const Index top = pos.tile_row * kTileSize + pos.y * kFragmentSize;
  const Index left = pos.tile_column * kTileSize + pos.x * kFragmentSize;
  const char* first = (const char*)input + ((pos.first_row + top) * pos.width + left) * kBytes;
  Fragment fragment = {};
  if (pos.width % kFragmentSize == 0 && Index(input) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      if (top + i >= pos.filled_rows || left >= pos.width) continue;
#pragma unroll
      for (int j = 0; j < kWordsPerRow; j += 4) {
        const uint4 loaded = *(const uint4*)(first + i * pos.width * kBytes + j * 4);
        fragment.words[i][j] = loaded.x, fragment.words[i][j + 1] = loaded.y;
        fragment.words[i][j + 2] = loaded.z, fragment.words[i][j + 3] = loaded.w;
      }
    }
    return fragment;
  }
  // Misaligned rows are read element by element. Unrolled, those loads would not fit the registers,
  // which only constants can index. So the rows move up, and each new one enters at the bottom.
  const int filled_columns = min(pos.width - left, Index(kFragmentSize));
#pragma unroll 1
  for (int i = 0; i < kFragmentSize; ++i, first += pos.width * kBytes) {
    Bits row[kWordsPerRow] = {};
#pragma unroll
    for (int j = 0; j < kFragmentSize; ++j) {
      if (top + i >= pos.filled_rows || j >= filled_columns) continue;
      if constexpr (INPUT == float32) {
        row[j] = ((const Bits*)first)[j];
      } else {
        row[j / 2] |= Bits(((const unsigned short*)first)[j]) << j % 2 * 16;
      }
    }
    fragment.Push(row);
  }
  return fragment;
}

// ---- Gating. `jax_ltgemm/_quantize/reference.py` has the same arithmetic in plain JAX.

// Loads the inputs and computes this thread's fragment of each output, before quantisation.
__device__ void ComputeOutputs(const Arguments& arguments, const Position& pos,
                               Fragment (&fragments)[OUTPUTS]) {
  fragments[0] = Load(arguments.input, pos);
  if constexpr (kGated) {
    const Fragment gate = Load(arguments.gate, pos);
    Fragment &x = fragments[0], &up = fragments[OUTPUTS - 1];
    if constexpr (OUTPUTS == 2) up = Load(arguments.up, pos);
    const int own_rows = min(pos.filled_rows - pos.tile_row * kTileSize, Index(kTileSize));
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      // Rows past the edge stay zeros either way. But the branch keeps the compiler from starting
      // on all the rows at once, for which three inputs leave too few registers.
      if (OUTPUTS == 2 && pos.y * kFragmentSize + i >= own_rows) continue;
#pragma unroll
      for (int j = 0; j < kFragmentSize; j += 2) {
        const Activated low = activations::ACTIVATION(gate(i, j));
        const Activated high = activations::ACTIVATION(gate(i, j + 1));
        if constexpr (OUTPUTS == 2) {
          up.Set(i, j, x(i, j) * up(i, j) * low.derivative,
                 x(i, j + 1) * up(i, j + 1) * high.derivative);
        }
        x.Set(i, j, x(i, j) * low.value, x(i, j + 1) * high.value);
      }
    }
  }
}

// ---- Scales. An amax is the largest absolute value. Absolute values are compared as integers, so
// that NaN counts as the largest and propagates.

__device__ Bits Magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

// The amax of one row or column of a fragment, as bits. 16-bit inputs are compared two at a time.
template <bool kByColumn>
__device__ Bits FragmentAmax(const Fragment& fragment, int line) {
  Bits amax = 0;
  if constexpr (INPUT == float32) {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      amax = max(amax, Magnitude(kByColumn ? fragment(i, line) : fragment(line, i)));
    }
    return amax;
  } else {
#pragma unroll
    for (int i = 0; i < (kByColumn ? kFragmentSize : kWordsPerRow); ++i) {
      amax = __vmaxu2(
          amax, (kByColumn ? fragment.words[i][line / 2] : fragment.words[line][i]) & 0x7fff7fff);
    }
    if constexpr (kByColumn) return Magnitude(Unpack(amax, line % 2));
    return max(Magnitude(Unpack(amax, 0)), Magnitude(Unpack(amax, 1)));
  }
}

// Returns to thread t < 128 the amax of the tile's row t or column t, or for `squares` that of the
// whole tile. Every thread of the block must call it.
template <ScaleGroup kGroup>
__device__ float TileAmax(const Fragment& fragment, const Position& pos) {
  __shared__ Bits partial[kThreadsPerSide][kTileSize + 1];
  __shared__ Bits warp_amax[kTileSize / 32];
  constexpr bool kByColumn = kGroup != row_blocks;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
    const Bits amax = FragmentAmax<kByColumn>(fragment, i);
    (kByColumn ? partial[pos.y][pos.x * kFragmentSize + i]
               : partial[pos.x][pos.y * kFragmentSize + i]) = amax;
  }
  __syncthreads();
  Bits amax = 0;
  if (threadIdx.x < kTileSize) {
#pragma unroll
    for (int part = 0; part < kThreadsPerSide; ++part) amax = max(amax, partial[part][threadIdx.x]);
  }
  if constexpr (kGroup == squares) {
    if (threadIdx.x < kTileSize) {
      amax = __reduce_max_sync(0xffffffff, amax);
      if (threadIdx.x % 32 == 0) warp_amax[threadIdx.x / 32] = amax;
    }
    __syncthreads();
    amax = max(max(warp_amax[0], warp_amax[1]), max(warp_amax[2], warp_amax[3]));
  }
  return __uint_as_float(amax);
}

// Returns to thread t the address of the scale for the tile's row t or column t, or null if that
// thread has no scale to read or write.
template <ScaleGroup kGroup, bool kTransposed>
__device__ float* ScaleAddress(float* scales, const Position& pos) {
  const Index row = pos.tile_row * kTileSize + threadIdx.x;
  const Index column = pos.tile_column * kTileSize + threadIdx.x;
  if (threadIdx.x >= kTileSize) return nullptr;
  if ((kGroup == rows || kGroup == row_blocks) && row >= pos.height) return nullptr;
  if ((kGroup == columns || kGroup == column_blocks) && column >= pos.width) return nullptr;
  switch (kGroup) {
    case rows:
      return scales + pos.matrix * pos.height + row;
    case columns:
      return scales + pos.matrix * pos.width + column;
    case row_blocks:
      return scales + (pos.matrix * pos.tile_columns + pos.tile_column) * pos.height + row;
    case column_blocks:
      return scales + (pos.matrix * pos.tile_rows + pos.tile_row) * pos.width + column;
    case squares:
      if (threadIdx.x > 0) return nullptr;
      return scales +
             (kTransposed
                  ? (pos.matrix * pos.tile_columns + pos.tile_column) * pos.tile_rows + pos.tile_row
                  : Index(blockIdx.x));
    default:
      return scales + pos.matrix;
  }
}

// Returns to thread t < 128 the scale for the tile's row t or column t, which it either reads, or
// computes and writes. The formula is that of `scale_for` in `jax_ltgemm/_quantize/reference.py`.
template <Type kType, ScaleGroup kGroup, bool kTransposed>
__device__ float FindScale(const Fragment& fragment, const Position& pos, float* scales) {
  float* address = ScaleAddress<kGroup, kTransposed>(scales, pos);
  if constexpr (kGroup < row_blocks) {
    return address ? *address : 1;
  } else {
    constexpr float kMaxValue = kType == int8 ? 127 : kType == float8_e4m3fn ? 448 : 57344;
    const float amax = TileAmax<kGroup>(fragment, pos);
    const float scale = amax < 0x1p-110f ? 1 : amax / kMaxValue;
    if (address) *address = scale;
    return scale;
  }
}

template <ScaleGroup kGroup>
__device__ void WriteAmax(const Fragment& fragment, const Position& pos, float* amaxes) {
  if constexpr (kGroup >= row_blocks) {
    const float amax = TileAmax<kGroup>(fragment, pos);
    if (float* address = ScaleAddress<kGroup, false>(amaxes, pos)) *address = amax;
  }
}

// ---- Writing.

// Stores eight quantised values, or as many of them as fit in the copy's row.
__device__ void Store(const Copy& copy, Index row, Index column, uint2 packed) {
  unsigned char* first = copy.data + row * copy.row_length + column;
  if ((copy.row_length | Index(copy.data)) % kFragmentSize == 0) {
    if (column < copy.row_length) *(uint2*)first = packed;
    return;
  }
#pragma unroll
  for (int j = 0; j < kFragmentSize; ++j) {
    if (column + j < copy.row_length) first[j] = (j < 4 ? packed.x : packed.y) >> j % 4 * 8;
  }
}

template <Type kType, ScaleGroup kGroup, bool kTransposed>
__device__ void WriteCopy(const Fragment& fragment, const Position& pos, const Copy& copy) {
  __shared__ float inverse_scales[kTileSize];
  const float scale = FindScale<kType, kGroup, kTransposed>(fragment, pos, copy.scale);
  if (threadIdx.x < kTileSize) inverse_scales[threadIdx.x] = 1 / scale;
  __syncthreads();

  constexpr bool kByColumn = kGroup == columns || kGroup == column_blocks;
  float inverse_scale[kFragmentSize];
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
    inverse_scale[i] = inverse_scales[(kByColumn ? pos.x : pos.y) * kFragmentSize + i];
  }

  // Quantises one row of the fragment, or one column for a transposed copy.
  const auto quantize_line = [&](int line) {
    Bits pairs[kFragmentSize / 2];
#pragma unroll
    for (int j = 0; j < kFragmentSize; j += 2) {
      const auto scaled = [&](int step) {
        const int row = kTransposed ? step : line, column = kTransposed ? line : step;
        return fragment(row, column) * inverse_scale[kByColumn ? column : row];
      };
      pairs[j / 2] = Quantize<kType>(scaled(j), scaled(j + 1));
    }
    return make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
  };

  // To transpose the tile, thread (y, x) passes its values to thread (x, y) through shared memory.
  // The XOR avoids bank conflicts.
  __shared__ uint2 staging[kTransposed ? kTileSize : 1][kThreadsPerSide];
  if constexpr (kTransposed) {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      staging[pos.x * kFragmentSize + i][pos.y ^ pos.x] = quantize_line(i);
    }
    __syncthreads();
  }
  const Index copy_rows = kTransposed ? pos.width : pos.height;
  const Index top =
      (kTransposed ? pos.tile_column : pos.tile_row) * kTileSize + pos.y * kFragmentSize;
  const Index left =
      (kTransposed ? pos.tile_row : pos.tile_column) * kTileSize + pos.x * kFragmentSize;
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
    if (top + i >= copy_rows) continue;
    const uint2 packed =
        kTransposed ? staging[pos.y * kFragmentSize + i][pos.y ^ pos.x] : quantize_line(i);
    Store(copy, pos.matrix * copy_rows + top + i, left, packed);
  }
}

// ---- The kernels.

// Writes the quantised copies of each output, and the scales that are not inputs.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ltgemm_cast(const Arguments arguments) {
  const Position pos(arguments);
  if (SLABS && pos.filled_rows == 0) return;
  Fragment fragments[OUTPUTS];
  ComputeOutputs(arguments, pos, fragments);
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i) {
    if (i > 0) __syncthreads();  // The outputs use the same shared memory.
    if constexpr (STRAIGHT_TILE != absent) {
      WriteCopy<STRAIGHT_TYPE, STRAIGHT_TILE, false>(fragments[i], pos,
                                                     arguments.outputs[i].straight);
    }
    if constexpr (TRANSPOSED_TILE != absent) {
      WriteCopy<TRANSPOSED_TYPE, TRANSPOSED_TILE, true>(fragments[i], pos,
                                                        arguments.outputs[i].transposed);
    }
  }
}

// Writes only each block's amax, in place of its scale. The caller reduces these to get the scales
// that extend beyond one tile.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ltgemm_measure(const Arguments arguments) {
  const Position pos(arguments);
  Fragment fragments[OUTPUTS];
  ComputeOutputs(arguments, pos, fragments);
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i) {
    WriteAmax<STRAIGHT_TILE>(fragments[i], pos, arguments.outputs[i].straight.scale);
    WriteAmax<TRANSPOSED_TILE>(fragments[i], pos, arguments.outputs[i].transposed.scale);
  }
}
