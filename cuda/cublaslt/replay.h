// Launches that recur with the same pointers, kept as CUDA graphs.
//
// cublasLtMatmul costs the host about 20 microseconds, longer than a small product runs. XLA hides
// that in its own graphs, but makes none for an executable of fewer than five kernels.
#pragma once

#include <functional>
#include <list>

#include "cublaslt/matmul.h"

namespace ltgemm {

class Replays {
 public:
  // Does what `enqueue(stream)` would. `stream` must not be capturing, and `enqueue` may depend on
  // nothing that changes besides `pointers` and `host_scalars`.
  void Run(const Pointers& pointers, const HostScalars& host_scalars, CUstream stream,
           const std::function<void(CUstream)>& enqueue);

 private:
  struct Entry {
    Pointers pointers;
    HostScalars host_scalars;
    int launches;
    Owned<CUgraphExec, CUresult> graph;
  };

  Entry& Find(const Pointers& pointers, const HostScalars& host_scalars);

  std::list<Entry> entries_;  // Most recently used first.
};

}  // namespace ltgemm
