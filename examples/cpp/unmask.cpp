// Unmasks three positions, one at each step, with no Python and no torch.
#include <dllm_fast/kernels.h>

#include <cinttypes>
#include <cstdio>
#include <vector>

int main() {
  using namespace dllm_fast;
  constexpr int64_t kLength = 3, kVocab = 4;
  constexpr int32_t kMask = 3;
  const float values[kLength][kVocab] = {{1, 0, 0, 0}, {0, 0, 5, 0}, {0, 3, 0, 0}};
  const Logits logits{values, DType::kFloat32, 1, kLength, kVocab, kLength * kVocab, kVocab};

  int64_t tokens[kLength] = {kMask, kMask, kMask}, when[kLength] = {-1, -1, -1};
  float trace[kLength];
  Step step{{tokens, kLength, 1}, {when, kLength, 1}, {trace, kLength, 1}, /*k=*/{1}, {}, {}};
  step.rule.mask_id = kMask;
  // The step is greedy and bans nothing. For a draw, set step.sampling.temperature. To ban up to
  // eight tokens, set step.rule.suppressed[0], [1] and so on.
  std::vector<std::byte> workspace(cpu::workspace_bytes(1, kLength));

  for (step.step.value = 0; step.step.value < kLength; ++step.step.value) {
    // An engine runs its forward pass on `tokens` here.
    cpu::unmask_step(logits, step, workspace.data(), /*threads=*/1);
  }
  for (int i = 0; i < kLength; ++i) {
    std::printf("token %" PRId64 " at step %" PRId64 ", p = %.3f\n", tokens[i], when[i], trace[i]);
  }
}
