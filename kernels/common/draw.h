// Finds a position's token and rank under a temperature, top-k or top-p. Nothing of the
// vocabulary's size is sorted or stored. The token is the inverse CDF, in the order of the ids, of
// one uniform number:
//   1. Find the filters' cut-off, which is the least logit that they keep.
//   2. Cut the vocabulary into pieces, and add up the probability mass that is kept in each.
//   3. Pick a piece by its mass, and read that piece again to find the token.
//
// Each device has its own `Reader`, in cpu/reader.h and cuda/reader.cuh, for the passes over a row:
//   kth_largest(held, max, k)               returns the cut-off of top-k
//   nucleus(held, summary, softmax, top_p)  returns that of top-p, or softmax.cutoff if higher
//   weigh(held, softmax, rank_scale)        returns the Sums at rank_scale, and records masses
//   piece_mass(i), piece_size(), kPieces    describe the pieces that `weigh` has recorded
//   find(held, softmax, piece, target)      returns the id where the mass passes target, or -1
#pragma once

#include "common/decision.h"

namespace dllm_fast {

DLLM_INLINE bool filters_by_count(const Sampling& sampling, int64_t vocab) {
  return 0 < sampling.top_k && sampling.top_k < vocab;
}

// Returns whether a temperature or a filter is set, so that `greedy_decision` is not enough.
DLLM_INLINE bool needs_draw(const Sampling& sampling, int64_t vocab) {
  return sampling.temperature > 0 || sampling.top_p < 1 || filters_by_count(sampling, vocab);
}

// An unnormalised softmax. A logit weighs exp((logit - from) * scale), or 0 below the cut-off.
struct Softmax {
  float from, scale, cutoff;

