// One position, from its logits to its verdict. Only the first read of a row comes from memory:
// guidance and a draw follow at once, while it is still in the core's cache.
#include "cpu/path.h"

#include "cpu/attention_task.h"
#include "cpu/reader.h"
#include "cpu/rope_token.h"
#include "cpu/rotation.h"
#include "cpu/scan.h"

namespace dllm_fast::cpu::DLLM_ISA {
namespace {

Summary<double> summarize(const Logits& logits, int64_t b, int64_t position) {
  const FlushSubnormals flush;
  return with_dtype(logits.dtype, [&](auto element) {
    return scan<false>(row_of<decltype(element)>(logits, {}, b, position), HeldOut(Step{}));
  });
}

template <class T>
Verdict decide_row(const Row<T>& row, const Step& step, int64_t b, int32_t position,
                   bool eligible) {
  const bool drawn = needs_draw(step.sampling, row.vocab);
  const auto summary_of = [&](const Row<T>& row, bool ranks) {
    const bool weighted = ranks && step.rule.order == Order::kEntropy;
    return weighted ? scan<true>(row, HeldOut(step)) : scan<false>(row, HeldOut(step));
  };

  Summary<double> scanned = summary_of(row.unguided(), eligible && !drawn && !row.unconditional);
  Verdict verdict = judge(scanned, row.unguided(), step);
  if (!eligible) return verdict;
  if (row.unconditional) {
    scanned = summary_of(row, !drawn);
    const Verdict guided = judge(scanned, row, step);
    verdict = {with_guided(verdict.confidence, guided.confidence), guided.choice};
  }
  if (drawn) {
    Reader<T> reader(row);
    const float uniform = noise_of(step, b, position).uniform;
    verdict.choice = draw(reader, row, scanned, step, uniform);
  }
  return verdict;
}

Verdict decide(const Logits& logits, const Step& step, int64_t b, int32_t position, bool eligible) {
  const FlushSubnormals flush;
  return with_dtype(logits.dtype, [&](auto element) {
    const auto row = row_of<decltype(element)>(logits, step.guidance, b, position);
    return decide_row(row, step, b, position, eligible);
  });
}

void round(const Activations& x, const Rounded& out, int64_t row, float* workspace) {
  const FlushSubnormals flush;
  with_dtype(x.dtype, [&](auto element) { round_row<decltype(element)>(x, out, row, workspace); });
}

void rope(const Projections& x, int64_t token) {
  with_dtype(x.dtype, [&](auto element) { rope_token<decltype(element)>(x, token); });
}

void attend(const Attention& attention, const AttentionTask& task, void* scratch) {
  const FlushSubnormals flush;
#if defined(__AVX512F__) && defined(DLLM_BFLOAT16_PRODUCTS)
  if (attention.dtype == DType::kBFloat16 && attention.bfloat16_products) {
    return TaskRunner<BFloat16, BFloat16Products>(attention, task, scratch).run();
  }
#endif
  with_dtype(attention.dtype, [&](auto element) {
    TaskRunner<decltype(element), FloatProducts>(attention, task, scratch).run();
  });
}

}  // namespace

const Path path = {summarize, decide, round, rope, attend};

}  // namespace dllm_fast::cpu::DLLM_ISA
