// Bidirectional attention over keys that lie in several places. It serves only our own transformer,
// so it is no part of kernels.h. dllm_fast/models/forward/attention/plain.py computes the same in
// PyTorch.
#pragma once

#include "common/elements.h"

namespace dllm_fast::cpu {

inline constexpr int kLargestHead = 256;  // channels

// A view of [tokens, heads, size] with contiguous channels. Strides count elements.
struct Heads {
  const void* data;
  int64_t token_stride, head_stride;
};

// The keys and values of one tensor that segments lie in, such as the KV cache.
struct KeySource {
  Heads keys, values;
};

// Keys that are neighbours both in their source and in their row.
struct Segment {
  int64_t source, first_token, count;
  int64_t position;  // of the first key, in the row
  // Keys that have moved since RoPE rotated them give the right scores once the queries are rotated
  // back by the same distance. This indexes `rotations`, and is -1 for keys that have not moved.
  int64_t rotation;
};

// The queries of one row, and the segments that make up its keys.
struct AttentionRow {
  int64_t first_query, queries;
  int64_t position;  // of the first query. Only a sliding window reads it.
  int64_t first_segment, segments;
};

struct Attention {
  DType dtype;                    // of the queries, keys, values and output
  int64_t heads, kv_heads, size;  // `size` is even, and at most kLargestHead
  Heads queries;
  const KeySource* sources;
  const Segment* segments;
  const AttentionRow* rows;
  int64_t row_count;
  const float* rotations;  // [n, 2, size], as in rope.h
  // A query sees the keys at most this many positions away, or all keys if this is negative. With
  // such a sliding window, a row's queries are at consecutive positions.
  int64_t reach;
  bool bfloat16_products;  // see has_bfloat16_products
  void* out;               // [tokens, heads, size], contiguous
};

// Returns whether the AVX-512 path can multiply bfloat16 directly, at twice float32's rate.
bool has_bfloat16_products();

size_t attention_workspace_bytes(int64_t size, int threads);

// Computes attention. No bit of a row's result depends on the other rows or on the thread count.
void attend(const Attention& attention, void* workspace, int threads, Isa isa = best_isa());

// What follows is shared between `attend` and the paths that it calls.

// A task works on a row's queries for one key head. The query heads that share that key head count
// as further queries: query i is token i / group, and head i % group of the group.
struct AttentionTask {
  int64_t row, kv_head, first_query, queries;
};

inline constexpr int kTaskQueries = 192;  // the most queries of a task
inline constexpr int kTaskUnit = 48;      // queries; a whole number of tiles on every path
inline constexpr int kBlockKeys = 96;     // the keys that a task reads at a time

// The part of a task's scratch memory that doesn't depend on the size of a head.
struct alignas(kCacheLine) SoftmaxScratch {
  // One tile's scores, [keys, queries], which are then overwritten by words of their weights.
  float scores[kBlockKeys * kTaskUnit];
  // The running softmax. A query's total and its sums are relative to exp(maximum), and shrink by
  // `keep` when a block raises that maximum.
  float maxima[kTaskQueries], totals[kTaskQueries], keep[kTaskUnit];
  int32_t positions[kTaskQueries];
};

// Returns the most 32-bit words that one head takes in scratch memory.
DLLM_INLINE int64_t scratch_words(int64_t size) { return (size + 31) / 32 * 32; }

// Returns the size of a task's scratch memory. It holds a SoftmaxScratch, the task's queries and
// sums, and a block's keys and values.
DLLM_INLINE size_t task_bytes(int64_t size) {
  return sizeof(SoftmaxScratch) + 2 * (kTaskQueries + kBlockKeys) * scratch_words(size) * 4;
}

}  // namespace dllm_fast::cpu
