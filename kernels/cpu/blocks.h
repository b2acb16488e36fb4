// A row, a block at a time. Most blocks are read where they lie. One that is guided, ragged or
// has a held-out id is first made into plain floats, so the hot loops know of none of these.
#pragma once

#include "common/row.h"
#include "cpu/simd.h"

namespace dllm_fast::cpu::DLLM_ISA {

inline constexpr int kBlock = 256;
inline constexpr int kRun =
    32 * kBlock;  // entries summed in float lanes before a double takes over

struct alignas(64) Block {
  float x[kBlock];
};

// The arithmetic fills the reorder buffer, so loads alone would not run far enough ahead.
template <class T>
DLLM_INLINE void prefetch_past_pair(const T* x) {
  constexpr int kAheadBytes = 2048, kLineBytes = 64;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(x) + kAheadBytes;
  for (size_t line = 0; line < 2 * kLanes * sizeof(T); line += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
  }
}

// Any block at all, in the order of its ids, with -inf for what is held out or past the end.
template <class T>
void stage(const Row<T>& row, int32_t begin, const HeldOut& held, Block& block) {
  const int count = row.vocab - begin < kBlock ? row.vocab - begin : kBlock;
  for (int i = 0; i < count; ++i) block.x[i] = widen(row.logits[begin + i]);
  for (int i = 0; row.unconditional && i < count; ++i) {
    block.x[i] = guide(block.x[i], widen(row.unconditional[begin + i]), row.weight);
  }
  for (int i = count; i < kBlock; ++i) block.x[i] = -kInf;
  for (const int32_t id : held.ids) {
    if (begin <= id && id < begin + count) block.x[id - begin] = -kInf;
  }
}

// A whole block of a guided row, in no particular order.
template <class T>
DLLM_INLINE void mix(const Row<T>& row, int32_t begin, Block& block) {
  const T *const own = row.logits + begin, *const twin = row.unconditional + begin;
  const float weight = row.weight;
  for (int i = 0; i < kBlock; i += 2 * kLanes) {
    prefetch_past_pair(twin + i);
    const Pair x = load_pair(own + i), y = load_pair(twin + i);
    store(block.x + i, guide(x.a, y.a, weight));
    store(block.x + i + kLanes, guide(x.b, y.b, weight));
  }
}

// Calls visit(x) for each block of [begin, end). x points to kBlock values, of type T or float.
template <class T, class Visit>
DLLM_INLINE void for_each_block(const Row<T>& row, int32_t begin, int32_t end, const HeldOut& held,
                                Visit visit) {
  const bool any_held = held.any_in(begin, end);
  for (Block block; begin < end; begin += kBlock) {
    if (begin + kBlock > row.vocab || (any_held && held.any_in_tile<kBlock>(begin))) {
      stage(row, begin, held, block);
    } else if (row.unconditional) {
      mix(row, begin, block);
    } else {
      visit(row.logits + begin);
      continue;
    }
    visit(block.x);
  }
}

}  // namespace dllm_fast::cpu::DLLM_ISA
