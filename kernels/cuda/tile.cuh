// A tile of one position's logits, shared among kThreads threads so that their loads are wide and
// coalesce.
#pragma once

#include "common/row.h"

namespace dllm_fast::cuda {

template <class T, int kThreads, int kPerThread>
struct Tile {
  static constexpr int kSize = kThreads * kPerThread;
  static constexpr int kWidth = sizeof(uint4) / sizeof(T);

  // Returns how far a thread's i-th logit lies past its first, which is at thread * kWidth.
  __host__ __device__ static constexpr int offset(int i) {
    return i / kWidth * kWidth * kThreads + i % kWidth;
  }

  float own[kPerThread];     // -inf where an id is held out or past the row's end
  float guided[kPerThread];  // a copy of `own` without guidance

  // Loads the tile that starts at id `begin`. Every branch gives a thread the same entries, so
  // alignment changes no bit. `kLast` is for a row that won't be read again: its lines are the
  // first to leave the cache. `any_held` must be set if a held-out id lies in the tile.
  template <bool kLast>
  __device__ void load(const Row<T>& row, bool with_guidance, int32_t begin, int thread,
                       const HeldOut& held, bool any_held) {
    const int32_t first = begin + thread * kWidth;
    const auto addresses = reinterpret_cast<uintptr_t>(row.logits) |
                           (with_guidance ? reinterpret_cast<uintptr_t>(row.unconditional) : 0);
    const bool aligned = addresses % sizeof(uint4) == 0;
    const bool plain = aligned && begin + kSize <= row.vocab && !any_held;
    if (plain && with_guidance) {
      load_wide<kLast>(row.logits + first, own);
      load_wide<kLast>(row.unconditional + first, guided);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) guided[i] = guide(own[i], guided[i], row.weight);
    } else if (plain) {
      load_wide<kLast>(row.logits + first, own);
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) guided[i] = own[i];
    } else {
      const uint32_t hidden = any_held ? entries_of(held, begin, thread) : 0;
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const int32_t id = first + offset(i);
        const bool seen = id < row.vocab && !(hidden >> i & 1);
        guided[i] = own[i] = seen ? widen(row.logits[id]) : -kInf;
        if (seen && with_guidance) {
          guided[i] = guide(own[i], widen(row.unconditional[id]), row.weight);
        }
      }
    }
  }

 private:
  struct Vector {
    T entries[kWidth];
  };

  // Returns a bit for each of a thread's logits that is held out. This inverts `offset`.
  __device__ static uint32_t entries_of(const HeldOut& held, int32_t begin, uint32_t thread) {
    uint32_t bits = 0;
#pragma unroll
    for (const int32_t id : held.ids) {
      const uint32_t place = id ^ begin, vector = place / kWidth;  // id - begin, if in the tile
      if (place < kSize && vector % kThreads == thread) {
        bits |= 1u << (vector / kThreads * kWidth + place % kWidth);
      }
    }
    return bits;
  }

  template <bool kLast>
  __device__ static void load_wide(const T* first, float (&x)[kPerThread]) {
#pragma unroll
    for (int i = 0; i < kPerThread; i += kWidth) {
      const auto* address = reinterpret_cast<const uint4*>(first + offset(i));
      const auto vector = bit_cast<Vector>(kLast ? __ldcs(address) : __ldg(address));
#pragma unroll
      for (int j = 0; j < kWidth; ++j) x[i + j] = widen(vector.entries[j]);
    }
  }
};

}  // namespace dllm_fast::cuda
