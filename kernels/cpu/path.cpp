// The functions of a `Path`, compiled once for each instruction set.
//
// `decide_row` is the heart of unmask_step and of sample. It calls `scan` (cpu/scan.h) to summarise
// a position's logits, `greedy_decision` (common/decision.h) for the token and rank, and `draw`
// (common/draw.h) under a temperature or a filter. Only the first read of the logits comes from
// memory: guidance and a draw follow at once, while the logits are still in the core's cache.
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
Decision decide_row(const Row<T>& row, const Step& step, int64_t b, int64_t position,
                    bool eligible) {
  const bool drawn = settings_of(step, b, row.vocab).needs_draw();
  // Only a summary that ranks the position by entropy needs the weighted sum.
  const auto summary_of = [&](const Row<T>& row, bool ranks) {
    const bool weighted = ranks && step.rule.order == Order::kEntropy;
    return weighted ? scan<true>(row, HeldOut(step)) : scan<false>(row, HeldOut(step));
  };

  Summary<double> scanned = summary_of(row.unguided(), eligible && !drawn && !row.unconditional);
  Decision decision = greedy_decision(scanned, row.unguided(), step, b);
  if (!eligible) return decision;
  if (row.unconditional) {
    scanned = summary_of(row, !drawn);
    const Decision guided = greedy_decision(scanned, row, step, b);
    decision = {with_guided(decision.confidence, guided.confidence), guided.choice};
  }
  if (drawn) {
    Reader<T> reader(row);
    decision.choice = draw(reader, row, scanned, step, b, position);
  }
  return decision;
}

Decision decide(const Logits& logits, const Step& step, int64_t b, int64_t position,
                bool eligible) {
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
