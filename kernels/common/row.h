// One position's logits, guided or not, and the few ids that a pass over them skips.
#pragma once

#include <type_traits>

#include "common/elements.h"

namespace dllm_fast {

// A token that the prompt rules out stays ruled out, where -inf - -inf would be NaN.
template <class Value>
DLLM_INLINE Value guide(Value conditional, Value unconditional, float weight) {
  const Value mixed = conditional + weight * (conditional - unconditional);
  return conditional == -kInf ? conditional : mixed;
}

// Unused slots are -1. The spare one lets a draw hold out the best token as well.
struct HeldOut {
  static constexpr int kMask = kMaxSuppressed, kSpare = kMask + 1, kSlots = kSpare + 1;
  int32_t ids[kSlots];

  DLLM_INLINE explicit HeldOut(const Step& step, int32_t spare = -1) {
    for (int slot = 0; slot < kMaxSuppressed; ++slot) ids[slot] = step.rule.suppressed[slot].value;
    ids[kMask] = step.rule.mask_id;
    ids[kSpare] = spare;
  }

  // For begin <= end.
  DLLM_INLINE bool any_in(int32_t begin, int32_t end) const {
    bool any = false;
    for (const int32_t id : ids) any |= uint32_t(id - begin) < uint32_t(end - begin);
    return any;
  }

  // The same in fewer instructions, for a tile that starts at a multiple of its size.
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

  // A logit as a pass sees it: -inf if it is held out or past the end.
  DLLM_INLINE float seen(int32_t id, const HeldOut& held) const {
    return id < vocab && !held.has(id) ? (*this)[id] : -kInf;
  }

  // How many low bits are zero in every logit's ordinal. A search for a cut-off ignores them.
  DLLM_INLINE int grain() const {
    if (unconditional || std::is_same_v<T, float>) return 0;
    return std::is_same_v<T, BFloat16> ? 16 : 13;
  }
};

template <class T>
DLLM_INLINE Row<T> row_of(const Logits& logits, const Guidance& guidance, int64_t b,
                          int64_t position) {
  const auto* own = static_cast<const T*>(logits.data);
  const auto* twin = static_cast<const T*>(guidance.unconditional);
  return {own + b * logits.batch_stride + position * logits.position_stride,
          twin ? twin + b * guidance.batch_stride + position * guidance.position_stride : nullptr,
          guidance.weight, static_cast<int32_t>(logits.vocab)};
}

}  // namespace dllm_fast
