// The hot loop: one read of a row, at 14 vector operations for each vector of logits.
//
// A block is summed against the running maximum, on the bet that it holds no new one. Of n blocks
// in random order only about ln n lose that bet; they are redone from L1. Since the maximum is
// never among the entries summed, the runner-up costs nothing: it is the largest of them.
#include "cpu/scan.h"

#include "common/verdict.h"
#include "cpu/simd.h"

namespace dllm_fast::cpu::DLLM_ISA {
namespace {

constexpr int kBlock = 256;
constexpr int kRun = 32 * kBlock;  // entries summed in float lanes before they move to a double
constexpr int kPrefetchBytes = 2048, kLineBytes = 64;

struct Sums {
  Floats peak = broadcast(-kInf), tail = {}, weighted = {};

  DLLM_INLINE void operator+=(const Sums& other) {
    peak = larger(peak, other.peak);
    tail += other.tail;
    weighted += other.weighted;
  }
};

// exp(d) = 2^n 2^f, with n = round(d log2 e). Adding 1.5 * 2^23 + 127 rounds to n and leaves
// n + 127 in the low bits, one shift away from the float 2^n. At d = -88 that float is 0, so there
// are no subnormals to stall on, and -inf adds nothing. NaN survives in the polynomial.
template <bool kWeighted>
DLLM_INLINE void add(Sums& sums, Floats x, Floats from) {
  constexpr float kRound = 0x1.8p23f + 127;
  const Floats d = larger(broadcast(-88), x - from);
  const Floats rounded = d * kLog2E + kRound;
  const Floats f = d * kLog2E - (rounded - kRound);
  // Minimax for 2^f on [-1/2, 1/2], exact at 0; relative error under 2e-7.
  Floats p = f * 1.32647272e-3f + 9.67151295e-3f;
  p = p * f + 5.55073373e-2f;
  p = p * f + 2.40222421e-1f;
  p = p * f + 6.93146978e-1f;
  p = p * f + 1;
  const Floats power = bit_cast<Floats>(bit_cast<Words>(rounded) << 23);
  sums.peak = larger(x, sums.peak);
  sums.tail += p * power;
  if constexpr (kWeighted) sums.weighted += d * p * power;
}

template <bool kWeighted, class T>
DLLM_INLINE Sums sum_block(const T* x, Floats from) {
  Sums first, second;
#pragma GCC unroll 2
  for (int i = 0; i < kBlock; i += 2 * kLanes) {
    // The arithmetic fills the reorder buffer, so loads alone would not run far enough ahead.
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(x + i) + kPrefetchBytes;
    for (size_t line = 0; line < 2 * kLanes * sizeof(T); line += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
    }
    const Pair pair = load_pair(x + i);
    add<kWeighted>(first, pair.a, from);
    add<kWeighted>(second, pair.b, from);
  }
  first += second;
  return first;
}

// Adds entries that were summed against the summary's own maximum.
DLLM_INLINE void absorb(Summary<double>& summary, const Sums& sums) {
  summary.second = lane_max(larger(sums.peak, broadcast(summary.second)));
  summary.tail += lane_sum(sums.tail);
  summary.weighted += lane_sum(sums.weighted);
}

// Any block at all: one with a new maximum, a held-out id or the row's ragged end.
template <bool kWeighted, class T>
Summary<double> summarize_block(const T* row, int32_t begin, int32_t vocab, const Rule& rule) {
  alignas(64) float x[kBlock];
  const int count = vocab - begin < kBlock ? vocab - begin : kBlock;
  for (int i = 0; i < count; ++i) x[i] = widen(row[begin + i]);
  for (int i = count; i < kBlock; ++i) x[i] = -kInf;
  const auto skip = [&](int32_t id) {
    if (begin <= id && id < begin + count) x[id - begin] = -kInf;
  };
  skip(rule.mask_id);
  for (const int32_t id : rule.suppressed) skip(id);

  Floats peak = broadcast(-kInf);
  for (int i = 0; i < kBlock; i += kLanes) peak = larger(load<Floats>(x + i), peak);
  Summary<double> summary;
  summary.max = lane_max(peak);
  for (int i = 0; i < kBlock; ++i) {
    if (x[i] != summary.max) continue;
    summary.index = begin + i;
    x[i] = -kInf;
    break;
  }
  absorb(summary, sum_block<kWeighted>(x, broadcast(origin(summary.max))));
  return summary;
}

template <bool kWeighted, class T>
Summary<double> summarize_row(const T* row, int32_t vocab, const Rule& rule) {
  Summary<double> summary;
  for (int32_t begin = 0; begin < vocab;) {
    const int32_t run_end = begin + kRun;
    int32_t end = run_end < vocab ? run_end : vocab;  // or the first held-out id before that
    const auto stop_at = [&](int32_t id) { end = begin <= id && id < end ? id : end; };
    stop_at(rule.mask_id);
    for (const int32_t id : rule.suppressed) stop_at(id);

    const Floats max = broadcast(summary.max), from = broadcast(origin(summary.max));
    Sums run;
    for (; begin + kBlock <= end; begin += kBlock) {
      const Sums block = sum_block<kWeighted>(row + begin, from);
      if (any_above(block.peak, max)) break;
      run += block;
    }
    absorb(summary, run);
    if (begin < run_end && begin < vocab) {
      summary = merge(summary, summarize_block<kWeighted>(row, begin, vocab, rule));
      begin += kBlock;
    }
  }
  return summary;
}

}  // namespace

Summary<double> scan(const Logits& logits, int64_t b, int64_t position, const Rule& rule) {
  return with_dtype(logits.dtype, [&](auto element) {
    const auto* row = row_of<decltype(element)>(logits, b, position);
    const auto vocab = static_cast<int32_t>(logits.vocab);
    return rule.order == Order::kEntropy ? summarize_row<true>(row, vocab, rule)
                                         : summarize_row<false>(row, vocab, rule);
  });
}

}  // namespace dllm_fast::cpu::DLLM_ISA
