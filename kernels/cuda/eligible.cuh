// Finds which positions of a row may be committed.
#pragma once

#include "common/decision.h"
#include "cuda/collectives.cuh"

namespace dllm_fast::cuda {

// Returns the position before which the masks of row b may be committed. Every thread of the block
// must call this.
template <int kThreads>
__device__ __forceinline__ int32_t eligible_end(const Step& step, int64_t b, int32_t length) {
  if (step.rule.block_length >= length) return length;
  int32_t first = length;
  for (int32_t i = threadIdx.x; i < length; i += kThreads) {
    if (at(step.unmask_step, b, i) < 0) first = min(first, i);
  }
  return open_block_end(block_min<kThreads>(first), length, step.rule);
}

}  // namespace dllm_fast::cuda
