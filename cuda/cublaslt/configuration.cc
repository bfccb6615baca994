#include "cublaslt/configuration.h"

#include <string_view>

namespace ltgemm {
namespace {

struct Attribute {
  const char* name;
  cublasLtMatmulAlgoConfigAttributes_t id;
  size_t bytes;
  std::string_view enumeration;
};

constexpr Attribute kAttributes[] = {
    {"id", CUBLASLT_ALGO_CONFIG_ID, 4, ""},
    {"tile", CUBLASLT_ALGO_CONFIG_TILE_ID, 4, "MATMUL_TILE"},
    {"stages", CUBLASLT_ALGO_CONFIG_STAGES_ID, 4, "MATMUL_STAGES"},
    {"cluster", CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, 2, "CLUSTER_SHAPE"},
    {"splits", CUBLASLT_ALGO_CONFIG_SPLITK_NUM, 4, ""},
    {"reduction", CUBLASLT_ALGO_CONFIG_REDUCTION_SCHEME, 4, ""},
    {"swizzle", CUBLASLT_ALGO_CONFIG_CTA_SWIZZLING, 4, ""},
    {"inner_shape", CUBLASLT_ALGO_CONFIG_INNER_SHAPE_ID, 2, ""},
    {"option", CUBLASLT_ALGO_CONFIG_CUSTOM_OPTION, 4, ""},
};

// cuBLASLt gives the shapes of tiles, stages and clusters only in the names of its enumerators.
// CMake extracts these rows from cublasLt.h.
constexpr struct {
  std::string_view enumeration, shape;
  int64_t value;
} kShapes[] = {
#include "shapes.inc"
};

size_t BytesOf(cublasLtMatmulAlgoConfigAttributes_t id) {
  for (const Attribute& attribute : kAttributes) {
    if (attribute.id == id) return attribute.bytes;
  }
  throw Failure("unknown attribute of an algorithm");
}

std::string FormatValue(const Attribute& attribute, int64_t value) {
  for (const auto& row : kShapes) {
    if (row.enumeration == attribute.enumeration && row.value == value) {
      return std::string(row.shape);
    }
  }
  return std::to_string(value);
}

}  // namespace

// CUDA hosts are little-endian, so a 16-bit attribute can be read into a zeroed 32-bit integer.
int64_t GetAttribute(const Algorithm& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute) {
  int32_t value = 0;
  size_t written;
  Check(Lt().cublasLtMatmulAlgoConfigGetAttribute(&algorithm, attribute, &value, BytesOf(attribute),
                                                  &written),
        "reading an algorithm's configuration");
  return value;
}

void SetAttribute(Algorithm& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute,
                  int64_t value) {
  Check(
      Lt().cublasLtMatmulAlgoConfigSetAttribute(&algorithm, attribute, &value, BytesOf(attribute)),
      "configuring an algorithm");
}

Configuration ConfigurationOf(const Algorithm& algorithm) {
  Configuration configuration;
  for (const Attribute& attribute : kAttributes) {
    configuration[attribute.name] = GetAttribute(algorithm, attribute.id);
  }
  return configuration;
}

std::string ToString(const Algorithm& algorithm) {
  std::string text;
  for (const Attribute& attribute : kAttributes) {
    const int64_t value = GetAttribute(algorithm, attribute.id);
    if (value == 0 && !text.empty()) continue;
    text += (text.empty() ? "" : " ") + (attribute.name + ("=" + FormatValue(attribute, value)));
  }
  return text;
}

}  // namespace ltgemm
