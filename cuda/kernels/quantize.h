// What the quantiser's kernels and their host code must agree on. NVRTC compiles this header too,
// and has no standard library, so it includes nothing.
#pragma once

namespace ltgemm::quantizer {

using Index = long long;

// A thread block works on one square tile of the input, and each thread on one square fragment of
// that tile. These are the lengths of their sides.
constexpr int kTileSize = 128, kFragmentSize = 8;
constexpr int kThreadsPerSide = kTileSize / kFragmentSize;
constexpr int kThreads = kThreadsPerSide * kThreadsPerSide;

// One 8-bit copy of an output, and its scales.
struct Copy {
  unsigned char* data;
  float* scale;
  Index row_length;  // The length of a row of `data`, padding included.
};

// Consecutive rows of the input. They stand for a matrix of 128 rows, in which zeros follow them.
struct Slab {
  int first_row, rows;
};

struct Arguments {
  const void *input, *gate, *up;
  const Slab* slabs;    // One for each matrix, or null if the input is a stack of matrices.
  Index height, width;  // The size of each matrix of the inputs.
  struct {
    Copy straight, transposed;
  } outputs[2];
};

}  // namespace ltgemm::quantizer
