// A position's token and rank under a temperature and filters, with nothing of vocabulary size
// sorted or stored: find the filters' cut-off, weigh what is left in pieces, pick a piece by its
// mass, and read that piece again. The token is the inverse CDF, in id order, of one uniform
// number.
//
// The passes over the row belong to the device. A `Reader` has:
//   kth_largest(held, max, k)               the cut-off of top-k
//   nucleus(held, summary, softmax, top_p)  that of top-p, or softmax.cutoff if that is higher
//   weigh(held, softmax, rank_scale)        the Sums at rank_scale; it notes each piece's mass
//   piece_mass(i), piece_size(), kPieces
//   find(held, softmax, piece, target)      the id at which a piece's mass passes target, or -1
#pragma once

#include "common/verdict.h"

namespace dllm_fast {

DLLM_INLINE bool filters_by_count(const Sampling& sampling, int64_t vocab) {
  return 0 < sampling.top_k && sampling.top_k < vocab;
}

// Whether `judge` alone won't do.
DLLM_INLINE bool needs_draw(const Sampling& sampling, int64_t vocab) {
  return sampling.temperature > 0 || sampling.top_p < 1 || filters_by_count(sampling, vocab);
}

// Weights of exp((logit - from) * scale), and of 0 below the cut-off.
struct Softmax {
  float from, scale, cutoff;

  template <class Real>
  DLLM_INLINE Real weight(float logit) const {
    return logit < cutoff ? 0 : exponential((Real(logit) - from) * scale);
  }
};

// With d = (logit - from) * scale: the sums of exp(d) and of d exp(d).
template <class Real>
struct Sums {
  Real mass = 0, weighted = 0;
};

// The last item of any weight with no more than `target` before it, or -1. Rounding can't make
// this an item of no weight. `target` becomes what is left of it within that item.
template <class Real, class Weight>
DLLM_INLINE int pick(int count, Real& target, const Weight& weight_of) {
  int chosen = -1;
  Real sum = 0, before = 0;
  for (int i = 0; i < count && sum <= target; ++i) {
    const Real weight = weight_of(i);
    if (weight > 0) chosen = i, before = sum;
    sum += weight;
  }
  target -= before;
  return chosen;
}

// Whether the best token alone is sure to hold more than top_p, as at most positions of a real
// decode. For a scale of 1 or more, exp(d scale) <= exp(d) exp(d of the runner-up * (scale - 1)).
template <class Real>
DLLM_INLINE bool best_suffices(const Summary<Real>& row, float scale, float top_p) {
  const Real gap = finite(Real(row.second) - Real(row.max));
  return scale >= 1 && top_p * (1 + row.tail * exponential(gap * (scale - 1))) < 1;
}

// At a low temperature a doubt soon underflows, so a tiny one gives way to its logarithm, which
// is negative and so keeps the order. `rivals` is all but the best token, which stands at 0.
template <class Real>
DLLM_INLINE float log_doubt(const Summary<Real>& rivals, Order order) {
  if (rivals.max == -kInf) return -kInf;
  Real factor = 1 + rivals.tail;  // doubt = factor * exp(rivals.max), to first order
  if (order == Order::kMargin) factor += 1;
  if (order == Order::kEntropy) factor = factor * (1 - rivals.max) - rivals.weighted;
  return static_cast<float>(rivals.max + log(factor));
}

// `lead` is the drawn token's scaled logit, less the best token's.
template <class Real>
DLLM_INLINE int32_t rank_of_draw(const Summary<Real>& rivals, float lead, const Rule& rule) {
  const Summary<Real> ranked = merge(single<Real>(0, 0), rivals);
  if (passes(ranked, Real(lead) - ranked.max, rule)) return kPassed;
  // Margin and entropy describe the row, whichever token was drawn.
  const Real judged = rule.order == Order::kConfidence ? lead : 0;
  const auto value = static_cast<float>(doubt(ranked, judged - ranked.max, rule.order));
  return ordinal(value > 1e-30f ? value : log_doubt(rivals, rule.order));
}

// `scanned` must know its runner-up.
template <class Real, class T, class Reader>
DLLM_INLINE Choice draw(Reader& reader, const Row<T>& row, const Summary<Real>& scanned,
                        const Step& step, float uniform) {
  const Rule& rule = step.rule;
  const Sampling& sampling = step.sampling;
  // A deferred id can be drawn, so it counts for the filters; it only stays out of the ranking.
  HeldOut barred(step);
  Summary<Real> allowed = scanned;
  for (int slot = 0; slot < kMaxSuppressed; ++slot) {
    if (!is_deferred(rule, slot)) continue;
    barred.ids[slot] = -1;
    allowed = merge(allowed, held_entry<Real>(row, rule.suppressed[slot].value));
  }
  const Verdict greedy = judge(scanned, row, step);
  if (greedy.confidence != greedy.confidence || allowed.max == -kInf) return greedy.choice;

  const bool drawn = sampling.temperature > 0;
  const float scale = drawn ? 1 / fminf(fmaxf(sampling.temperature, 1e-30f), 1e30f) : 1;
  const float rank_scale = sampling.rank_tempered ? scale : 1;
  Softmax softmax{allowed.max, scale, -kInf};
  if (sampling.top_p < 1 && best_suffices(allowed, scale, sampling.top_p)) {
    softmax.cutoff = allowed.max;
  } else {
    if (filters_by_count(sampling, row.vocab)) {
      softmax.cutoff = reader.kth_largest(barred, allowed.max, sampling.top_k);
    }
    if (sampling.top_p < 1) {
      softmax.cutoff = reader.nucleus(barred, allowed, softmax, sampling.top_p);
    }
  }

  // The best token is set apart and the rest weighed from the runner-up, so that however far
  // ahead the best is, their sums keep all their digits.
  const bool contested = scanned.second > -kInf && scanned.second >= softmax.cutoff;
  Summary<Real> rivals;
  if (contested) {
    const Softmax rest{scanned.second, scale, softmax.cutoff};
    const Sums<Real> sums = reader.weigh(HeldOut(step, scanned.index), rest, rank_scale);
    rivals = {(scanned.second - scanned.max) * rank_scale, 1, -kInf, sums.mass - 1, sums.weighted};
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
      Real mass = contested ? runner_up * reader.piece_mass(piece) : 0;
      for (int slot = 0; slot < kMaxSuppressed && rule.deferred >> slot; ++slot) {
        if (is_deferred(rule, slot)) mass += weight_in(piece, rule.suppressed[slot].value);
      }
      return mass + weight_in(piece, best);
    };
    Real target = 0;
    for (int piece = 0; piece < Reader::kPieces; ++piece) target += mass_of(piece);
    target *= uniform;
    const int piece = pick(Reader::kPieces, target, mass_of);
    const int32_t found = piece < 0 ? -1 : reader.find(barred, softmax, piece, target);
    if (found >= 0) token = found;
  }
  if (HeldOut(step).has(token)) return {token, kLast};

  if (rule.mask_id >= 0 && row[rule.mask_id] >= softmax.cutoff) {
    const float mask = fminf((row[rule.mask_id] - scanned.max) * rank_scale, -kLowest);
    rivals = merge(rivals, single<Real>(mask, 2));
  }
  return {token, rank_of_draw(rivals, (row[token] - scanned.max) * rank_scale, rule)};
}

}  // namespace dllm_fast
