// From a row's summary to its token and its place in the unmasking order.
//
// The long scan skips the rule's few ids, which are "held out", and `judge` folds them back in.
#pragma once

#include "common/summary.h"

namespace dllm_fast {

// Whether any id in [begin, end) is held out.
DLLM_INLINE bool holds_out(const Rule& rule, int32_t begin, int32_t end) {
  bool any = begin <= rule.mask_id && rule.mask_id < end;
  for (int i = 0; i < kMaxSuppressed; ++i) {
    any |= begin <= rule.suppressed[i] && rule.suppressed[i] < end;
  }
  return any;
}

// A logit as the scan sees it: -inf if it is held out or past the row's end.
template <class T>
DLLM_INLINE float scanned_logit(const T* row, int32_t id, int32_t vocab, const Rule& rule) {
  return id < vocab && !holds_out(rule, id, id + 1) ? widen(row[id]) : -kInf;
}

// Positions are committed in the order of a key, (rank << 32) | position. Rank 0 passes the
// threshold; any other is 1 + the bits of the doubt, which sort as the non-negative floats do.
inline constexpr uint32_t kPassed = 0, kIneligible = UINT32_MAX;

DLLM_INLINE uint64_t order_key(uint32_t rank, int32_t position) {
  return uint64_t{rank} << 32 | static_cast<uint32_t>(position);
}

struct Verdict {
  float confidence;
  int32_t token;
  uint32_t rank;
};

// Low for a position that should go first, and exact near 0, where probabilities round to 1.
// `lead` <= 0 is the token's logit less the row's maximum: negative when the mask is on top.
template <class Real>
DLLM_INLINE Real doubt(const Summary<Real>& row, Real lead, Order order) {
  const Real mass = 1 + row.tail;
  if (order == Order::kConfidence) return log1p(row.tail) - lead;  // -log p
  if (order == Order::kEntropy) return log1p(row.tail) - row.weighted / mass;
  if (lead < 0) return 1 + (1 - exponential(lead)) / mass;  // 1 - margin, against the mask
  return (row.tail + exponential(Real(row.second) - Real(row.max))) / mass;
}

template <class Real, class T>
DLLM_INLINE Verdict judge(const Summary<Real>& scanned, const T* row, const Rule& rule) {
  Summary<Real> ranked = scanned;
  if (rule.mask_id >= 0) {
    ranked = merge(ranked, single<Real>(widen(row[rule.mask_id]), rule.mask_id));
  }
  Summary<Real> whole = ranked, choice = scanned;
  for (int i = 0; i < kMaxSuppressed; ++i) {
    const int32_t id = rule.suppressed[i];
    if (id < 0) continue;
    const Summary<Real> entry = single<Real>(widen(row[id]), id);
    whole = merge(whole, entry);
    if ((rule.deferred >> i & 1) && beats(entry, choice)) choice = entry;
  }

  const float confidence = confidence_of(whole);
  const uint32_t last = bit_cast<uint32_t>(float{kInf}) + 1;
  if (!sound(whole) || choice.max == -kInf) {
    int32_t token = 0;  // nothing to choose from; any id that the next pass can embed will do
    while (holds_out(rule, token, token + 1)) ++token;
    return {confidence, token, last};
  }
  if (choice.index != scanned.index) return {confidence, choice.index, last};

  const Real lead = Real(scanned.max) - Real(ranked.max);
  const float probability = static_cast<float>(exponential(lead) / (1 + ranked.tail));
  if (probability >= rule.threshold) return {confidence, choice.index, kPassed};
  const float value = static_cast<float>(doubt(ranked, lead, rule.order));
  return {confidence, choice.index, bit_cast<uint32_t>(value) + 1};
}

// How many positions of row b are committed whether or not they pass the threshold.
DLLM_INLINE int64_t quota(const Step& step, int64_t b) {
  const int64_t k = at(step.k, b), least = step.rule.threshold <= 1;
  return k < least ? least : k;
}

}  // namespace dllm_fast
