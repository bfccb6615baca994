// Compiles our kernels at run time with NVRTC. Nothing here needs a GPU.
#pragma once

#include <string>
#include <vector>

namespace ltgemm {

// Preprocessor definitions, each NAME=value. They select a variant of a kernel.
using Macros = std::vector<std::string>;

// A translation unit. It may include any header of `kernels/`, as in "kernels/activations.cuh".
struct Source {
  std::string name, text;
};

// A file of `kernels/`, such as "quantize.cu". CMake embeds them all in the extension.
Source EmbeddedSource(const std::string& name);

// The cubin for an architecture such as "sm_90" or "sm_90a", or the PTX for one such as
// "compute_80". It comes from memory, from the disk cache or from NVRTC, and lives as long as the
// process. A thread waits only for another that is compiling the very same code.
const std::string& Compile(const Source& source, const Macros& macros,
                           const std::string& architecture);

// Compiles a trivial kernel, bypassing the caches. Returns "" if that works, and otherwise the
// reason in one line.
std::string CheckCompiler(const std::string& architecture);

}  // namespace ltgemm
