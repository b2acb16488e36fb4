// A summary of a set of logits: the five numbers from which its softmax's confidence, margin and
// entropy follow. Summaries of disjoint sets merge, so the vocabulary can be read in pieces.
//
// With d = logit - max, a summary leaves one maximal entry out of its sums:
//   confidence = 1 / (1 + tail),  entropy = log(1 + tail) - weighted / (1 + tail).
// Leaving that entry out keeps precision: a tail of 1e-12 keeps all its digits, whereas 1 + 1e-12
// keeps none of them.
#pragma once

#include <math.h>

#include "common/elements.h"

namespace dllm_fast {

template <class Real>
struct Summary {
  float max = -kInf;
  int32_t index = INT32_MAX;  // the lowest id whose logit is max
  float second = -kInf;       // the largest of the other entries
  Real tail = 0;              // their sum of exp(d); NaN if any entry is
  Real weighted = 0;          // their sum of d exp(d)
};

DLLM_INLINE double exponential(double d) { return exp(d); }

DLLM_INLINE float exponential(float d) {
#ifdef __CUDA_ARCH__
  float e;  // one instruction; __expf spends three more on subnormal results
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(d * kLog2E));
  return e;
#else
  return expf(d);
#endif
}

// Returns the value that logits are measured from. This is their maximum, but kept finite, since
// -inf - -inf is NaN.
DLLM_INLINE float origin(float max) { return max < kLowest ? kLowest : max; }

// Clamps d from below, to where exp(d) is still 0 but d * exp(d) is no longer -inf * 0.
template <class Real>
DLLM_INLINE Real finite(Real d) {
  return d < Real(-1000) ? Real(-1000) : d;
}

// Returns the summary of one logit. A NaN goes into the tail, where every merge keeps it.
template <class Real>
DLLM_INLINE Summary<Real> single(float logit, int32_t index) {
  if (logit != logit) return {-kInf, index, -kInf, kNaN, 0};
  return {logit, index, -kInf, 0, 0};
}

template <class Real>
DLLM_INLINE bool beats(const Summary<Real>& a, const Summary<Real>& b) {
  return a.max > b.max || (a.max == b.max && a.index < b.index);
}

// Returns the summary of two disjoint sets of logits. merge(a, b) and merge(b, a) have the same
// bits. Every d of the lower set, including that of its own maximum, moves by gap = low.max -
// high.max.
template <class Real>
DLLM_INLINE Summary<Real> merge(const Summary<Real>& a, const Summary<Real>& b) {
  const bool swap = beats(b, a);
  const Summary<Real> high = swap ? b : a, low = swap ? a : b;
  const Real gap = finite(Real(low.max) - Real(origin(high.max)));
  const Real scale = exponential(gap), mass = 1 + low.tail;
  return {high.max, high.index, fmaxf(high.second, low.max), high.tail + scale * mass,
          high.weighted + scale * (low.weighted + gap * mass)};
}

// Returns false for logits that hold a NaN, a +inf or nothing but -inf.
template <class Real>
DLLM_INLINE bool has_softmax(const Summary<Real>& row) {
  return fabsf(row.max) < kInf && row.tail == row.tail;
}

template <class Real>
DLLM_INLINE float confidence_of(const Summary<Real>& row) {
  return has_softmax(row) ? static_cast<float>(1 / (1 + row.tail)) : kNaN;
}

}  // namespace dllm_fast
