// Last launch: merge each row's pieces, then write probabilities or take the unmasking step.
#pragma once

#include "cuda/eligible.cuh"
#include "cuda/partials.cuh"

namespace dllm_fast::cuda {

inline constexpr int kFinishThreads = 256;

// Grid: a thread for each row of logits.
__global__ void __launch_bounds__(kFinishThreads)
    confidence_kernel(Partials partials, float* confidence, int64_t* token) {
  const int64_t row = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  if (row >= partials.rows) return;
  const Summary<float> summary = partials.merged(row);
  confidence[row] = confidence_of(summary);
  token[row] = token_of(summary);
}

// Grid: a thread for each token, of which a row has `count`.
template <class T>
__global__ void __launch_bounds__(kFinishThreads)
    log_probability_kernel(Logits logits, Partials partials, const int64_t* tokens, int64_t count,
                           float* out) {
  const int64_t i = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x, row = i / count;
  if (row >= partials.rows) return;
  const Row<T> own = row_of<T>(logits, {}, row / logits.length, row % logits.length);
  out[i] = log_probability_of(partials.merged(row), own, tokens[i]);
}

// Grid: a block for each row of the batch. A thread keeps the same positions throughout, so the
// two shared arrays are private storage and need no barrier.
template <class T>
__global__ void __launch_bounds__(kFinishThreads, /*blocks for each SM, so no spills*/ 1)
    unmask_kernel(Logits logits, Step step, Workspace workspace) {
  __shared__ int32_t ranks[kMaxLength], tokens[kMaxLength];
  const int64_t b = blockIdx.x;
  const auto length = static_cast<int32_t>(logits.length);
  const int64_t count = quota(step, b), now = step_number(step, b);
  const int32_t end = eligible_end<kFinishThreads>(step, b, length);

  for (int32_t i = threadIdx.x; i < length; i += kFinishThreads) {
    const bool eligible = i < end && at(step.unmask_step, b, i) < 0;
    const Row<T> row = row_of<T>(logits, step.guidance, b, i);
    Verdict verdict = judge(workspace.own.merged(b * length + i), row.unguided(), step);
    if (eligible && row.unconditional) {
      const Verdict guided = judge(workspace.guided.merged(b * length + i), row, step);
      verdict = {with_guided(verdict.confidence, guided.confidence), guided.choice};
    }
    if (eligible && workspace.drawn) verdict.choice = workspace.drawn[b * length + i];
    at(step.trace, b, i) = verdict.confidence;
    tokens[i] = verdict.choice.token;
    ranks[i] = eligible ? final_rank(verdict.choice.rank, step, b, i) : kIneligible;
  }

  // Raise `bound` past the next smallest key, `count` times. The counts of a whole decode add up
  // to the length, so this is one round a token, where a sort would cost more at every step.
  const int64_t none = order_key(kIneligible, 0);
  int64_t bound = order_key(kPassed, 0);
  for (int64_t round = 0; round < count; ++round) {
    int64_t next = none;
    for (int32_t i = threadIdx.x; i < end; i += kFinishThreads) {
      const int64_t key = order_key(ranks[i], i);
      if (key >= bound) next = min(next, key);
    }
    next = block_min<kFinishThreads>(next);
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
