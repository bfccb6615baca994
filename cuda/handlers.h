// The list of FFI handlers, which are the entry points from XLA.
#pragma once

#include <map>
#include <string>

namespace ltgemm {

// The address of each handler, by its FFI target name.
std::map<std::string, void*> Handlers();

}  // namespace ltgemm
