// Quantises activations to bytes, for the products of quantize="w8a8". It serves only our own
// transformer, so it is no part of kernels.h. dllm_fast/ops/rounding.py explains the method, and
// has the same steps in PyTorch.
#pragma once

#include "common/elements.h"

namespace dllm_fast::cpu {

inline constexpr int kRotated = 64;  // channels that one Hadamard matrix mixes

// The input, [rows, width] with contiguous channels. With a `gain` or a `gate_scale`, the kernel
// applies a norm or a gate to each row as it reads the row, and quantises the result.
struct Activations {
  const void* data;
  DType dtype;
  int64_t rows, width, stride;
  // [width], of `dtype`. If this is set, each row goes through an RMS norm with this weight. A
  // `centered` row first loses its mean, which makes the norm a layer norm.
  const void* gain = nullptr;
  float epsilon = 0;
  bool centered = false;
  // [rows]. If this is set, a row holds `width` gates and then as many values, which must all still
  // be multiplied by the row's scale. The kernel quantises silu(gate) * value, or gelu(gate) *
  // value.
  const float* gate_scale = nullptr;
  bool gelu = false;
};

// The output. A rotated row is scale * (byte - zero), where byte - zero is in -top..top, modulo
// 256.
struct Rounded {
  uint8_t* bytes;  // [rows, padded_width(width)]
  float* scale;    // [rows]; not finite if the row isn't
  int32_t top, zero;
};

DLLM_INLINE int64_t padded_width(int64_t width) {
  return (width + kRotated - 1) / kRotated * kRotated;
}

// Rotates each row by a Hadamard matrix and quantises it. `workspace` is [threads,
// padded_width(x.width)].
void round_rotated(const Activations& x, const Rounded& out, float* workspace, int threads,
                   Isa isa = best_isa());

}  // namespace dllm_fast::cpu
