// The few vector operations that GCC's and Clang's vector operators don't give, for the
// instruction set that this file is being compiled for.
#pragma once

#include "common/elements.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace dllm_fast::cpu::DLLM_ISA {

#if defined(__AVX512F__)
inline constexpr int kLanes = 16;
#elif defined(__AVX2__)
inline constexpr int kLanes = 8;
#else
inline constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));

DLLM_INLINE Floats broadcast(float x) { return x - Floats{}; }

template <class Vector>
DLLM_INLINE Vector load(const void* x) {
  Vector v;
  memcpy(&v, x, sizeof v);
  return v;
}

// larger(a, b) is b where either is NaN, as x86's max is.
#if defined(__AVX512F__)
DLLM_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
DLLM_INLINE bool any_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
DLLM_INLINE Floats load_halves(const Float16* x) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(x));
}
#elif defined(__AVX2__)
DLLM_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
DLLM_INLINE bool any_above(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
}
DLLM_INLINE Floats load_halves(const Float16* x) { return _mm256_cvtph_ps(load<__m128i>(x)); }
#else
DLLM_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
DLLM_INLINE bool any_above(Floats a, Floats b) {
  const auto above = a > b;
  return above[0] | above[1] | above[2] | above[3];
}
DLLM_INLINE Floats load_halves(const Float16* x) {
  return Floats{widen(x[0]), widen(x[1]), widen(x[2]), widen(x[3])};
}
#endif

// 2 * kLanes logits, in no particular order.
struct Pair {
  Floats a, b;
};

DLLM_INLINE Pair load_pair(const float* x) { return {load<Floats>(x), load<Floats>(x + kLanes)}; }

DLLM_INLINE Pair load_pair(const Float16* x) { return {load_halves(x), load_halves(x + kLanes)}; }

DLLM_INLINE Pair load_pair(const BFloat16* x) {
  const Words words = load<Words>(x);  // even and odd entries apart: no shuffle
  return {bit_cast<Floats>(words << 16), bit_cast<Floats>(words & 0xffff0000u)};
}

DLLM_INLINE float lane_max(Floats v) {
  float max = v[0];
  for (int i = 1; i < kLanes; ++i) max = v[i] > max ? v[i] : max;
  return max;
}

DLLM_INLINE double lane_sum(Floats v) {
  double sum = 0;
  for (int i = 0; i < kLanes; ++i) sum += v[i];
  return sum;
}

}  // namespace dllm_fast::cpu::DLLM_ISA
