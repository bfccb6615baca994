// Reads and writes an algorithm's configuration: its ID, tile shape, split-K count and so on.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "runtime/libraries.h"

namespace ltgemm {

using Algorithm = cublasLtMatmulAlgo_t;

int64_t GetAttribute(const Algorithm& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute);
void SetAttribute(Algorithm& algorithm, cublasLtMatmulAlgoConfigAttributes_t attribute,
                  int64_t value);

// All attributes of an algorithm, by the names that tuning files use.
using Configuration = std::map<std::string, int64_t>;
Configuration ConfigurationOf(const Algorithm& algorithm);

// A readable description, such as "id=66 tile=128x256 stages=64xAUTO cluster=2x1x1".
std::string ToString(const Algorithm& algorithm);

}  // namespace ltgemm
