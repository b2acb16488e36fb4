// Samples two requests in one call. The first is greedy, and the second has a temperature.
#include <dllm_fast/kernels.h>

#include <cinttypes>
#include <cmath>
#include <cstdio>

int main() {
  using namespace dllm_fast;
  constexpr int64_t kBatch = 2, kVocab = 3;
  const float values[kVocab] = {std::log(1.f), std::log(3.f), std::log(4.f)};
  const Logits logits{values, DType::kFloat32, kBatch, 1, kVocab, /*batch_stride=*/0, kVocab};

  int64_t token[kBatch];
  float probability[kBatch];
  cpu::confidence(logits, probability, token, /*threads=*/1);
  std::printf("best: token %" PRId64 ", p = %.3f\n", token[0], probability[0]);

  const float temperatures[kBatch] = {0, 0.5f};
  Sampling sampling;
  sampling.temperatures = {temperatures};
  sampling.top_k = 2;
  cpu::sample(logits, sampling, /*step=*/{0}, {token, probability}, /*threads=*/1);
  for (int b = 0; b < kBatch; ++b) {
    std::printf("row %d: token %" PRId64 ", p = %.3f\n", b, token[b], probability[b]);
  }
}
