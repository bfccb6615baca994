// What the weight-only kernels and their host code must agree on. NVRTC compiles this header too,
// and has no standard library, so it includes nothing.
#pragma once

namespace ltgemm::weight_only {

// How a matrix of codes lies in memory: as the 32-bit words [K / codes in a word, N] that
// `jax_ltgemm/_core/packing.py` describes, or as bytes [N, K] or [K, N].
enum Layout { words, k_last, n_last };

// Both kernels advance through K by this many elements at a time.
constexpr int kChunk = 128;

// The tiles of `few_rows.cu` are this wide, and this many of its warps share a multiprocessor.
constexpr int kNarrowColumns = 32, kWarpsPerMultiprocessor = 16;

// The tiles of `many_rows.cu` are this wide, and its stages must fit in this much shared memory.
constexpr int kWideColumns = 256, kWideThreads = 512, kWideSharedBytes = 225 * 1024;

struct Arguments {
  const char *x, *codes, *scale, *zero, *bias;
  const float* factor;  // [groups], or null.
  const int* bounds;    // Group g has the rows from bounds[g] up to bounds[g + 1]. Null: one group.
  char* out;
  int groups, m;
  bool groups_share_scales;
};

}  // namespace ltgemm::weight_only
