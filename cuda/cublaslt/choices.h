// Chooses each launch's algorithm. A tuned one is chosen once, for the life of the process and for
// all GPUs of one model, so that replicas compute the same bits.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "cublaslt/algorithms.h"

namespace ltgemm {

// A GPU's name and its number of multiprocessors, which differs between MIG slices.
using Model = std::pair<std::string, int>;
Model CurrentModel();

struct Choice {
  Candidate candidate;
  const char* origin;  // "first", "timed" or "loaded".
};

// For the current device. It may time algorithms on these pointers, which are of one of the call's
// launches.
Algorithm Choose(Matmul& matmul, const Call& call, const Pointers& pointers, CUstream stream);

// Makes the candidate with this configuration the launch's choice. Says why if it cannot.
std::string Adopt(const Launch& launch, const Configuration& configuration);

// The choices for launches with `autotune`. The others' follow from the launch alone.
std::vector<std::pair<std::pair<Model, Launch>, Choice>> ListChoices();

}  // namespace ltgemm
