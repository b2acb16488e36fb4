// Rows to bytes, for the products of quantize="w8a8". It serves our own transformer alone, so it
// is no part of kernels.h. dllm_fast/ops/rounding.py has the plain form.
#pragma once

#include "common/elements.h"

namespace dllm_fast::cpu {

inline constexpr int kRotated = 64;  // channels that one Hadamard matrix mixes

// [rows, width] with contiguous channels. With a `gain` or a `gate_scale`, what is rounded is made
// from them as they are read.
struct Activations {
  const void* data;
  DType dtype;
  int64_t rows, width, stride;
  // [width], of `dtype`: a row's RMS norm, times this. A `centered` row first loses its mean, which
  // makes that a layer norm.
  const void* gain = nullptr;
  float epsilon = 0;
  bool centered = false;
  // [rows]: a row holds `width` gates and then as many values, all still to be multiplied by its
  // scale, and stands for silu(gate) * value, or for gelu(gate) * value.
  const float* gate_scale = nullptr;
  bool gelu = false;
};

// A rotated row is scale * (byte - zero), where byte - zero is in -top..top, modulo 256.
struct Rounded {
  uint8_t* bytes;  // [rows, padded_width(width)]
  float* scale;    // [rows]; not finite if the row isn't
  int32_t top, zero;
};

DLLM_INLINE int64_t padded_width(int64_t width) {
  return (width + kRotated - 1) / kRotated * kRotated;
}

// `workspace` is [threads, padded_width(x.width)].
void round_rotated(const Activations& x, const Rounded& out, float* workspace, int threads,
                   Isa isa = best_isa());

}  // namespace dllm_fast::cpu
