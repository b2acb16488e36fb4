// The sampling settings of one row of the batch, which are the row's own or those of all rows.
//
// `sample` runs as a step that has no tokens to write. So it shares the scan and the draw with
// `unmask_step`, and reports each position's `Choice` instead of committing it.
#pragma once

#include <math.h>

#include "common/elements.h"

namespace dllm_fast {

// Returns the step that `sample` runs. In Order::kEntropy, a position's doubt is its entropy.
DLLM_INLINE Step step_for_sample(const Sampling& sampling, const PerRow& number,
                                 const Samples& out) {
  Step step{};
  step.step = number;
  step.rule.order = out.entropy ? Order::kEntropy : Order::kConfidence;
  step.sampling = sampling;
  step.sampling.rank_tempered = true;
  return step;
}

// Returns false for a step that `step_for_sample` has made.
DLLM_INLINE bool commits(const Step& step) { return step.tokens.data != nullptr; }

struct RowSettings {
  bool tempered = false;            // whether the token is drawn, or only the filters apply
  float scale = 1, rank_scale = 1;  // the factors on the logits, for the draw and for the rank
  float top_p = 1;
  int32_t top_k = 0;  // less than the vocabulary

  // Returns whether a temperature or a filter is set, so that `greedy_decision` is not enough.
  DLLM_INLINE bool needs_draw() const { return tempered || top_p < 1 || top_k > 0; }
};

DLLM_INLINE RowSettings settings_of(const Step& step, int64_t b, int64_t vocab) {
  const Sampling& sampling = step.sampling;
  const float temperature = at(sampling.temperatures, b, sampling.temperature);
  const bool tempered = temperature > 0;
  if (!tempered && !commits(step)) return {};  // a greedy row of `sample` ignores the filters
  const float scale = tempered ? 1 / fminf(fmaxf(temperature, 1e-30f), 1e30f) : 1;
  const int64_t top_k = at(sampling.top_ks, b, int64_t{sampling.top_k});
  return {tempered, scale, sampling.rank_tempered ? scale : 1,
          at(sampling.top_ps, b, sampling.top_p),
          0 < top_k && top_k < vocab ? static_cast<int32_t>(top_k) : 0};
}

// Returns whether any row may need a draw. It reads no column, since that may lie on a device.
DLLM_INLINE bool may_draw(const Step& step, int64_t vocab) {
  const Sampling& sampling = step.sampling;
  return sampling.temperatures.data || sampling.top_ps.data || sampling.top_ks.data ||
         settings_of(step, 0, vocab).needs_draw();
}

}  // namespace dllm_fast
