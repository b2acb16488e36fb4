// Turns the summary of a position's logits into its best token and its rank in the unmasking order.
//
// The scan of the vocabulary skips the mask and the suppressed ids, which are "held out", so that
// its loop needs no special cases. `greedy_decision` merges those few logits back in.
#pragma once

#include "common/noise.h"
#include "common/row.h"
#include "common/summary.h"

namespace dllm_fast {

// A position's rank says how early it is committed, lowest first. A rank is the ordinal of the
// position's `doubt`, or one of these values, which lie beyond every float's ordinal:
//   kPassed      the token passes the threshold, so the position is always committed
//   kLast        the token is deferred, or there is no token to choose
//   kIneligible  the position is committed already, or lies beyond the open block
inline constexpr int32_t kPassed = INT32_MIN, kLast = INT32_MAX - 1, kIneligible = INT32_MAX;

// Returns the key that sorts positions by rank, and equal ranks from left to right.
DLLM_INLINE int64_t order_key(int32_t rank, int32_t position) {
  return rank * (int64_t{1} << 32) + position;
}

// The token that a position gets if it is committed, and the position's rank. The rank follows from
// the token's probability and the position's doubt. Each is NaN if the rank did not need it.
struct Choice {
  int32_t token, rank;
  float probability = kNaN, doubt = kNaN;
};

// Writes a choice as the result of `sample` for the i-th position of the batch.
DLLM_INLINE void report(const Choice& choice, const Samples& out, int64_t i) {
  out.token[i] = choice.token;
  out.probability[i] = choice.probability;
  if (out.entropy) out.entropy[i] = choice.doubt;
}

// Everything that a step needs to know of one position. `confidence` goes into the trace.
struct Decision {
  float confidence;
  Choice choice;
};

// Returns the summary of one held-out id's logit, or an empty summary if the id is -1.
template <class Real, class T>
DLLM_INLINE Summary<Real> held_entry(const Row<T>& row, int32_t id) {
  return id < 0 ? Summary<Real>{} : single<Real>(row[id], id);
}

DLLM_INLINE bool is_deferred(const Rule& rule, int slot) { return rule.deferred >> slot & 1; }

// Returns a position's "doubt", which is how far the position falls short of certainty. By `order`,
// this is -log p, 1 - margin or the entropy. The least doubt goes first. A doubt stays exact near
// 0, where probabilities round to 1.
//
// `lead` is the token's logit less the row's maximum. It is negative when the token is not on top,
// as when the mask is, and 0 otherwise.
template <class Real>
DLLM_INLINE Real doubt(const Summary<Real>& row, Real lead, Order order) {
  const Real mass = 1 + row.tail;
  if (order == Order::kEntropy) return log1p(row.tail) - row.weighted / mass;
  if (order != Order::kMargin) return log1p(row.tail) - lead;  // -log p
  if (lead < 0) return 1 + (1 - exponential(lead)) / mass;     // 1 - margin, against the mask
  return (row.tail + exponential(Real(row.second) - Real(row.max))) / mass;
}

// Returns log p = (logit - max) - log(1 + tail). Both terms are at most 0, so nothing cancels.
template <class Real, class T>
DLLM_INLINE float log_probability_of(const Summary<Real>& summary, const Row<T>& row, int64_t id) {
  if (id < 0 || id >= row.vocab || !has_softmax(summary)) return kNaN;
  const Real lead = Real(row[static_cast<int32_t>(id)]) - Real(summary.max);
  return static_cast<float>(lead - log1p(summary.tail));
}

DLLM_INLINE float threshold_of(const Rule& rule, int64_t b) {
  return at(rule.thresholds, b, rule.threshold);
}

// Returns the choice of a token whose logit is `lead`, as for `doubt`, at a position of row b. The
// position's doubt is that of the token whose logit is `judged`.
template <class Real>
DLLM_INLINE Choice choose(int32_t token, const Summary<Real>& row, Real lead, Real judged,
                          const Rule& rule, int64_t b) {
  const auto probability = static_cast<float>(exponential(lead) / (1 + row.tail));
  if (probability >= threshold_of(rule, b)) return {token, kPassed, probability};
  const auto value = static_cast<float>(doubt(row, judged, rule.order));
  return {token, ordinal(value), probability, value};
}

// Returns the decision for a position of row b that takes its likeliest allowed token. `scanned` is
// the summary of the position's logits without the held-out ids.
template <class Real, class T>
DLLM_INLINE Decision greedy_decision(const Summary<Real>& scanned, const Row<T>& row,
                                     const Step& step, int64_t b) {
  const Rule& rule = step.rule;
  // `ranked` adds the mask, and ranks the position. `whole` adds every id, and gives the trace.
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
  if (!has_softmax(whole) || best.max == -kInf) {
    int32_t token = 0;  // nothing to choose from; any id that the next pass can embed will do
    while (HeldOut(step).has(token)) ++token;
    return {confidence, {token, kLast}};
  }
  // A deferred id has won, so the position goes last.
  if (best.index != scanned.index) return {confidence, {best.index, kLast}};

  const Real lead = Real(scanned.max) - Real(ranked.max);
  return {confidence, choose(best.index, ranked, lead, lead, rule, b)};
}

// Returns the trace of a guided position. This is the confidence of the unguided logits, or NaN if
// the guided logits have no softmax.
DLLM_INLINE float with_guided(float own, float guided) { return guided == guided ? own : guided; }

// Returns `rank`, or in Order::kRandom a random rank. kPassed and kLast keep their places.
DLLM_INLINE int32_t final_rank(int32_t rank, const Step& step, int64_t b, int32_t position) {
  const bool shuffled = step.rule.order == Order::kRandom && rank != kPassed && rank != kLast;
  return shuffled ? noise_of(step, b, position).random_rank : rank;
}

// Returns the end of the "open block", which is the block that holds a row's first mask. Only the
// masked positions before that end are eligible to be committed.
DLLM_INLINE int32_t open_block_end(int32_t first_masked, int32_t length, const Rule& rule) {
  if (rule.block_length >= length) return length;
  const int32_t end = (first_masked / rule.block_length + 1) * rule.block_length;
  return end < length ? end : length;
}

// Returns how many positions of row b are committed whether or not they pass the threshold.
DLLM_INLINE int64_t min_commits(const Step& step, int64_t b) {
  const int64_t k = at(step.k, b), least = threshold_of(step.rule, b) <= 1;
  return k < least ? least : k;
}

}  // namespace dllm_fast
