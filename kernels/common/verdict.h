// From a row's summary to its best token and its place in the unmasking order.
//
// The long scan skips the rule's few ids, which are "held out", and `judge` folds them back in.
#pragma once

#include "common/noise.h"
#include "common/row.h"
#include "common/summary.h"

namespace dllm_fast {

// Positions are committed in the order of a key, (rank << 32) + position. A rank is the ordinal
// of a doubt, or one of these, which lie beyond every float's.
inline constexpr int32_t kPassed = INT32_MIN, kLast = INT32_MAX - 1, kIneligible = INT32_MAX;

DLLM_INLINE int64_t order_key(int32_t rank, int32_t position) {
  return rank * (int64_t{1} << 32) + position;
}

struct Choice {
  int32_t token, rank;
};

struct Verdict {
  float confidence;
  Choice choice;
};

template <class Real, class T>
DLLM_INLINE Summary<Real> held_entry(const Row<T>& row, int32_t id) {
  return id < 0 ? Summary<Real>{} : single<Real>(row[id], id);
}

DLLM_INLINE bool is_deferred(const Rule& rule, int slot) { return rule.deferred >> slot & 1; }

// Low for a position that should go first, and exact near 0, where probabilities round to 1.
// `lead` <= 0 is the token's logit less the row's maximum: negative when the mask is on top.
template <class Real>
DLLM_INLINE Real doubt(const Summary<Real>& row, Real lead, Order order) {
  const Real mass = 1 + row.tail;
  if (order == Order::kEntropy) return log1p(row.tail) - row.weighted / mass;
  if (order != Order::kMargin) return log1p(row.tail) - lead;  // -log p
  if (lead < 0) return 1 + (1 - exponential(lead)) / mass;     // 1 - margin, against the mask
  return (row.tail + exponential(Real(row.second) - Real(row.max))) / mass;
}

// log p = (logit - max) - log(1 + tail). Both terms are at most 0, so nothing cancels.
template <class Real, class T>
DLLM_INLINE float log_probability_of(const Summary<Real>& summary, const Row<T>& row, int64_t id) {
  if (id < 0 || id >= row.vocab || !sound(summary)) return kNaN;
  const Real lead = Real(row[static_cast<int32_t>(id)]) - Real(summary.max);
  return static_cast<float>(lead - log1p(summary.tail));
}

template <class Real>
DLLM_INLINE bool passes(const Summary<Real>& row, Real lead, const Rule& rule) {
  return static_cast<float>(exponential(lead) / (1 + row.tail)) >= rule.threshold;
}

template <class Real, class T>
DLLM_INLINE Verdict judge(const Summary<Real>& scanned, const Row<T>& row, const Step& step) {
  const Rule& rule = step.rule;
  const Summary<Real> ranked = merge(scanned, held_entry<Real>(row, rule.mask_id));
  Summary<Real> whole = ranked, best = scanned;
  for (int slot = 0; slot < kMaxSuppressed; ++slot) {
    const int32_t id = rule.suppressed[slot].value;
    if (id < 0) continue;
    const Summary<Real> entry = held_entry<Real>(row, id);
    whole = merge(whole, entry);
    if (is_deferred(rule, slot) && beats(entry, best)) best = entry;
  }

  const float confidence = confidence_of(whole);
  if (!sound(whole) || best.max == -kInf) {
    int32_t token = 0;  // nothing to choose from; any id that the next pass can embed will do
    while (HeldOut(step).has(token)) ++token;
    return {confidence, {token, kLast}};
  }
  if (best.index != scanned.index) return {confidence, {best.index, kLast}};

  const Real lead = Real(scanned.max) - Real(ranked.max);
  if (passes(ranked, lead, rule)) return {confidence, {best.index, kPassed}};
  return {confidence, {best.index, ordinal(static_cast<float>(doubt(ranked, lead, rule.order)))}};
}

// The trace is the unguided row's confidence. It also reports a guided row that has no softmax.
DLLM_INLINE float with_guided(float own, float guided) { return guided == guided ? own : guided; }

// A random order takes the place of the doubt. What passes still goes first, and what is last,
// last.
DLLM_INLINE int32_t final_rank(int32_t rank, const Step& step, int64_t b, int32_t position) {
  const bool shuffled = step.rule.order == Order::kRandom && rank != kPassed && rank != kLast;
  return shuffled ? noise_of(step, b, position).turn : rank;
}

// Where the block ends that holds a row's first mask. The masks before there are eligible.
DLLM_INLINE int32_t open_block_end(int32_t first_masked, int32_t length, const Rule& rule) {
  if (rule.block_length >= length) return length;
  const int32_t end = (first_masked / rule.block_length + 1) * rule.block_length;
  return end < length ? end : length;
}

// How many positions of row b are committed whether or not they pass the threshold.
DLLM_INLINE int64_t quota(const Step& step, int64_t b) {
  const int64_t k = at(step.k, b), least = step.rule.threshold <= 1;
  return k < least ? least : k;
}

}  // namespace dllm_fast
