// Second launch: merge each row's pieces, then write confidences or take the unmasking step.
#pragma once

#include "common/verdict.h"
#include "cuda/partials.cuh"

namespace dllm_fast::cuda {

inline constexpr int kFinishThreads = 256;

// Grid: a thread for each row of logits.
__global__ void __launch_bounds__(kFinishThreads)
    confidence_kernel(Partials partials, float* confidence, int64_t* token) {
  const int64_t row = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  if (row >= partials.rows) return;
  const Summary<float> summary = partials.merged<Order::kConfidence>(row);
  confidence[row] = confidence_of(summary);
  token[row] = token_of(summary);
}

// The least value in the block, in every thread.
__device__ __forceinline__ uint64_t block_min(uint64_t value) {
  __shared__ uint64_t warps[kFinishThreads / kWarp];
#pragma unroll
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    value = min(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  if (threadIdx.x % kWarp == 0) warps[threadIdx.x / kWarp] = value;
  __syncthreads();
#pragma unroll
  for (const uint64_t other : warps) value = min(value, other);
  __syncthreads();  // before the next call overwrites `warps`
  return value;
}

// Grid: a block for each row of the batch. A thread keeps the same positions throughout, so the
// two shared arrays are private storage and need no barrier.
template <class T, Order kOrder>
__global__ void __launch_bounds__(kFinishThreads)
    unmask_kernel(Logits logits, Step step, Partials partials) {
  __shared__ uint32_t ranks[kMaxLength];
  __shared__ int32_t tokens[kMaxLength];
  const int64_t b = blockIdx.x;
  const auto length = static_cast<int32_t>(logits.length);
  const int64_t count = quota(step, b), now = at(step.step, b);

  int32_t first_masked = length;
  for (int32_t i = threadIdx.x; i < length; i += kFinishThreads) {
    const bool masked = at(step.unmask_step, b, i) < 0;
    const Summary<float> summary = partials.merged<kOrder>(b * length + i);
    const Verdict verdict = judge(summary, row_of<T>(logits, b, i), step.rule);
    at(step.trace, b, i) = verdict.confidence;
    tokens[i] = verdict.token;
    ranks[i] = masked ? verdict.rank : kIneligible;
    if (masked) first_masked = min(first_masked, i);
  }

  int32_t end = length;
  if (const int32_t block = step.rule.block_length; block < length) {
    end = min(end, (static_cast<int32_t>(block_min(first_masked)) / block + 1) * block);
  }

  // Raise `bound` past the next smallest key, `count` times. The counts of a whole decode add up
  // to the length, so this is one round a token, where a sort would cost more at every step.
  const uint64_t none = order_key(kIneligible, 0);
  uint64_t bound = 0;
  for (int64_t round = 0; round < count; ++round) {
    uint64_t next = none;
    for (int32_t i = threadIdx.x; i < end; i += kFinishThreads) {
      const uint64_t key = order_key(ranks[i], i);
      if (key >= bound) next = min(next, key);
    }
    next = block_min(next);
    if (next == none) break;
    bound = next + 1;
  }

  for (int32_t i = threadIdx.x; i < end; i += kFinishThreads) {
    if (ranks[i] != kPassed && order_key(ranks[i], i) >= bound) continue;
    at(step.tokens, b, i) = tokens[i];
    at(step.unmask_step, b, i) = now;
  }
}

}  // namespace dllm_fast::cuda
