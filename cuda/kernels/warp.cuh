// What the 32 threads of a warp do together.
#pragma once

__device__ inline int Lane() { return threadIdx.x % 32; }

// The sum of `value` over this lane and all before it.
__device__ inline int RunningSum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0u, value, distance);
    if (Lane() >= distance) value += earlier;
  }
  return value;
}
