// Reads a position's logits a block at a time. Most blocks are read where they lie. A block that is
// guided, is cut short by the vocabulary's end or has a held-out id is first copied into plain
// floats, so that the hot loops need none of these cases.
#pragma once

#include "common/row.h"
#include "cpu/simd.h"

namespace dllm_fast::cpu::DLLM_ISA {

inline constexpr int kBlock = 256;
// A run is the number of entries that are summed in float lanes before a double takes over.
inline constexpr int kRun = 32 * kBlock;

struct alignas(64) Block {
  float x[kBlock];
};

// Prefetches the logits that lie some way past the two vectors at x. The arithmetic fills the
// reorder buffer, so loads alone would not run far enough ahead.
template <class T>
DLLM_INLINE void prefetch_past_pair(const T* x) {
  constexpr int kAheadBytes = 2048, kLineBytes = 64;
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(x) + kAheadBytes;
  for (size_t line = 0; line < 2 * kLanes * sizeof(T); line += kLineBytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
  }
}

// Copies any block into `block`, in the order of its ids. Ids that are held out or past the
// vocabulary's end become -inf.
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

// Writes the guided logits of a whole block into `block`, in no particular order.
template <class T>
DLLM_INLINE void mix(const Row<T>& row, int32_t begin, Block& block) {
  const T* const own = row.logits + begin;
  const T* const unconditional = row.unconditional + begin;
  const float weight = row.weight;
  for (int i = 0; i < kBlock; i += 2 * kLanes) {
    prefetch_past_pair(unconditional + i);
    const Pair x = load_pair(own + i), y = load_pair(unconditional + i);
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
