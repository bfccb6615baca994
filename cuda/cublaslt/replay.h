// Replays a launch as a CUDA graph once it has run repeatedly with the same pointers.
//
// cublasLtMatmul takes about 20 microseconds on the host, which is longer than a small product
// takes on the GPU. XLA hides that cost with its own graphs, but makes none for an executable of
// fewer than five kernels.
#pragma once

#include <functional>
#include <list>

#include "cublaslt/matmul.h"

namespace ltgemm {

class GraphCache {
 public:
  // Has the same effect as `enqueue(stream)`. The stream must not be capturing. Between calls, the
  // work that `enqueue` does may differ only through `pointers` and `host_scalars`.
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
