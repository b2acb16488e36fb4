// The workspace in which one launch hands its results to the next: the summary of each piece of the
// vocabulary, and the draws. A "row" here is the logits of one position.
#pragma once

#include "common/decision.h"

namespace dllm_fast::cuda {

// A long row is always cut into about this many pieces. 24 rows then make more blocks than an
// H100 has SMs, a large batch ends without a long last wave, and no bit depends on the batch.
inline constexpr int kMaxSplits = 8;

// The pieces' summaries, laid out as [split, field, row] so that the last launch's loads coalesce.
// kExtra is the runner-up for Order::kMargin and the weighted tail for kEntropy. In the scan the
// order is a constant, and the compiler drops the arithmetic behind whatever is not stored.
struct Partials {
  enum Field { kMax, kIndex, kTail, kExtra, kFields };

  float* data;
  int64_t rows;
  int32_t splits;
  Order order;

  __device__ float& cell(int split, Field field, int64_t row) const {
    return data[(split * kFields + field) * rows + row];
  }

  __device__ void store(int split, int64_t row, const Summary<float>& piece) const {
    cell(split, kMax, row) = piece.max;
    cell(split, kIndex, row) = bit_cast<float>(piece.index);
    cell(split, kTail, row) = piece.tail;
    if (order == Order::kMargin) cell(split, kExtra, row) = piece.second;
    if (order == Order::kEntropy) cell(split, kExtra, row) = piece.weighted;
  }

  __device__ Summary<float> merged(int64_t row) const {
    Summary<float> pieces[kMaxSplits];  // all loads first: one trip to L2, not eight
#pragma unroll
    for (int split = 0; split < kMaxSplits; ++split) {
      if (split >= splits) continue;
      Summary<float>& piece = pieces[split];
      piece.max = cell(split, kMax, row);
      piece.index = bit_cast<int32_t>(cell(split, kIndex, row));
      piece.tail = cell(split, kTail, row);
      if (order == Order::kMargin) piece.second = cell(split, kExtra, row);
      if (order == Order::kEntropy) piece.weighted = cell(split, kExtra, row);
    }
    Summary<float> whole = pieces[0];
#pragma unroll
    for (int split = 1; split < kMaxSplits; ++split) whole = merge(whole, pieces[split]);
    return whole;
  }
};

struct Workspace {
  Partials own, guided;  // of the logits without and with guidance
  Choice* drawn;         // [row]; null if nothing is drawn
};

}  // namespace dllm_fast::cuda
