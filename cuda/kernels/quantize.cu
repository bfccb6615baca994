// The quantiser's kernels, compiled by NVRTC. `jax_ltgemm/_fp8/kernels.py` documents the buffers.
//
// A block of threads reads one 128 x 128 tile, once, and each thread keeps 8 x 8 of its elements.
// The macros INPUT, STRAIGHT_TYPE, STRAIGHT_TILE, TRANSPOSED_TYPE and TRANSPOSED_TILE pick a
// variant. With ACTIVATION, the elements are made from two inputs, or with OUTPUTS=2 from three.

#include "kernels/activations.cuh"
#include "kernels/quantize.h"

#ifndef ACTIVATION
#define ACTIVATION none
#endif
#ifndef OUTPUTS
#define OUTPUTS 1
#endif

using namespace ltgemm::quantizer;
using Bits = unsigned;

enum Type { bfloat16, float16, float32, float8_e4m3fn, float8_e5m2, int8 };

// The elements of the input that share a scale. The first three kinds reach beyond a block of
// threads, so their scales are given. The others' are found here, and written.
enum Tile { absent, whole, rows, columns, row_blocks, column_blocks, squares };

constexpr bool kGated = &activations::ACTIVATION != &activations::none;
constexpr int kWords =
    INPUT == float32 ? kFragmentSize : kFragmentSize / 2;  // In a thread's part of a row.
// As many as the registers allow, which hold all of a tile's inputs.
constexpr int kBlocksPerSm = (kGated ? 2 : 3) - (INPUT == float32);

// The tile that this block of threads works on, and this thread's place in it.
struct Place {
  Index height, width, tiles_down, tiles_across, matrix, down, across;
  int y, x;

  __device__ Place(Index height, Index width)
      : height(height),
        width(width),
        tiles_down((height + kTileSize - 1) / kTileSize),
        tiles_across((width + kTileSize - 1) / kTileSize),
        matrix(blockIdx.x / unsigned(tiles_across * tiles_down)),
        down(blockIdx.x / unsigned(tiles_across) % unsigned(tiles_down)),
        across(blockIdx.x % unsigned(tiles_across)),
        y(threadIdx.x / kThreadsPerSide),
        x(threadIdx.x % kThreadsPerSide) {}
};

// ---- Conversions. NVRTC has no headers for the narrow types.

__device__ float FromHalf(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// One of the two 16-bit inputs in a word.
__device__ float Unpack(Bits pair, int index) {
  if constexpr (INPUT == float16) return FromHalf(index ? pair >> 16 : pair);
  return __uint_as_float(index ? pair & 0xffff0000 : pair << 16);
}

// Two codes, rounded to nearest even and saturated.
template <Type kType>
__device__ Bits Encode(float low, float high) {
  if constexpr (kType == int8) {
    Bits codes[2];
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(codes[0]) : "f"(low));
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(codes[1]) : "f"(high));
    return (codes[0] & 0xff) | (codes[1] & 0xff) << 8;
  } else {
    unsigned short codes;
    if constexpr (kType == float8_e4m3fn) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    }
    return codes;
  }
}

// ---- Reading.

struct Elements {
  Bits words[kFragmentSize][kWords];

  __device__ float operator()(int row, int column) const {
    if constexpr (INPUT == float32) return __uint_as_float(words[row][column]);
    return Unpack(words[row][column / 2], column % 2);
  }

  // Rounds two neighbours to the input's type.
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

// Beyond the matrix's edge there are zeros, which become the padding.
__device__ Elements Load(const void* input, const Place& at) {
  constexpr int kBytes = kWords * 4 / kFragmentSize;
  const Index top = at.down * kTileSize + at.y * kFragmentSize,
              left = at.across * kTileSize + at.x * kFragmentSize;
  const char* first =
      (const char*)input + ((at.matrix * at.height + top) * at.width + left) * kBytes;
  Elements own = {};
  if (at.width % kFragmentSize == 0 && Index(input) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      if (top + i >= at.height || left >= at.width) continue;
#pragma unroll
      for (int j = 0; j < kWords; j += 4) {
        const uint4 four = *(const uint4*)(first + i * at.width * kBytes + j * 4);
        own.words[i][j] = four.x, own.words[i][j + 1] = four.y;
        own.words[i][j + 2] = four.z, own.words[i][j + 3] = four.w;
      }
    }
    return own;
  }
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
#pragma unroll
    for (int j = 0; j < kFragmentSize; ++j) {
      if (top + i >= at.height || left + j >= at.width) continue;
      const char* element = first + (i * at.width + j) * kBytes;
      if constexpr (INPUT == float32) {
        own.words[i][j] = *(const Bits*)element;
      } else {
        own.words[i][j / 2] |= Bits(*(const unsigned short*)element) << j % 2 * 16;
      }
    }
  }
  return own;
}

