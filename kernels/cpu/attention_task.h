// One task of attention: up to kTaskQueries queries over all the keys that they see.
//
// Keys come a block at a time, with one running softmax across all blocks and segments. Scores are
// computed transposed, with a query in each lane. So keys and values are read in the layout in
// which a layer produces them, and the softmax never has to add across lanes:
//
//   scores[key][query]    = sum over channels of key[channel] * queries[channel][query]
//   sums[query][channel] += sum over keys of weights[key][query] * value[key][channel]
//
// Blocks are counted from the start of their segment, and a key that a query doesn't see adds an
// exact zero. A query's result is therefore the same in whichever task and tile it falls.
#pragma once

#include <type_traits>

#include "cpu/attention.h"
#include "cpu/products.h"
#include "cpu/rope_token.h"

namespace dllm_fast::cpu::DLLM_ISA {

inline constexpr int kTileVectors = 3;
inline constexpr int kTile = kTileVectors * kLanes;  // queries whose scores are computed together
inline constexpr int kValueVectors = kSums / 6;      // the width of a block of six queries' sums

static_assert(kTaskUnit % kTile == 0 && kTaskQueries % kTaskUnit == 0);

// The library's min and max aren't always inlined, and elements.h says why that matters.
DLLM_INLINE int64_t at_least(int64_t x, int64_t low) { return x < low ? low : x; }
DLLM_INLINE int64_t at_most(int64_t x, int64_t high) { return x > high ? high : x; }
DLLM_INLINE int round_up(int x, int unit) { return (x + unit - 1) / unit * unit; }

template <class T, class Products>
class TaskRunner {
 public:
  TaskRunner(const Attention& attention, const AttentionTask& task, void* scratch)
      : attention_(attention),
        task_(task),
        row_(attention.rows[task.row]),
        segments_(attention.segments + row_.first_segment),
        softmax_(*static_cast<SoftmaxScratch*>(scratch)),
        size_(attention.size),
        group_(attention.heads / attention.kv_heads),
        count_(task.queries),
        queries_(reinterpret_cast<uint32_t*>(&softmax_ + 1)),
        keys_(queries_ + kTaskQueries * scratch_words(size_)),
        values_(keys_ + kBlockKeys * scratch_words(size_)),
        sums_{reinterpret_cast<float*>(values_ + kBlockKeys * scratch_words(size_)),
              round_up(size_, kChannels)} {}

  void run() {
    memset(sums_.data, 0, count_ * sums_.stride * sizeof(float));
    for (int i = 0; i < round_up(count_, kLanes); ++i) {
      softmax_.maxima[i] = kLowest;
      softmax_.totals[i] = 0;
      softmax_.positions[i] = row_.position + (task_.first_query + i) / group_;
    }
    for (Block block = block_from(0, 0), next; block.segment; block = next) {
      next = block_from(block.segment - segments_, block.keys.stop);
      read_block(block, next);
    }
    write_output();
  }

 private:
  static constexpr int kPerWord = Products::kPerWord;
  static constexpr int kChannels = kLanes * kPerWord;  // in a vector of words
  static constexpr bool kSameType = std::is_same_v<T, typename Products::Element>;
  static constexpr int64_t kNothingPacked = -2;

  using WordRows = Rows<const uint32_t>;

  struct Span {
    int64_t first, stop;
    DLLM_INLINE int count() const { return stop - first; }
  };

  // Some of a segment's keys. Past the last block, `segment` is null.
  struct Block {
    const Segment* segment;
    Span keys;
  };

  // Returns the span that any of `queries` sees, of the `count` keys from `position` on. The span
  // begins on a word.
  Span seen_by(Span queries, int64_t position, int64_t count) const {
    if (attention_.reach < 0) return {0, count};
    const int64_t first = softmax_.positions[queries.first] - attention_.reach - position;
    const int64_t last = softmax_.positions[queries.stop - 1] + attention_.reach - position;
    return {at_least(first, 0) / kPerWord * kPerWord, at_most(last + 1, count)};
  }

  // Returns the first block that the task sees, at or after key `key` of segment `index`.
  Block block_from(int64_t index, int64_t key) const {
    for (; index < row_.segments; ++index, key = 0) {
      const Segment& segment = segments_[index];
      const Span seen = seen_by({0, count_}, segment.position, segment.count);
      if (const int64_t first = at_least(key, seen.first); first < seen.stop) {
        return {&segment, {first, at_most((first / kBlockKeys + 1) * kBlockKeys, seen.stop)}};
      }
    }
    return {};
  }

