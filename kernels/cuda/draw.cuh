// The launch that draws tokens. It runs between the scan and the finish, and only for a temperature
// or a filter. common/draw.h explains the method.
#pragma once

#include "cuda/eligible.cuh"
#include "cuda/partials.cuh"
#include "cuda/reader.cuh"

namespace dllm_fast::cuda {

// Draws the token of one position in each block of the grid. A block returns at once unless its
// position may be committed.
template <class T>
__global__ void __launch_bounds__(kDrawThreads)
    draw_kernel(Logits logits, Step step, Workspace workspace) {
  const auto length = static_cast<int32_t>(logits.length);
  const int32_t b = blockIdx.x / length, position = blockIdx.x % length;
  if (at(step.unmask_step, b, position) >= 0) return;
  if (position >= eligible_end<kDrawThreads>(step, b, length)) return;

  __shared__ typename Reader<T>::Shared shared;
  const Row<T> row = row_of<T>(logits, step.guidance, b, position);
  Reader<T> reader(row, shared);
  const Partials partials = row.unconditional ? workspace.guided : workspace.own;
  const Choice choice =
      draw(reader, row, partials.merged(blockIdx.x), step, noise_of(step, b, position).uniform);
  if (threadIdx.x == 0) workspace.drawn[blockIdx.x] = choice;
}

}  // namespace dllm_fast::cuda