  template <class Real>
  DLLM_INLINE Real weight(float logit) const {
    return logit < cutoff ? 0 : exponential((Real(logit) - from) * scale);
  }
};

// The sums of exp(d) and of d exp(d), where d = (logit - from) * scale.
template <class Real>
struct Sums {
  Real mass = 0, weighted = 0;
};

// Returns the last item that has any weight and has no more than `target` before it, or -1. So
// rounding can never pick an item of no weight. The weight before the item is taken off `target`.
template <class Real, class Weight>
DLLM_INLINE int pick(int count, Real& target, const Weight& weight_of) {
  int chosen = -1;
  Real sum = 0, before = 0;
  for (int i = 0; i < count && sum <= target; ++i) {
    const Real weight = weight_of(i);
    if (weight > 0) {
      chosen = i;
      before = sum;
    }
    sum += weight;
  }
  target -= before;
  return chosen;
}

// Returns whether the best token alone is sure to hold more than top_p, as at most positions of a
// real decode. For a scale of 1 or more, exp(d scale) <= exp(d) exp(gap (scale - 1)), where gap is
// the runner-up's d.
template <class Real>
DLLM_INLINE bool best_suffices(const Summary<Real>& row, float scale, float top_p) {
  const Real gap = finite(Real(row.second) - Real(row.max));
  return scale >= 1 && top_p * (1 + row.tail * exponential(gap * (scale - 1))) < 1;
}

// Returns the logarithm of a tiny doubt. At a low temperature a doubt soon underflows. Its
// logarithm is negative, and so sorts before every doubt that doesn't. `others` summarises all but
// the best token, whose logit is taken as 0.
template <class Real>
DLLM_INLINE float log_doubt(const Summary<Real>& others, Order order) {
  if (others.max == -kInf) return -kInf;
  Real factor = 1 + others.tail;  // doubt = factor * exp(others.max), to first order
  if (order == Order::kMargin) factor += 1;
  if (order == Order::kEntropy) factor = factor * (1 - others.max) - others.weighted;
  return static_cast<float>(others.max + log(factor));
}

// Returns the rank of a position whose token was drawn. `lead` is the drawn token's scaled logit,
// less the best token's.
template <class Real>
DLLM_INLINE int32_t rank_of_draw(const Summary<Real>& others, float lead, const Rule& rule) {
  const Summary<Real> ranked = merge(single<Real>(0, 0), others);
  if (passes(ranked, Real(lead) - ranked.max, rule)) return kPassed;
  // Margin and entropy describe the row, whichever token was drawn.
  const Real judged = rule.order == Order::kConfidence ? lead : 0;
  const auto value = static_cast<float>(doubt(ranked, judged - ranked.max, rule.order));
  return ordinal(value > 1e-30f ? value : log_doubt(others, rule.order));
}

// Returns a position's token and rank. `scanned` is as for `greedy_decision`, and its `second` must
// be filled in.
template <class Real, class T, class Reader>
DLLM_INLINE Choice draw(Reader& reader, const Row<T>& row, const Summary<Real>& scanned,
                        const Step& step, float uniform) {
  const Rule& rule = step.rule;
  const Sampling& sampling = step.sampling;
  // A deferred id can be drawn, so it counts for the filters; it only stays out of the ranking.
  HeldOut banned(step);
  Summary<Real> allowed = scanned;
  for (int slot = 0; slot < kMaxSuppressed; ++slot) {
    if (!is_deferred(rule, slot)) continue;
    banned.ids[slot] = -1;
    allowed = merge(allowed, held_entry<Real>(row, rule.suppressed[slot].value));
  }
  // With no softmax, or no token that is allowed, there is nothing to draw from.
  const Decision greedy = greedy_decision(scanned, row, step);
  if (greedy.confidence != greedy.confidence || allowed.max == -kInf) return greedy.choice;

  const bool drawn = sampling.temperature > 0;
  const float scale = drawn ? 1 / fminf(fmaxf(sampling.temperature, 1e-30f), 1e30f) : 1;
  const float rank_scale = sampling.rank_tempered ? scale : 1;
  Softmax softmax{allowed.max, scale, -kInf};
  if (sampling.top_p < 1 && best_suffices(allowed, scale, sampling.top_p)) {
    softmax.cutoff = allowed.max;
  } else {
    if (filters_by_count(sampling, row.vocab)) {
      softmax.cutoff = reader.kth_largest(banned, allowed.max, sampling.top_k);
    }
    if (sampling.top_p < 1) {
      softmax.cutoff = reader.nucleus(banned, allowed, softmax, sampling.top_p);
    }
  }

  // The best token is set apart, and the others are weighed relative to the runner-up. Their sums
  // then keep all their digits, however far ahead the best token is.
  const bool has_others = scanned.second > -kInf && scanned.second >= softmax.cutoff;
  Summary<Real> others;
  if (has_others) {
    const Softmax rest{scanned.second, scale, softmax.cutoff};
    const Sums<Real> sums = reader.weigh(HeldOut(step, scanned.index), rest, rank_scale);
    others = {(scanned.second - scanned.max) * rank_scale, 1, -kInf, sums.mass - 1, sums.weighted};
  }

  int32_t token = allowed.index;
  if (drawn) {
    // The pieces' masses leave out the deferred ids and the best token.
    const auto weight_in = [&](int piece, int32_t id) {
      const int32_t place = id - piece * reader.piece_size();
      return 0 <= place && place < reader.piece_size() ? softmax.weight<Real>(row[id]) : 0;
    };
    const int32_t best = scanned.max > -kInf ? scanned.index : -1;
    const Real runner_up = softmax.weight<Real>(scanned.second);
    const auto mass_of = [&](int piece) {
      Real mass = has_others ? runner_up * reader.piece_mass(piece) : 0;
      for (int slot = 0; slot < kMaxSuppressed && rule.deferred >> slot; ++slot) {
        if (is_deferred(rule, slot)) mass += weight_in(piece, rule.suppressed[slot].value);
      }
      return mass + weight_in(piece, best);
    };
    Real target = 0;
    for (int piece = 0; piece < Reader::kPieces; ++piece) target += mass_of(piece);
    target *= uniform;
    const int piece = pick(Reader::kPieces, target, mass_of);
    const int32_t found = piece < 0 ? -1 : reader.find(banned, softmax, piece, target);
    if (found >= 0) token = found;
  }
  if (HeldOut(step).has(token)) return {token, kLast};  // a deferred id

  if (rule.mask_id >= 0 && row[rule.mask_id] >= softmax.cutoff) {
    const float mask = fminf((row[rule.mask_id] - scanned.max) * rank_scale, -kLowest);
    others = merge(others, single<Real>(mask, 2));
  }
  return {token, rank_of_draw(others, (row[token] - scanned.max) * rank_scale, rule)};
}

}  // namespace dllm_fast
