// Validates a call and splits it into launches, each of which is one cublasLtMatmul. A call needs
// several if it has more rows than `max_rows`, or batch axes besides the strided one.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "cublaslt/call.h"

namespace ltgemm {

// The sizes, types and settings of one launch, without its pointers. They determine which
// algorithms can run it. The struct has no padding bytes, so caches can compare it with memcmp.
struct Launch {
  struct Operand {
    const Type* type;                  // Null if the call has no such buffer.
    int64_t row_length, batch_stride;  // In elements.
    int64_t alignment;  // In bytes. Every pointer that the call passes has at least this.
  };

  int64_t m, n, k, batch;  // Row-major: d[m, n] = x[m, k] @ w[k, n].
  int64_t workspace_bytes;
  Settings settings;
  std::array<Operand, kWorkspace> operands;

  bool Has(Slot slot) const { return operands[slot].type != nullptr; }
  double Flops() const { return 2.0 * m * n * k * batch; }
  bool operator<(const Launch& other) const { return std::memcmp(this, &other, sizeof other) < 0; }
};
static_assert(std::has_unique_object_representations_v<Launch>);

// Throws unless the buffers agree with each other and are within cuBLASLt's limits.
void Validate(const Call& call);

// The launch that covers `rows` rows of the result.
Launch Describe(const Call& call, int64_t rows);

// Calls `visit(launch, first_row)` for each chunk of at most `max_rows` rows.
template <typename Visit>
void ForEachChunk(const Call& call, Visit visit) {
  const int64_t m = call.buffers[kD].rows();
  for (int64_t row = 0; row < m; row += call.max_rows) {
    visit(Describe(call, std::min(call.max_rows, m - row)), row);
  }
}

// The number of launches for each chunk. There is one for each index into the batch axes that
// cuBLASLt does not stride over.
int64_t CountLaunches(const Call& call);

// The pointers for launch number `index` of the chunk that starts at `first_row`.
Pointers PointersOfLaunch(const Call& call, int64_t index, int64_t first_row);

}  // namespace ltgemm
