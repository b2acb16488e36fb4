// Finds a position's token and rank under a temperature, top-k or top-p. Nothing of the
// vocabulary's size is sorted or stored. The token is the inverse CDF, in the order of the ids, of
// one uniform number:
//   1. Find the filters' cut-off, which is the least logit that they keep.
//   2. Cut the vocabulary into pieces, and add up the probability mass that is kept in each.
//   3. Pick a piece by its mass, and read that piece again to find the token.
//
// Each device has its own `Reader`, in cpu/reader.h and cuda/reader.cuh, for the passes over a row:
//   kth_largest(held, max, k)               returns the cut-off of top-k
//   nucleus(held, summary, softmax, share)  returns that of top-p, or softmax.cutoff if higher
//   weigh(held, softmax, rank_scale)        returns the Sums at rank_scale, and records masses
//   piece_mass(i), piece_size(), kPieces    describe the pieces that `weigh` has recorded
//   find(held, softmax, piece, target)      returns the id where the mass passes target, or -1
#pragma once

#include "common/decision.h"
#include "common/settings.h"

namespace dllm_fast {

// An unnormalised softmax. A logit weighs exp((logit - from) * scale), or 0 below the cut-off.
struct Softmax {
  float from, scale, cutoff;

  template <class Real>
  DLLM_INLINE Real weight(float logit) const {
    return logit < cutoff ? 0 : exponential((Real(logit) - from) * scale);
  }
};

// The mass that top-p must exceed: the share `top_p` of the mass of the logits from `floor` up.
struct Share {
  float top_p, floor;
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

// Returns the choice of a token that was drawn at a position of row b. `lead` is the token's scaled
// logit, less the best token's.
template <class Real>
DLLM_INLINE Choice choose_drawn(int32_t token, const Summary<Real>& others, float lead,
                                const Rule& rule, int64_t b) {
  const Summary<Real> ranked = merge(single<Real>(0, 0), others);
  // Margin and entropy describe the row, whichever token was drawn.
  const Real judged = rule.order == Order::kConfidence ? lead : 0;
  Choice choice = choose(token, ranked, Real(lead) - ranked.max, judged - ranked.max, rule, b);
  if (choice.rank != kPassed && !(choice.doubt > 1e-30f)) {
    choice.rank = ordinal(log_doubt(others, rule.order));
  }
  return choice;
}

// Returns the choice at `position` of row b. `scanned` is as for `greedy_decision`, and its
// `second` must be filled in.
template <class Real, class T, class Reader>
DLLM_INLINE Choice draw(Reader& reader, const Row<T>& row, const Summary<Real>& scanned,
                        const Step& step, int64_t b, int64_t position) {
  const Rule& rule = step.rule;
  // A deferred id can be drawn, so it counts for the filters; it only stays out of the ranking.
  HeldOut banned(step);
  Summary<Real> allowed = scanned;
  for (int slot = 0; slot < kMaxSuppressed; ++slot) {
    if (!is_deferred(rule, slot)) continue;
    banned.ids[slot] = -1;
    allowed = merge(allowed, held_entry<Real>(row, rule.suppressed[slot].value));
  }
  // With no softmax, or no token that is allowed, there is nothing to draw from.
  const Decision greedy = greedy_decision(scanned, row, step, b);
  if (greedy.confidence != greedy.confidence || allowed.max == -kInf) return greedy.choice;

  const RowSettings settings = settings_of(step, b, row.vocab);
  const float scale = settings.scale, rank_scale = settings.rank_scale;
  Softmax softmax{allowed.max, scale, -kInf};
  if (settings.top_p < 1 && best_suffices(allowed, scale, settings.top_p)) {
    softmax.cutoff = allowed.max;
  } else {
    if (settings.top_k > 0) {
      softmax.cutoff = reader.kth_largest(banned, allowed.max, settings.top_k);
    }
    if (settings.top_p < 1) {
      const Share share{settings.top_p, step.sampling.top_k_first ? softmax.cutoff : -kInf};
      softmax.cutoff = reader.nucleus(banned, allowed, softmax, share);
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
  if (settings.tempered) {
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
    target *= noise_of(step, b, position).uniform;
    const int piece = pick(Reader::kPieces, target, mass_of);
    const int32_t found = piece < 0 ? -1 : reader.find(banned, softmax, piece, target);
    if (found >= 0) token = found;
  }
  if (HeldOut(step).has(token)) return {token, kLast};  // a deferred id

  if (rule.mask_id >= 0 && row[rule.mask_id] >= softmax.cutoff) {
    const float mask = fminf((row[rule.mask_id] - scanned.max) * rank_scale, -kLowest);
    others = merge(others, single<Real>(mask, 2));
  }
  return choose_drawn(token, others, (row[token] - scanned.max) * rank_scale, rule, b);
}

}  // namespace dllm_fast
