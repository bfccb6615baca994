// Chooses the algorithm for a launch. An autotuned choice is made once, and then holds for the life
// of the process and for all GPUs of the same model, so that replicas compute identical results.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cublaslt/algorithms.h"

namespace ltgemm {

// A GPU's name and its number of multiprocessors, which differs between MIG slices.
using GpuModel = std::pair<std::string, int>;
GpuModel CurrentGpuModel();

struct Choice {
  Candidate candidate;
  const char* origin;  // "first", "timed" or "loaded".
};

// The algorithm for this launch on the current device. Autotuning may run candidates on `pointers`,
// which must belong to one of the call's launches.
Algorithm Choose(Matmul& matmul, const Call& call, const Pointers& pointers, CUstream stream);

// Adopts a tuning file's entry: the candidate with this configuration becomes the choice for the
// launch. Returns "" on success, and otherwise the reason.
std::string Adopt(const Launch& launch, const Configuration& configuration);

// The choices made so far for launches with `autotune`. Other launches need no record, because
// their algorithm follows from the launch alone.
std::vector<std::pair<std::pair<GpuModel, Launch>, Choice>> ListChoices();

}  // namespace ltgemm
