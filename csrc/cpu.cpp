#include "arguments.h"

using namespace dllm_fast;
using namespace dllm_fast::python;

PYBIND11_MODULE(_cpu, module) {
  module.def("best_isa", [] { return static_cast<int>(cpu::best_isa()); });
  module.def("workspace_bytes", cpu::workspace_bytes);
  module.def(
      "confidence",
      [](const LogitsTuple& logits, uintptr_t confidence, uintptr_t token, int threads, int isa) {
        cpu::confidence(to_logits(logits), pointer<float>(confidence), pointer<int64_t>(token),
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
}
