// The kernel between a layer's QKV projection and its attention: scaling, QK norms and RoPE, in one
// read and one write. It serves only our own transformer, so it is no part of kernels.h.
// `Block.project` has the same steps in PyTorch.
#pragma once

#include "common/elements.h"

namespace dllm_fast::cpu {

// The output of the QKV projection: each token's query, key and value heads, end to end.
struct Projections {
  void* data;
  DType dtype;
  int64_t tokens, token_stride, heads, kv_heads, size;
  // [tokens, 2, size]: RoPE's cosines twice over, and then its sines, negated and plain. It pairs
  // channel i with channel i + size / 2.
  const float* rope;
  // [tokens], or null: the factor by which each row of an int8 product must still be multiplied.
  const float* scale;
  // [size] each, of `dtype`, or null: a head's RMS norm is multiplied by these before RoPE.
  const void *query_gain, *key_gain;
  float epsilon;
};

// Scales every head, then normalises and rotates the queries and keys, in place.
void apply_rope(const Projections& x, int threads, Isa isa = best_isa());

}  // namespace dllm_fast::cpu
