// The entry points of the CUDA kernels. Each launches the scan (scan.cuh), then a draw if one is
// needed (draw.cuh), and then the finish (finish.cuh).
#include <cuda_runtime.h>

#include "cuda/draw.cuh"
#include "cuda/finish.cuh"
#include "cuda/scan.cuh"

namespace dllm_fast::cuda {
namespace {

constexpr int64_t kFloatsPerRow = kMaxSplits * Partials::kFields;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Returns how many logits one block of the scan reads.
int32_t piece_of(const Logits& logits) {
  return static_cast<int32_t>(ceil_div(logits.vocab, kMaxSplits * kScanTile) * kScanTile);
}

// Divides `memory` into the workspace of a step.
Workspace lay_out(void* memory, const Logits& logits, const Step& step) {
  // The order says which fields the scan's summaries hold. A draw makes its own sums, and needs of
  // the scan only the runner-up.
  const bool drawn = may_draw(step, logits.vocab), guided = step.guidance.unconditional;
  const Order order = drawn ? Order::kMargin : step.rule.order;
  const int64_t rows = logits.batch * logits.length;
  const auto splits = static_cast<int32_t>(ceil_div(logits.vocab, piece_of(logits)));
  float* const own = static_cast<float*>(memory);
  float* const mixed = own + rows * kFloatsPerRow;
  return {{own, rows, splits, guided ? Order::kConfidence : order},
          {mixed, rows, splits, order},
          drawn ? reinterpret_cast<Choice*>(mixed + rows * kFloatsPerRow) : nullptr};
}

template <class... Args>
const char* launch(void (*kernel)(Args...), dim3 grid, int threads, cudaStream_t stream,
                   Args... args) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.stream = stream;
  const cudaError_t status = cudaLaunchKernelEx(&config, kernel, args...);
  return status == cudaSuccess ? nullptr : cudaGetErrorString(status);
}

template <class T, bool kGuided>
auto scan_for(Order order) {
  if (order == Order::kMargin) return scan_kernel<T, Order::kMargin, kGuided>;
  if (order == Order::kEntropy) return scan_kernel<T, Order::kEntropy, kGuided>;
  return scan_kernel<T, Order::kConfidence, kGuided>;
}

// Launches all that comes before the finish.
template <class T>
const char* scan_and_draw(const Logits& logits, const Step& step, const Workspace& workspace,
                          cudaStream_t stream) {
  const Guidance& guidance = step.guidance;
  const HeldOut held(step);
  const Order order = workspace.guided.order;
  const auto kernel = guidance.unconditional ? scan_for<T, true>(order) : scan_for<T, false>(order);
  const int64_t rows = workspace.own.rows;
  const char* error = launch(kernel, dim3(rows, workspace.own.splits), kScanThreads, stream, logits,
                             guidance, held, tiles_of(held), piece_of(logits), workspace);
  if (error || !workspace.drawn) return error;
  return launch(draw_kernel<T>, dim3(rows), kDrawThreads, stream, logits, step, workspace);
}

}  // namespace

size_t workspace_bytes(int64_t batch, int64_t length) {
  return batch * length * (2 * kFloatsPerRow * sizeof(float) + sizeof(Choice));
}

const char* confidence(const Logits& logits, float* confidence, int64_t* token, void* memory,
                       cudaStream_t stream) {
  return sample(logits, {}, {}, {token, confidence}, memory, stream);
}

const char* sample(const Logits& logits, const Sampling& sampling, const PerRow& number,
                   const Samples& out, void* memory, cudaStream_t stream) {
  const Step step = step_for_sample(sampling, number, out);
  const Workspace workspace = lay_out(memory, logits, step);
  const int64_t rows = workspace.own.rows;
  if (rows == 0) return nullptr;
  const char* error = with_dtype(logits.dtype, [&](auto element) {
    return scan_and_draw<decltype(element)>(logits, step, workspace, stream);
  });
  if (error) return error;
  return launch(sample_kernel, dim3(ceil_div(rows, kFinishThreads)), kFinishThreads, stream,
                workspace, out);
}

const char* log_probability(const Logits& logits, const int64_t* tokens, int64_t count, float* out,
                            void* memory, cudaStream_t stream) {
  const Workspace workspace = lay_out(memory, logits, {});
  const int64_t total = workspace.own.rows * count;
  if (total == 0) return nullptr;
  return with_dtype(logits.dtype, [&](auto element) {
    using T = decltype(element);
    if (const char* error = scan_and_draw<T>(logits, {}, workspace, stream)) return error;
    return launch(log_probability_kernel<T>, dim3(ceil_div(total, kFinishThreads)), kFinishThreads,
                  stream, logits, workspace.own, tokens, count, out);
  });
}

const char* unmask_step(const Logits& logits, const Step& step, void* memory, cudaStream_t stream) {
  const Workspace workspace = lay_out(memory, logits, step);
  if (workspace.own.rows == 0) return nullptr;
  return with_dtype(logits.dtype, [&](auto element) {
    using T = decltype(element);
    if (const char* error = scan_and_draw<T>(logits, step, workspace, stream)) return error;
    return launch(unmask_kernel<T>, dim3(logits.batch), kFinishThreads, stream, logits, step,
                  workspace);
  });
}

}  // namespace dllm_fast::cuda
