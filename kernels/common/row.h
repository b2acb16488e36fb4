// One position's logits, with or without guidance, and the few ids that a pass over them skips.
#pragma once

#include <type_traits>

#include "common/elements.h"

namespace dllm_fast {

// Applies guidance to a logit. A conditional logit of -inf stays -inf, since -inf - -inf is NaN.
template <class Value>
DLLM_INLINE Value guide(Value conditional, Value unconditional, float weight) {
  const Value mixed = conditional + weight * (conditional - unconditional);
  return conditional == -kInf ? conditional : mixed;
}

// The "held-out" ids, which a pass over the vocabulary treats as -inf: the suppressed ids and the
// mask. The extra slot lets a draw hold out the best token as well. Unused slots are -1.
struct HeldOut {
  static constexpr int kMask = kMaxSuppressed, kExtra = kMask + 1, kSlots = kExtra + 1;
  int32_t ids[kSlots];

  DLLM_INLINE explicit HeldOut(const Step& step, int32_t extra = -1) {
    for (int slot = 0; slot < kMaxSuppressed; ++slot) ids[slot] = step.rule.suppressed[slot].value;
    ids[kMask] = step.rule.mask_id;
    ids[kExtra] = extra;
  }

  // Returns whether a held-out id lies in [begin, end), where begin <= end.
  DLLM_INLINE bool any_in(int32_t begin, int32_t end) const {
    bool any = false;
    for (const int32_t id : ids) any |= uint32_t(id - begin) < uint32_t(end - begin);
    return any;
  }

  // Does what any_in does in fewer instructions, for a tile that starts at a multiple of its size.
  template <int32_t kSize>
  DLLM_INLINE bool any_in_tile(int32_t begin) const {
    static_assert((kSize & (kSize - 1)) == 0);
    bool any = false;
    for (const int32_t id : ids) any |= (id & -kSize) == begin;
    return any;
  }

  DLLM_INLINE bool has(int32_t token) const {
    bool any = false;
    for (const int32_t id : ids) any |= id == token;
    return any;
  }
};

// The logits of one position over the whole vocabulary. Indexing applies the guidance, if any.
template <class T>
struct Row {
  const T* logits;
  const T* unconditional;  // null without guidance
  float weight;
  int32_t vocab;

  DLLM_INLINE Row unguided() const { return {logits, nullptr, 0, vocab}; }

  DLLM_INLINE float operator[](int32_t id) const {
    const float logit = widen(logits[id]);
    return unconditional ? guide(logit, widen(unconditional[id]), weight) : logit;
  }

  // Returns a logit as a pass sees it: -inf if the id is held out or past the vocabulary's end.
  DLLM_INLINE float seen(int32_t id, const HeldOut& held) const {
    return id < vocab && !held.has(id) ? (*this)[id] : -kInf;
  }

  // Returns how many low bits are zero in every logit's ordinal. The search for a filter's cut-off
  // ignores those bits.
  DLLM_INLINE int zero_bits() const {
    if (unconditional || std::is_same_v<T, float>) return 0;
    return std::is_same_v<T, BFloat16> ? 16 : 13;
  }
};

// Returns the logits of `position` in row `b` of the batch.
template <class T>
DLLM_INLINE Row<T> row_of(const Logits& logits, const Guidance& guidance, int64_t b,
                          int64_t position) {
  const auto* own = static_cast<const T*>(logits.data);
  const auto* unconditional = static_cast<const T*>(guidance.unconditional);
  return {own + b * logits.batch_stride + position * logits.position_stride,
          unconditional
              ? unconditional + b * guidance.batch_stride + position * guidance.position_stride
              : nullptr,
          guidance.weight, static_cast<int32_t>(logits.vocab)};
}

}  // namespace dllm_fast
