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
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

DLLM_INLINE Floats broadcast(float x) { return x - Floats{}; }

template <class Vector>
DLLM_INLINE Vector load(const void* x) {
  Vector v;
  memcpy(&v, x, sizeof v);
  return v;
}

template <class Vector>
DLLM_INLINE void store(void* x, Vector v) {
  memcpy(x, &v, sizeof v);
}

// larger(a, b) is b where either is NaN, as x86's max is.
//
// append_between(out, x, low, high) writes the lanes in [low, high) to the front of `out` and
// returns how many there are. It may write anything to the rest of a vector's length.
#if defined(__AVX512F__)
DLLM_INLINE Floats larger(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
DLLM_INLINE bool any_above(Floats a, Floats b) { return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ); }
DLLM_INLINE Floats load_halves(const Float16* x) {
  return _mm512_maskz_cvtph_ps(0xffff, load<__m256i>(x));
}
DLLM_INLINE int append_between(float* out, Floats x, Floats low, Floats high) {
  const __mmask16 inside =
      _mm512_mask_cmp_ps_mask(_mm512_cmp_ps_mask(x, low, _CMP_GE_OQ), x, high, _CMP_LT_OQ);
  store(out, _mm512_mask_compress_ps(x, inside, x));  // compressing to memory is microcoded
  return __builtin_popcount(inside);
}
#elif defined(__AVX2__)
DLLM_INLINE Floats larger(Floats a, Floats b) { return _mm256_max_ps(a, b); }
DLLM_INLINE bool any_above(Floats a, Floats b) {
  return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GT_OQ));
}
DLLM_INLINE Floats load_halves(const Float16* x) { return _mm256_cvtph_ps(load<__m128i>(x)); }

// For each mask of lanes, the indices of those that are set, a byte each.
struct SetLanes {
  uint64_t of[1 << kLanes] = {};
  constexpr SetLanes() {
    for (int mask = 0; mask < 1 << kLanes; ++mask) {
      for (int lane = kLanes - 1; lane >= 0; --lane) {
        if (mask >> lane & 1) of[mask] = of[mask] << 8 | lane;
      }
    }
  }
};
inline constexpr SetLanes kSetLanes;

DLLM_INLINE int append_between(float* out, Floats x, Floats low, Floats high) {
  const int inside = _mm256_movemask_ps(bit_cast<Floats>((x >= low) & (x < high)));
  const __m256i lanes = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(kSetLanes.of[inside]));
  store(out, _mm256_permutevar8x32_ps(x, lanes));
  return __builtin_popcount(inside);
}
#else
DLLM_INLINE Floats larger(Floats a, Floats b) { return a > b ? a : b; }
DLLM_INLINE bool any_above(Floats a, Floats b) {
  const auto above = a > b;
  return above[0] | above[1] | above[2] | above[3];
}
DLLM_INLINE Floats load_halves(const Float16* x) {
  return Floats{widen(x[0]), widen(x[1]), widen(x[2]), widen(x[3])};
}
DLLM_INLINE int append_between(float* out, Floats x, Floats low, Floats high) {
  const Ints inside = (x >= low) & (x < high);  // -1 or 0
  int count = 0;
  for (int i = 0; i < kLanes; ++i) {
    out[count] = x[i];
    count -= inside[i];
  }
  return count;
}
#endif

// exp(d * scale) as the product fine * coarse, which the caller can fuse with an addition. For d <=
// 0 the product is exact at 0, 0 at -inf, NaN at NaN, and otherwise as good as float's d * scale
// allows.
struct Exponential {
  Floats fine, coarse;
  Floats d;  // the argument, clamped so that it is finite
};

#if defined(__AVX512F__)
struct Roots {
  float of[32] = {};  // 2^(i / 32)
  constexpr Roots() {
    double root = 1;
    for (float& entry : of) entry = static_cast<float>(root), root *= 1.0218971486541166;
  }
};
alignas(64) inline constexpr Roots kRoots;

// The power of two is t = n + i / 32 + f, with n and i whole and f in [0, 1/32). Two registers hold
// the table for i, and so small an f needs only a quadratic. Adding 1.5 * 2^18 to t leaves i in the
// low bits.
DLLM_INLINE Exponential exponentials(Floats d, float scale) {
  constexpr int kDown = _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC;
  const Floats t = d * (scale * kLog2E);
  const Floats i = _mm512_maskz_add_round_ps(0xffff, t, broadcast(0x1.8p18f), kDown);
  const Floats f = _mm512_reduce_ps(t, 5 << 4 | kDown);
  const Floats root = _mm512_permutex2var_ps(load<Floats>(kRoots.of), bit_cast<__m512i>(i),
                                             load<Floats>(kRoots.of + kLanes));
  return {(f * 2.42652699e-1f + 6.93123731e-1f) * f + 1, _mm512_maskz_scalef_ps(0xffff, root, t),
          larger(broadcast(kLowest), d)};
}
#else
// The power of two is t = n + f. Adding 1.5 * 2^23 + 127 rounds t to n and leaves n + 127 in the
// low bits, one shift away from the float 2^n. At exp(-88) that float is 0.
DLLM_INLINE Exponential exponentials(Floats d, float scale) {
  constexpr float kRound = 0x1.8p23f + 127;
  const float log2_scale = scale * kLog2E;
  d = larger(broadcast(-88 / scale), d);
  const Floats rounded = d * log2_scale + kRound, f = d * log2_scale - (rounded - kRound);
  Floats p = f * 1.32647272e-3f + 9.67151295e-3f;  // minimax for 2^f on [-1/2, 1/2]
  p = p * f + 5.55073373e-2f;
  p = p * f + 2.40222421e-1f;
  p = p * f + 6.93146978e-1f;
  return {p * f + 1, bit_cast<Floats>(bit_cast<Words>(rounded) << 23), d};
}
#endif