// ---- Gating. `jax_ltgemm/_fp8/gating.py` defines it.

// The elements of each output.
__device__ void Make(const Arguments& arguments, const Place& at, Elements (&own)[OUTPUTS]) {
  own[0] = Load(arguments.input, at);
  if constexpr (kGated) {
    const Elements gate = Load(arguments.gate, at);
    Elements &x = own[0], &up = own[OUTPUTS - 1];
    if constexpr (OUTPUTS == 2) up = Load(arguments.up, at);
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
#pragma unroll
      for (int j = 0; j < kFragmentSize; j += 2) {
        const Activated low = activations::ACTIVATION(gate(i, j)),
                        high = activations::ACTIVATION(gate(i, j + 1));
        if constexpr (OUTPUTS == 2) {
          up.Set(i, j, x(i, j) * up(i, j) * low.derivative,
                 x(i, j + 1) * up(i, j + 1) * high.derivative);
        }
        x.Set(i, j, x(i, j) * low.value, x(i, j + 1) * high.value);
      }
    }
  }
}

// ---- Maxima. Magnitudes are compared by their bits, so that NaN wins.

__device__ Bits Magnitude(float value) { return __float_as_uint(value) & 0x7fffffff; }

// The largest magnitude in one of this thread's rows or columns, two 16-bit inputs at a time.
template <bool kByColumn>
__device__ Bits LargestInLine(const Elements& own, int line) {
  Bits most = 0;
  if constexpr (INPUT == float32) {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i) {
      most = max(most, Magnitude(kByColumn ? own(i, line) : own(line, i)));
    }
    return most;
  }
#pragma unroll
  for (int i = 0; i < (kByColumn ? kFragmentSize : kWords); ++i) {
    most = __vmaxu2(most, (kByColumn ? own.words[i][line / 2] : own.words[line][i]) & 0x7fff7fff);
  }
  if constexpr (kByColumn) return Magnitude(Unpack(most, line % 2));
  return max(Magnitude(Unpack(most, 0)), Magnitude(Unpack(most, 1)));
}

// For thread t < 128, the largest magnitude in the tile's row t or column t, or in all of it.
template <Tile kTile>
__device__ float Largest(const Elements& own, const Place& at) {
  __shared__ Bits partial[kThreadsPerSide][kTileSize + 1];
  __shared__ Bits of_warp[kTileSize / 32];
  constexpr bool kByColumn = kTile != row_blocks;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
    const Bits most = LargestInLine<kByColumn>(own, i);
    (kByColumn ? partial[at.y][at.x * kFragmentSize + i]
               : partial[at.x][at.y * kFragmentSize + i]) = most;
  }
  __syncthreads();
  Bits most = 0;
  if (threadIdx.x < kTileSize) {
#pragma unroll
    for (int lane = 0; lane < kThreadsPerSide; ++lane) most = max(most, partial[lane][threadIdx.x]);
  }
  if constexpr (kTile == squares) {
    if (threadIdx.x < kTileSize) {
      most = __reduce_max_sync(0xffffffff, most);
      if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = most;
    }
    __syncthreads();
    most = max(max(of_warp[0], of_warp[1]), max(of_warp[2], of_warp[3]));
  }
  return __uint_as_float(most);
}

// Where the scale of the tile's row t or column t is kept, for thread t. Null if it has none.
template <Tile kTile, bool kTransposed>
__device__ float* ScaleAddress(float* scales, const Place& at) {
  const Index row = at.down * kTileSize + threadIdx.x, column = at.across * kTileSize + threadIdx.x;
  if (threadIdx.x >= kTileSize) return nullptr;
  if ((kTile == rows || kTile == row_blocks) && row >= at.height) return nullptr;
  if ((kTile == columns || kTile == column_blocks) && column >= at.width) return nullptr;
  switch (kTile) {
    case rows:
      return scales + at.matrix * at.height + row;
    case columns:
      return scales + at.matrix * at.width + column;
    case row_blocks:
      return scales + (at.matrix * at.tiles_across + at.across) * at.height + row;
    case column_blocks:
      return scales + (at.matrix * at.tiles_down + at.down) * at.width + column;
    case squares:
      if (threadIdx.x > 0) return nullptr;
      return scales + (kTransposed
                           ? (at.matrix * at.tiles_across + at.across) * at.tiles_down + at.down
                           : Index(blockIdx.x));
    default:
      return scales + at.matrix;
  }
}

