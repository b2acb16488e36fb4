// Quantises one row of activations. Memory is read once: each run of 64 channels is rotated in
// registers, and waits in the core's cache until the row's largest value is known.
#pragma once

#include <utility>

#include "cpu/rounding.h"
#include "cpu/simd.h"

namespace dllm_fast::cpu::DLLM_ISA {

inline constexpr int kVectors = kRotated / kLanes;  // of a run
inline constexpr uint32_t kSignBit = 0x80000000u;

using Run = Floats[kVectors];

// Loads the run at x and subtracts `mean`. The row has `left` more channels, and zeros follow them.
template <class T>
DLLM_INLINE void load_run(const T* x, int64_t left, Run& run, float mean = 0) {
  if (left >= kRotated) {
    for (int i = 0; i < kVectors; ++i) run[i] = load_floats(x + i * kLanes) - mean;
    return;
  }
  float ragged[kRotated] = {};
  for (int i = 0; i < left; ++i) ragged[i] = widen(x[i]) - mean;
  for (int i = 0; i < kVectors; ++i) run[i] = load_floats(ragged + i * kLanes);
}

// Replaces each two lanes that lie kApart: the lower by their sum, the upper by their difference.
template <int kApart, int... kLane>
DLLM_INLINE Floats butterfly(Floats x, std::integer_sequence<int, kLane...>) {
  return x * Floats{(kLane & kApart ? -1.f : 1.f)...} + Floats{x[kLane ^ kApart]...};
}

template <int kApart = 1>
DLLM_INLINE Floats rotate_lanes(Floats x) {
  if constexpr (kApart < kLanes) {
    x = butterfly<kApart>(x, std::make_integer_sequence<int, kLanes>{});
    return rotate_lanes<2 * kApart>(x);
  }
  return x;
}

// Multiplies a run by the Hadamard matrix of ones and minus ones, which is 8 times the orthogonal
// matrix.
DLLM_INLINE void rotate(Run& run) {
  for (Floats& x : run) x = rotate_lanes(x);
  for (int apart = 1; apart < kVectors; apart *= 2) {
    for (int i = 0; i < kVectors; ++i) {
      if (i & apart) continue;
      const Floats low = run[i], high = run[i + apart];
      run[i] = low + high;
      run[i + apart] = low - high;
    }
  }
}

// With e = exp(-|x|), the sigmoid is 1 / (1 + e) above 0 and e / (1 + e) below.
DLLM_INLINE Floats silu(Floats x) {
  const Exponential parts = exponentials(bit_cast<Floats>(bit_cast<Words>(x) | kSignBit), 1);
  const Floats e = parts.fine * parts.coarse;
  return (x < 0 ? x * e : x) / (1 + e);
}

// Returns x times the normal distribution's Phi(x). For z >= 0, Phi(-z) is exp(-z^2 / 2) times a
// polynomial in t = 1 / (1 + p z), to within 1e-7 (Abramowitz and Stegun, 7.1.26).
DLLM_INLINE Floats gelu(Floats x) {
  const Floats t = 1 / (1 + 0.231641888f * bit_cast<Floats>(bit_cast<Words>(x) & ~kSignBit));
  Floats p = t * 0.5307027145f - 0.7265760135f;
  p = p * t + 0.7107068705f;
  p = p * t - 0.142248368f;
  p = p * t + 0.127414796f;
  const Exponential parts = exponentials(-x * x, 0.5f);
  const Floats tail = p * t * parts.fine * parts.coarse;
  return x * (x < 0 ? tail : 1 - tail);
}

template <class T>
DLLM_INLINE float mean_of(const T* x, int64_t width) {
  Floats sums[2] = {};
  for (int64_t at = 0; at < width; at += kRotated) {
    Run run;
    load_run(x + at, width - at, run);
    for (int i = 0; i < kVectors; ++i) sums[i % 2] += run[i];
  }
  return lane_sum(sums[0] + sums[1]) / width;
}

// Scales floats by `inverse` and rounds them to bytes. Adding 1.5 * 2^23 rounds a float to a whole
// number, and leaves that number in the float's low bits.
DLLM_INLINE void narrow(const float* __restrict rotated, int64_t count, float inverse, int32_t zero,
                        uint8_t* __restrict bytes) {
  const float shift = 0x1.8p23f + zero;
  for (int64_t i = 0; i < count; ++i) {
    bytes[i] = static_cast<uint8_t>(bit_cast<uint32_t>(rotated[i] * inverse + shift));
  }
}

template <class T>
void round_row(const Activations x, const Rounded& out, int64_t row, float* rotated) {
  const T* const own = static_cast<const T*>(x.data) + row * x.stride;
  const float mean = x.centered ? mean_of(own, x.width) : 0;
  Floats squares = {};
  Ints sizes = {};  // magnitudes, as integers: among those a NaN is the largest
  for (int64_t at = 0; at < x.width; at += kRotated) {
    Run run, other;
    load_run(own + at, x.width - at, run, mean);
    if (x.gain) {
      load_run(static_cast<const T*>(x.gain) + at, x.width - at, other);
      for (int i = 0; i < kVectors; ++i) {
        squares += run[i] * run[i];
        run[i] *= other[i];
      }
    } else if (x.gate_scale) {
      const float scale = x.gate_scale[row];
      load_run(own + x.width + at, x.width - at, other);
      for (int i = 0; i < kVectors; ++i) {
        run[i] = (x.gelu ? gelu(run[i] * scale) : silu(run[i] * scale)) * (other[i] * scale);
      }
    }
    rotate(run);
    for (int i = 0; i < kVectors; ++i) {
      const Ints size = bit_cast<Ints>(bit_cast<Words>(run[i]) & ~kSignBit);
      sizes = size > sizes ? size : sizes;
      store(rotated + at + i * kLanes, run[i]);
    }
  }
  int32_t largest = bit_cast<int32_t>(1e-30f);
  for (int i = 0; i < kLanes; ++i) largest = sizes[i] > largest ? sizes[i] : largest;
  const float step = bit_cast<float>(largest) / out.top;
  const int64_t count = padded_width(x.width);
  narrow(rotated, count, 1 / step, out.zero, out.bytes + row * count);
  // What multiplies the whole row goes into its scale: the rotation's 1/8, and the norm.
  const double rms = x.gain ? __builtin_sqrt(lane_sum(squares) / x.width + x.epsilon) : 1;
  out.scale[row] = step / (8 * rms);
}

}  // namespace dllm_fast::cpu::DLLM_ISA
