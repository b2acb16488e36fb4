// The last launch of each operation. It merges the summaries of each position's pieces, and then
// writes probabilities or takes the unmasking step.
#pragma once

#include "cuda/eligible.cuh"
#include "cuda/partials.cuh"

namespace dllm_fast::cuda {

inline constexpr int kFinishThreads = 256;

// Writes the results of `sample`. The grid has a thread for each position.
__global__ void __launch_bounds__(kFinishThreads) sample_kernel(Workspace workspace, Samples out) {
  const int64_t row = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  if (row >= workspace.own.rows) return;
  if (workspace.drawn) return report(workspace.drawn[row], out, row);
  const Summary<float> summary = workspace.own.merged(row);
  const Choice best = choose(summary.index, summary, 0.f, 0.f, Rule{Order::kEntropy}, 0);
  report(has_softmax(summary) ? best : Choice{0, kLast}, out, row);
}

// Writes log p. The grid has a thread for each token, of which a position has `count`.
template <class T>
__global__ void __launch_bounds__(kFinishThreads)
    log_probability_kernel(Logits logits, Partials partials, const int64_t* tokens, int64_t count,
                           float* out) {
  const int64_t i = int64_t{blockIdx.x} * kFinishThreads + threadIdx.x;
  const int64_t row = i / count;
  if (row >= partials.rows) return;
  const Row<T> own = row_of<T>(logits, {}, row / logits.length, row % logits.length);
  out[i] = log_probability_of(partials.merged(row), own, tokens[i]);
}

// Ranks a row's positions and commits the best. The grid has a block for each row of the batch. A
// thread keeps the same positions throughout, so the two shared arrays need no barrier.
template <class T>
__global__ void __launch_bounds__(kFinishThreads, /*blocks for each SM, so no spills*/ 1)
    unmask_kernel(Logits logits, Step step, Workspace workspace) {
  __shared__ int32_t ranks[kMaxLength], tokens[kMaxLength];
  const int64_t b = blockIdx.x;
  const auto length = static_cast<int32_t>(logits.length);
  const int64_t count = min_commits(step, b);
  const int64_t now = step_number(step, b);
  const int32_t end = eligible_end<kFinishThreads>(step, b, length);

  for (int32_t i = threadIdx.x; i < length; i += kFinishThreads) {
    const bool eligible = i < end && at(step.unmask_step, b, i) < 0;
    const Row<T> row = row_of<T>(logits, step.guidance, b, i);
    const int64_t place = b * length + i;
    Decision decision = greedy_decision(workspace.own.merged(place), row.unguided(), step, b);
    if (eligible && row.unconditional) {
      const Decision guided = greedy_decision(workspace.guided.merged(place), row, step, b);
      decision = {with_guided(decision.confidence, guided.confidence), guided.choice};
    }
    if (eligible && workspace.drawn) decision.choice = workspace.drawn[place];
    at(step.trace, b, i) = decision.confidence;
    tokens[i] = decision.choice.token;
    ranks[i] = eligible ? final_rank(decision.choice.rank, step, b, i) : kIneligible;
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
