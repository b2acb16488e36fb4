// Finds the cut-off of top-k or top-p by radix selection. A pass makes a histogram of the entries
// in a bracket of ordinals, and the bin that holds the cut-off becomes the next bracket. bfloat16
// takes at most two passes and float32 three. An entry outside the bracket costs only a comparison.
#pragma once

#include "cpu/blocks.h"

namespace dllm_fast::cpu::DLLM_ISA {

inline constexpr int kBins = 2048;

DLLM_INLINE Ints ordinals(Floats x) {
  const auto bits = bit_cast<Words>(x);
  return bit_cast<Ints>(bit_cast<Ints>(bits) < 0 ? 0x80000000u - bits : bits);
}

// Packs together the entries that lie in [low, high), and calls visit(x, count) on a batch at a
// time. -inf pads a batch to whole vectors. `visit` may raise `low`.
template <class T, class Visit>
DLLM_INLINE void for_each_between(const Row<T>& row, const HeldOut& held, const float& low,
                                  float high, Visit visit) {
  alignas(64) float batch[2 * kBlock + kLanes];
  int count = 0;
  const auto flush = [&] {
    store(batch + count, broadcast(-kInf));
    visit(batch, count);
    count = 0;
  };
  for_each_block(row, 0, row.vocab, held, [&](const auto* x) {
    const Floats lows = broadcast(low), highs = broadcast(high);
    float* out = batch + count;
    for (int i = 0; i < kBlock; i += 2 * kLanes) {
      const Pair pair = load_pair(x + i);
      out += append_between(out, pair.a, lows, highs);
      out += append_between(out, pair.b, lows, highs);
    }
    count = static_cast<int>(out - batch);
    if (count >= kBlock) flush();
  });
  if (count) flush();
}

// Returns the greatest logit in [least, max] such that the logits at or above it weigh more than
// `target`. If there is no such logit, the result is about `least`. weights_of(x) returns the
// weights of a vector of logits.
template <class T, class Weights>
float find_cutoff(const Row<T>& row, const HeldOut& held, float least, float max, double target,
                  Weights weights_of) {
  const int zero_bits = row.zero_bits();
  const auto logit_at = [&](int64_t key) { return from_ordinal(key * (int64_t{1} << zero_bits)); };
  int64_t low = ordinal(least) >> zero_bits, high = (ordinal(max) >> zero_bits) + 1;
  while (high - low > 1) {
    int shift = 0;
    while ((high - low - 1) >> shift >= kBins) ++shift;
    const auto last = static_cast<uint32_t>((high - low - 1) >> shift);
    double bins[kBins];
    for (uint32_t bin = 0; bin <= last; ++bin) bins[bin] = 0;

    // As soon as the bins above the lowest bin pass the target alone, the lowest bin is dropped,
    // and fewer of the remaining logits get through. At the end, the lowest bin holds the cut-off.
    uint32_t lowest = 0;
    double total = 0;  // of the bins from `lowest` up
    float floor = logit_at(low);
    for_each_between(row, held, floor, logit_at(high), [&](const float* x, int count) {
      alignas(64) float weights[2 * kBlock];
      alignas(64) uint32_t places[2 * kBlock];
      Floats sum = {};
      for (int i = 0; i < count; i += kLanes) {
        const auto logits = load<Floats>(x + i);
        const Floats weight = weights_of(logits);
        const Words key = bit_cast<Words>(ordinals(logits) >> zero_bits);
        const Words place = (key - static_cast<uint32_t>(low)) >> shift;
        store(weights + i, weight);
        store(places + i, place < last ? place : last);  // a thread may compare subnormals as 0
        sum += weight;
      }
#pragma GCC unroll 8
      for (int i = 0; i < count; ++i) bins[places[i]] += weights[i];
      total += lane_sum(sum);
      while (lowest < last && total - bins[lowest] > target) total -= bins[lowest++];
      floor = logit_at(low + (int64_t{lowest} << shift));
    });

    target -= total - bins[lowest];
    low += int64_t{lowest} << shift;
    if (lowest < last) high = low + (int64_t{1} << shift);
  }
  return logit_at(low);
}

}  // namespace dllm_fast::cpu::DLLM_ISA