// Flushes this thread's subnormal results to 0 for as long as the object lives. Each subnormal
// would stall an Intel core for over a hundred cycles, and at a low temperature many exponentials
// are subnormal.
class FlushSubnormals {
#ifdef __SSE2__
 public:
  FlushSubnormals() { _mm_setcsr(saved_ | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved_); }

 private:
  const unsigned saved_ = _mm_getcsr();
#else
 public:
  FlushSubnormals() {}
#endif
};

// Loads kLanes values as floats, in their order.
DLLM_INLINE Floats load_floats(const float* x) { return load<Floats>(x); }

DLLM_INLINE Floats load_floats(const Float16* x) { return load_halves(x); }

DLLM_INLINE Floats load_floats(const BFloat16* x) {
#if defined(__AVX512F__)
  const auto words = bit_cast<Words>(_mm512_maskz_cvtepu16_epi32(0xffff, load<__m256i>(x)));
#elif defined(__AVX2__)
  const auto words = bit_cast<Words>(_mm256_cvtepu16_epi32(load<__m128i>(x)));
#else
  const Words words = {x[0].bits, x[1].bits, x[2].bits, x[3].bits};
#endif
  return bit_cast<Floats>(words << 16);
}

// Loads a vector where only `left` values remain to be read. The lanes past them are zero.
template <class T>
DLLM_INLINE Floats load_floats(const T* x, int64_t left) {
  if (left >= kLanes) return load_floats(x);
  T ragged[kLanes] = {};
  memcpy(ragged, x, left * sizeof(T));
  return load_floats(ragged);
}

// Rounds each lane to the nearest bfloat16, with ties to even, in the upper half of the lane.
DLLM_INLINE Words nearest_bfloat16(Floats x) {
  const auto bits = bit_cast<Words>(x);
  const Words rounded = bits + 0x7fffu + (bits >> 16 & 1);
  return (x == x ? rounded : bits | 0x400000u) & 0xffff0000u;  // a carry could make a NaN finite
}

// Writes the low 16 bits of each lane.
DLLM_INLINE void store_low_halves(void* out, Words x) {
  using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
  store(out, __builtin_convertvector(x, Halves));
}

// Writes kLanes values, each rounded to the nearest value of the output's type.
DLLM_INLINE void store_floats(float* out, Floats x) { store(out, x); }

DLLM_INLINE void store_floats(BFloat16* out, Floats x) {
  store_low_halves(out, nearest_bfloat16(x) >> 16);
}

DLLM_INLINE void store_floats(Float16* out, Floats x) {
#if defined(__AVX512F__)
  store(out, _mm512_maskz_cvtps_ph(0xffff, x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  store(out, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
#else
  // A normal result moves its exponent's bias from 127 to 15 and rounds off 13 bits. A subnormal
  // one is a count of 2^-24, which adding 1/2 leaves in the low bits.
  const Words bits = bit_cast<Words>(x), size = bits & 0x7fffffffu;
  const Words normal = (size - (112u << 23) + 0xfffu + (size >> 13 & 1)) >> 13;
  const Words subnormal = bit_cast<Words>(bit_cast<Floats>(size) + 0.5f) & 0x7ffu;
  Words half = size < 113u << 23 ? subnormal : normal < 0x7c00u ? normal : 0x7c00u;
  half = x == x ? half : 0x7e00u;
  store_low_halves(out, half | (bits >> 16 & 0x8000u));
#endif
}

// Writes a vector where there is room for only `left` values.
template <class T>
DLLM_INLINE void store_floats(T* out, Floats x, int64_t left) {
  if (left >= kLanes) return store_floats(out, x);
  T ragged[kLanes];
  store_floats(ragged, x);
  memcpy(out, ragged, left * sizeof(T));
}

// Two vectors that hold 2 * kLanes neighbouring logits, in no particular order.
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

// Adds up the lanes as a tree, so that the additions don't wait for each other.
DLLM_INLINE double lane_sum(Floats v) {
  double sums[kLanes];
  for (int i = 0; i < kLanes; ++i) sums[i] = v[i];
  for (int half = kLanes / 2; half > 0; half /= 2) {
    for (int i = 0; i < half; ++i) sums[i] += sums[i + half];
  }
  return sums[0];
}

}  // namespace dllm_fast::cpu::DLLM_ISA
