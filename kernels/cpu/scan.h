// The hot loop. It summarises a position's logits in one read, at 11 AVX-512 operations a vector.
//
// Each block of logits is summed against the running maximum, on the bet that the block holds no
// new maximum. Of n blocks in random order only about ln n lose that bet, and those are redone from
// L1. The maximum is never among the entries summed, so the runner-up costs nothing: it is the
// largest of those entries.
#pragma once

#include "common/summary.h"
#include "cpu/blocks.h"

namespace dllm_fast::cpu::DLLM_ISA {

// Running results for each lane of a vector. With d = logit - from and e = exp(d * scale), `peak`
// is the largest logit, `mass` the sum of e, and `weighted` the sum of d e.
struct LaneSums {
  Floats peak = broadcast(-kInf), mass = {}, weighted = {};

  template <bool kWeighted>
  DLLM_INLINE void add(Floats x, Floats from, float scale) {
    const Exponential e = exponentials(x - from, scale);
    peak = larger(x, peak);
    mass += e.fine * e.coarse;
    if constexpr (kWeighted) weighted += e.fine * (e.d * e.coarse);
  }

  DLLM_INLINE void operator+=(const LaneSums& other) {
    peak = larger(peak, other.peak);
    mass += other.mass;
    weighted += other.weighted;
  }
};

template <bool kWeighted, class T>
DLLM_INLINE LaneSums sum_block(const T* x, Floats from) {
  LaneSums first, second;
#pragma GCC unroll 4
  for (int i = 0; i < kBlock; i += 2 * kLanes) {
    prefetch_past_pair(x + i);
    const Pair pair = load_pair(x + i);
    first.add<kWeighted>(pair.a, from, 1);
    second.add<kWeighted>(pair.b, from, 1);
  }
  first += second;
  return first;
}

// Adds to `summary` the entries that were summed against its own maximum.
DLLM_INLINE void absorb(Summary<double>& summary, const LaneSums& sums) {
  summary.second = lane_max(larger(sums.peak, broadcast(summary.second)));
  summary.tail += lane_sum(sums.mass);
  summary.weighted += lane_sum(sums.weighted);
}

// Returns the summary of one block, whose first id is `begin`. It overwrites the block's maximum.
template <bool kWeighted>
Summary<double> summarize_block(Block& block, int32_t begin) {
  Floats peak = broadcast(-kInf);
  for (int i = 0; i < kBlock; i += kLanes) peak = larger(load<Floats>(block.x + i), peak);
  Summary<double> summary;
  summary.max = lane_max(peak);
  for (int i = 0; i < kBlock; ++i) {
    if (block.x[i] != summary.max) continue;
    summary.index = begin + i;
    block.x[i] = -kInf;
    break;
  }
  absorb(summary, sum_block<kWeighted>(block.x, broadcast(origin(summary.max))));
  return summary;
}

// Returns the summary of a position's logits without the held-out ids. The summary's `weighted` is
// computed only if kWeighted is set.
template <bool kWeighted, class T>
Summary<double> scan(const Row<T>& row, const HeldOut& held) {
  Summary<double> summary;
  Block block;
  for (int32_t begin = 0; begin < row.vocab;) {
    const int32_t run_end = begin + kRun;
    // The fast loop stops at the end of the run or of the vocabulary, or at a held-out id.
    int32_t end = run_end < row.vocab ? run_end : row.vocab;
    for (const int32_t id : held.ids) end = begin <= id && id < end ? id : end;

    const Floats max = broadcast(summary.max), from = broadcast(origin(summary.max));
    LaneSums run;
    for (; begin + kBlock <= end; begin += kBlock) {
      if (row.unconditional) mix(row, begin, block);
      const LaneSums sums = row.unconditional ? sum_block<kWeighted>(block.x, from)
                                              : sum_block<kWeighted>(row.logits + begin, from);
      if (any_above(sums.peak, max)) break;
      run += sums;
    }
    absorb(summary, run);
    // The block that stopped the fast loop has a new maximum or a held-out id, or is cut short.
    if (begin < run_end && begin < row.vocab) {
      stage(row, begin, held, block);
      summary = merge(summary, summarize_block<kWeighted>(block, begin));
      begin += kBlock;
    }
  }
  return summary;
}

}  // namespace dllm_fast::cpu::DLLM_ISA
