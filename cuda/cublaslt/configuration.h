// The attributes that tell one algorithm from another.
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

// Every attribute, by the name that tuning files give it.
using Configuration = std::map<std::string, int64_t>;
Configuration ConfigurationOf(const Algorithm& algorithm);

// For people, such as "id=66 tile=128x256 stages=64xAUTO cluster=2x1x1".
std::string ToString(const Algorithm& algorithm);

}  // namespace ltgemm
