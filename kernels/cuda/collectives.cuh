// Reductions over a warp or a block. Each has one fixed order, and every thread gets the result.
#pragma once

#include <cstdint>

namespace dllm_fast::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffu;

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

// Sums each of `values` over the block. All of the sums share one pair of barriers.
template <int kThreads, int kCount>
__device__ __forceinline__ void block_sums(float (&values)[kCount]) {
  __shared__ float warps[kCount][kThreads / kWarp];
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float sum = warp_sum(values[i]);
    if (threadIdx.x % kWarp == 0) warps[i][threadIdx.x / kWarp] = sum;
  }
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = 0;
#pragma unroll
    for (const float sum : warps[i]) values[i] += sum;
  }
  __syncthreads();  // before the next call overwrites `warps`
}

template <int kThreads, class Integer>
__device__ __forceinline__ Integer block_min(Integer value) {
  __shared__ Integer warps[kThreads / kWarp];
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = min(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
#pragma unroll
  for (const Integer other : warps) value = min(value, other);
  __syncthreads();  // before the next call overwrites `warps`
  return value;
}

}  // namespace dllm_fast::cuda
