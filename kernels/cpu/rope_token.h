// Applies RoPE to one head, and to all the heads of one token.
#pragma once

#include "cpu/rope.h"
#include "cpu/simd.h"

namespace dllm_fast::cpu::DLLM_ISA {

// Rotates `x * factor * gain` by `rope` [2, size]. `gain` may be null, and `out` may be `x`.
template <class T>
DLLM_INLINE void rope_head(const T* x, int64_t size, float factor, const T* gain, const float* rope,
                           T* out) {
  const int64_t half = size / 2;
  for (int64_t i = 0; i < half; i += kLanes) {
    const int64_t left = half - i;
    Floats low = load_floats(x + i, left) * factor;
    Floats high = load_floats(x + half + i, left) * factor;
    if (gain) {
      low *= load_floats(gain + i, left);
      high *= load_floats(gain + half + i, left);
    }
    const Floats cos = load_floats(rope + i, left);
    const Floats sin = load_floats(rope + size + half + i, left);
    store_floats(out + i, low * cos - high * sin, left);
    store_floats(out + half + i, high * cos + low * sin, left);
  }
}

template <class T>
void rope_token(const Projections x, int64_t token) {
  T* head = static_cast<T*>(x.data) + token * x.token_stride;
  const float scale = x.scale ? x.scale[token] : 1;
  for (int64_t h = 0; h < x.heads + x.kv_heads; ++h, head += x.size) {
    const auto* gain = static_cast<const T*>(h < x.heads ? x.query_gain : x.key_gain);
    float factor = scale;
    if (gain) {
      Floats squares = {};
      for (int64_t i = 0; i < x.size; i += kLanes) {
        const Floats channels = load_floats(head + i, x.size - i) * scale;
        squares += channels * channels;
      }
      factor /= __builtin_sqrtf(lane_sum(squares) / x.size + x.epsilon);
    }
    rope_head(head, x.size, factor, gain, x.rope + token * 2 * x.size, head);
  }
  // The value heads are only scaled.
  const int64_t values = x.scale ? x.kv_heads * x.size : 0;
  for (int64_t i = 0; i < values; i += kLanes) {
    store_floats(head + i, load_floats(head + i, values - i) * scale, values - i);
  }
}

}  // namespace dllm_fast::cpu::DLLM_ISA
