#include "cublaslt/replay.h"

#include <algorithm>

namespace ltgemm {
namespace {

constexpr size_t kMaxEntries = 16;
// Making a graph costs about as much as this many launches.
constexpr int kLaunchesBeforeGraph = 16;

// Returns null if no graph can be made, for example because memory is short or another thread
// synchronised the device. If the launch itself fails, the caller sees that error when it launches
// without a graph.
Owned<CUgraphExec, CUresult> TryToRecord(const std::function<void(CUstream)>& enqueue) try {
  // Capture on a new stream. On XLA's stream, other threads' work would be recorded too.
  const auto stream = MakeStream();
  Check(Cuda().cuStreamBeginCapture(stream.get(), CU_STREAM_CAPTURE_MODE_RELAXED), "capturing");
  auto end_capture = [&] {
    CUgraph graph;
    Check(Cuda().cuStreamEndCapture(stream.get(), &graph), "ending a graph");
    return Owned<CUgraph, CUresult>(graph, Cuda().cuGraphDestroy);
  };
  try {
    enqueue(stream.get());
  } catch (const Failure&) {
    end_capture();
    throw;
  }
  CUgraphExec executable;
  Check(Cuda().cuGraphInstantiateWithFlags(&executable, end_capture().get(), 0), "making a graph");
  return {executable, Cuda().cuGraphExecDestroy};
} catch (const Failure&) {
  return {nullptr, nullptr};
}

}  // namespace

GraphCache::Entry& GraphCache::Find(const Pointers& pointers, const HostScalars& host_scalars) {
  auto found = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) {
    return entry.pointers == pointers && entry.host_scalars.words == host_scalars.words;
  });
  if (found == entries_.end()) {
    if (entries_.size() < kMaxEntries) entries_.push_back({{}, {}, 0, {nullptr, nullptr}});
    found = std::prev(entries_.end());
    *found = {pointers, host_scalars, 0, {nullptr, nullptr}};
  }
  entries_.splice(entries_.begin(), entries_, found);
  return *found;
}

void GraphCache::Run(const Pointers& pointers, const HostScalars& host_scalars, CUstream stream,
                     const std::function<void(CUstream)>& enqueue) {
  Entry& entry = Find(pointers, host_scalars);
  if (!entry.graph && ++entry.launches > kLaunchesBeforeGraph) {
    entry.launches = 0;
    entry.graph = TryToRecord(enqueue);
  }
  if (!entry.graph) return enqueue(stream);
  Check(Cuda().cuGraphLaunch(entry.graph.get(), stream), "replaying the product");
}

}  // namespace ltgemm
