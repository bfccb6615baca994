// Which thread block gets which tiles of the grouped product. `grouped.cu` lists the macros.
#pragma once

#include "kernels/grouped.h"
#include "kernels/grouped_tiles.cuh"
#include "kernels/warp.cuh"

namespace ltgemm::grouped {

// The number of clusters, and this block's.
__device__ inline int Clusters() { return gridDim.x / CLUSTER_SIZE; }
__device__ inline int Cluster() { return blockIdx.x / CLUSTER_SIZE; }

// The clusters take turns in rotation, which suits turns that take equally long. Each lane of the
// warp counts the turns of one group, so that many small groups are passed quickly.
__device__ inline void DealInRotation(const Arguments& arguments, int first, int last,
                                      TileQueue& queue) {
  int turn = Cluster();  // Counted from the start of the group `first`.
  for (; first <= last; first += 32) {
    const int own = first + Lane();
    const int turns = own <= last ? GroupTiles(arguments, own).Turns() : 0;
    const int end = RunningSum(turns), total = __shfl_sync(~0u, end, 31);
    for (; turn < total; turn += Clusters()) {
      const int lane = __popc(__ballot_sync(~0u, end <= turn));
      const int begin = __shfl_sync(~0u, end - turns, lane);
      queue.Push(GroupTiles(arguments, first + lane).At(turn - begin));
    }
    turn -= total;
  }
}

// Gives each turn to a cluster that has had little work, which suits turns of different lengths.
// All blocks do the same bookkeeping, and agree without talking to each other.
class LeastBusyDealer {
 public:
  // The work of a stage in which both warpgroups multiply, and of one in which one of them does.
  // The second is more than half, because it loads as much of `b`.
  static constexpr int kFullStage = 3, kHalfStage = 2;

  __device__ LeastBusyDealer() {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) work_[i] = 32 * i + Lane() < Clusters() ? 0 : ~0u;
  }

  __device__ void Deal(const GroupTiles& tiles, int stage_work, TileQueue& queue) {
    // Storing a tile takes about as long as a stage.
    const int turn_work = tiles.Stages() * stage_work + kFullStage;
    for (int dealt = 0; dealt < tiles.Turns();) {
      const unsigned least = LeastWork();
      // One turn at a time would be too slow, so all clusters that are nearly as idle get one.
      int ours = -1;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const bool is_idle = work_[i] - least <= turn_work / 16;
        const unsigned idle_lanes = __ballot_sync(~0u, is_idle);
        const int turn = dealt + __popc(idle_lanes & ((1u << Lane()) - 1));
        if (is_idle && turn < tiles.Turns()) {
          work_[i] += turn_work;
          if (32 * i + Lane() == Cluster()) ours = turn;
        }
        dealt += __popc(idle_lanes);
      }
      ours = __reduce_max_sync(~0u, ours);
      if (ours >= 0) queue.Push(tiles.At(ours));
    }
  }

 private:
  static constexpr int kPerLane = kMaxBlocks / CLUSTER_SIZE / 32;

  __device__ unsigned LeastWork() const {
    unsigned least = ~0u;
#pragma unroll
    for (const unsigned work : work_) least = min(least, work);
    return __reduce_min_sync(~0u, least);
  }

  unsigned work_[kPerLane];  // What has been dealt so far to the clusters 32 * i + Lane().
};

// With ragged rows, half of all groups end in tiles that need only one warpgroup. Dealing those as
// shorter turns gains about 3% on an H100, but can lose 10% unless all of these hold:
//
//   - K is short. Otherwise blocks that are out of step miss each other's operands in L2.
//   - The mean group is tall. Otherwise every tile waits for `b`, and half tiles are no faster.
//   - The mean group has enough work to hide the dealer's visit to it.
__device__ inline bool HalfTilesPay(const Arguments& arguments) {
  constexpr int kMinHeight = 3, kMinStagesPerGroup = 128;
  const int rows = __ldg(arguments.bounds + arguments.groups) - __ldg(arguments.bounds);
  const long long height = rows / arguments.groups / kTileRows;
  const int stages = CeilDiv(arguments.k, kStageK), width = CeilDiv(arguments.n, kTileColumns);
  return stages <= kFewStages && height >= kMinHeight &&
         height * width * stages >= kMinStagesPerGroup;
}

// Deals the turns of all groups to the clusters, and queues this block's tiles.
__device__ inline void ScheduleTiles(const Arguments& arguments) {
  const int groups = arguments.groups;
  TileQueue queue;
  LeastBusyDealer dealer;
  if constexpr (RAGGED_K) {
    for (int group = 0; group < groups; ++group) {
      dealer.Deal(GroupTiles(arguments, group), dealer.kFullStage, queue);
    }
  } else if (groups > 1 && HalfTilesPay(arguments)) {
    for (int group = 0; group < groups; ++group) {
      GroupTiles tiles(arguments, group);
      const GroupTiles halves = tiles.SplitOffHalfTiles();
      dealer.Deal(tiles, dealer.kFullStage, queue);
      dealer.Deal(halves, dealer.kHalfStage, queue);
    }
    // The rows in no group are only stored, which the dealer has no estimate for.
    DealInRotation(arguments, -1, -1, queue);
    DealInRotation(arguments, groups, groups, queue);
  } else {
    DealInRotation(arguments, -1, groups, queue);
  }
  queue.Push({});
}

}  // namespace ltgemm::grouped
