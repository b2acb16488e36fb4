// Small matrix products whose operands are in the core's cache, and whose sums stay in registers.
//
// Operands are arrays of 32-bit words. A word holds one float, or two bfloat16 that are neighbours
// along the summed dimension. Sums are always float32.
#pragma once

#include "cpu/simd.h"

namespace dllm_fast::cpu::DLLM_ISA {

// The operations on words for products in float32, to which every element type is widened.
struct FloatProducts {
  using Element = float;
  static constexpr int kPerWord = 1;

  static DLLM_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
    return bit_cast<Floats>(a) * bit_cast<Floats>(b) + sum;
  }

  // Loads one vector of words from neighbouring elements, of which only `left` may be read.
  template <class T>
  static DLLM_INLINE Words load_words(const T* x, int64_t left) {
    return bit_cast<Words>(load_floats(x, left));
  }

  // Stores one vector of words as elements, given a vector of floats for each part of a word.
  template <class T>
  static DLLM_INLINE void store_words(T* out, const Floats (&parts)[1], int64_t left) {
    store_floats(out, parts[0], left);
  }

  // Packs a vector of floats for each part of a word into one vector of words.
  static DLLM_INLINE Words pack(const Floats (&parts)[1]) { return bit_cast<Words>(parts[0]); }

  // Swaps part j of vector i with part i of vector j.
  static DLLM_INLINE void transpose_parts(Words (&)[1]) {}
};

#if defined(__AVX512F__) && defined(DLLM_BFLOAT16_PRODUCTS)
// The same functions for AVX-512's bfloat16 products, which do twice the work an instruction.
struct BFloat16Products {
  using Element = BFloat16;
  static constexpr int kPerWord = 2;

  // This is assembly, since the intrinsic would let the compiler use the extension everywhere.
  static DLLM_INLINE Floats multiply_add(Floats sum, Words a, Words b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
  }

  static DLLM_INLINE Words load_words(const BFloat16* x, int64_t left) {
    return bit_cast<Words>(load_floats(reinterpret_cast<const float*>(x), left / 2));
  }

  static DLLM_INLINE void store_words(BFloat16* out, const Floats (&parts)[2], int64_t left) {
    const Words words = nearest_bfloat16(parts[0]) >> 16 | nearest_bfloat16(parts[1]);
    store_floats(reinterpret_cast<float*>(out), bit_cast<Floats>(words), left / 2);
  }

  // This rounds ties up and doesn't keep every NaN, which takes a third of the instructions.
  static DLLM_INLINE Words pack(const Floats (&parts)[2]) {
    const Words low = bit_cast<Words>(parts[0]) + 0x8000u,
                high = bit_cast<Words>(parts[1]) + 0x8000u;
    return low >> 16 | (high & 0xffff0000u);
  }

  static DLLM_INLINE void transpose_parts(Words (&x)[2]) {
    const Words lows = (x[0] & 0xffffu) | x[1] << 16;
    x[1] = x[0] >> 16 | (x[1] & 0xffff0000u);
    x[0] = lows;
  }
};
#endif

// How many vector registers hold sums. The rest hold operands.
inline constexpr int kSums = kLanes == 16 ? 24 : 12;
// The most rows in a block of C, since each row of A may take an address register.
inline constexpr int kMostRows = 8;

// Memory that will be needed next. A product asks for one line of it at each of its steps, which
// is slowly enough that the requests never queue up and stall the arithmetic.
struct Prefetch {
  const char *next, *last;

  DLLM_INLINE void step() {
    __builtin_prefetch(next, 0, 2);
    next = next < last ? next + kCacheLine : next;
  }
};

// A matrix of words, or of floats, by rows.
template <class Word>
struct Rows {
  Word* data;
  int64_t stride;
  DLLM_INLINE Word* operator[](int64_t row) const { return data + row * stride; }
  DLLM_INLINE Rows from(int64_t row, int64_t column = 0) const {
    return {(*this)[row] + column, stride};
  }
};

// Computes C = diag(keep) C + A B. Each sum adds its terms in order, whichever block of C it falls
// in.
template <class Products, bool kATransposed>
struct Product {
  Rows<const uint32_t> a;  // [rows, depth], or its transpose
  Rows<const uint32_t> b;  // [depth, vectors * kLanes]
  Rows<float> c;           // [rows, vectors * kLanes]
  const float* keep;       // [rows], or null for C = A B
  int depth;               // at least 1
  Prefetch& prefetch;

  // Covers C with blocks that are kVectors wide, and what is left over with narrower ones.
  template <int kVectors>
  void run(int rows, int vectors, int first = 0) const {
    constexpr int kRows = kSums / kVectors < kMostRows ? kSums / kVectors : kMostRows;
    for (; first + kVectors <= vectors; first += kVectors) {
      columns<kRows, kVectors>(0, rows, first);
    }
    if constexpr (kVectors > 1) run<kVectors - 1>(rows, vectors, first);
  }

 private:
  template <int kRows, int kVectors>
  void columns(int row, int rows, int vector) const {
    for (; row + kRows <= rows; row += kRows) block<kRows, kVectors>(row, vector);
    if constexpr (kRows > 1) {
      if (row < rows) columns<(kRows + 1) / 2, kVectors>(row, rows, vector);
    }
  }

  template <int kRows, int kVectors>
  DLLM_INLINE void block(int row, int vector) const {
    Rows<const uint32_t> left = kATransposed ? a.from(0, row) : a.from(row);
    Rows<const uint32_t> right = b.from(0, vector * kLanes);
    const Rows<float> out = c.from(row, vector * kLanes);
    Floats sums[kRows][kVectors];
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = keep ? load<Floats>(out[r] + v * kLanes) * keep[row + r] : Floats{};
      }
    }
    Prefetch ahead = prefetch;
    int steps = depth;
    do {
      ahead.step();
      Words columns[kVectors];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) columns[v] = load<Words>(right[0] + v * kLanes);
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const auto word =
            bit_cast<Words>(broadcast(load<float>(kATransposed ? left[0] + r : left[r])));
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          sums[r][v] = Products::multiply_add(sums[r][v], word, columns[v]);
        }
      }
      left = kATransposed ? left.from(1) : left.from(0, 1);
      right = right.from(1);
    } while (--steps);
    prefetch = ahead;
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) store(out[r] + v * kLanes, sums[r][v]);
    }
  }
};

}  // namespace dllm_fast::cpu::DLLM_ISA