  // Returns a block's keys or its values, for the task's head.
  Rows<const T> rows_of(const Block& block, Heads KeySource::* half) const {
    const Heads& heads = attention_.sources[block.segment->source].*half;
    const Rows<const T> all = {static_cast<const T*>(heads.data), heads.token_stride};
    return all.from(block.segment->first_token + block.keys.first,
                    task_.kv_head * heads.head_stride);
  }

  // Returns the memory to prefetch for a block. Only a head whose tokens are neighbours is
  // prefetched. The KV cache is laid out that way, and any other keys were written a moment ago.
  Prefetch prefetch_of(const Block& block, Heads KeySource::* half) const {
    if (!block.segment) return {};
    const Rows<const T> rows = rows_of(block, half);
    const T* const last = rows[rows.stride == size_ ? block.keys.count() - 1 : 0];
    return {reinterpret_cast<const char*>(rows[0]),
            reinterpret_cast<const char*>(last + size_ - 1)};
  }

  void read_block(const Block& block, const Block& next) {
    if (block.segment->rotation != packed_rotation_) pack_queries(block.segment->rotation);
    const int count = block.keys.count();
    const WordRows keys = key_words(rows_of(block, &KeySource::keys), count);
    const WordRows values = value_words(rows_of(block, &KeySource::values), count);
    next_keys_ = prefetch_of(next, &KeySource::keys);
    next_values_ = prefetch_of(next, &KeySource::values);
    for (int tile = 0; tile < count_; tile += kTile) {
      const Span queries = {tile, at_most(tile + kTile, count_)};
      const int64_t position = block.segment->position + block.keys.first;
      if (const Span seen = seen_by(queries, position, count); seen.first < seen.stop) {
        add_to_tile(queries, keys.from(seen.first), values.from(seen.first / kPerWord),
                    position + seen.first, seen.count());
      }
    }
  }

  // Transposes the queries into tiles, with zeros in the lanes past the last.
  void pack_queries(int64_t rotation) {
    const Heads heads = attention_.queries;
    const int size = size_, words = size / kPerWord;
    T rotated[kLargestHead];
    uint32_t query[kLargestHead];
    for (int i = 0; i < round_up(count_, kLanes); ++i) {
      if (i < count_) {
        const T* x = static_cast<const T*>(heads.data) + token_of(i) * heads.token_stride +
                     head_of(i) * heads.head_stride;
        if (rotation >= 0) {
          rope_head<T>(x, size, 1, nullptr, attention_.rotations + rotation * 2 * size, rotated);
          x = rotated;
        }
        copy_head(x, size, query);
      } else {
        memset(query, 0, words * sizeof *query);
      }
      uint32_t* const lane = queries_ + i / kTile * words * kTile + i % kTile;
      for (int word = 0; word < words; ++word) lane[word * kTile] = query[word];
    }
    packed_rotation_ = rotation;
  }

  static DLLM_INLINE void copy_head(const T* x, int size, uint32_t* words) {
    for (int c = 0; c < size; c += kChannels, words += kLanes) {
      store(words, Products::load_words(x + c, size - c));
    }
  }

  // Returns keys as words. They are copied only to widen them, or because tokens that lie far apart
  // would share cache sets.
  WordRows key_words(Rows<const T> keys, int count) const {
    const int size = size_;
    if (kSameType && keys.stride == size) {
      return {reinterpret_cast<const uint32_t*>(keys.data), size / kPerWord};
    }
    const Rows<uint32_t> copy = {keys_, sums_.stride / kPerWord};
    for (int key = 0; key < count; ++key) copy_head(keys[key], size, copy[key]);
    return {copy.data, copy.stride};
  }

  // Returns values as words. Values are copied for the same reasons as keys, and also to fill whole
  // vectors and to put two tokens in one word. A pair of vectors then holds the even channels and
  // the odd channels, which write_output interleaves again.
  WordRows value_words(Rows<const T> values, int count) const {
    const int size = size_;
    if (kSameType && kPerWord == 1 && values.stride == size && size % kLanes == 0) {
      return {reinterpret_cast<const uint32_t*>(values.data), size};
    }
    const Rows<uint32_t> copy = {values_, sums_.stride};
    for (int key = 0; key < count; key += kPerWord) {
      uint32_t* const out = copy[key / kPerWord];
      for (int c = 0; c < size; c += kChannels) {
        Words words[kPerWord] = {};
        for (int i = 0; i < kPerWord; ++i) {
          if (key + i < count) words[i] = Products::load_words(values[key + i] + c, size - c);
        }
        Products::transpose_parts(words);
        for (int i = 0; i < kPerWord; ++i) store(out + c + i * kLanes, words[i]);
      }
    }
    return {copy.data, copy.stride};
  }

