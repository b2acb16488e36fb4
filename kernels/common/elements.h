// Element types and addressing, for both host and device code.
#pragma once

#include <cstring>

#include "dllm_fast/kernels.h"

// Shared functions are always inlined. The CPU code is built once for each instruction set, and the
// linker would otherwise hand one build's out-of-line copy to all of the builds.
#ifdef __CUDACC__
#define DLLM_INLINE __host__ __device__ __forceinline__
#else
#define DLLM_INLINE inline __attribute__((always_inline))
#endif

namespace dllm_fast {

inline constexpr float kInf = std::numeric_limits<float>::infinity();
inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kLowest = std::numeric_limits<float>::lowest();
inline constexpr float kLog2E = 1.44269504088896341f;

inline constexpr int kCacheLine = 64;  // bytes, on a CPU

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

template <class To, class From>
DLLM_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Converts an element to float32, exactly.
DLLM_INLINE float widen(float x) { return x; }

DLLM_INLINE float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

DLLM_INLINE float widen(Float16 x) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
#else
  // Normal numbers move their exponent's bias from 15 to 127; inf and NaN move it to the top.
  const uint32_t magnitude = x.bits & 0x7fffu;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7c00u ? 224u : 112u) << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400u ? subnormal : normal) | (x.bits & 0x8000u) << 16);
#endif
}

// Returns a float's "ordinal": an integer that sorts as the float does. Both zeros map to 0, and
// neighbouring floats differ by one.
DLLM_INLINE int32_t ordinal(float x) {
  const auto bits = bit_cast<int32_t>(x);
  return bits < 0 ? INT32_MIN - bits : bits;
}

DLLM_INLINE float from_ordinal(int32_t n) { return bit_cast<float>(n < 0 ? INT32_MIN - n : n); }

// Calls `body` with a dummy value of the C++ type that `dtype` names.
template <class Body>
inline auto with_dtype(DType dtype, Body body) {
  if (dtype == DType::kBFloat16) return body(BFloat16{});
  if (dtype == DType::kFloat16) return body(Float16{});
  return body(float{});
}

template <class T>
DLLM_INLINE T& at(const Matrix<T>& matrix, int64_t b, int64_t position) {
  return matrix.data[b * matrix.batch_stride + position * matrix.position_stride];
}

DLLM_INLINE int64_t at(const PerRow& values, int64_t b) {
  return values.data ? values.data[b * values.stride] : values.value;
}

template <class T>
DLLM_INLINE T at(const Column<T>& column, int64_t b, T shared) {
  return column.data ? column.data[b * column.stride] : shared;
}

}  // namespace dllm_fast
