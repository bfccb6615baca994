// Keeps compiled kernels on disk, one file each, so that later processes need not compile them.
//
// The directory is $JAX_LTGEMM_CACHE_DIR, else $XDG_CACHE_HOME/jax_ltgemm, else
// ~/.cache/jax_ltgemm. An empty JAX_LTGEMM_CACHE_DIR turns the cache off. Any number of threads and
// processes may share it. A damaged entry counts as a miss, and a failure to write is ignored.
#pragma once

#include <string>

namespace ltgemm {

// The code that was stored under exactly this key, or "" if there is none.
std::string ReadFromDiskCache(const std::string& key);

void WriteToDiskCache(const std::string& key, const std::string& code);

}  // namespace ltgemm
