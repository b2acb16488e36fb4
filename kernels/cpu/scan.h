// The hot loop: one read of a row, at 11 AVX-512 operations for each vector of logits.
//
// A block is summed against the running maximum, on the bet that it holds no new one. Of n blocks
// in random order only about ln n lose that bet; they are redone from L1. Since the maximum is
// never among the entries summed, the runner-up costs nothing: it is the largest of them.
#pragma once

#include "common/summary.h"
#include "cpu/blocks.h"

namespace dllm_fast::cpu::DLLM_ISA {

// Lane by lane, with d = logit - from and e = exp(d * scale).
struct LaneSums {
  Floats peak = broadcast(-kInf), mass = {}, weighted = {};  // of the logits, of e and of d e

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

// Adds entries that were summed against the summary's own maximum.
DLLM_INLINE void absorb(Summary<double>& summary, const LaneSums& sums) {
  summary.second = lane_max(larger(sums.peak, broadcast(summary.second)));
  summary.tail += lane_sum(sums.mass);
  summary.weighted += lane_sum(sums.weighted);
}

// The block that starts at id `begin`, on its own.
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

template <bool kWeighted, class T>
Summary<double> scan(const Row<T>& row, const HeldOut& held) {
  Summary<double> summary;
  Block block;
  for (int32_t begin = 0; begin < row.vocab;) {
    const int32_t run_end = begin + kRun;
    int32_t end = run_end < row.vocab ? run_end : row.vocab;  // or a held-out id before that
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
    if (begin < run_end && begin < row.vocab) {
      stage(row, begin, held, block);
      summary = merge(summary, summarize_block<kWeighted>(block, begin));
      begin += kBlock;
    }
  }
  return summary;
}

}  // namespace dllm_fast::cpu::DLLM_ISA
