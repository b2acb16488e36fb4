// The two CPU operations. One thread scans a whole row, so no bit depends on the thread count.
#include <algorithm>

#include "common/verdict.h"
#include "cpu/scan.h"

namespace dllm_fast::cpu {
namespace {

constexpr int64_t kThreadedEntries = 1 << 15;  // below this, waking a thread costs more

struct Candidate {
  uint64_t key;
  int64_t token;
};

Scan* scan_for([[maybe_unused]] Isa isa) {
#ifdef DLLM_X86
  if (isa == Isa::kAvx512) return avx512::scan;
  if (isa == Isa::kAvx2) return avx2::scan;
#endif
  return portable::scan;
}

// Calls visit(b, position, summary) for every row of logits.
template <class Visit>
void scan_rows(const Logits& logits, const Rule& rule, [[maybe_unused]] int threads, Isa isa,
               Visit visit) {
  Scan* const scan = scan_for(isa);
  const int64_t rows = logits.batch * logits.length;
  [[maybe_unused]] const bool threaded = rows > 1 && rows * logits.vocab >= kThreadedEntries;
#pragma omp parallel for schedule(guided) num_threads(threads) if (threaded)
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t b = row / logits.length, position = row % logits.length;
    visit(b, position, scan(logits, b, position, rule));
  }
}

void commit_row(const Step& step, int64_t b, int64_t length, Candidate* row) {
  const auto masked = [&](int64_t position) { return at(step.unmask_step, b, position) < 0; };
  int64_t first = 0;
  while (first < length && !masked(first)) ++first;
  const int64_t block = step.rule.block_length;
  const int64_t end = std::min(length, (first / block + 1) * block);

  int64_t eligible = 0, passed = 0;
  for (int64_t position = first; position < end; ++position) {
    if (!masked(position)) continue;
    passed += row[position].key >> 32 == kPassed;
    row[eligible++] = row[position];
  }
  const int64_t count = std::min(eligible, std::max(passed, quota(step, b)));
  std::nth_element(row, row + count, row + eligible,
                   [](const Candidate& x, const Candidate& y) { return x.key < y.key; });
  const int64_t now = at(step.step, b);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t position = static_cast<uint32_t>(row[i].key);
    at(step.tokens, b, position) = row[i].token;
    at(step.unmask_step, b, position) = now;
  }
}

}  // namespace

Isa best_isa() {
#ifdef DLLM_X86
  // Every CPU with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kPortable;
}

size_t workspace_bytes(int64_t batch, int64_t length) { return batch * length * sizeof(Candidate); }

void confidence(const Logits& logits, float* confidence, int64_t* token, int threads, Isa isa) {
  scan_rows(logits, Rule{}, threads, isa, [&](int64_t b, int64_t position, const auto& summary) {
    confidence[b * logits.length + position] = confidence_of(summary);
    token[b * logits.length + position] = token_of(summary);
  });
}

void unmask_step(const Logits& logits, const Step& step, void* workspace, int threads, Isa isa) {
  auto* const candidates = static_cast<Candidate*>(workspace);  // [batch, length]
  scan_rows(logits, step.rule, threads, isa, [&](int64_t b, int64_t position, const auto& summary) {
    const Verdict verdict = with_dtype(logits.dtype, [&](auto element) {
      return judge(summary, row_of<decltype(element)>(logits, b, position), step.rule);
    });
    at(step.trace, b, position) = verdict.confidence;
    candidates[b * logits.length + position] = {
        order_key(verdict.rank, static_cast<int32_t>(position)), verdict.token};
  });
  for (int64_t b = 0; b < logits.batch; ++b) {
    commit_row(step, b, logits.length, candidates + b * logits.length);
  }
}

}  // namespace dllm_fast::cpu
