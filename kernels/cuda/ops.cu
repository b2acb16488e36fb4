// The launchers of the two CUDA operations.
#include <cuda_runtime.h>

#include <type_traits>

#include "cuda/finish.cuh"
#include "cuda/scan.cuh"

namespace dllm_fast::cuda {
namespace {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class Body>
auto with_order(Order order, Body body) {
  if (order == Order::kMargin) return body(std::integral_constant<Order, Order::kMargin>{});
  if (order == Order::kEntropy) return body(std::integral_constant<Order, Order::kEntropy>{});
  return body(std::integral_constant<Order, Order::kConfidence>{});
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

// Launches the scan, then whatever `finish` launches on its partial summaries.
template <class T, Order kOrder, class Finish>
const char* scan_then(const Logits& logits, const Rule& rule, void* workspace, cudaStream_t stream,
                      Finish finish) {
  const int64_t rows = logits.batch * logits.length;
  if (rows == 0) return nullptr;
  const auto piece = static_cast<int32_t>(ceil_div(logits.vocab, kMaxSplits * kTile) * kTile);
  const Partials partials{static_cast<float*>(workspace), rows,
                          static_cast<int32_t>(ceil_div(logits.vocab, piece))};
  const char* error = launch(scan_kernel<T, kOrder>, dim3(rows, partials.splits), kScanThreads,
                             stream, logits, rule, piece, partials);
  return error ? error : finish(partials);
}

}  // namespace

size_t workspace_bytes(int64_t batch, int64_t length) {
  return batch * length * kMaxSplits * Partials::kFields * sizeof(float);
}

const char* confidence(const Logits& logits, float* confidence, int64_t* token, void* workspace,
                       cudaStream_t stream) {
  return with_dtype(logits.dtype, [&](auto element) {
    return scan_then<decltype(element), Order::kConfidence>(
        logits, Rule{}, workspace, stream, [&](const Partials& partials) {
          return launch(confidence_kernel, dim3(ceil_div(partials.rows, kFinishThreads)),
                        kFinishThreads, stream, partials, confidence, token);
        });
  });
}

const char* unmask_step(const Logits& logits, const Step& step, void* workspace,
                        cudaStream_t stream) {
  return with_dtype(logits.dtype, [&](auto element) {
    return with_order(step.rule.order, [&](auto order) {
      using T = decltype(element);
      const auto kernel = unmask_kernel<T, decltype(order)::value>;
      return scan_then<T, decltype(order)::value>(
          logits, step.rule, workspace, stream, [&](const Partials& partials) {
            return launch(kernel, dim3(logits.batch), kFinishThreads, stream, logits, step,
                          partials);
          });
    });
  });
}

}  // namespace dllm_fast::cuda
