// The extension `dllm_fast._cpu`. Each function converts its arguments, releases the GIL and calls
// the function of the same name in kernels/cpu/ops.cpp.
#include "arguments.h"
#include "cpu/attention.h"
#include "cpu/rope.h"
#include "cpu/rounding.h"

using namespace dllm_fast;
using namespace dllm_fast::python;

namespace {

using HeadsTuple = std::tuple<uintptr_t, int64_t, int64_t>;

cpu::Heads to_heads(const HeadsTuple& tuple) {
  const auto& [data, token_stride, head_stride] = tuple;
  return {pointer<void>(data), token_stride, head_stride};
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.def("best_isa", [] { return static_cast<int>(cpu::best_isa()); });
  module.def("workspace_bytes", cpu::workspace_bytes);
  module.def(
      "sample",
      [](const LogitsTuple& logits, const SamplingTuple& sampling, const PerRowTuple& step,
         const SamplesTuple& out, int threads, int isa) {
        cpu::sample(to_logits(logits), to_sampling(sampling), to_per_row(step), to_samples(out),
                    threads, cpu::Isa{isa});
      },
      WithoutGil());
  module.def(
      "log_probability",
      [](const LogitsTuple& logits, uintptr_t tokens, int64_t count, uintptr_t out, int threads,
         int isa) {
        cpu::log_probability(to_logits(logits), pointer<int64_t>(tokens), count,
                             pointer<float>(out), threads, cpu::Isa{isa});
      },
      WithoutGil());
  module.def(
      "unmask_step",
      [](const LogitsTuple& logits, const StepTuple& step, uintptr_t workspace, int threads,
         int isa) {
        cpu::unmask_step(to_logits(logits), to_step(step), pointer<void>(workspace), threads,
                         cpu::Isa{isa});
      },
      WithoutGil());
  module.def(
      "round_rotated",
      [](uintptr_t data, int dtype, int64_t rows, int64_t width, int64_t stride, uintptr_t gain,
         float epsilon, bool centered, uintptr_t gate_scale, bool gelu, uintptr_t bytes,
         uintptr_t scale, int32_t top, int32_t zero, uintptr_t workspace, int threads, int isa) {
        cpu::round_rotated(
            {pointer<void>(data), DType{dtype}, rows, width, stride, pointer<void>(gain), epsilon,
             centered, pointer<float>(gate_scale), gelu},
            {pointer<uint8_t>(bytes), pointer<float>(scale), top, zero}, pointer<float>(workspace),
            threads, cpu::Isa{isa});
      },
      WithoutGil());
  module.def(
      "apply_rope",
      [](uintptr_t data, int dtype, int64_t tokens, int64_t token_stride, int64_t heads,
         int64_t kv_heads, int64_t size, uintptr_t rope, uintptr_t scale, uintptr_t query_gain,
         uintptr_t key_gain, float epsilon, int threads, int isa) {
        cpu::apply_rope({pointer<void>(data), DType{dtype}, tokens, token_stride, heads, kv_heads,
                         size, pointer<float>(rope), pointer<float>(scale),
                         pointer<void>(query_gain), pointer<void>(key_gain), epsilon},
                        threads, cpu::Isa{isa});
      },
      WithoutGil());
  module.def("has_bfloat16_products", cpu::has_bfloat16_products);
  module.def("attention_workspace_bytes", cpu::attention_workspace_bytes);
  module.def(
      "attend",
      [](int dtype, int64_t heads, int64_t kv_heads, int64_t size, const HeadsTuple& queries,
         const std::vector<std::tuple<HeadsTuple, HeadsTuple>>& tensors, uintptr_t segments,
         uintptr_t rows, int64_t row_count, uintptr_t rotations, int64_t reach,
         bool bfloat16_products, uintptr_t out, uintptr_t workspace, int threads, int isa) {
        std::vector<cpu::KeySource> sources;
        for (const auto& [keys, values] : tensors)
          sources.push_back({to_heads(keys), to_heads(values)});
        cpu::attend({DType{dtype}, heads, kv_heads, size, to_heads(queries), sources.data(),
                     pointer<cpu::Segment>(segments), pointer<cpu::AttentionRow>(rows), row_count,
                     pointer<float>(rotations), reach, bfloat16_products, pointer<void>(out)},
                    pointer<void>(workspace), threads, cpu::Isa{isa});
      },
      WithoutGil());
}