  // Adds `count` keys, from `position` on, to the running softmax of one tile of queries.
  void add_to_tile(Span queries, WordRows keys, WordRows values, int64_t position, int count) {
    const int words = size_ / kPerWord, lanes = round_up(queries.count(), kLanes);
    const WordRows tile = {queries_ + queries.first * words, kTile};
    const Rows<float> scores = {softmax_.scores, kTile};
    Product<Products, false>{keys, tile, scores, nullptr, words, next_keys_}
        .template run<kTileVectors>(count, lanes / kLanes);

    for (int lane = 0; lane < lanes; lane += kLanes) {
      const int query = queries.first + lane;
      if (attention_.reach >= 0) hide_far_keys(scores.from(0, lane), query, position, count);
      store(softmax_.keep + lane, weigh(scores.from(0, lane), query, count));
    }

    const WordRows weights = {reinterpret_cast<const uint32_t*>(scores.data), kTile};
    const int depth = round_up(count, kPerWord) / kPerWord;
    Product<Products, true>{weights,       values, sums_.from(queries.first),
                            softmax_.keep, depth,  next_values_}
        .template run<kValueVectors>(queries.count(), sums_.stride / kLanes);
  }

  // Sets the scores of keys outside the sliding window to -inf. For each key, `scores` has one
  // vector of queries, from `query` on.
  DLLM_INLINE void hide_far_keys(Rows<float> scores, int query, int32_t position, int count) const {
    const int32_t reach = attention_.reach;
    // A key is in reach if this lies in 0..2 * reach, which takes one unsigned comparison.
    auto offset = bit_cast<Words>(position + reach - load<Ints>(softmax_.positions + query));
    for (int key = 0; key < count; ++key, offset += 1) {
      store(scores[key], offset <= 2u * reach ? load<Floats>(scores[key]) : broadcast(-kInf));
    }
  }

  // Turns one vector of queries' scores into weights, updates the queries' maxima and totals, and
  // returns the factor by which their earlier sums shrink.
  DLLM_INLINE Floats weigh(Rows<float> scores, int query, int count) const {
    const float scale = 1 / __builtin_sqrtf(size_);
    const Floats before = load<Floats>(softmax_.maxima + query);
    Floats even = before, odd = load<Floats>(scores[count - 1]);
    for (int key = 0; key + 1 < count; key += 2) {
      even = larger(load<Floats>(scores[key]), even);
      odd = larger(load<Floats>(scores[key + 1]), odd);
    }
    const Floats maximum = larger(even, odd);
    const auto relative = [&](Floats score) {
      const Exponential parts = exponentials(score - maximum, scale);
      return parts.fine * parts.coarse;
    };

    Floats total = {};
    for (int key = 0; key < count; key += kPerWord) {
      Floats weights[kPerWord] = {};
      for (int i = 0; i < kPerWord; ++i) {
        if (key + i < count) total += weights[i] = relative(load<Floats>(scores[key + i]));
      }
      store(scores[key / kPerWord], Products::pack(weights));
    }
    const Floats keep = relative(before);
    store(softmax_.totals + query, load<Floats>(softmax_.totals + query) * keep + total);
    store(softmax_.maxima + query, maximum);
    return keep;
  }

  void write_output() const {
    const int size = size_;
    for (int i = 0; i < count_; ++i) {
      T* const out =
          static_cast<T*>(attention_.out) + (token_of(i) * attention_.heads + head_of(i)) * size;
      const float* const sums = sums_[i];
      const float inverse = 1 / softmax_.totals[i];
      for (int c = 0; c < size; c += kChannels) {
        Floats parts[kPerWord];
        for (int j = 0; j < kPerWord; ++j) parts[j] = load<Floats>(sums + c + j * kLanes) * inverse;
        Products::store_words(out + c, parts, size - c);
      }
    }
  }

  DLLM_INLINE int64_t token_of(int query) const {
    return row_.first_query + (task_.first_query + query) / group_;
  }

  DLLM_INLINE int64_t head_of(int query) const {
    return task_.kv_head * group_ + (task_.first_query + query) % group_;
  }

  const Attention& attention_;
  const AttentionTask task_;
  const AttentionRow row_;
  const Segment* const segments_;
  SoftmaxScratch& softmax_;
  const int size_, group_, count_;
  uint32_t* const queries_;  // [tiles, words of a head, kTile]
  // A block, if the products can't read it where it lies. A word of `values_` spans kPerWord keys.
  uint32_t *const keys_, *const values_;
  const Rows<float> sums_;  // [queries, channels]
  int64_t packed_rotation_ = kNothingPacked;
  Prefetch next_keys_ = {}, next_values_ = {};
};

}  // namespace dllm_fast::cpu::DLLM_ISA
