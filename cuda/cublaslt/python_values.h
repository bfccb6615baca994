// Calls and launches as Python spells them. `jax_ltgemm/_extension.pyi` documents the spelling.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "cublaslt/launch.h"

namespace ltgemm {

// By name: the type, the shape and the address.
using Arrays = std::map<std::string, std::tuple<std::string, std::vector<int64_t>, uintptr_t>>;

// The call points into `arrays`.
Call ReadCall(const Arrays& arrays, const nanobind::dict& attributes);

// As in a tuning file.
Launch ReadLaunch(const nanobind::dict& fields);
nanobind::dict WriteLaunch(const Launch& launch);

}  // namespace ltgemm
