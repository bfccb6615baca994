// The attributes and buffers of a weight-only product, and their checks.
#pragma once

#include <vector>

#include "kernels/weight_only.h"
#include "ops/arrays.h"

namespace ltgemm::weight_only {

struct WeightArrays {
  Array codes, scale, zero, factor, bias, index, bias_index, out;
};

struct Call {
  explicit Call(const FfiCall& ffi);

  // Checks every buffer that the kernel will touch, and returns its arguments.
  Arguments CheckedArguments() const;

  int64_t m() const { return x.rows(); }
  int64_t k() const { return x.columns(); }
  // The width of a weight, or 0 if there are fewer. A gate's second weight has no result.
  int64_t n(size_t which) const {
    return which < weights.size() ? weights[is_gated ? 0 : which].out.columns() : 0;
  }
  int64_t groups() const { return bounds ? weights[0].codes.dims[0] : 1; }
  int64_t splits() const { return weights[0].out.dims[0]; }
  bool has_few_rows() const { return tile_rows <= 16; }

  // How many elements of K a row of `codes` holds, unless K runs along its rows.
  int64_t CodesPerRow() const { return layout != "words" ? 1 : 32 / CodeBits(); }
  int64_t CodeBits() const;

  // All the biases have the type of this one. It is absent if there is none.
  Array AnyBias() const;

  std::string_view activation, code_type, layout;
  int64_t scale_k, scale_n, tile_rows;
  bool has_norm, is_gated;
  float epsilon, gain_offset;
  Array x, gain, gain_index, residual, row_factor, bounds;
  std::vector<WeightArrays> weights;
};

void Require(bool condition, const char* what);

}  // namespace ltgemm::weight_only
