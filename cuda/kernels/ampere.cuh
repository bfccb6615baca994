// What the portable kernels are made of: cp.async, ldmatrix and mma.sync, which every GPU since
// Ampere has. The PTX manual describes each under the name that appears in its asm.
#pragma once

#include "kernels/numbers.cuh"
#include "kernels/shared_memory.cuh"
#include "kernels/warp.cuh"

namespace ampere {

using namespace numbers;

// ---- From global to shared memory.

// Copies 16 bytes in the background. Unless they `exist`, it reads nothing and writes zeros.
__device__ inline void StartCopy(Address to, const char* from, bool exists) {
  asm volatile(
      "{ .reg .pred ignore; setp.eq.b32 ignore, %2, 0;"
      "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, ignore; }" ::"r"(to),
      "l"(from), "r"(int(exists)));
}

// Makes a batch of this thread's copies since the last call.
__device__ inline void EndCopies() { asm volatile("cp.async.commit_group;"); }

// Waits until all but the last `kPending` batches have arrived, for all `kThreads` of the block.
// Whole warps may call this from different places, as the barrier counts threads.
template <int kPending, int kThreads>
__device__ void WaitForCopies() {
  asm volatile("cp.async.wait_group %0; bar.sync 0, %1;" ::"n"(kPending), "n"(kThreads) : "memory");
}

// A rectangle of a matrix in shared memory. The 16-byte pieces of each row are permuted, so that
// the same piece of eight neighbouring rows lies in eight different sets of banks.
template <int kRowCount, int kBytesPerRow>
struct Box {
  static constexpr int kRows = kRowCount, kRowBytes = kBytesPerRow, kBytes = kRows * kRowBytes;
  static_assert(kRowBytes == 64 || kRowBytes % 128 == 0);

  __device__ static int Offset(int row, int byte) {
    return row * kRowBytes + (byte ^ (kRowBytes == 64 ? row / 2 % 4 : row % 8) * 16);
  }

  // The offset that is `rows` and `bytes` further on. These are constants, which leave it little to
  // compute. `rows` must be a multiple of 8, and `bytes` must not carry into the place's own bits.
  __device__ static int Further(int offset, int rows, int bytes) {
    return (offset ^ bytes % 128) + bytes / 128 * 128 + rows * kRowBytes;
  }
};

// One thread's share of copying box after box of a matrix. What lies past an edge becomes zeros.
template <typename Box, int kThreads>
class BoxCopier {
 public:
  // `corner` is the first box's first byte. The matrix has `rows` and `bytes` from there on.
  __device__ BoxCopier(const char* corner, long long stride, int rows, int bytes)
      : from_(corner + Row() * stride + Byte()),
        stride_(stride),
        rows_(rows - Row()),
        bytes_(bytes - Byte()) {}

  // Starts one of the `parts` parts of the copy. Between parts, a warp can keep the tensor cores
  // busy.
  __device__ void Start(Address box, int part = 0, int parts = 1) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * parts / kCopies != part) continue;
      const int row = i * kRowsAtOnce;
      const int offset = Box::Offset(Row() + row % 8, Byte()) + row / 8 * 8 * Box::kRowBytes;
      StartCopy(box + offset, from_ + row * stride_, row < rows_ && bytes_ > 0);
    }
  }

  __device__ void MoveDown() { from_ += Box::kRows * stride_, rows_ -= Box::kRows; }
  // `distance` differs from the box's width if the matrix is stored in slabs of that width.
  __device__ void MoveRight(long long distance = Box::kRowBytes) {
    from_ += distance, bytes_ -= Box::kRowBytes;
  }

 private:
  static constexpr int kPieces = Box::kRowBytes / 16, kRowsAtOnce = kThreads / kPieces;
  static constexpr int kCopies = Box::kRows / kRowsAtOnce;
  static_assert(kCopies * kThreads * 16 == Box::kBytes, "all threads make equally many copies");

  __device__ static int Row() { return threadIdx.x / kPieces; }
  __device__ static int Byte() { return threadIdx.x % kPieces * 16; }

  const char* from_;
  const long long stride_;
  int rows_, bytes_;
};

