// Our own kernels, compiled through NVRTC when a variant is first needed.
#pragma once

#include <string>
#include <vector>

#include "libraries.h"

namespace ltgemm {

// Each is NAME=value.
using Macros = std::vector<std::string>;

// The machine code of `quantize.cu` for a compute capability such as 90. It needs no GPU.
std::string Compile(const Macros& macros, int capability);

// A kernel of that file, loaded on the current device for the life of the process.
CUfunction FindKernel(const std::string& name, const Macros& macros);

}  // namespace ltgemm
