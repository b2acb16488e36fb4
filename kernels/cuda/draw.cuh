// The launch that draws tokens. It runs between the scan and the finish, and only for a temperature
// or a filter. common/draw.h explains the method.
#pragma once

#include "cuda/eligible.cuh"
#include "cuda/partials.cuh"
#include "cuda/reader.cuh"

namespace dllm_fast::cuda {

// Draws the token of one position in each block of the grid. In `unmask_step`, a block returns at
// once unless its position may be committed.
template <class T>
__global__ void __launch_bounds__(kDrawThreads)
    draw_kernel(Logits logits, Step step, Workspace workspace) {
  const auto length = static_cast<int32_t>(logits.length);
  const int32_t b = blockIdx.x / length, position = blockIdx.x % length;
  if (commits(step)) {
    if (at(step.unmask_step, b, position) >= 0) return;
    if (position >= eligible_end<kDrawThreads>(step, b, length)) return;
  }

  __shared__ typename Reader<T>::Shared shared;
  const Row<T> row = row_of<T>(logits, step.guidance, b, position);
  Reader<T> reader(row, shared);
  const Partials partials = row.unconditional ? workspace.guided : workspace.own;
  const Summary<float> scanned = partials.merged(blockIdx.x);
  // A greedy row among drawn ones is not read again, except for an entropy, which the scan lacks.
  const bool reads =
      settings_of(step, b, row.vocab).needs_draw() || step.rule.order == Order::kEntropy;
  const Choice choice = reads ? draw(reader, row, scanned, step, b, position)
                              : greedy_decision(scanned, row, step, b).choice;
  if (threadIdx.x == 0) workspace.drawn[blockIdx.x] = choice;
}

}  // namespace dllm_fast::cuda
