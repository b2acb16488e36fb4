// What lies between a layer's first product and its attention, in one read and one write. It serves
// our own transformer alone, so it is no part of kernels.h. `Block.project` has the plain form.
#pragma once

#include "common/elements.h"

namespace dllm_fast::cpu {

// Each token's query heads, key heads and value heads, end to end.
struct Projections {
  void* data;
  DType dtype;
  int64_t tokens, token_stride, heads, kv_heads, size;
  // [tokens, 2, size]: RoPE's cosines twice over, and then its sines, negated and plain. It pairs
  // channel i with channel i + size / 2.
  const float* rope;
  // [tokens], or null: what an int8 product's rows are still to be multiplied by.
  const float* scale;
  // [size] each, of `dtype`, or null: a head's RMS norm is multiplied by these before RoPE.
  const void *query_gain, *key_gain;
  float epsilon;
};

// Scales, normalises and rotates in place.
void apply_rope(const Projections& x, int threads, Isa isa = best_isa());

}  // namespace dllm_fast::cpu