// The bytes of this many elements. The longest axis has one more than an int holds, which does not
// matter, as a copy asks only whether its first byte exists.
__device__ inline int BytesLeft(int elements, int element_bytes) {
  return min((long long)elements * element_bytes, 0x7fffffffll);
}

// ---- From shared memory to the tensor cores.

// A multiply covers this many bytes of K.
constexpr int kMultiplyBytes = 32;

// A thread's share of 16 rows of a left operand, or of 16 columns of a right one, for one multiply.
using Fragment = unsigned[4];
enum Side { kLeft, kRight };

// Reads a warp's fragments from a box, in which K runs either down the rows or along them.
template <typename Box, Side kSide, bool kHasKFirst>
class FragmentReader {
 public:
  // `first` is the warp's first row or column, and a multiple of as many as it has.
  __device__ explicit FragmentReader(int first) {
    // Eight lanes give the addresses of each quarter, in the order in which a multiply takes them.
    const int low = Lane() / 8 % 2, high = Lane() / 16;
    const int outer = first + 8 * (kSide == kLeft ? low : high), k = kSide == kLeft ? high : low;
    offset_ = kHasKFirst ? Box::Offset(8 * k + Lane() % 8, 2 * outer)
                         : Box::Offset(outer + Lane() % 8, 16 * k);
  }

  // The warp's `index`-th fragment for the box's `step`-th multiply.
  __device__ void Read(Address box, int index, int step, Fragment& to) const {
#define AMPERE_READ(options, rows, bytes)                                                    \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" options ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                          \
               : "r"(box + Box::Further(offset_, rows, bytes)))
    if constexpr (kHasKFirst) {
      AMPERE_READ(".trans", 16 * step, 32 * index);
    } else {
      AMPERE_READ("", 16 * index, kMultiplyBytes * step);
    }
  }

 private:
  int offset_;
};

#define AMPERE_MULTIPLY(shape, types, constraint)                                          \
  asm volatile(                                                                            \
      "mma.sync.aligned." shape ".row.col." types                                          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                   \
      : constraint(sums[0]), constraint(sums[1]), constraint(sums[2]), constraint(sums[3]) \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

// Adds 16 rows times 8 columns, which are half a fragment, to a thread's four sums. Those are two
// adjacent columns of one row, and then of the row 8 below. FP8 needs compute capability 8.9.
template <Type kA, Type kB, typename Sum>
__device__ void MultiplyAndAdd(const Fragment& left, const unsigned* right, Sum* sums) {
  if constexpr (kA == bf16) AMPERE_MULTIPLY("m16n8k16", "f32.bf16.bf16.f32", "+f");
  if constexpr (kA == f16) AMPERE_MULTIPLY("m16n8k16", "f32.f16.f16.f32", "+f");
  if constexpr (kA == s8) AMPERE_MULTIPLY("m16n8k32", "s32.s8.s8.s32", "+r");
  if constexpr (kA == e4m3 && kB == e4m3) AMPERE_MULTIPLY("m16n8k32", "f32.e4m3.e4m3.f32", "+f");
  if constexpr (kA == e4m3 && kB == e5m2) AMPERE_MULTIPLY("m16n8k32", "f32.e4m3.e5m2.f32", "+f");
  if constexpr (kA == e5m2 && kB == e4m3) AMPERE_MULTIPLY("m16n8k32", "f32.e5m2.e4m3.f32", "+f");
  if constexpr (kA == e5m2 && kB == e5m2) AMPERE_MULTIPLY("m16n8k32", "f32.e5m2.e5m2.f32", "+f");
}

// Hopper and data-centre Blackwell have FP8 only in newer instructions. There ptxas would turn each
// FP8 multiply into two of float16 and an addition, with more registers than a kernel has to spare.
// So a kernel makes those two itself, one for each half of a register's bytes.
template <Type kType>
constexpr bool kIsWidened =
    (kType == e4m3 || kType == e5m2) && 900 <= __CUDA_ARCH__ && __CUDA_ARCH__ < 1200;

// This permutes K, which does no harm as long as both operands agree.
template <Type kType>
__device__ void WidenHalf(const Fragment& from, int half, Fragment& to) {
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = WidenFp8<kType>(from[i] >> 16 * half);
}

}  // namespace ampere
