#include "replay.h"

#include <algorithm>

namespace ltgemm {
namespace {

constexpr size_t kMostEntries = 16;
// Making a graph costs about as much as this many launches.
constexpr int kLaunchesBeforeGraph = 16;

Owned<CUgraphExec, CUresult> Record(const std::function<void(CUstream)>& launch) {
  // Not on XLA's stream, where other threads' work would be recorded too.
  CUstream stream;
  Check(Cuda().cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING), "creating a stream");
  const Owned<CUstream, CUresult> owned_stream(stream, Cuda().cuStreamDestroy);

  Check(Cuda().cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED), "starting a graph");
  launch(stream);
  CUgraph graph;
  Check(Cuda().cuStreamEndCapture(stream, &graph), "ending a graph");
  const Owned<CUgraph, CUresult> owned_graph(graph, Cuda().cuGraphDestroy);

  CUgraphExec executable;
  Check(Cuda().cuGraphInstantiateWithFlags(&executable, graph, 0), "instantiating a graph");
  return {executable, Cuda().cuGraphExecDestroy};
}

}  // namespace

Replays::Entry& Replays::Find(const Pointers& pointers, const HostScalars& host_scalars) {
  auto found = std::find_if(entries_.begin(), entries_.end(), [&](const Entry& entry) {
    return entry.pointers == pointers && entry.host_scalars.words == host_scalars.words;
  });
  if (found == entries_.end()) {
    if (entries_.size() < kMostEntries) entries_.push_back({{}, {}, 0, {nullptr, nullptr}});
    found = std::prev(entries_.end());
    *found = {pointers, host_scalars, 0, {nullptr, nullptr}};
  }
  entries_.splice(entries_.begin(), entries_, found);
  return *found;
}

void Replays::Run(const Pointers& pointers, const HostScalars& host_scalars, CUstream stream,
                  const std::function<void(CUstream)>& launch) {
  Entry& entry = Find(pointers, host_scalars);
  if (!entry.graph) {
    if (++entry.launches <= kLaunchesBeforeGraph) return launch(stream);
    entry.graph = Record(launch);
  }
  Check(Cuda().cuGraphLaunch(entry.graph.get(), stream), "replaying the product");
}

}  // namespace ltgemm
