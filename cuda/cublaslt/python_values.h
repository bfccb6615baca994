// Converts calls and launches from and to Python values, which `jax_ltgemm/_extension.pyi`
// documents.
#pragma once

#include <nanobind/nanobind.h>

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "cublaslt/launch.h"

namespace ltgemm {

// Each buffer's type, shape and address, by its name.
using Arrays = std::map<std::string, std::tuple<std::string, std::vector<int64_t>, uintptr_t>>;

// The returned call points into `arrays`, which must outlive it.
Call ReadCall(const Arrays& arrays, const nanobind::dict& attributes);

// These use the fields of a tuning file's entry.
Launch ReadLaunch(const nanobind::dict& fields);
nanobind::dict WriteLaunch(const Launch& launch);

}  // namespace ltgemm
