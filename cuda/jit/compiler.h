// Our own kernels, compiled through NVRTC when a variant is first needed.
#pragma once

#include <string>
#include <vector>

#include "runtime/libraries.h"

namespace ltgemm {

// Each is NAME=value.
using Macros = std::vector<std::string>;

// The machine code of a source file for an architecture such as "sm_90". It needs no GPU.
std::string Compile(const std::string& file, const Macros& macros, const std::string& architecture);

// Compiles a trivial kernel. Returns "" if that works, and otherwise the reason in one line.
std::string CheckCompiler(const std::string& architecture);

// A kernel of `quantize.cu`, loaded on the current device for the life of the process.
CUfunction FindKernel(const std::string& name, const Macros& macros);

}  // namespace ltgemm