// For thread t < 128, the scale of the tile's row t or column t. `tiles.scale_for` defines it.
template <Type kType, Tile kTile, bool kTransposed>
__device__ float FindScale(const Elements& own, const Place& at, float* scales) {
  float* address = ScaleAddress<kTile, kTransposed>(scales, at);
  if constexpr (kTile < row_blocks) {
    return address ? *address : 1;
  } else {
    constexpr float kLargestCode = kType == int8 ? 127 : kType == float8_e4m3fn ? 448 : 57344;
    const float largest = Largest<kTile>(own, at);
    const float scale = largest < 0x1p-110f ? 1 : largest / kLargestCode;
    if (address) *address = scale;
    return scale;
  }
}

template <Tile kTile>
__device__ void Measure(const Elements& own, const Place& at, float* maxima) {
  if constexpr (kTile >= row_blocks) {
    const float largest = Largest<kTile>(own, at);
    if (float* address = ScaleAddress<kTile, false>(maxima, at)) *address = largest;
  }
}

// ---- Writing.

__device__ void Store(const Copy& copy, Index row, Index column, uint2 codes) {
  unsigned char* first = copy.data + row * copy.row_length + column;
  if ((copy.row_length | Index(copy.data)) % kFragmentSize == 0) {
    if (column < copy.row_length) *(uint2*)first = codes;
    return;
  }
#pragma unroll
  for (int j = 0; j < kFragmentSize; ++j) {
    if (column + j < copy.row_length) first[j] = (j < 4 ? codes.x : codes.y) >> j % 4 * 8;
  }
}

template <Type kType, Tile kTile, bool kTransposed>
__device__ void Write(const Elements& own, const Place& at, const Copy& copy) {
  __shared__ float factors[kTileSize];
  const float scale = FindScale<kType, kTile, kTransposed>(own, at, copy.scale);
  if (threadIdx.x < kTileSize) factors[threadIdx.x] = 1 / scale;
  __syncthreads();

  constexpr bool kByColumn = kTile == columns || kTile == column_blocks;
  float factor[kFragmentSize];
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i)
    factor[i] = factors[(kByColumn ? at.x : at.y) * kFragmentSize + i];

  // The codes of this thread's part of one of the copy's rows.
  const auto encode = [&](int line) {
    Bits pairs[kFragmentSize / 2];
#pragma unroll
    for (int j = 0; j < kFragmentSize; j += 2) {
      const auto scaled = [&](int step) {
        const int row = kTransposed ? step : line, column = kTransposed ? line : step;
        return own(row, column) * factor[kByColumn ? column : row];
      };
      pairs[j / 2] = Encode<kType>(scaled(j), scaled(j + 1));
    }
    return make_uint2(pairs[0] | pairs[1] << 16, pairs[2] | pairs[3] << 16);
  };

  // Threads swap places across the diagonal. The XOR spreads them over the memory's banks.
  __shared__ uint2 swapped[kTransposed ? kTileSize : 1][kThreadsPerSide];
  if constexpr (kTransposed) {
#pragma unroll
    for (int i = 0; i < kFragmentSize; ++i)
      swapped[at.x * kFragmentSize + i][at.y ^ at.x] = encode(i);
    __syncthreads();
  }
  const Index lines = kTransposed ? at.width : at.height;
  const Index top = (kTransposed ? at.across : at.down) * kTileSize + at.y * kFragmentSize;
  const Index left = (kTransposed ? at.down : at.across) * kTileSize + at.x * kFragmentSize;
#pragma unroll
  for (int i = 0; i < kFragmentSize; ++i) {
    if (top + i >= lines) continue;
    const uint2 codes = kTransposed ? swapped[at.y * kFragmentSize + i][at.y ^ at.x] : encode(i);
    Store(copy, at.matrix * lines + top + i, left, codes);
  }
}

// ---- The kernels.

extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ltgemm_cast(const Arguments arguments) {
  const Place at(arguments.height, arguments.width);
  Elements own[OUTPUTS];
  Make(arguments, at, own);
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i) {
    if (i > 0) __syncthreads();  // The outputs use the same shared memory.
    if constexpr (STRAIGHT_TILE != absent) {
      Write<STRAIGHT_TYPE, STRAIGHT_TILE, false>(own[i], at, arguments.outputs[i].straight);
    }
    if constexpr (TRANSPOSED_TILE != absent) {
      Write<TRANSPOSED_TYPE, TRANSPOSED_TILE, true>(own[i], at, arguments.outputs[i].transposed);
    }
  }
}

// Writes the largest magnitudes of the tiles in place of their scales.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    ltgemm_measure(const Arguments arguments) {
  const Place at(arguments.height, arguments.width);
  Elements own[OUTPUTS];
  Make(arguments, at, own);
#pragma unroll
  for (int i = 0; i < OUTPUTS; ++i) {
    Measure<STRAIGHT_TILE>(own[i], at, arguments.outputs[i].straight.scale);
    Measure<TRANSPOSED_TILE>(own[i], at, arguments.outputs[i].transposed.scale);
  }
}
